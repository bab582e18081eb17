"""Tools for measuring and checking kernels."""

from typing import Any

import torch

from torch_tiles.runtime.bench import do_bench, do_bench_cudagraph
from torch_tiles.testing.peaks import get_dram_gbps, get_max_simd_tflops, get_max_tensorcore_tflops, nvsmi
from torch_tiles.testing.reports import Benchmark, Mark, perf_report

__all__ = [
    "Benchmark",
    "Mark",
    "assert_close",
    "do_bench",
    "do_bench_cudagraph",
    "get_dram_gbps",
    "get_max_simd_tflops",
    "get_max_tensorcore_tflops",
    "nvsmi",
    "perf_report",
]


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """With Triton's defaults: 0.01 absolute, and NaN equal to NaN. A tolerance may be a function of the dtype."""
    x, y = torch.as_tensor(x).detach(), torch.as_tensor(y).detach()
    atol, rtol = (each(x.dtype) if callable(each) else each for each in (1e-2 if atol is None else atol, rtol or 0))
    x, y = torch.broadcast_tensors(x.cpu().double(), y.cpu().double())
    torch.testing.assert_close(x, y, atol=atol, rtol=rtol, equal_nan=True, msg=lambda text: f"{err_msg} {text}".strip())
