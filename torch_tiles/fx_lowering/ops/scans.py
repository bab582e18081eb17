"""Running sums, products and extremes."""

from __future__ import annotations

from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Folding, where
from torch_tiles.fx_lowering.loops.index import axes_of, coordinates
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, loaded, operand, place, rounded


def _scan_into(cx: Context, view: View, kind: str, value: Expr, dim: int) -> None:
    value = value.to(torch.int32) if value.dtype.itemsize < 4 else value
    if view.shape and view.shape[dim] != 1:
        value = Expr("scan", value.dtype, (value,), Folding(kind, (axes_of(view.shape)[dim],)))
    cx.write(view, value)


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
lowers(aten.logcumsumexp.default)(partial(_cumulative, "log_sum"))
lowers(aten.cummax.default)(partial(_best_so_far, "max"))
lowers(aten.cummin.default)(partial(_best_so_far, "min"))
