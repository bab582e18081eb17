"""`sort` on rows that a block can hold, and `topk` on rows of any length.

An element is sorted as an integer key, then a tag that holds its place. So equal elements keep their order.

A long row is cut into groups of neighbours. Its best k elements lie in the k groups whose best are best, so for 50 of
128,256 one pass over memory finds the best of each 64, and then two short sorts, of 2,004 and of 50 x 64, do the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Folding, binary, guarded, maximum, minimum, nonnegative, where
from torch_tiles.fx_lowering.loops.folds import identity
from torch_tiles.fx_lowering.loops.index import Gathered, Index, axes_of, coordinates, strided
from torch_tiles.fx_lowering.loops.program import Nest, Store
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, loaded, place, reindexed, rounded, with_entry
from torch_tiles.fx_lowering.ops.reductions import squeezed
from torch_tiles.runtime import cdiv, next_power_of_2
from torch_tiles.torch_internals import ops as op_info

LONGEST_SORT = 4096  # 8 elements for each thread of 16 warps; the network's code grows with each thread's share
_LONGEST_ROW = 1 << 28  # a tag is an int32, with room for padding
_SMALLEST_GROUP = 4  # smaller ones would not shorten the row enough to pay for a pass
_SORTED_SHARE = 16  # groups spare a row that fits some sorting only if k is under this fraction of it
_LAUNCH_ELEMENTS = 1 << 19  # sorting this many takes about as long as the two launches that groups add
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def longest_row(size: Any) -> int:
    """A bound on a traced size. A symbolic one is guarded to stay under it, and if long, over a quarter of it."""
    if type(size) is int:
        return size
    bound = LONGEST_SORT
    while size > bound:
        bound *= 4
    return bound


def _bits(value: Expr, dtype: torch.dtype) -> Expr:
    """An element's bits as a signed integer of at least 32."""
    signed = _SIGNED[dtype.itemsize]
    return Expr("bitcast", signed, (value.to(dtype),)).to(torch.promote_types(signed, torch.int32))


def _flip_negatives(bits: Expr, dtype: torch.dtype) -> Expr:
    """Between a float's bits and an integer that is ordered as the float is."""
    return where(bits < 0, bits ^ torch.iinfo(_SIGNED[dtype.itemsize]).max, bits)


def _to_key(value: Expr, dtype: torch.dtype) -> Expr:
    """NaN is the largest, and the two zeros are equal."""
    if not dtype.is_floating_point:
        return value.to(torch.int64 if dtype.itemsize == 8 else torch.int32)
    key = where(value.eq(0), 0, _flip_negatives(_bits(value, dtype), dtype))
    return where(value.ne(value), torch.iinfo(_SIGNED[dtype.itemsize]).max, key)


def _from_key(key: Expr, tag: Expr, dtype: torch.dtype) -> Expr:
    if not dtype.is_floating_point:
        return key.to(dtype)
    key = where((tag & 1).ne(0), -1, key)  # just below zero, which is where the bits of -0.0 belong
    return Expr("bitcast", dtype, (_flip_negatives(key, dtype).to(_SIGNED[dtype.itemsize]),))


@dataclass(frozen=True)
class _Rows:
    """Rows to be sorted by key and then by tag. A tag is twice the element's place, plus one for a negative zero."""

    key: Expr
    tag: Expr
    shape: Shape
    dim: int
    key_bits: int
    longest: int  # a bound on the places

    def at(self, entry: Index, shape: Shape, index: list[Index]) -> _Rows:
        """Rows of another shape. Past the end of these they hold what sorts last."""
        inside, index = ~nonnegative(entry - self.shape[self.dim]), with_entry(index, self.dim, entry)
        key, tag = (guarded(reindexed(part, self.shape, index), inside) for part in (self.key, self.tag))
        last_key = min(2 ** (self.key_bits - 1) - 1, identity("min", key.dtype).detail)
        return replace(self, key=where(inside, key, last_key), tag=where(inside, tag, 2 * self.longest), shape=shape)

    def resized(self, *sizes: Size) -> Shape:
        return (*self.shape[: self.dim], *sizes, *self.shape[self.dim + 1 :])

    def prefix(self, k: Size) -> _Rows:
        shape = self.resized(k)
        key, tag = (reindexed(part, self.shape, coordinates(shape)) for part in (self.key, self.tag))
        return replace(self, key=key, tag=tag, shape=shape)


def _sorted(cx: Context, rows: _Rows, only_first: bool = False) -> _Rows:
    tag_bits = (2 * rows.longest + 1).bit_length()
    if rows.key_bits + tag_bits > 64:
        key, tag = _sorted_in_memory(cx, (rows.key, rows.tag), rows)
        return replace(rows, key=key, tag=tag)
    # One integer for both takes fewer comparisons, and half the shuffles if it has 32 bits.
    dtype, shift = (torch.int32, tag_bits) if rows.key_bits + tag_bits <= 32 else (torch.int64, 32)
    packed = binary("shl", rows.key.to(dtype), shift) | rows.tag.to(dtype)
    if only_first:
        packed, rows = cx.reduce("min", packed, rows.shape, [rows.dim]), replace(rows, shape=rows.resized(1))
    else:
        (packed,) = _sorted_in_memory(cx, (packed,), rows)
    key, tag = binary("shr", packed, shift), packed & (1 << tag_bits) - 1
    return replace(rows, key=key.to(torch.int32), tag=tag.to(torch.int32))


def _sorted_in_memory(cx: Context, parts: tuple[Expr, ...], rows: _Rows) -> tuple[Expr, ...]:
    if rows.shape[rows.dim] == 1:
        return parts
    along, axes = (axes_of(rows.shape)[rows.dim],), tuple(axis for axis in axes_of(rows.shape) if axis.size != 1)
    views = [cx.temporary(part.dtype, rows.shape) for part in parts]
    index = strided(coordinates(rows.shape), views[0].strides)
    values = [Expr("scan", part.dtype, parts, Folding("sort", along, number)) for number, part in enumerate(parts)]
    stores = tuple(Store(view.buffer, index, value, axes) for view, value in zip(views, values, strict=True))
    cx.program.steps.append(Nest(cx.device, axes, stores, cx.origins))
    return tuple(map(loaded, views))


def _group_size(cx: Context, rows: _Rows, k: Size, length: int) -> int | None:
    """None if the rows are better sorted whole. Otherwise the two sorts that remain get about the same length."""
    if length <= LONGEST_SORT:
        is_few = cx.program.hinted()(product(rows.shape)) < _LAUNCH_ELEMENTS
        if is_few or type(k) is not int or type(rows.shape[rows.dim]) is not int or k * _SORTED_SHARE > length:
            return None
    if type(k) is not int or k * _SMALLEST_GROUP > LONGEST_SORT:
        raise Unsupported(f"a kernel picks at most {LONGEST_SORT // _SMALLEST_GROUP}, a fixed number, from a long row")
    balanced = next_power_of_2(max(math.isqrt(length // k), _SMALLEST_GROUP))
    return min(balanced, LONGEST_SORT // next_power_of_2(k))


def _first(cx: Context, rows: _Rows, k: Size, length: int) -> _Rows:
    """The first `k` of each sorted row. `length` bounds the rows' length."""
    if k == 1 and rows.key_bits <= 32:
        return _sorted(cx, rows, only_first=True)
    if (size := _group_size(cx, rows, k, length)) is None:
        return _sorted(cx, rows).prefix(k)
    dim, count = rows.dim, cdiv(length, size)
    index = coordinates(shape := rows.resized(count, size))
    grouped = rows.at(index[dim] * size + index.pop(dim + 1), shape, index)
    best = squeezed(cx.reduce("min", grouped.key, shape, [dim + 1]), shape, [dim + 1])
    tag = place(coordinates(rows.resized(count))[dim] * 2)
    winners = _first(cx, replace(rows, key=best, tag=tag, shape=rows.resized(count), longest=count), k, count)

    index = coordinates(shape := rows.resized(k * size))
    group = binary("shr", reindexed(winners.tag, winners.shape, with_entry(index, dim, index[dim] // size)), 1)
    group = minimum(maximum(group, 0), count - 1)  # an idle lane must stay inside the tensor too
    return _sorted(cx, rows.at(Index.of(Gathered(group, count)) * size + index[dim] % size, shape, index)).prefix(k)


def _ranked(cx: Context, x: Lazy, dim: int, descending: bool, k: Size | None = None) -> list[Expr]:
    if x.rank == 0:
        return [x.expr, place(Index())]
    dim = x.dim(dim)
    if op_info.traced_size(x.meta.shape[dim]) is None:
        raise Unsupported("the length of its rows depends on data")
    length = longest_row(x.meta.shape[dim])
    if length > (limit := LONGEST_SORT if k is None else _LONGEST_ROW):
        raise Unsupported(f"its rows are longer than {limit:,}")
    if x.dtype in (torch.uint32, torch.uint64) or (x.dtype.is_floating_point and x.dtype.itemsize == 1):
        raise Unsupported(f"kernels do not sort {x.dtype}")
    value, tag = rounded(x.expr, x.dtype), place(coordinates(x.shape)[dim] * 2).to(torch.int32)
    key, key_bits = _to_key(value, x.dtype), 8 * x.dtype.itemsize + (not x.dtype.is_signed)
    if x.dtype.is_floating_point:
        tag |= (value.eq(0) & (_bits(value, x.dtype) < 0)).to(torch.int32)
    rows = _Rows(~key if descending else key, tag, x.shape, dim, key_bits, length)
    rows = _sorted(cx, rows) if k is None else _first(cx, rows, k, length)
    if k is not None:
        cx.ranked_rows.add((rows.shape, dim))
    return [_from_key(~rows.key if descending else rows.key, rows.tag, x.dtype), binary("shr", rows.tag, 1)]


@lowers(aten.sort.default, aten.sort.stable)
def _sort(cx: Context, x: Lazy, *positional: Any, dim: int = -1, descending: bool = False) -> list[Expr]:
    """It is always stable."""
    return _ranked(cx, x, *(positional or (dim, descending)))


@lowers(aten.topk.default)
def _topk(cx: Context, x: Lazy, k: Size, dim: int, largest: bool, is_sorted: bool) -> list[Expr]:
    return _ranked(cx, x, dim, largest, k)
