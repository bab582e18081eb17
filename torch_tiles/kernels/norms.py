"""Layer norm and RMS norm over the last dimension. RMS norm is layer norm without the mean and the bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import torch_tiles.language as tl
from torch_tiles.kernels.common import check_float, check_shape, row_count, row_settings
from torch_tiles.runtime import jit

MAX_COLUMNS = 65536  # a program holds a whole row
_BACKWARD_PROGRAMS = 512  # enough to fill a GPU, and few enough that their partial sums are cheap to add


@jit
def _normalized(x_row: Any, cols: Any, columns: Any, eps: Any, CENTER: tl.constexpr) -> Any:
    """The row scaled to unit variance, and the scale. The backward works it out again, since it reads x anyway."""
    x = tl.load(x_row + cols, mask=cols < columns).to(tl.float32)
    if CENTER:
        x = tl.where(cols < columns, x - tl.sum(x, 0) / columns, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 0) / columns + eps)
    return x * scale, scale


@jit
def norm_forward(
    x_ptr: Any, w_ptr: Any, b_ptr: Any, y_ptr: Any, columns: Any, eps: Any, CENTER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, cols = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, BLOCK)
    y, _ = _normalized(x_ptr + row, cols, columns, eps, CENTER)
    y *= tl.load(w_ptr + cols, mask=cols < columns).to(tl.float32)
    if b_ptr is not None:
        y += tl.load(b_ptr + cols, mask=cols < columns).to(tl.float32)
    tl.store(y_ptr + row + cols, y, mask=cols < columns)


@jit
def norm_backward(
    x_ptr: Any,
    w_ptr: Any,
    dy_ptr: Any,
    dx_ptr: Any,
    dw_ptr: Any,
    db_ptr: Any,
    rows: Any,
    columns: Any,
    eps: Any,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes a share of the rows, and writes its own partial sums for the weight and the bias."""
    program, cols = tl.program_id(0), tl.arange(0, BLOCK)
    inside = cols < columns
    w = tl.load(w_ptr + cols, mask=inside).to(tl.float32)
    dw, db = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for i in range(program, rows, tl.num_programs(0)):
        row = tl.cast(i, tl.int64) * columns
        dy = tl.load(dy_ptr + row + cols, mask=inside).to(tl.float32)
        unit, scale = _normalized(x_ptr + row, cols, columns, eps, CENTER)
        dunit = dy * w
        dx = dunit - unit * (tl.sum(dunit * unit, 0) / columns)
        if CENTER:
            dx -= tl.sum(dunit, 0) / columns
        tl.store(dx_ptr + row + cols, dx * scale, mask=inside)
        dw += dy * unit
        db += dy
    tl.store(dw_ptr + program * columns + cols, dw, mask=inside)
    if db_ptr is not None:
        tl.store(db_ptr + program * columns + cols, db, mask=inside)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
        y, columns = torch.empty_like(x), x.shape[-1]
        norm_forward[(row_count(x),)](x, weight, bias, y, columns, eps, center, **row_settings(columns))
        ctx.save_for_backward(x, weight, bias)
        ctx.eps, ctx.center = eps, center
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        rows, columns = row_count(x), x.shape[-1]
        programs = min(rows, _BACKWARD_PROGRAMS)
        dx, dw = torch.empty_like(x), x.new_empty((programs, columns), dtype=torch.float32)
        db = None if bias is None else torch.empty_like(dw)
        norm_backward[(programs,)](
            x, weight, dy.contiguous(), dx, dw, db, rows, columns, ctx.eps, ctx.center, **row_settings(columns)
        )
        return dx, dw.sum(0).to(weight.dtype), None if db is None else db.sum(0).to(bias.dtype), None, None


def _norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    check_float("x", x)
    if x.ndim == 0 or x.shape[-1] > MAX_COLUMNS:
        raise ValueError(f"x needs a last dimension of at most {MAX_COLUMNS}, but has shape {list(x.shape)}")
    for name, vector in [("weight", weight)] if bias is None else [("weight", weight), ("bias", bias)]:
        check_float(name, vector)
        check_shape(name, vector, (x.shape[-1],))
    return _Norm.apply(x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous(), eps, center)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """As `torch.nn.functional.layer_norm` over the last dimension."""
    return _norm(x, weight, bias, eps, center=True)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """As `torch.nn.functional.rms_norm` over the last dimension."""
    return _norm(x, weight, None, eps, center=False)
