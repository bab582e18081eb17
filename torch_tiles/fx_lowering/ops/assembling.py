"""Ops that piece a tensor together from others, each piece under a condition on the position."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_tiles.devices import SECTOR_BYTES
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, guarded, nonnegative, where
from torch_tiles.fx_lowering.loops.index import Index, coordinates, strided
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_shape, as_size
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers, updates
from torch_tiles.fx_lowering.lowering.reinplacing import replaced_region
from torch_tiles.fx_lowering.lowering.values import Lazy, Scalar, loaded, operand, rounded, scalar, with_entry
from torch_tiles.fx_lowering.ops.views import from_start, slice_bound

_SMALL_PART = 8
_MOST_MASKED_PIECES = 8  # every element pays for every piece; past this, each piece is copied on its own
_MOST_THIN_PIECES = 32


def within(index: Index, size: Size) -> Expr:
    return nonnegative(index) & ~nonnegative(index - size)


def piece(source: Lazy, index: Sequence[Index], condition: Expr, otherwise: Expr, dtype: torch.dtype) -> Expr:
    """`source[index]` where the condition holds. Elsewhere the index may be out of range."""
    if 0 in source.shape:
        return otherwise
    value = guarded(source.at(index), condition)
    return where(condition, value if source.dtype == dtype else rounded(value, dtype), otherwise)


@lowers(aten.cat.default)
def _cat(cx: Context, tensors: Sequence[Lazy], dim: int) -> Expr | Lazy:
    tensors, dim = [x for x in tensors if 0 not in x.shape], dim % len(cx.shape)
    starts = itertools.accumulate((x.shape[dim] for x in tensors), initial=0)
    pieces = list(zip(tensors, starts, strict=False))
    # Copies of thin pieces would each write a part of every sector. They need no masks: neighbours read them all.
    step = cx.program.hinted()(as_size(cx.result.stride(dim))) * cx.dtype.itemsize
    is_thin = step < SECTOR_BYTES and all(x.shape[dim] == 1 for x in tensors)
    if len(tensors) > (_MOST_THIN_PIECES if is_thin else _MOST_MASKED_PIECES):
        result = cx.empty(cx.result)
        whole = cx.stored(result)
        for x, start in pieces:
            part = replace(whole, shape=x.shape, offset=as_size(start * whole.strides[dim]))
            cx.write(part, operand(x, cx.dtype, x.shape))
        return result
    index, joined = coordinates(cx.shape), None
    for x, start in reversed(pieces):
        local = index[dim] - start
        value = guarded(x.at(with_entry(index, dim, local)), TRUE if is_thin else within(local, x.shape[dim]))
        value = value if x.dtype == cx.dtype else rounded(value, cx.dtype)
        joined = value if joined is None else where(~nonnegative(local - x.shape[dim]), value, joined)
    assert joined is not None
    return joined


@lowers(aten.constant_pad_nd)
def _pad(cx: Context, x: Lazy, padding: Sequence[Size], fill: Scalar) -> Expr:
    index, inside = coordinates(cx.shape), TRUE
    for back, before in enumerate(padding[::2], start=1):
        index[-back] -= before
        inside &= within(index[-back], x.shape[-back])
    return piece(x, index, inside, rounded(scalar(fill, cx.dtype), cx.dtype), cx.dtype)


def _into_slice(cx: Context, base: Expr, source: Lazy, dim: int, start: Size | None, step: Size) -> Expr:
    index = coordinates(cx.shape)
    local = index[dim] - slice_bound(start, cx.shape[dim], 0)
    inside = within(local, as_size((source.shape[dim] - 1) * step + 1))
    if step != 1:
        # Shifted by whole steps, so that the remainder is taken of a number that is never negative.
        inside &= ~nonnegative((local + cx.shape[dim] * step) % step - 1)
    return piece(source, with_entry(index, dim, local // step), inside, base, cx.dtype)


def _into_row(cx: Context, base: Expr, source: Lazy, dim: int, offset: Size) -> Expr:
    index = coordinates(cx.shape)
    inside = within(index.pop(dim) - from_start(offset, cx.shape[dim]), 1)
    return piece(source, index, inside, base, cx.dtype)


def _replaced_in_memory(cx: Context, x: Lazy, source: Lazy, region: torch.Tensor | None) -> Lazy:
    """`x` with `source` written over `region`, a view of it."""
    cx.take_over(x)
    result = cx.writable(x)
    view = None if region is None else cx.view_by_strides(Lazy(x.meta, result.expr, result.view), region)
    if view is None:
        raise Unsupported("strides alone do not describe the part that it replaces")
    if source.expr is not loaded(view):  # else an update of that part has already worked in place
        cx.write(view, operand(source, cx.dtype, view.shape))
    return result


def _replaced_in_place(cx: Context, x: Lazy, source: Lazy) -> Lazy | None:
    """Worth it for an input or a small part. Otherwise a choice between the two fuses better."""
    if not cx.may_overwrite(x):
        return None
    hinted, is_input = cx.program.hinted(), cx.stored(x).buffer in cx.program.inputs
    region = replaced_region(cx.node) if is_input or hinted(source.numel) * _SMALL_PART <= hinted(x.numel) else None
    return None if region is None else _replaced_in_memory(cx, x, source, region)


@updates(aten.diagonal_scatter.default)
def _diagonal_scatter(cx: Context, x: Lazy, source: Lazy, *_: object) -> Lazy:
    return _replaced_in_memory(cx, x, source, replaced_region(cx.node))


@lowers(aten.as_strided_scatter.default)
def _strided_scatter(cx: Context, x: Lazy, source: Lazy, sizes: Shape, strides: Shape, offset: Size | None) -> Lazy:
    """The place counts in memory, so it means the same in a copy only of a tensor that is all of its memory."""
    whole = cx.stored(x)
    starts_memory = offset is None or (whole.buffer.owned and whole.offset == as_size(x.meta.storage_offset()) == 0)
    last = strided(coordinates(sizes), strides, offset or 0)
    is_dense = strided(coordinates(x.shape), whole.strides).highest() == as_size(x.numel - 1)
    if not (starts_memory and is_dense and last.is_below(x.numel) and whole.strides == as_shape(cx.result.stride())):
        raise Unsupported("its place counts from the start of memory that the graph may not own")
    result = cx.writable(x)
    part = View(cx.stored(result).buffer, tuple(sizes), tuple(strides), offset or 0)
    cx.write(part, operand(source, cx.dtype, part.shape))
    return result


@updates(aten.slice_scatter.default)
def _slice_scatter(cx: Context, x: Lazy, source: Lazy, dim: int, start: Size, end: Size, step: Size) -> Expr | Lazy:
    return _replaced_in_place(cx, x, source) or _into_slice(cx, x.expr, source, x.dim(dim), start, step)


@lowers(aten.slice_backward)
def _slice_backward(cx: Context, grad: Lazy, sizes: object, dim: int, start: Size, end: Size, step: Size) -> Expr:
    return _into_slice(cx, scalar(0, cx.dtype), grad, grad.dim(dim), start, step)


@updates(aten.select_scatter.default)
def _select_scatter(cx: Context, x: Lazy, source: Lazy, dim: int, offset: Size) -> Expr | Lazy:
    return _replaced_in_place(cx, x, source) or _into_row(cx, x.expr, source, x.dim(dim), offset)


@lowers(aten.select_backward)
def _select_backward(cx: Context, grad: Lazy, sizes: object, dim: int, offset: Size) -> Expr:
    return _into_row(cx, scalar(0, cx.dtype), grad, dim % len(cx.shape), offset)


@lowers(aten.flip)
def _flip(cx: Context, x: Lazy, dims: Sequence[int]) -> Expr:
    index = coordinates(x.shape)
    for dim in x.dims(dims) if dims else ():
        index[dim] = index[dim] * -1 + (x.shape[dim] - 1)
    return x.at(index)


@lowers(aten.repeat)
def _repeat(cx: Context, x: Lazy, repeats: Sequence[Size]) -> Expr:
    index = coordinates(cx.shape)[len(cx.shape) - x.rank :]
    return x.at([entry % size for entry, size in zip(index, x.shape, strict=True)])


@lowers(aten.tril)
def _lower_triangle(cx: Context, x: Lazy, diagonal: Size) -> Expr:
    *_, row, column = coordinates(x.shape)
    return where(nonnegative(row - column + diagonal), x.expr, 0)


@lowers(aten.triu)
def _upper_triangle(cx: Context, x: Lazy, diagonal: Size) -> Expr:
    *_, row, column = coordinates(x.shape)
    return where(nonnegative(column - row - diagonal), x.expr, 0)
