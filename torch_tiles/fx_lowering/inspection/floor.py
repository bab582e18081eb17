"""The least time that a device needs to move some bytes and to multiply, measured once in a process."""

from __future__ import annotations

from functools import cache

import torch

from torch_tiles.runtime.bench import do_bench

_STREAM_BYTES = {"cuda": 512 << 20, "cpu": 128 << 20}  # several times the largest cache
_PRODUCT_SIDE = {"cuda": 4096, "cpu": 768}  # enough work to fill the device


def floor_microseconds(device: torch.device, nbytes: int, flops: int, dtype: torch.dtype | None) -> float:
    """`dtype` is that of the products' operands."""
    moving = nbytes / _bytes_per_microsecond(device)
    if not flops or dtype is None or not dtype.is_floating_point or dtype.itemsize == 1:
        return moving
    return max(moving, flops / _flops_per_microsecond(device, dtype, torch.backends.cuda.matmul.fp32_precision))


@cache
def _bytes_per_microsecond(device: torch.device) -> float:
    source = torch.ones(_STREAM_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    target = source.clone()
    milliseconds = do_bench(lambda: torch.neg(source, out=target), 5, 30, return_mode="min", device=device)
    return 2 * source.nbytes / (1e3 * milliseconds)


@cache
def _flops_per_microsecond(device: torch.device, dtype: torch.dtype, fp32_precision: str) -> float:
    """`fp32_precision` is PyTorch's setting, which is here to be part of the cache's key."""
    side = _PRODUCT_SIDE[device.type]
    # Random, since a GPU multiplies zeros faster.
    matrix = torch.randn(side, side, device=device, generator=torch.Generator(device)).to(dtype)
    milliseconds = do_bench(lambda: matrix @ matrix, 5, 30, return_mode="min", device=device)
    return 2 * side**3 / (1e3 * milliseconds)
