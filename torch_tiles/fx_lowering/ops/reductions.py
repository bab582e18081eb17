"""Reductions and scans."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Folding, maximum, where
from torch_tiles.fx_lowering.loops.folds import mean_of
from torch_tiles.fx_lowering.loops.index import Index, axes_of, coordinates, strided
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.loops.sizes import Shape, contiguous_strides, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers, prims
from torch_tiles.fx_lowering.lowering.values import (
    Lazy,
    Scalar,
    count,
    loaded,
    operand,
    place,
    reindexed,
    rounded,
    scalar,
)
from torch_tiles.fx_lowering.ops.pointwise import power, sqrt
from torch_tiles.torch_internals import ops as op_info

Dims = int | Sequence[int] | None


def kept_shape(shape: Shape, dims: Sequence[int]) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


def squeezed(expr: Expr, shape: Shape, dims: Sequence[int], keepdim: bool = False) -> Expr:
    """The result of reducing `dims` of `shape`, over the axes of a tensor that lacks them."""
    if keepdim:
        return expr
    remaining = iter(coordinates([size for dim, size in enumerate(shape) if dim not in dims]))
    return reindexed(expr, shape, [Index() if dim in dims else next(remaining) for dim in range(len(shape))])


def average(total: Expr, shape: Shape, dims: Sequence[int]) -> Expr:
    return mean_of(total, count(product(shape[dim] for dim in dims), total.dtype))


def _need_candidates(cx: Context, x: Lazy, dims: Dims) -> None:
    """Tracing checks that there is something to choose from, but not for `max` and `min` if data decides."""
    is_checked = cx.node.target not in (aten.max.default, aten.max.dim, aten.min.default, aten.min.dim)
    if not is_checked and any(op_info.traced_size(x.meta.shape[dim]) is None for dim in x.dims(dims)):
        raise Unsupported("its input may be empty, which PyTorch refuses")


def _plain(kind: str, cx: Context, x: Lazy, dims: Dims = None, keepdim: bool = False) -> Expr:
    value = operand(x, cx.dtype, x.shape)
    if kind in ("max", "min"):
        _need_candidates(cx, x, dims)
        value = rounded(value, x.dtype)  # the gradient finds the winner by comparing with it
    return squeezed(cx.reduce(kind, value, x.shape, x.dims(dims)), x.shape, x.dims(dims), keepdim)


lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)(partial(_plain, "sum"))
lowers(aten.prod.default, aten.prod.dim_int)(partial(_plain, "prod"))
lowers(aten.amax, aten.max.default)(partial(_plain, "max"))
lowers(aten.amin, aten.min.default)(partial(_plain, "min"))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(cx: Context, x: Lazy, dims: Dims = None, keepdim: bool = False) -> Expr:
    return average(_plain("sum", cx, x, dims, keepdim), x.shape, x.dims(dims))


def _truth(kind: str, cx: Context, x: Lazy, dims: Dims = None, keepdim: bool = False) -> Expr:
    reduced = [] if dims in ([], ()) else x.dims(dims)
    found = cx.reduce(kind, operand(x, torch.bool, x.shape).to(torch.int32), x.shape, reduced) > 0
    return squeezed(found, x.shape, reduced, keepdim)


lowers(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, "max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, "min"))


def _best_and_place(kind: str, cx: Context, x: Lazy, dim: int | None, keepdim: bool) -> list[Expr]:
    _need_candidates(cx, x, dim)
    dims, index = x.dims(dim), coordinates(x.shape)
    here = place(strided([index[d] for d in dims], contiguous_strides([x.shape[d] for d in dims])))
    value = rounded(x.expr, x.dtype)
    value = value.to(torch.int32) if value.dtype.itemsize < 4 else value
    return [squeezed(part, x.shape, dims, keepdim) for part in cx.fold(kind, (value, here), x.shape, dims)]


lowers(aten.max.dim)(partial(_best_and_place, "argmax"))
lowers(aten.min.dim)(partial(_best_and_place, "argmin"))
lowers(aten.argmax)(lambda cx, x, dim, keepdim: _best_and_place("argmax", cx, x, dim, keepdim)[1])
lowers(aten.argmin)(lambda cx, x, dim, keepdim: _best_and_place("argmin", cx, x, dim, keepdim)[1])


def variance_and_mean(cx: Context, x: Expr, shape: Shape, dims: Sequence[int], correction: Scalar = 0) -> list[Expr]:
    _, mean, squares = cx.fold("moments", (x,), shape, dims)
    samples = count(product(shape[dim] for dim in dims), x.dtype)
    freedom = samples if correction == 0 else maximum(samples - scalar(correction, x.dtype), 0)
    return [mean_of(squares, freedom), mean if 0 not in shape else x.lift(torch.nan)]


@lowers(aten.var_mean.correction)
def _var_mean(cx: Context, x: Lazy, dims: Dims, correction: Scalar, keepdim: bool) -> list[Expr]:
    moments = variance_and_mean(cx, x.expr, x.shape, x.dims(dims), 1 if correction is None else correction)
    return [squeezed(moment, x.shape, x.dims(dims), keepdim) for moment in moments]


@lowers(aten.var.correction)
def _var(cx: Context, x: Lazy, dims: Dims, correction: Scalar, keepdim: bool) -> Expr:
    return _var_mean(cx, x, dims, correction, keepdim)[0]


@lowers(aten.std.correction)
def _std(cx: Context, x: Lazy, dims: Dims, correction: Scalar, keepdim: bool) -> Expr:
    return sqrt(_var(cx, x, dims, correction, keepdim))


@lowers(aten.linalg_vector_norm.default)
def _vector_norm(cx: Context, x: Lazy, order: Scalar, dims: Dims, keepdim: bool) -> Expr:
    if not isinstance(order, int | float):
        raise Unsupported("its order is known only at run time")
    size, reduced = abs(operand(x, cx.dtype, x.shape)), x.dims(dims)
    if math.isinf(order):
        norm = cx.reduce("max" if order > 0 else "min", rounded(size, cx.dtype), x.shape, reduced)
    elif order == 0:
        norm = cx.reduce("sum", rounded(size, cx.dtype).ne(0).to(size.dtype), x.shape, reduced)
    elif all(x.shape[dim] == 1 for dim in reduced):
        norm = size
    else:
        norm = power(cx.reduce("sum", power(size, size.lift(order)), x.shape, reduced), size.lift(1 / order))
    return squeezed(norm, x.shape, reduced, keepdim)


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
