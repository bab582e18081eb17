"""Time a cached launch and the compilation of a new small kernel, beside Triton where it is installed.

A launch is timed on the host, over many launches of a kernel too small to keep the GPU busy. A compilation is the
first launch of a kernel that no cache has seen, after one other kernel has paid for imports and start-up.
"""

import importlib.util
import os
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import DEVICE, device_name

SOURCE = """
import {package} as tt
import {package}.language as tl

@tt.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n) + {number}, mask=at < n)

@tt.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + at, mask=at < n, other=-float("inf")) * {number}
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + at, weights / tl.sum(weights, 0), mask=at < n)
"""
SIZE, NEW_KERNELS, BATCHES, LAUNCHES_IN_BATCH = 1024, 5, 21, 500


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def new_kernels(package: str, number: int, folder: Path) -> dict[str, Any]:
    path = folder / f"{package}_{number}.py"
    path.write_text(SOURCE.format(package=package, number=number))
    return runpy.run_path(str(path), run_name=path.stem)


def first_launch_ms(kernel: Any, *tensors: torch.Tensor) -> float:
    start = time.perf_counter()
    kernel[(1,)](*tensors, SIZE, BLOCK=SIZE)
    synchronize()
    return (time.perf_counter() - start) * 1e3


def cached_launch_us(add: Any, x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> float:
    samples = []
    for _ in range(BATCHES):
        synchronize()
        start = time.perf_counter()
        for _ in range(LAUNCHES_IN_BATCH):
            add[(1,)](x, y, out, SIZE, BLOCK=SIZE)
        samples.append((time.perf_counter() - start) * 1e6 / LAUNCHES_IN_BATCH)
    return statistics.median(samples)


def measure(package: str, folder: Path) -> dict[str, float]:
    x, y, out = (torch.randn(SIZE, device=DEVICE) for _ in range(3))
    add_ms, softmax_ms = [], []
    for number in range(2, 3 + NEW_KERNELS):
        kernels = new_kernels(package, number, folder)
        add_ms.append(first_launch_ms(kernels["add"], x, y, out))
        torch.testing.assert_close(out, x + y + number)
        softmax_ms.append(first_launch_ms(kernels["softmax"], x, out))
        torch.testing.assert_close(out, (x * number).softmax(0))
    return {
        "Cached launch, µs": cached_launch_us(kernels["add"], x, y, out),
        "New add kernel, ms": statistics.median(add_ms[1:]),
        "New softmax kernel, ms": statistics.median(softmax_ms[1:]),
        "First kernel of the process, ms": add_ms[0],
    }


def main() -> None:
    packages = ["torch_tiles", *(["triton"] if DEVICE == "cuda" and importlib.util.find_spec("triton") else [])]
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("TORCH_TILES_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(folder, variable)
        results = [measure(package, Path(folder)) for package in packages]
    print(f"{device_name()}, PyTorch {torch.__version__}\n")
    print(f"| | {' | '.join(packages)} |\n|{'---|' * (1 + len(packages))}")
    for name in results[0]:
        print(f"| {name} | {' | '.join(f'{result[name]:.1f}' for result in results)} |")


if __name__ == "__main__":
    main()
