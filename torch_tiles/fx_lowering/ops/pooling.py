"""Pooling. A window is a few more axes to reduce over, and a gradient gathers from the windows over its element."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, binary, guarded, maximum, nonnegative, position, where
from torch_tiles.fx_lowering.loops.folds import identity
from torch_tiles.fx_lowering.loops.index import Index, coordinates, strided
from torch_tiles.fx_lowering.loops.sizes import (
    Shape,
    Size,
    as_shape,
    as_size,
    contiguous_strides,
    exact_quotient,
    product,
)
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, count, rounded, scalar
from torch_tiles.fx_lowering.ops.assembling import within
from torch_tiles.fx_lowering.ops.indexing import gathered
from torch_tiles.fx_lowering.ops.reductions import squeezed
from torch_tiles.fx_lowering.ops.scattering import places_in_planes, summed_into_zeros


@dataclass(frozen=True)
class Sliding:
    """`outputs` windows along a dimension of `inputs` elements."""

    inputs: Size
    outputs: Size
    width: Size
    stride: Size
    padding: int = 0
    dilation: int = 1
    counts_padding: bool = True

    @property
    def overlap(self) -> int:
        """The most windows that reach one element."""
        return 1 if self._span == self.stride else -(-self._span // self.stride)

    @property
    def _span(self) -> Size:
        return (self.width - 1) * self.dilation + 1

    def clipped(self) -> "Sliding":
        """`ceil_mode` allows one window far wider than the input, and some models pool globally so."""
        padded = self.inputs + 2 * self.padding
        is_wider = type(padded) is int and self.dilation == 1 and self.width > padded
        return replace(self, width=padded, stride=padded) if is_wider else self

    def element(self, window: Index, step: Index) -> tuple[Index, Expr]:
        found = window * self.stride + step * self.dilation - self.padding
        return found, within(found, self.inputs)

    def window(self, element: Index, step: Index) -> tuple[Index, Expr]:
        padded = element + self.padding
        found = padded // self.stride - step
        reaches = TRUE if self._span == self.stride else ~nonnegative(padded - found * self.stride - self._span)
        return found, within(found, self.outputs) & reaches

    def members(self, window: Index) -> Expr:
        start, margin = window * self.stride - self.padding, self.padding * self.counts_padding
        total = count(self.width, torch.int32)
        for overhang in (start * -1 - margin, start + (self.width - self.inputs - margin)):
            if not overhang.is_below(1):
                total -= maximum(position(overhang, torch.int32), 0)
        return total


@dataclass(frozen=True)
class _Adaptive:
    inputs: int
    outputs: int

    @property
    def width(self) -> int:
        return _most_touched(self.outputs, self.inputs)

    @property
    def overlap(self) -> int:
        return _most_touched(self.inputs, self.outputs)

    def element(self, window: Index, step: Index) -> tuple[Index, Expr]:
        start, end = _touched(window, self.outputs, self.inputs)
        return start + step, nonnegative(end - start - step - 1)

    def window(self, element: Index, step: Index) -> tuple[Index, Expr]:
        return _Adaptive(self.outputs, self.inputs).element(element, step)

    def members(self, window: Index) -> Expr:
        start, end = _touched(window, self.outputs, self.inputs)
        return position(end - start, torch.int32)


@dataclass(frozen=True)
class _Fractional:
    """Windows a fractional stride apart, from a random start."""

    inputs: Size
    outputs: Size
    width: Size
    phase: Expr

    def element(self, window: Index, step: Index) -> tuple[Index, Expr]:
        last, dtype = as_size(self.inputs - self.width), self.phase.dtype
        stride = binary("divide", count(last, dtype), maximum(count(self.outputs - 1, dtype), 1))
        end, origin = ((place * stride).to(torch.int64) for place in (scalar(window, dtype) + self.phase, self.phase))
        start = where(nonnegative(window - self.outputs + 1), count(last, torch.int64), end - origin)
        return gathered(start, as_size(last + 1)) + step, TRUE


def _touched(cell: Any, cells: int, others: int) -> tuple[Any, Any]:
    """A line is cut into `cells` and also into `others`. The range of the latter that one of the former touches."""
    return cell * others // cells, (cell * others + (others + cells - 1)) // cells


def _most_touched(cells: int, others: int) -> int:
    return max(end - start for start, end in (_touched(cell, cells, others) for cell in range(cells)))


Windows = Sequence[Any]  # of Sliding and _Adaptive, or in a forward pass _Fractional


def _sliding(rank: int, x: Lazy, pooled: Shape, *lists: Any, counts_padding: bool = True) -> Windows:
    """`lists` are the width, stride, padding and perhaps dilation, each for one dimension or for all."""
    lists = tuple([numbers] if isinstance(numbers, int) else numbers or lists[0] for numbers in lists)
    if any(type(number) is not int for numbers in lists for number in numbers):
        raise Unsupported("its window is known only at run time")
    rows = zip(x.shape[-rank:], pooled[-rank:], *((list(numbers) * rank)[:rank] for numbers in lists), strict=True)
    return [partial(Sliding, counts_padding=counts_padding)(*row).clipped() for row in rows]


def _adaptive(rank: int, x: Lazy, pooled: Shape) -> Windows:
    def along(inputs: Size, outputs: Size) -> Sliding | _Adaptive:
        if (width := exact_quotient(inputs, outputs)) is not None:
            return Sliding(inputs, outputs, width, width)
        if type(inputs) is not int or type(outputs) is not int:
            raise Unsupported("its window is known only at run time")
        return _Adaptive(inputs, outputs)

    if 0 in (*x.shape, *pooled):
        raise Unsupported("it pools an empty tensor")
    return list(map(along, x.shape[-rank:], pooled[-rank:]))


class _Neighbours:
    """A loop over each element of `shape` and its neighbours: its window's elements, or backward, its windows."""

    def __init__(self, cx: Context, shape: Shape, windows: Windows, backward: bool = False) -> None:
        self.cx, self.windows, first = cx, windows, len(shape) - len(windows)
        self.shape = (*shape, *(each.overlap if backward else each.width for each in windows))
        self.dims, index = range(len(shape), len(self.shape)), coordinates(self.shape)
        self.own, self.index, self.valid = index[first : len(shape)], index[:first], TRUE
        for each, own, step in zip(windows, self.own, index[len(shape) :], strict=True):
            found, valid = each.window(own, step) if backward else each.element(own, step)
            self.index.append(found)
            self.valid &= valid

    def read(self, x: Lazy) -> Expr:
        return guarded(self.cx.cheap(x).at(self.index), self.valid)

    def reduce(self, kind: str, value: Expr, chosen: Expr = TRUE) -> Expr:
        value = where(self.valid & chosen, value, identity(kind, value.dtype))
        return self.cx.reduce(kind, value, self.shape, self.dims, window=True)

    def result(self, value: Expr) -> Expr:
        return squeezed(value, self.shape, self.dims)

    def flat(self, index: Sequence[Index]) -> Expr:
        """An input element's place in its plane."""
        sizes = [each.inputs for each in self.windows]
        small = type(total := product(sizes)) is int and total < 2**30
        return position(strided(index[-len(sizes) :], contiguous_strides(sizes)), torch.int32 if small else torch.int64)

    def divisor(self, index: Sequence[Index], fixed: int | None, dtype: torch.dtype) -> Expr:
        if not dtype.is_floating_point:
            raise Unsupported("it averages integers")
        total = scalar(fixed or 1, dtype)
        for each, window in zip(self.windows, index[-len(self.windows) :], strict=True) if not fixed else ():
            total *= each.members(window).to(total.dtype)
        return total


def _largest(cx: Context, x: Lazy, windows: Windows) -> list[Expr]:
    loop = _Neighbours(cx, as_shape(cx.result[0].shape), windows)
    value = rounded(loop.read(x), x.dtype)
    peak, here = loop.reduce("max", value), loop.flat(loop.index)
    # Eager picks the last NaN, or else the first of the largest.
    key = loop.reduce("min", where(value.ne(value), ~here, here), ~(value < peak) & (value.ne(value) | peak.eq(peak)))
    return [loop.result(peak), loop.result(where(key < 0, ~key, key))]


def _largest_backward(cx: Context, grad: Lazy, winners: Lazy, windows: Windows) -> Expr:
    loop = _Neighbours(cx, cx.shape, windows, backward=True)
    here = loop.flat(loop.own)
    return loop.result(loop.reduce("sum", loop.read(grad), loop.read(winners).to(here.dtype).eq(here)))


def _average(cx: Context, x: Lazy, windows: Windows, fixed: int | None = None) -> Expr:
    loop = _Neighbours(cx, cx.shape, windows)
    divisor = loop.divisor(loop.own, fixed, cx.dtype)
    return loop.result(loop.reduce("sum", loop.read(x)) / divisor)


def _average_backward(cx: Context, grad: Lazy, windows: Windows, fixed: int | None = None) -> Expr:
    loop = _Neighbours(cx, cx.shape, windows, backward=True)
    return loop.result(loop.reduce("sum", binary("div", loop.read(grad), loop.divisor(loop.index, fixed, cx.dtype))))


def _register(rank: int) -> None:
    def op(name: str) -> Any:
        return getattr(aten, name.format(f"pool{rank}d")).default

    @lowers(op("max_{}_with_indices"))
    def max_pool(cx: Context, x: Lazy, *window: Any) -> list[Expr]:
        return _largest(cx, x, _sliding(rank, x, as_shape(cx.result[0].shape), *window[:4]))

    @lowers(op("max_{}_with_indices_backward"))
    def max_pool_backward(cx: Context, grad: Lazy, x: Lazy, *rest: Any) -> Expr:
        return _largest_backward(cx, grad, rest[-1], _sliding(rank, x, grad.shape, *rest[:4]))

    @lowers(op("avg_{}"))
    def average_pool(cx: Context, x: Lazy, *rest: Any) -> Expr:
        return _average(cx, x, _sliding(rank, x, cx.shape, *rest[:3], counts_padding=rest[4]), rest[5])

    @lowers(op("avg_{}_backward"))
    def average_pool_backward(cx: Context, grad: Lazy, x: Lazy, *rest: Any) -> Expr:
        return _average_backward(cx, grad, _sliding(rank, x, grad.shape, *rest[:3], counts_padding=rest[4]), rest[5])

    @lowers(op("adaptive_max_{}"))
    def adaptive_max_pool(cx: Context, x: Lazy, sizes: Shape) -> list[Expr]:
        return _largest(cx, x, _adaptive(rank, x, as_shape(cx.result[0].shape)))

    @lowers(op("adaptive_max_{}_backward"))
    def adaptive_max_pool_backward(cx: Context, grad: Lazy, x: Lazy, winners: Lazy) -> Expr:
        return _largest_backward(cx, grad, winners, _adaptive(rank, x, grad.shape))

    @lowers(op("fractional_max_{}"))
    def fractional_max_pool(cx: Context, x: Lazy, widths: Shape, sizes: Shape, samples: Lazy) -> list[Expr]:
        if x.dtype.itemsize < 4:
            raise Unsupported("eager places the windows of 16-bit floats differently on each device")
        plane = [Index(), *coordinates((*x.shape[:-rank], *sizes, *widths))[: x.rank - rank]][-2:]
        phases = (samples.at([*plane, Index((), k)]) for k in ((1, 0) if rank == 2 else range(rank)))
        return _largest(cx, x, list(map(_Fractional, x.shape[-rank:], sizes, widths, phases)))

    @lowers(op("fractional_max_{}_backward"))
    def fractional_max_pool_backward(cx: Context, grad: Lazy, x: Lazy, *rest: Any) -> Expr | Lazy:
        return summed_into_zeros(cx, cx.result, places_in_planes(rest[-1], x.shape[-rank:]), grad.expr)

    @lowers(op("_adaptive_avg_{}"))
    def adaptive_average_pool(cx: Context, x: Lazy, sizes: Shape) -> Expr:
        return _average(cx, x, _adaptive(rank, x, cx.shape))

    @lowers(op("_adaptive_avg_{}_backward"))
    def adaptive_average_pool_backward(cx: Context, grad: Lazy, x: Lazy) -> Expr:
        return _average_backward(cx, grad, _adaptive(rank, x, grad.shape))


_register(2)
_register(3)
