"""Gathers and scatters: ops whose addresses come from data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, binary, checked, guarded, where
from torch_tiles.fx_lowering.loops.index import Gathered, Index, coordinates
from torch_tiles.fx_lowering.loops.sizes import Shape, Size
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, Scalar, count, operand, place, scalar, with_entry

_NO_REDUCTION, _MEAN = 0, 1


def in_range(value: Expr, size: Size, wraps: bool = False) -> Expr:
    """An index after its check. A bad one becomes zero, so that no lane strays before the fault is raised."""
    value = value.to(torch.int64)
    limit = count(size, torch.int64)
    value = where(value < 0, value + limit, value) if wraps else value
    valid = (value >= 0) & (value < limit)
    return checked(where(valid, value, 0), valid, "index out of range")


def gathered(value: Expr, size: Size, wraps: bool = False) -> Index:
    return Index.of(Gathered(in_range(value, size, wraps), size))


def _element(x: Lazy, index: Sequence[Index]) -> Expr:
    """`x[index]`, checking every gathered index, even one that the value does not depend on."""
    if 0 in x.shape:
        raise Unsupported("it indexes an empty tensor")
    value = x.at(index)
    for entry, size, own in zip(index, x.shape, coordinates(x.shape), strict=True):
        if isinstance(atom := entry.as_atom(), Gathered) and (size == 1 or not own.axes <= x.expr.axes):
            value = where(atom.value >= 0, value, 0)
    return value


@lowers(aten.embedding)
def _embedding(cx: Context, table: Lazy, ids: Lazy, *_: object) -> Expr:
    *outer, column = coordinates(cx.shape)
    return _element(table, [gathered(ids.at(outer), table.shape[0]), column])


@lowers(aten.index_select.default)
def _index_select(cx: Context, x: Lazy, dim: int, ids: Lazy) -> Expr:
    if not x.rank:
        raise Unsupported("it indexes a 0-d tensor")
    index, dim = coordinates(cx.shape), x.dim(dim)
    return _element(x, with_entry(index, dim, gathered(ids.at([index[dim]][: ids.rank]), x.shape[dim])))


@lowers(aten.gather.default)
def _gather(cx: Context, x: Lazy, dim: int, ids: Lazy) -> Expr:
    if not x.rank or not ids.rank:
        raise Unsupported("it indexes a 0-d tensor")
    return _element(x, with_entry(coordinates(ids.shape), x.dim(dim), gathered(ids.expr, x.shape[dim])))


def _advanced_index(x: Lazy, indices: Sequence[Lazy | None]) -> tuple[Shape, list[Index]]:
    """The shape of `x[indices]`, and for each of its elements the coordinates in x."""
    given = {dim: ids for dim, ids in enumerate(indices) if ids is not None}
    if any(ids.dtype not in (torch.int32, torch.int64) for ids in given.values()):
        raise Unsupported("it indexes by a mask")
    rank = max(ids.rank for ids in given.values())
    columns = zip(*((1,) * (rank - ids.rank) + ids.shape for ids in given.values()), strict=True)
    joint = tuple(next((size for size in column if size != 1), 1) for column in columns)
    sliced = [size for dim, size in enumerate(x.shape) if dim not in given]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    shape = (*sliced[:first], *joint, *sliced[first:])
    index = coordinates(shape)
    picked, rest = index[first : first + rank], iter(index[:first] + index[first + rank :])
    return shape, [
        gathered(given[dim].at(picked[rank - given[dim].rank :]), size, wraps=True) if dim in given else next(rest)
        for dim, size in enumerate(x.shape)
    ]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(cx: Context, x: Lazy, indices: Sequence[Lazy | None]) -> Expr:
    return _element(x, _advanced_index(x, indices)[1])


def _check_scatter(cx: Context, x: Lazy, accumulates: bool) -> None:
    if not x.rank or 0 in x.shape:
        raise Unsupported("it indexes an empty or 0-d tensor")
    if torch.are_deterministic_algorithms_enabled():
        raise Unsupported("deterministic algorithms are on, and the order of scattered writes is not fixed")
    if accumulates and x.dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
        raise Unsupported(f"atomic sums in {x.dtype} would round or wrap differently")


def _scattered(cx: Context, x: Lazy, index: Sequence[Index], value: Expr, shape: Shape, accumulates: bool) -> Lazy:
    result = cx.writable(x)
    cx.scatter(cx.stored(result), index, value, shape, combine="add" if accumulates else None)
    return result


@lowers(aten.index_put.default, aten._unsafe_index_put)
def _index_put(cx: Context, x: Lazy, indices: Sequence[Lazy | None], values: Lazy, accumulates: bool) -> Expr | Lazy:
    masks = [ids for ids in indices if ids is not None and ids.dtype == torch.bool]
    if len(indices) == len(masks) == 1 and values.numel == 1:
        fill = values.at([Index()] * values.rank).to(x.expr.dtype)
        return where(masks[0].at(coordinates(x.shape)[: masks[0].rank]), x.expr + fill if accumulates else fill, x.expr)
    _check_scatter(cx, x, accumulates)
    shape, index = _advanced_index(x, indices)
    spread = ([Index()] * values.rank + coordinates(shape))[len(shape) :]
    return _scattered(cx, x, index, values.at(spread), shape, accumulates)


def _scatter(accumulates: bool, cx: Context, x: Lazy, dim: int, ids: Lazy, source: Lazy | Scalar) -> Expr | Lazy:
    if 0 in ids.shape:
        return x.expr
    _check_scatter(cx, x if ids.rank else ids, accumulates)
    index = coordinates(ids.shape)
    value = source.at(index[: source.rank]) if isinstance(source, Lazy) else scalar(source, x.dtype)
    return _scattered(
        cx, x, with_entry(index, x.dim(dim), gathered(ids.expr, x.shape[dim])), value, ids.shape, accumulates
    )


lowers(aten.scatter.src, aten.scatter.value)(partial(_scatter, False))
lowers(aten.scatter_add.default)(partial(_scatter, True))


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
    picked = guarded(_element(x, [*index[:dim], gathered(label, x.shape[dim]), *index[dim:]]), counted)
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
