"""Gathers: reads from places that come from data."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch

from torch_tiles.fx_lowering.loops.expr import (
    TRUE,
    Expr,
    binary,
    checked,
    constant,
    guarded,
    minimum,
    nonnegative,
    where,
)
from torch_tiles.fx_lowering.loops.index import Gathered, Index, coordinates, unflattened
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_size
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import (
    Lazy,
    Scalar,
    count,
    operand,
    place,
    reindexed,
    rounded,
    scalar,
    with_entry,
)
from torch_tiles.fx_lowering.ops.counters import as_index
from torch_tiles.fx_lowering.ops.pointwise import common_dtype

_NO_REDUCTION, _MEAN = 0, 1


def gathered(value: Expr, size: Size, wraps: bool = False, trusted: bool = False) -> Index:
    """An index from data. A bad one becomes zero, so that no lane strays before the fault is raised."""
    value, limit = value.to(torch.int64), count(size, torch.int64)
    value = where(value < 0, value + limit, value) if wraps else value
    if trusted:  # upsampling finds its indices in fp32, which can round one past the end of a long row
        return Index.of(Gathered(minimum(value, count(as_size(size - 1), torch.int64)), size))
    valid = (value >= 0) & (value < limit)
    return Index.of(Gathered(checked(where(valid, value, 0), valid, "index out of range"), size))


def ranked(x: Lazy) -> Lazy:
    """Indexing takes a 0-d tensor for a vector of one element."""
    return x if x.rank else Lazy(x.meta.unsqueeze(0), x.expr)


def _checking(index: Index, value: Expr) -> Expr:
    """The same value, made to depend on a gathered index, so that the index is checked."""
    atom = index.as_atom()
    if not isinstance(atom, Gathered):
        return value
    return where(atom.value >= 0, value, int(value is value.lift(0)))  # equal branches would fold away


def has_elements(shape: Shape) -> Expr:
    """In a tensor that turns out to be empty, not even the zero that stands for a bad index is a place."""
    if 0 in shape:
        raise Unsupported("it indexes an empty tensor")
    return reduce(operator.and_, (nonnegative(Index((), size - 1)) for size in shape if _may_be_zero(size)), TRUE)


def _may_be_zero(size: Size) -> bool:
    return type(size) is not int and not all(symbol.is_positive for symbol in size.free_symbols)


def _read(x: Lazy, index: Sequence[Index]) -> Expr:
    return reindexed(guarded(x.expr, has_elements(x.shape)), x.shape, index)


def element(x: Lazy, index: Sequence[Index]) -> Expr:
    """`x[index]`, checking every gathered index, even one that the value does not depend on."""
    value = _read(x, index)
    for entry, size, own in zip(index, x.shape, coordinates(x.shape), strict=True):
        if size == 1 or not own.axes <= x.expr.axes:
            value = _checking(entry, value)
    return value


@lowers(aten.embedding)
def _embedding(cx: Context, table: Lazy, ids: Lazy, *_: object) -> Expr:
    *outer, column = coordinates(cx.shape)
    return element(table, [gathered(ids.at(outer), table.shape[0]), column])


@lowers(aten.index_select.default)
def _index_select(cx: Context, x: Lazy, dim: int, ids: Lazy) -> Expr:
    x, index, dim = ranked(x), coordinates(cx.shape or (1,)), x.dim(dim)
    return element(x, with_entry(index, dim, gathered(ids.at([index[dim]][: ids.rank]), x.shape[dim])))


@lowers(aten.gather.default)
def _gather(cx: Context, x: Lazy, dim: int, ids: Lazy) -> Expr:
    x, ids = ranked(x), ranked(ids)
    return element(x, with_entry(coordinates(ids.shape), x.dim(dim), gathered(ids.expr, x.shape[dim])))


def advanced_index(
    x: Lazy, indices: Sequence[Lazy | None], trusted: bool = False, simplified: bool = False
) -> tuple[Shape, list[Index]]:
    """The shape of `x[indices]`, and for each of its elements the coordinates in x. Trusted indices are not checked.

    Simplified coordinates are not for stores, which fusion takes to hit each place once unless they gather.
    """
    given = {dim: ids for dim, ids in enumerate(indices) if ids is not None}
    if any(ids.dtype not in (torch.int32, torch.int64) for ids in given.values()):
        raise Unsupported("it indexes by a mask")
    rank = max(ids.rank for ids in given.values())
    joint = [1] * rank
    for ids in given.values():
        for dim in range(-ids.rank, 0):
            if joint[dim] == 1 or not ids.may_be_one(dim):
                joint[dim] = ids.shape[dim]
    sliced = [size for dim, size in enumerate(x.shape) if dim not in given]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    shape = (*sliced[:first], *joint, *sliced[first:])
    index = coordinates(shape)
    picked, rest = index[first : first + rank], iter(index[:first] + index[first + rank :])

    def along(ids: Lazy, size: Size) -> Index:
        value = ids.at(picked[rank - ids.rank :])
        known = as_index(value) if simplified else None
        return (
            known if known and known.is_nonnegative() and known.is_below(size) else gathered(value, size, True, trusted)
        )

    return shape, [along(given[dim], size) if dim in given else next(rest) for dim, size in enumerate(x.shape)]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(cx: Context, x: Lazy, indices: Sequence[Lazy | None]) -> Expr:
    return element(x, advanced_index(x, indices, trusted=cx.node.target is not aten.index.Tensor, simplified=True)[1])


@lowers(aten.take.default)
def _take(cx: Context, x: Lazy, ids: Lazy) -> Expr:
    x, flat = ranked(x), gathered(ids.expr, x.numel, wraps=True)
    return _checking(flat, _read(x, unflattened(flat, x.shape) if 0 not in x.shape else ()))


def _sorted_place(cx: Context, row: Lazy, value: Lazy | Scalar, right: bool, sorter: Lazy | None = None) -> Expr:
    """A binary search along the last dimension, written out."""
    if type(length := row.shape[-1]) is not int:
        raise Unsupported("the length that it searches is known only at run time")
    dtype, outer = common_dtype(row, value), coordinates(cx.shape)[: row.rank - 1]
    wanted = rounded(operand(value, dtype, cx.shape), dtype)
    low, high = (constant(bound, torch.int32 if length < 2**30 else torch.int64) for bound in (0, length))
    for _ in range(length.bit_length()):
        middle, searching = binary("shr", low + high, 1), low < high
        probe = Index.of(Gathered(minimum(middle, length - 1), length))
        probe = gathered(cx.cheap(sorter).at([*outer, probe]), length) if sorter else probe
        found = rounded(cx.cheap(row).at([*outer, probe]), dtype)
        beyond = found > wanted if right else found >= wanted
        low, high = where(searching & ~beyond, middle + 1, low), where(searching & beyond, middle, high)
    return low


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search_sorted(
    cx: Context, row: Lazy, value: Lazy | Scalar, right: bool, side: str | None, sorter: Lazy | None
) -> Expr:
    return _sorted_place(cx, row, value, right or side == "right", sorter)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(cx: Context, value: Lazy | Scalar, boundaries: Lazy, right: bool) -> Expr:
    return _sorted_place(cx, boundaries, value, right)


def _class_weight(weight: Lazy | None, label: Expr, counted: Expr, classes: Size, dtype: torch.dtype) -> Expr:
    gain = scalar(1, dtype) if weight is None else guarded(weight.at([gathered(label, classes)]), counted)
    return where(counted, gain, 0)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(cx: Context, x: Lazy, target: Lazy, weight: Lazy | None, reduction: int, ignored: Size) -> list[Expr]:
    if 0 in x.shape or target.rank != x.rank - 1:
        raise Unsupported("its batch is empty or its target has an extra dimension")
    dim, index, label = min(x.rank - 1, 1), coordinates(target.shape), target.expr.to(torch.int64)
    counted = label.ne(scalar(ignored, torch.int64))
    gain = _class_weight(weight, label, counted, x.shape[dim], x.dtype)
    picked = guarded(element(x, [*index[:dim], gathered(label, x.shape[dim]), *index[dim:]]), counted)
    loss = where(counted, -picked * gain, 0)
    if reduction == _NO_REDUCTION and target.rank:
        return [loss, scalar(0, x.dtype)]
    total, total_weight = (cx.reduce("sum", term, target.shape, range(target.rank)) for term in (loss, gain))
    return [binary("divide", total, total_weight) if reduction == _MEAN else total, total_weight]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    cx: Context, grad: Lazy, x: Lazy, target: Lazy, weight: Lazy | None, reduction: int, ignored: Size, total: Lazy
) -> Expr:
    if target.rank != x.rank - 1:
        raise Unsupported("its target has an extra dimension")
    dim, index = min(x.rank - 1, 1), coordinates(x.shape)
    here = place(index.pop(dim))
    label = target.at(index).to(torch.int64)
    counted = label.ne(scalar(ignored, torch.int64))
    gain = grad.at(index[: grad.rank]) * _class_weight(weight, label, counted, x.shape[dim], x.dtype)
    if reduction == _MEAN:
        gain = binary("divide", gain, operand(total, x.dtype, ()))
    # The forward pass has checked the labels, so they fit in the type of a position.
    return where(here.eq(label.to(here.dtype)), where(counted, -gain, 0), 0)
