"""Views of values that are not in memory, as index maps. A view of a stored value just takes eager's strides."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy

from torch_tiles.fx_lowering.loops.index import Index, coordinates, strided, unflattened
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_shape, as_size, contiguous_strides, known_nonnegative
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import aten, views
from torch_tiles.fx_lowering.lowering.values import Lazy, with_entry

Position = list[Index]


def reshaped(index: Sequence[Index], shape: Shape, source_shape: Shape) -> Position:
    """The coordinates in `source_shape` of the element at `index` of `shape`."""
    if [size for size in shape if size != 1] == [size for size in source_shape if size != 1]:
        remaining = iter([entry for entry, size in zip(index, shape, strict=True) if size != 1])
        return [Index() if size == 1 else next(remaining) for size in source_shape]
    return unflattened(strided(index, contiguous_strides(shape)), source_shape)


def from_start(offset: Size, size: Size) -> Size:
    """A position that may count from the end."""
    if known_nonnegative(offset):
        return offset
    if known_nonnegative(-1 - offset):
        return as_size(offset + size)
    return as_size(offset + size * sympy.Min(sympy.Max(-offset, 0), 1))


def slice_bound(bound: Size | None, size: Size, default: Size) -> Size:
    if bound is None:
        return default
    if type(bound) is int and bound >= 2**62:
        return size
    bound = from_start(bound, size)
    bound = bound if known_nonnegative(bound) else sympy.Max(bound, 0)
    return as_size(bound if known_nonnegative(size - bound) else sympy.Min(bound, size))


@views(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.alias, aten.detach)
@views(aten.squeeze, aten.unsqueeze, aten.lift_fresh)
def _reshape(cx: Context, x: Lazy, *_: Any) -> Position:
    return reshaped(coordinates(cx.shape), cx.shape, x.shape)


@views(aten.expand)
def _expand(cx: Context, x: Lazy, *_: Any) -> Position:
    return coordinates(cx.shape)[len(cx.shape) - x.rank :]


@views(aten.permute)
def _permute(cx: Context, x: Lazy, order: Sequence[int]) -> Position:
    index = dict(zip(map(x.dim, order), coordinates(cx.shape), strict=True))
    return [index[dim] for dim in range(x.rank)]


@views(aten.transpose.int, aten.t)
def _transpose(cx: Context, x: Lazy, first: int = 0, second: int = -1) -> Position:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return _permute(cx, x, [swap.get(dim, dim) for dim in range(x.rank)])


@views(aten.slice.Tensor)
def _slice(cx: Context, x: Lazy, dim: int, start: Size | None, end: Size | None, step: Size) -> Position:
    index, dim = coordinates(cx.shape), x.dim(dim)
    return with_entry(index, dim, index[dim] * step + slice_bound(start, x.shape[dim], 0))


def _inserted(shape: Shape, dim: int, offset: Size) -> Position:
    index = coordinates(shape)
    return [*index[:dim], Index((), offset), *index[dim:]]


@views(aten.select.int)
def _select(cx: Context, x: Lazy, dim: int, offset: Size) -> Position:
    return _inserted(cx.shape, x.dim(dim), from_start(offset, x.shape[dim]))


@views(aten.unbind.int)
def _unbind(cx: Context, x: Lazy, dim: int) -> list[Position]:
    return [_inserted(as_shape(part.shape), x.dim(dim), offset) for offset, part in enumerate(cx.result)]


@views(aten.split.Tensor, aten.split_with_sizes)
def _split(cx: Context, x: Lazy, sizes: Any, dim: int) -> list[Position]:
    dim, shapes = x.dim(dim), [as_shape(part.shape) for part in cx.result]
    starts = itertools.accumulate((shape[dim] for shape in shapes), initial=0)
    indices = map(coordinates, shapes)
    return [with_entry(index, dim, index[dim] + start) for index, start in zip(indices, starts, strict=False)]
