"""Scatters: writes to places that come from data."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, binary, constant, guarded, maximum, minimum, position, where
from torch_tiles.fx_lowering.loops.folds import identity
from torch_tiles.fx_lowering.loops.index import Gathered, Index, coordinates, strided, unflattened
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, contiguous_strides, exact_quotient, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers, updates
from torch_tiles.fx_lowering.lowering.values import (
    Lazy,
    Scalar,
    count,
    loaded,
    place,
    reindexed,
    rounded,
    scalar,
    with_entry,
)
from torch_tiles.fx_lowering.ops.indexing import advanced_index, gathered, has_elements, ranked
from torch_tiles.fx_lowering.ops.reductions import kept_shape
from torch_tiles.fx_lowering.ops.views import reshaped

_ATOMIC_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_FOLDS = {"sum": "sum", "add": "sum", "mean": "sum", "amax": "max", "amin": "min"}
# Totals for a whole 16-bit table move 10 bytes an element; those for the tokens 2, and 8 for each of a token's.
_LEAST_SPARSENESS = 2  # rows for each token
_LARGE_TABLE = 1 << 23  # elements; with fewer, that saves less than its two further launches take


@dataclass(frozen=True)
class Places:
    """Where each point of `shape` goes."""

    index: Sequence[Index]
    shape: Shape
    mask: Expr = TRUE

    def put(self, cx: Context, view: View, value: Expr, fold: str | None = None) -> None:
        cx.scatter(
            view, self.index, value, self.shape, self.mask & has_elements(view.shape), "add" if fold == "sum" else fold
        )


def _begin(cx: Context, x: Lazy) -> Lazy:
    """Comes before any operand's expression is taken, since those that read `x` are computed here."""
    if 0 in x.shape:
        raise Unsupported("it indexes an empty tensor")
    cx.take_over(x)
    return ranked(x)


def _check_order(value: Expr, fold: str | None) -> None:
    order_matters = value.dtype.is_floating_point if fold == "sum" else fold is None and bool(value.axes)
    if order_matters and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("deterministic algorithms are on, and the order of scattered writes is not fixed")


def summed_into_zeros(cx: Context, meta: torch.Tensor, places: Places, value: Expr) -> Expr | Lazy:
    """A float tensor like `meta`, such as a gather's gradient."""
    _check_order(value, "sum")
    totals = cx.scratch_like(meta, value.dtype)
    cx.write(totals, value.lift(0))
    places.put(cx, totals, value, "sum")
    return cx.in_memory(meta, totals) if meta.dtype == value.dtype else loaded(totals)


def _scattered(
    cx: Context, x: Lazy, places: Places, value: Expr, reduction: str | None, include_self: bool = True
) -> Expr | Lazy:
    if reduction is not None and reduction not in _FOLDS:
        raise Unsupported("there is no atomic product")
    fold = _FOLDS[reduction] if reduction else None
    _check_order(value, fold)
    if fold is None or (reduction in ("sum", "add") and include_self and x.dtype in _ATOMIC_DTYPES):
        result = cx.writable(x)
        places.put(cx, cx.stored(result), value, fold)
        return result
    # Narrow types accumulate in 32 bits, and are rounded or wrapped once.
    start, value = _for_atomics(x.expr, fold), _for_atomics(value, fold)
    totals = cx.scratch_like(cx.result, start.dtype)
    cx.write(totals, start)
    if not include_self:
        places.put(cx, totals, identity(fold, start.dtype))
    places.put(cx, totals, value, fold)
    total = loaded(totals)
    if fold != "sum" and x.dtype.is_floating_point:
        return Expr("bitcast", x.expr.dtype, (_with_ordered_bits(total),))
    if reduction != "mean":
        return total
    hits = maximum(_hits(cx, cx.scratch_like(cx.result, torch.int32), places, include_self), 1).to(total.dtype)
    if total.dtype.is_floating_point:
        return binary("divide", total, hits)
    total = total.to(x.dtype).to(total.dtype)
    return binary("quotient", where(total < 0, total - (hits - 1), total), hits)


def _hits(cx: Context, view: View, places: Places, start: int = 0) -> Expr:
    cx.write(view, constant(start, torch.int32))
    places.put(cx, view, constant(1, torch.int32), "sum")
    return loaded(view)


def _for_atomics(value: Expr, fold: str) -> Expr:
    """Floats are compared as integers of the same order, in which a NaN beats everything."""
    if not value.dtype.is_floating_point:
        return value.to(torch.int32) if value.dtype.itemsize < 4 else value
    if fold == "sum":
        return value
    bits = Expr("bitcast", torch.int32 if value.dtype == torch.float32 else torch.int64, (value,))
    return where(value.ne(value), ~identity(fold, bits.dtype), _with_ordered_bits(bits))


def _with_ordered_bits(bits: Expr) -> Expr:
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _source(source: Lazy | Scalar, index: Sequence[Index], dtype: torch.dtype) -> Expr:
    if not isinstance(source, Lazy):
        return rounded(scalar(source, dtype), dtype)
    value = source.at(index[: source.rank] or [Index()] * source.rank)
    return value if source.dtype == dtype else rounded(value, dtype)


def _put_where(x: Lazy, dim: int, mask: Lazy, values: Lazy, accumulates: bool) -> Expr:
    """`x[:, mask] = values`, if every chosen place gets the same values."""
    index, after = coordinates(x.shape), x.rank - dim - mask.rank
    if values.rank > after and values.shape[-after - 1] != 1:
        raise Unsupported("it indexes by a mask")
    spread = [*[Index()] * values.rank, *index[:dim], Index(), *index[dim + mask.rank :]]
    fill = _source(values, spread[len(spread) - values.rank :], x.dtype)
    return where(mask.at(index[dim : dim + mask.rank]), x.expr + fill if accumulates else fill, x.expr)


def _block_totals(cx: Context, x: Lazy, indices: Sequence[Lazy | None], values: Lazy) -> Expr | None:
    """What each element receives, if that is a whole block of `values`, as in the gradient of nearest upsampling."""
    if values.rank != x.rank or values.dtype != x.dtype or 0 in (*x.shape, *values.shape):
        return None
    shape, index = advanced_index(x, indices, simplified=True)
    block = tuple(map(exact_quotient, values.shape, x.shape))
    if shape != values.shape or None in block or index != list(map(operator.floordiv, coordinates(shape), block)):
        return None
    loop = (*block, *x.shape)
    steps, own = coordinates(loop)[: x.rank], coordinates(loop)[x.rank :]
    member = [place * size + step for place, size, step in zip(own, block, steps, strict=True)]
    return cx.reduce("sum", values.at(member), loop, range(x.rank), window=True)


@updates(aten.index_put.default, aten._unsafe_index_put)
def _index_put(cx: Context, x: Lazy, indices: Sequence[Lazy | None], values: Lazy, accumulates: bool) -> Expr | Lazy:
    given = [(dim, ids) for dim, ids in enumerate(indices) if ids is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        return _put_where(x, *given[0], values, accumulates)
    if accumulates and (totals := _block_totals(cx, x, indices, values)) is not None:
        return x.expr + totals
    _begin(cx, x)
    shape, index = advanced_index(x, indices, trusted=cx.node.target is not aten.index_put.default)
    spread = ([Index()] * values.rank + coordinates(shape))[len(shape) :]
    return _scattered(cx, x, Places(index, shape), _source(values, spread, x.dtype), "sum" if accumulates else None)


def _one_hot_update(x: Lazy, dim: int, ids: Lazy, source: Lazy | Scalar, adds: bool) -> Expr:
    """No element is hit twice, so each can look for itself. The gradient of picking labels then fuses."""
    index = coordinates(x.shape)
    first = with_entry(index, dim, Index())
    chosen = position(gathered(ids.at(first), x.shape[dim]), torch.int64).eq(position(index[dim], torch.int64))
    value = _source(source, first, x.dtype)
    return where(chosen, (x.expr | value if x.dtype == torch.bool else x.expr + value) if adds else value, x.expr)


@updates(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def _scatter(
    cx: Context,
    x: Lazy,
    dim: int,
    ids: Lazy,
    source: Lazy | Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> Expr | Lazy:
    if 0 in ids.shape:
        return x.expr
    one_of_each_row = x.rank and 0 not in x.shape and ids.shape == kept_shape(x.shape, x.dims(dim))
    if one_of_each_row and reduce in (None, "sum", "add") and include_self and not cx.may_overwrite(x):
        return _one_hot_update(x, x.dim(dim), ids, source, adds=reduce is not None)
    size, ids = _begin(cx, x).shape[dim], ranked(ids)
    index = coordinates(ids.shape)
    places = Places(with_entry(index, x.dim(dim), gathered(ids.expr, size)), ids.shape)
    return _scattered(cx, x, places, _source(source, index, x.dtype), reduce, include_self)


updates(aten.scatter_add.default)(lambda cx, x, dim, ids, source: _scatter(cx, x, dim, ids, source, "sum"))


def _whole_slices(cx: Context, x: Lazy, dim: int, ids: Lazy, wraps: bool = False) -> Places:
    x, ids = _begin(cx, x), ranked(ids)
    dim = x.dim(dim)
    shape = (*x.shape[:dim], ids.shape[0], *x.shape[dim + 1 :])
    index = coordinates(shape)
    return Places(with_entry(index, dim, gathered(ids.at([index[dim]]), x.shape[dim], wraps)), shape)


@updates(aten.index_copy.default, aten.index_reduce.default)
def _index_reduce(
    cx: Context, x: Lazy, dim: int, ids: Lazy, source: Lazy, reduce: str | None = None, include_self: bool = True
) -> Expr | Lazy:
    places = _whole_slices(cx, x, dim, ids)
    return _scattered(cx, x, places, _source(source, coordinates(places.shape), x.dtype), reduce, include_self)


@updates(aten.index_add.default)
def _index_add(cx: Context, x: Lazy, dim: int, ids: Lazy, source: Lazy, alpha: Scalar) -> Expr | Lazy:
    places = _whole_slices(cx, x, dim, ids)
    value = _source(source, coordinates(places.shape), x.dtype) * scalar(alpha, x.dtype)
    return _scattered(cx, x, places, value, "sum")


@updates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(cx: Context, x: Lazy, dim: int, ids: Lazy, fill: Lazy | Scalar) -> Expr | Lazy:
    places = _whole_slices(cx, x, dim, ids, wraps=True)
    return _scattered(cx, x, places, _source(fill, (), x.dtype), None)


@updates(aten.put.default)
def _put(cx: Context, x: Lazy, ids: Lazy, source: Lazy, accumulates: bool) -> Expr | Lazy:
    if 0 in ids.shape:
        return x.expr
    shape = _begin(cx, x).shape
    flat = gathered(ids.expr, x.numel, wraps=True)
    index = unflattened(flat, shape) if x.numel != 1 else [flat] * len(shape)
    value = source.at(reshaped(coordinates(ids.shape), ids.shape, source.shape))
    return _scattered(cx, x, Places(index, ids.shape), value, "sum" if accumulates else None)


@lowers(aten.embedding_dense_backward.default)
def _embedding_backward(cx: Context, grad: Lazy, ids: Lazy, rows: Size, padding: Size, by_count: bool) -> Expr | Lazy:
    *outer, column = coordinates(grad.shape)
    label = ids.at(outer).to(torch.int64)
    counted = TRUE if padding == -1 else label.ne(scalar(padding, torch.int64))
    row, gain = gathered(label, rows), grad.expr
    if by_count:
        hits = _hits(cx, cx.temporary(torch.int32, (rows,)), Places([gathered(ids.expr, rows)], ids.shape))
        gain = binary("divide", gain, reindexed(hits, (rows,), [row]).to(gain.dtype))
    places, hinted = Places([row, column], grad.shape, counted), cx.program.hinted()
    is_sparse = hinted(product(cx.shape)) >= max(_LARGE_TABLE, _LEAST_SPARSENESS * hinted(grad.numel))
    if is_sparse and gain.dtype != cx.dtype and 0 not in grad.shape:
        return _summed_into_few_rows(cx, places, guarded(gain, counted))
    return summed_into_zeros(cx, cx.result, places, guarded(gain, counted))


def _summed_into_few_rows(cx: Context, places: Places, value: Expr) -> Expr:
    """Only the rows that are hit get wide totals: each those of the last token that names it."""
    _check_order(value, "sum")
    (row, column), (*outer, width), rows = places.index, places.shape, cx.shape[0]
    tokens, token = product(outer), strided(coordinates(places.shape)[:-1], contiguous_strides(outer))
    owners, totals = cx.temporary(torch.int64, (rows,)), cx.temporary(value.dtype, (tokens, width))
    cx.write(owners, constant(-1, torch.int64))
    cx.write(totals, value.lift(0))
    Places([row], (*outer, 1), places.mask).put(cx, owners, position(token, torch.int64), "max")

    def owner_of(index: Index, mask: Expr) -> Expr:
        return guarded(reindexed(loaded(owners), (rows,), [index]), mask)

    shared = Index.of(Gathered(owner_of(row, places.mask), tokens))
    replace(places, index=[shared, column]).put(cx, totals, value, "sum")
    own_row, own_column = coordinates(cx.shape)
    owner = owner_of(own_row, TRUE)
    total = reindexed(loaded(totals), totals.shape, [Index.of(Gathered(maximum(owner, 0), tokens)), own_column])
    return where(owner >= 0, guarded(total, owner >= 0), 0)


def places_in_planes(winners: Lazy, sizes: Shape) -> Places:
    """Where max pooling's indices point. Each counts within the last dimensions, which have these sizes."""
    flat = gathered(winners.expr, product(sizes))
    in_plane = unflattened(flat, sizes) if product(sizes) != 1 else [flat] * len(sizes)
    return Places([*coordinates(winners.shape)[: -len(sizes)], *in_plane], winners.shape)


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(cx: Context, x: Lazy, winners: Lazy, sizes: Shape, *_: object) -> Lazy:
    """PyTorch's decomposition would write wherever a bad index points."""
    if 0 in x.shape:
        raise Unsupported("it indexes an empty tensor")
    _check_order(x.expr, None)
    result = cx.empty(cx.result)
    cx.write(cx.stored(result), x.expr.lift(0))
    places_in_planes(winners, sizes).put(cx, cx.stored(result), x.expr)
    return result


@lowers(aten.histc.default)
def _histogram(cx: Context, x: Lazy, bins: Size, low: Scalar, high: Scalar) -> Expr:
    if not all(isinstance(number, int | float) for number in (bins, low, high)) or not 0 < high - low < math.inf:
        raise Unsupported("its range comes from data")
    if x.dtype.is_floating_point and x.dtype.itemsize < 4:
        raise Unsupported("eager finds the bins of 16-bit floats differently on each device")
    value = x.expr if x.dtype.is_floating_point else x.expr.to(torch.int64)
    inside = (value >= low) & (value <= high)
    scaled = binary("divide" if x.dtype.is_floating_point else "quotient", (value - low) * bins, value.lift(high - low))
    found = minimum(where(inside, scaled, 0).to(torch.int64), bins - 1)
    return _hits(cx, cx.temporary(torch.int32, cx.shape), Places([Index.of(Gathered(found, bins))], x.shape, inside))


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def _replication_pad_backward(cx: Context, grad: Lazy, x: Lazy, padding: Sequence[Size]) -> Expr | Lazy:
    index = coordinates(grad.shape)
    for back, before in enumerate(padding[::2], start=1):
        shifted = place(index[-back]).to(torch.int64) - scalar(before, torch.int64)
        nearest = minimum(maximum(shifted, 0), count(x.shape[-back] - 1, torch.int64))
        index[-back] = Index.of(Gathered(nearest, x.shape[-back]))
    return summed_into_zeros(cx, cx.result, Places(index, grad.shape), grad.expr)
