"""Times the emulator, with all its checks: python -m benchmarks.emulator"""

import statistics
import time
from collections.abc import Callable

import torch

import torch_tiles as tt
import torch_tiles.language as tl

SAMPLES = 5


@tt.jit
def softmax(x, y, WIDTH: tl.constexpr):
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + offsets)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0))


def measure(name: str, call: Callable[[], object]) -> None:
    seconds = []
    for _ in range(1 + SAMPLES):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    print(f"{name:<24} {statistics.median(seconds[1:]) * 1e3:9.1f} ms a launch {seconds[0] * 1e3:9.1f} ms the first")


def measure_softmax(rows: int, width: int) -> None:
    x, y = torch.randn(rows, width), torch.empty(rows, width)
    measure(f"softmax {rows} x {width}", lambda: softmax[(rows,)](x, y, WIDTH=width))
    torch.testing.assert_close(y, x.softmax(1))


def main() -> None:
    with tt.emulate():
        for rows, width in ((1, 128), (64, 4096), (640, 4096)):
            measure_softmax(rows, width)


if __name__ == "__main__":
    main()
