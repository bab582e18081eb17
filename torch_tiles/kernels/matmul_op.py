"""A matrix product with a bias, an activation and a residual in its epilogue."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_tiles.kernels import matmul_hopper
from torch_tiles.kernels.common import (
    FLAT_BLOCK,
    check_float,
    check_shape,
    device_limits,
    dot_precision,
    flat_grid,
    has_aligned_rows,
    whole_on_hopper,
)
from torch_tiles.kernels.matmul_tiles import activation_backward, matmul_forward
from torch_tiles.runtime import cdiv

ACTIVATIONS = (None, "relu", "gelu", "silu")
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
    step = matmul_hopper.STEP_BYTES * (2 if rows * columns <= 64 * 64 and has_wgmma else 1)
    spare = has_wgmma and dtype.itemsize != 2  # a stage's worth, in which to transpose
    stages = min(_MOST_STAGES, shared_bytes // ((rows + columns) * step) - spare)
    return Tiling(rows, columns, step // dtype.itemsize, 8 if rows * columns >= 128 * 128 else 4, stages)


def launch(
    a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, z: Tensor | None,
    activation: str | None,
) -> None:  # fmt: skip
    """`z = a @ b + bias` and `y = activation(z) + residual`, for matrices of which the last three are contiguous."""
    if matmul_hopper.suits(a, b, y) and (residual is None or has_aligned_rows(residual)):
        return matmul_hopper.launch(a, b, bias, residual, y, z, activation)
    (m, k), n = a.shape, b.shape[1]
    rows, columns, depth, num_warps, num_stages = choose_tiling(m, n, a.dtype, a.device)
    numbers = (m, n, k, *a.stride(), *b.stride())
    units = tuple(8 if number % 16 == 8 else 1 for number in numbers)
    constants = (activation, dot_precision(a.dtype), k % depth == 0, units, rows, columns, depth)
    matmul_forward[(cdiv(m, rows) * cdiv(n, columns),)](
        a, b, bias, residual, y, z, *numbers, *constants, num_warps=num_warps, num_stages=num_stages
    )


def _allocate(
    a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, saves: bool
) -> list[Tensor]:
    return [a.new_empty(a.shape[0], b.shape[1]) for _ in range(1 + saves)]


@whole_on_hopper(
    "matmul(Tensor a, Tensor b, Tensor? bias, Tensor? residual, str? activation, bool saves) -> Tensor[]", _allocate
)
def _multiply(
    a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, saves: bool
) -> list[Tensor]:
    """`y`, and with `saves` also `z`."""
    results = _allocate(a, b, bias, residual, activation, saves)
    bias, residual = (None if each is None else each.contiguous() for each in (bias, residual))
    launch(a, b, bias, residual, results[0], results[1] if saves else None, activation)
    return results


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _multiply(a, b, None, None, None, False)[0]


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
    ) -> Tensor:
        y, *z = _multiply(a, b, bias, residual, activation, activation is not None)
        ctx.activation, ctx.b_by_columns = activation, b.stride(0) == 1
        ctx.save_for_backward(a, b, z[0] if z else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, z), needs = ctx.saved_tensors, ctx.needs_input_grad
        dz = dy = dy.contiguous()
        if z is not None:
            dz = torch.empty_like(z)
            activation_backward[flat_grid(z)](z, dy, dz, z.numel(), ctx.activation, FLAT_BLOCK)
        da, db = _product(dz, b.T) if needs[0] else None, None
        if needs[1]:  # in the layout of b, or autograd would copy it
            db = _product(dz.T, a).T if ctx.b_by_columns else _product(a.T, dz)
        return da, db, dz.sum(0, dtype=torch.float32) if needs[2] else None, dy if needs[3] else None, None


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """`activation(a @ b + bias) + residual` for `[..., K]`, `[K, N]`, `[N]` and `[..., N]`.

    The activations are "relu", "gelu" and "silu".
    """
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
    rows = math.prod(a.shape[:-1])
    if residual is not None:
        if residual.dtype != a.dtype:
            raise TypeError(f"residual must be {a.dtype} like a, not {residual.dtype}")
        check_shape("residual", residual, (*a.shape[:-1], b.shape[1]))
        residual = residual.reshape(rows, b.shape[1])
    operands = (a.reshape(rows, a.shape[-1]), b, bias, residual)
    is_recorded = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
    y = _Matmul.apply(*operands, activation) if is_recorded else _multiply(*operands, activation, False)[0]
    return y.view(*a.shape[:-1], b.shape[1])
