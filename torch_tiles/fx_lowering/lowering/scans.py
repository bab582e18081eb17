"""Running sums, products and extremes."""

from __future__ import annotations

from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Folding, binary, guarded, nonnegative, where
from torch_tiles.fx_lowering.loops.folds import PLAIN_OPS, identity
from torch_tiles.fx_lowering.loops.index import axes_of, coordinates
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.loops.sizes import Shape, as_size, product
from torch_tiles.fx_lowering.lowering.assembling import within
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.reductions import kept_shape
from torch_tiles.fx_lowering.lowering.registry import aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, loaded, operand, place, reindexed, rounded, with_entry
from torch_tiles.runtime import Target
from torch_tiles.torch_internals.ops import floor_divide

_CHUNK = 4096
_FEWEST_CHUNKS = 8  # with fewer, two more launches cost more than the idle multiprocessors


def _running(kind: str, value: Expr, shape: Shape, dim: int) -> Expr:
    return Expr("scan", value.dtype, (value,), Folding(kind, (axes_of(shape)[dim],)))


def _scan_into(cx: Context, view: View, kind: str, value: Expr, dim: int) -> None:
    value = value.to(torch.int32) if value.dtype.itemsize < 4 else value
    if not view.shape or view.shape[dim] == 1:
        cx.write(view, value)
    elif _too_few_rows(cx, view.shape, dim):
        _scan_in_chunks(cx, view, kind, value, dim)
    else:
        cx.write(view, _running(kind, value, view.shape, dim))


def _too_few_rows(cx: Context, shape: Shape, dim: int) -> bool:
    target, hinted = Target.for_device(cx.device), cx.program.hinted()
    rows = hinted(product(kept_shape(shape, [dim])))
    return target.kind != "cpu" and rows < target.multiprocessors and hinted(shape[dim]) >= _FEWEST_CHUNKS * _CHUNK


def _scan_in_chunks(cx: Context, view: View, kind: str, value: Expr, dim: int) -> None:
    """Each chunk's total, a scan of those, and then each chunk from the total before it."""
    length, neutral = view.shape[dim], identity(kind, value.dtype)
    chunks = as_size(floor_divide(length + _CHUNK - 1, _CHUNK))
    shape = (*view.shape[:dim], chunks, _CHUNK, *view.shape[dim + 1 :])
    index, small = coordinates(shape), kept_shape(shape, [dim + 1])
    whole = [*index[:dim], index[dim] * _CHUNK + index[dim + 1], *index[dim + 2 :]]
    inside = within(whole[dim], length)
    value = where(inside, guarded(reindexed(value, view.shape, whole), inside), neutral)
    totals = cx.stash(_running(kind, cx.reduce(kind, value, shape, [dim + 1]), small, dim), small)
    follows = nonnegative(index[dim] - 1)
    before = where(follows, guarded(reindexed(totals, small, with_entry(index, dim, index[dim] - 1)), follows), neutral)
    cx.scatter(view, whole, binary(PLAIN_OPS[kind], before, _running(kind, value, shape, dim + 1)), shape, inside)


def _cumulative(kind: str, cx: Context, x: Lazy, dim: int) -> Lazy:
    result = cx.empty(cx.result)
    _scan_into(cx, cx.stored(result), kind, operand(x, cx.dtype, x.shape), x.dim(dim))
    return result


def _best_so_far(kind: str, cx: Context, x: Lazy, dim: int) -> list[Lazy]:
    """The place is that of the last element that equalled the best at its time, or was NaN."""
    best, places = map(cx.empty, cx.result)
    value, dim = rounded(x.expr, x.dtype), x.dim(dim)
    _scan_into(cx, cx.stored(best), kind, value, dim)
    here = place(coordinates(x.shape or (1,))[dim])
    leads = value.eq(loaded(cx.stored(best))) | value.ne(value)
    _scan_into(cx, cx.stored(places), "max", where(leads, here, 0), dim)
    return [best, places]


lowers(aten.cumsum.default)(partial(_cumulative, "sum"))
lowers(aten.cumprod.default)(partial(_cumulative, "prod"))
lowers(aten.cummax.default)(partial(_best_so_far, "max"))
lowers(aten.cummin.default)(partial(_best_so_far, "min"))
