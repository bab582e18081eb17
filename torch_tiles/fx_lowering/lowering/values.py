"""Tensors during lowering: an expression for each element, and memory only once something needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, compute_dtype, constant, load, position
from torch_tiles.fx_lowering.loops.index import Index, axes_of, coordinates, strided
from torch_tiles.fx_lowering.loops.program import Origin, View
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_shape, product

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
KERNEL_DTYPES = frozenset([torch.bool, *_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64])
Scalar = Any  # a Python number, or a sympy expression that the host evaluates


def why_not_plain(meta: torch.Tensor) -> str | None:
    """Why a kernel cannot touch a tensor like this one."""
    if meta.layout != torch.strided or meta.is_nested:
        return "a tensor is not dense"
    if meta.dtype not in KERNEL_DTYPES:
        return f"kernels do not compute in {meta.dtype}"
    if meta.device.type not in ("cpu", "cuda"):
        return f"a tensor is on {meta.device.type}"
    return "a tensor is lazily negated" if meta.is_neg() else None


@dataclass(eq=False)
class Lazy:
    meta: torch.Tensor  # a fake tensor with eager's shape, dtype and strides
    expr: Expr  # over axes_of(shape), in compute_dtype(dtype)
    view: View | None = None  # where it lies in memory
    base: Lazy | None = None  # what it is a view of
    origins: tuple[Origin, ...] = ()  # the ops folded into `expr`
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        self.shape = as_shape(self.meta.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.meta.dtype

    @property
    def device(self) -> torch.device:
        return self.meta.device

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def dims(self, dims: int | Sequence[int] | None) -> list[int]:
        """Sorted and counted from the left. None or an empty list means all, and a 0-d tensor has none."""
        named = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return sorted({dim % self.rank for dim in named}) if self.rank else []

    def at(self, index: Sequence[Index]) -> Expr:
        return reindexed(self.expr, self.shape, index)

    def broadcast(self, shape: Shape) -> Expr:
        return self.at(coordinates(shape)[len(shape) - self.rank :])


def reindexed(expr: Expr, shape: Shape, index: Sequence[Index]) -> Expr:
    """An expression over the axes of `shape`, read at `index`."""
    pairs = zip(axes_of(shape), index, strict=True)
    mapping = {axis: image for axis, image in pairs if axis in expr.axes and image.as_atom() is not axis}
    return Rewriter(mapping)(expr) if mapping else expr


def loaded(view: View) -> Expr:
    dtype = view.buffer.dtype
    if 0 in view.shape or not view.buffer.plain:
        return constant(0, compute_dtype(dtype) if view.buffer.plain else torch.bool)
    return load(view.buffer, strided(coordinates(view.shape), view.strides, view.offset)).to(compute_dtype(dtype))


def rounded(expr: Expr, dtype: torch.dtype) -> Expr:
    """What a tensor of `dtype` would hold."""
    if compute_dtype(dtype) != dtype:
        expr = expr.to(torch.float32)  # as eager does, even from fp64
    return expr.to(dtype).to(compute_dtype(dtype))


def scalar(value: Scalar, dtype: torch.dtype) -> Expr:
    """A Python or symbolic number in the type that `dtype` computes in."""
    dtype = compute_dtype(dtype)
    if isinstance(value, Index):
        return position(value, torch.int64).to(dtype)
    if not isinstance(value, sympy.Basic):
        return constant(value, dtype)
    passed = torch.int64 if getattr(value, "is_integer", False) else torch.float64
    return Expr("scalar", passed, (), value).to(dtype)


def operand(value: Lazy | Scalar, dtype: torch.dtype, shape: Shape) -> Expr:
    """An argument promoted to `dtype` and broadcast to `shape`."""
    if not isinstance(value, Lazy):
        return scalar(value, dtype)
    expr = value.broadcast(shape)
    return expr if value.dtype == dtype else rounded(expr, dtype)


def count(size: Size, dtype: torch.dtype) -> Expr:
    """A size as a value."""
    return scalar(Index((), size), dtype)


def place(index: Index) -> Expr:
    """An index as a value, in 32 bits where that is known to be enough."""
    small = index.is_nonnegative() and index.is_below(2**31)
    return position(index, torch.int32 if small else torch.int64)


def with_entry(index: Sequence[Index], dim: int, entry: Index) -> list[Index]:
    return [*index[:dim], entry, *index[dim + 1 :]]
