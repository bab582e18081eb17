"""Time `sort`, `topk` and a mixture's routing against eager, whose kernels Inductor also calls for all but short sorts.

Time is the median replay of a captured CUDA graph (wall time on a CPU).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import DEVICE, device_name, side_by_side, use_side_stream
from torch_tiles.fx_lowering.backend import compile_graph


def route(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, experts = logits.softmax(-1, dtype=torch.float32).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts


CASES: list[tuple[str, Callable[[Tensor], Any], tuple[int, int], torch.dtype]] = [
    ("Routing to 8 experts", route, (8192, 128), torch.bfloat16),
    ("`topk(4)`", lambda x: x.topk(4), (4096, 512), torch.float32),
    ("`topk(50)`", lambda x: x.topk(50), (64, 128_256), torch.float32),
    ("`topk(100)`", lambda x: x.topk(100), (8, 1_000_000), torch.float32),
    ("`topk(1000)`", lambda x: x.topk(1000), (64, 50_257), torch.float32),
    ("`sort`", lambda x: x.sort(), (4096, 256), torch.float32),
    ("`sort`", lambda x: x.sort(), (1024, 4096), torch.float32),
]


def main() -> None:
    use_side_stream()
    print(f"{device_name()}, PyTorch {torch.__version__}\n")
    print("| Op | Input | Eager, µs | tiles, µs |\n|---|---|---|---|")
    for name, function, shape, dtype in CASES:
        x = torch.randn(shape, device=DEVICE, dtype=dtype)
        fast = torch.compile(function, backend=compile_graph, dynamic=False)
        torch.testing.assert_close(fast(x)[0], function(x)[0])
        times = side_by_side({"eager": partial(function, x), "tiles": partial(fast, x)})
        described = f"{shape[0]:,} x {shape[1]:,} {str(dtype).removeprefix('torch.')}"
        print(f"| {name} | {described} | {times['eager']:.0f} | {times['tiles']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
