"""A matrix product with a bias and an activation in its epilogue."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_tiles.kernels.common import FLAT_BLOCK, check_float, check_shape, device_limits, dot_precision, flat_grid
from torch_tiles.kernels.matmul_tiles import activation_backward, matmul_forward
from torch_tiles.runtime import cdiv

ACTIVATIONS = (None, "relu", "gelu", "silu")
_STEP_BYTES = 128  # of k in one trip: a cache line, and the widest swizzle
_MOST_STAGES = 6


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int


def choose_tiling(m: int, n: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    """The tile whose waves of programs end soonest, if an iteration takes as long as its loads and its arithmetic."""
    is_gpu, has_wgmma, multiprocessors, shared_bytes = device_limits(device)
    if dot_precision(dtype) == "ieee" or not is_gpu:
        return Tiling(64, 64, 32, 4, 1)
    sizes = [(128, 128), (64, 128), (128, 64), (64, 64), (64, 32)]
    if has_wgmma:
        sizes.append((128, 256))

    def duration(rows: int, columns: int) -> int:
        waves = cdiv(cdiv(m, rows) * cdiv(n, columns), multiprocessors)
        return waves * (rows * columns // 128 + rows + columns)

    rows, columns = sizes[0]
    for size in sizes[1:]:  # Dynamo cannot trace `min` with a key over symbolic sizes
        if duration(*size) < duration(rows, columns):
            rows, columns = size
    # A small tile has little to do in an iteration, so it takes longer steps to keep as many bytes on their way.
    step = _STEP_BYTES * (2 if rows * columns <= 64 * 64 and has_wgmma else 1)
    spare = has_wgmma and dtype.itemsize != 2  # a stage's worth, in which to transpose
    stages = min(_MOST_STAGES, shared_bytes // ((rows + columns) * step) - spare)
    return Tiling(rows, columns, step // dtype.itemsize, 8 if rows * columns >= 128 * 128 else 4, stages)


def launch_arguments(
    a: Tensor, b: Tensor, bias: Tensor | None, y: Tensor, z: Tensor | None, activation: str | None, tiling: Tiling
) -> tuple[tuple[int], tuple[Any, ...], dict[str, int]]:
    """The grid, the arguments and the keywords of `matmul_forward`."""
    (m, k), n, (rows, columns, depth, num_warps, num_stages) = a.shape, b.shape[1], tiling
    numbers = (m, n, k, *a.stride(), *b.stride())
    units = tuple(8 if number % 16 == 8 else 1 for number in numbers)
    constants = (activation, dot_precision(a.dtype), k % depth == 0, units, rows, columns, depth)
    arguments = (a, b, bias, y, z, *numbers, *constants)
    return (cdiv(m, rows) * cdiv(n, columns),), arguments, {"num_warps": num_warps, "num_stages": num_stages}


def _product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None, z: Tensor | None = None
) -> Tensor:
    y = a.new_empty(a.shape[0], b.shape[1])
    tiling = choose_tiling(a.shape[0], b.shape[1], a.dtype, a.device)
    grid, arguments, keywords = launch_arguments(a, b, bias, y, z, activation, tiling)
    matmul_forward[grid](*arguments, **keywords)
    return y


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, saves: bool) -> Tensor:
        z = a.new_empty(a.shape[0], b.shape[1]) if activation and saves else None
        ctx.activation = activation
        ctx.save_for_backward(a, b, z)
        return _product(a, b, bias, activation, z)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, z), dz, needs = ctx.saved_tensors, dy.contiguous(), ctx.needs_input_grad
        if z is not None:
            dy, dz = dz, torch.empty_like(z)
            activation_backward[flat_grid(z)](z, dy, dz, z.numel(), ctx.activation, FLAT_BLOCK)
        da = _product(dz, b.T) if needs[0] else None
        db = _product(a.T, dz) if needs[1] else None
        return da, db, dz.sum(0, dtype=torch.float32) if needs[2] else None, None, None


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(a @ b + bias)` for `[..., K]`, `[K, N]` and `[N]`. The activations are "relu", "gelu" and "silu"."""
    check_float("a", a)
    if b.dtype != a.dtype:
        raise TypeError(f"b must be {a.dtype} like a, not {b.dtype}")
    if a.ndim < 1 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"a and b must have shapes [..., K] and [K, N], not {list(a.shape)} and {list(b.shape)}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    if bias is not None:
        check_float("bias", bias)
        check_shape("bias", bias, (b.shape[1],))
        bias = bias.contiguous()
    saves = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (a, b, bias))
    y = _Matmul.apply(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b, bias, activation, saves)
    return y.view(*a.shape[:-1], b.shape[1])
