"""Tensors during lowering: an expression for each element, and memory only once something needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, compute_dtype, constant, load, position, where
from torch_tiles.fx_lowering.loops.index import Index, axes_of, coordinates, strided
from torch_tiles.fx_lowering.loops.program import Origin, View
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_shape, as_size, product
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.ops import tree_leaves

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (*_FLOAT8S, torch.float16, torch.bfloat16, torch.float32, torch.float64)
KERNEL_DTYPES = frozenset([torch.bool, *_INTEGERS, *_FLOATS])
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (*_SYMBOLIC, int, float)
Scalar = Any  # a Python number, or a sympy expression that the host evaluates


def number(value: Any) -> Scalar:
    if isinstance(value, torch.SymInt):
        return as_size(value)
    return value.node.expr if isinstance(value, _SYMBOLIC) else value


def symbols_in(meta: Any) -> set[sympy.Symbol]:
    """The symbols in what an op returns."""
    numbers = []
    for leaf in tree_leaves(meta):
        if isinstance(leaf, torch.Tensor):
            numbers += [*leaf.shape, *(leaf.stride() if leaf.layout == torch.strided else ())]
        else:
            numbers.append(leaf)
    return {symbol for n in numbers if isinstance(n, _SYMBOLIC) for symbol in n.node.expr.free_symbols}


def steps(shape: Shape, strides: Shape) -> list[tuple[Size, Size]]:
    """A layout without the strides that never matter."""
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]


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
        for dim, size in enumerate(self.shape):
            if type(size) is not int and self.may_be_one(dim) and index[dim] != coordinates(self.shape)[dim]:
                index = with_entry(index, dim, index[dim] * sympy.Min(size - 1, 1))
        return reindexed(self.expr, self.shape, index)

    def may_be_one(self, dim: int) -> bool:
        """Tracing turns a symbol that is one into the number, but lets a size such as n // 3 broadcast as it is."""
        return op_info.traced_size(self.meta.shape[dim]) == 1

    def broadcast(self, shape: Shape) -> Expr:
        return self.at(coordinates(shape)[len(shape) - self.rank :])


def reindexed(expr: Expr, shape: Shape, index: Sequence[Index]) -> Expr:
    """An expression over the axes of `shape`, read at `index`."""
    pairs = zip(axes_of(shape), index, strict=True)
    mapping = {axis: image for axis, image in pairs if axis in expr.axes and image.as_atom() is not axis}
    return Rewriter(mapping)(expr) if mapping else expr


def respelt(expr: Expr, shape: Shape) -> Expr:
    """Over the axes of `shape`, which may be an argument's shape with its symbolic sizes written another way."""
    own, index = axes_of(shape), coordinates(shape)
    strays = [axis for axis in expr.axes.difference(own) if 0 < axis.place <= len(shape)]
    mapping = {a: index[-a.place] for a in strays if type(a.size) is not int or type(shape[-a.place]) is not int}
    return Rewriter(mapping)(expr) if mapping else expr


def loaded(view: View) -> Expr:
    dtype = view.buffer.dtype
    if 0 in view.shape or not view.buffer.plain:
        return constant(0, compute_dtype(dtype) if view.buffer.plain else torch.bool)
    return load(view.buffer, strided(coordinates(view.shape), view.strides, view.offset)).to(compute_dtype(dtype))


def rounded(expr: Expr, dtype: torch.dtype) -> Expr:
    """What a tensor of `dtype` would hold."""
    if expr.dtype == torch.bool:
        return expr.to(compute_dtype(dtype))
    return converted(expr, dtype).to(compute_dtype(dtype))


def cast(expr: Expr, source: torch.dtype, dtype: torch.dtype) -> Expr:
    """An element of a tensor of `source` as one of `dtype`. A cast to an integer first rounds as eager stored it."""
    if source == dtype:
        return expr
    return rounded(expr if dtype.is_floating_point else rounded(expr, source), dtype)


def converted(expr: Expr, dtype: torch.dtype) -> Expr:
    """A cast as eager does it."""
    if expr.dtype == dtype or (expr.op == "cast" and expr.operands[0].dtype == dtype and dtype in _FLOAT8S):
        return expr.to(dtype)
    if compute_dtype(dtype) != dtype:
        expr = expr.to(torch.float32)  # even from fp64
    elif expr.dtype.is_floating_point and dtype in (torch.int8, torch.uint8, torch.int16):
        expr = expr.to(torch.int32)  # so that -1.0 wraps to 255
    return _to_float8(expr, dtype) if dtype in _FLOAT8S else expr.to(dtype)


def _to_float8(expr: Expr, dtype: torch.dtype) -> Expr:
    """The language saturates. Eager gives infinity or NaN, or saturates, depending on the type and the version."""
    limit, code = _float8_overflow(dtype)
    if code is None:
        return expr.to(dtype)
    bits = Expr("bitcast", torch.uint8, (expr.to(dtype),))
    return Expr("bitcast", dtype, (where(abs(expr) >= limit, bits & 0x80 | code, bits),))


@cache
def _float8_overflow(dtype: torch.dtype) -> tuple[float, int | None]:
    """The least fp32 that eager does not round to a finite value, and the bits that it gets."""
    largest = torch.tensor(torch.finfo(dtype).max, dtype=torch.float32, device="cpu")
    halfway = largest + 2 ** largest.log2().floor() * torch.finfo(dtype).eps / 2
    for limit in (halfway, halfway.nextafter(2 * halfway)):
        if not limit.to(dtype).float().isfinite():
            return limit.item(), int(limit.to(dtype).view(torch.uint8))
    return torch.inf, None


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
    return cast(value.broadcast(shape), value.dtype, dtype)


def count(size: Size, dtype: torch.dtype) -> Expr:
    """A size as a value."""
    return scalar(Index((), size), dtype)


def place(index: Index) -> Expr:
    """An index as a value, in 32 bits where that is known to be enough."""
    small = index.is_nonnegative() and index.is_below(2**31)
    return position(index, torch.int32 if small else torch.int64)


def with_entry(index: Sequence[Index], dim: int, entry: Index) -> list[Index]:
    return [*index[:dim], entry, *index[dim + 1 :]]
