"""Softmax. A row that fits in registers is read once; a longer one is streamed twice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import torch_tiles.language as tl
from torch_tiles.kernels.common import check_float, row_count, row_settings
from torch_tiles.runtime import jit

MAX_HELD_COLUMNS = 32768
STREAMED_BLOCK = 8192


@jit
def streamed_max_and_sum(row: Any, columns: Any, BLOCK: tl.constexpr) -> Any:
    """A row's maximum, and the sum of exp(x - maximum), in one pass."""
    top, total = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.float32)
    for start in range(0, columns, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(row + cols, mask=cols < columns, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # a row may begin with masked scores
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift), 0)
        top = new_top
    return top, total


@jit
def softmax_forward(x_ptr: Any, y_ptr: Any, columns: Any, BLOCK: tl.constexpr, HELD: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * columns
    if HELD:
        cols = tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + cols, mask=cols < columns, other=-float("inf")).to(tl.float32)
        weights = tl.exp(x - tl.max(x, 0))
        tl.store(y_ptr + row + cols, weights * (1.0 / tl.sum(weights, 0)), mask=cols < columns)
    else:
        top, total = streamed_max_and_sum(x_ptr + row, columns, BLOCK)
        for start in range(0, columns, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + row + cols, mask=cols < columns).to(tl.float32)
            tl.store(y_ptr + row + cols, tl.exp(x - top) * (1.0 / total), mask=cols < columns)


@jit
def softmax_backward(
    y_ptr: Any, dy_ptr: Any, dx_ptr: Any, columns: Any, BLOCK: tl.constexpr, HELD: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * columns
    if HELD:
        cols = tl.arange(0, BLOCK)
        y, dy = _load_pair(y_ptr + row, dy_ptr + row, cols, columns)
        tl.store(dx_ptr + row + cols, y * (dy - tl.sum(y * dy, 0)), mask=cols < columns)
    else:
        products = tl.zeros([BLOCK], tl.float32)
        for start in range(0, columns, BLOCK):
            y, dy = _load_pair(y_ptr + row, dy_ptr + row, start + tl.arange(0, BLOCK), columns)
            products += y * dy
        total = tl.sum(products, 0)
        for start in range(0, columns, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            y, dy = _load_pair(y_ptr + row, dy_ptr + row, cols, columns)
            tl.store(dx_ptr + row + cols, y * (dy - total), mask=cols < columns)


@jit
def _load_pair(a: Any, b: Any, cols: Any, columns: Any) -> Any:
    return tl.load(a + cols, mask=cols < columns).to(tl.float32), tl.load(b + cols, mask=cols < columns).to(tl.float32)


def _settings(columns: int) -> dict[str, Any]:
    held = columns <= MAX_HELD_COLUMNS
    return {"HELD": held, **row_settings(columns if held else STREAMED_BLOCK)}


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        softmax_forward[(row_count(x),)](x, y, x.shape[-1], **_settings(x.shape[-1]))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        softmax_backward[(row_count(y),)](y, dy.contiguous(), dx, y.shape[-1], **_settings(y.shape[-1]))
        return dx


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """As `torch.softmax`."""
    check_float("x", x)
    rows = torch.atleast_1d(x.movedim(dim, -1)).contiguous()
    return _Softmax.apply(rows).movedim(-1, dim).view(x.shape)
