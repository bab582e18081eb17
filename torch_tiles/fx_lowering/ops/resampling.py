"""Sampling an image at given points, and antialiased resizing, with their gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, binary, call, fma, guarded, nonnegative, where
from torch_tiles.fx_lowering.loops.index import Gathered, Index, coordinates
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_size
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, count, reindexed, rounded, scalar, with_entry
from torch_tiles.fx_lowering.ops.reductions import kept_shape, squeezed
from torch_tiles.fx_lowering.ops.scattering import Places, summed_into_zeros

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}
_SAMPLING_SHARPNESS, _RESIZING_SHARPNESS = -0.75, -0.5  # the free parameter of Keys' cubic


def _picked(values: Sequence[Expr], index: Index) -> Expr:
    chosen = values[0]
    for place, value in enumerate(values[1:], start=1):
        chosen = where(nonnegative(index - place), value, chosen)
    return chosen


def _pixel(place: Expr, size: Size) -> tuple[Index, Expr]:
    """A whole number held in a float as an index, and whether it is inside."""
    inside = (place >= 0) & (place < count(size, place.dtype))
    return Index.of(Gathered(where(inside, place, 0).to(torch.int32), size)), inside


def _cubic(distance: Expr, near: Expr, a: float) -> Expr:
    inner = fma(fma(distance, a + 2, -a - 3) * distance, distance, 1)
    return where(near, inner, fma(fma(distance - 5, distance, 8), distance, -4) * a)


def _cubic_slope(distance: Expr, near: Expr, a: float) -> Expr:
    return where(near, fma(distance, 3 * a + 6, -2 * a - 6) * distance, fma(fma(distance, 3, -10), distance, 8) * a)


def _padded(place: Expr, size: Size, padding: int, corners: bool) -> tuple[Expr, Expr]:
    """Where a point outside the image reads from, and the derivative of that."""
    last, slope = count(as_size(size - 1), place.dtype), place.lift(1)
    if padding == _ZEROS:
        return place, slope
    if padding == _REFLECTION:
        edge, span = (0.0, last) if corners else (-0.5, count(size, place.dtype))
        turn = call("libdevice.fmod", abs(place - edge), span + span)
        slope = where((place < edge).eq(turn < span), -slope, slope)
        place = where(turn < span, turn, span + span - turn) + edge
    return where(place > 0, where(place < last, place, last), 0), where((place > 0) & (place < last), slope, 0)


@dataclass(frozen=True)
class _Tap:
    """Along one dimension, a pixel that a point reads."""

    index: Index
    inside: Expr
    weight: Expr
    slope: Expr  # of the weight, with respect to the grid's coordinate


def _tap(coordinate: Expr, size: Size, step: Index, mode: int, padding: int, corners: bool) -> _Tap:
    stretch = count(as_size(size - int(corners)), coordinate.dtype) * 0.5
    place = (coordinate + 1) * stretch if corners else fma(coordinate + 1, stretch, -0.5)
    if mode != _CUBIC:
        place, slope = _padded(place, size, padding, corners)
        stretch *= slope
    if mode == _NEAREST:
        return _Tap(*_pixel(call("libdevice.rint", place), size), place.lift(1), place.lift(0))
    first = call("tl.floor", place)
    part, later = place - first, nonnegative(step - _TAPS[mode] // 2)
    if mode == _LINEAR:
        pixel = _pixel(where(later, first + 1, first), size)
        return _Tap(*pixel, where(later, part, 1 - part), where(later, stretch, -stretch))
    offset, near = scalar(step - 1, place.dtype), nonnegative(step - 1) & ~nonnegative(step - 3)
    weight, slope = (curve(abs(offset - part), near, _SAMPLING_SHARPNESS) for curve in (_cubic, _cubic_slope))
    pixel = _pixel(_padded(first + offset, size, padding, corners)[0], size)
    return _Tap(*pixel, weight, slope * where(later, -stretch, stretch))


class _Sampling:
    """A loop over [batch, channel, *taps, *points]."""

    def __init__(self, cx: Context, image: Lazy, grid: Lazy, mode: int, padding: int, corners: bool) -> None:
        if 0 in (*image.shape, *grid.shape) or image.dtype != grid.dtype:
            raise Unsupported("it samples an empty tensor or mixes types")
        rank = image.rank - 2
        self.cx, self.image, self.dims = cx, image, range(2, 2 + rank)
        self.shape = (*image.shape[:2], *[_TAPS[mode]] * rank, *grid.shape[1:-1])
        index = coordinates(self.shape)
        self.output = [*index[:2], *index[-rank:]]
        point = [rounded(grid.at([index[0], *index[-rank:], Index((), k)]), grid.dtype) for k in reversed(range(rank))]
        self.taps = [_tap(point[dim - 2], image.shape[dim], index[dim], mode, padding, corners) for dim in self.dims]
        self.pixel, self.inside = [*index[:2], *(tap.index for tap in self.taps)], TRUE
        for tap in self.taps:
            self.inside &= tap.inside

    def weighted(self, value: Expr, differentiated: _Tap | None = None) -> Expr:
        first, *rest = (tap.slope if tap is differentiated else tap.weight for tap in self.taps)
        return math.prod([*rest, value], start=first)

    def interpolated(self, differentiated: _Tap | None = None) -> Expr:
        value = self.weighted(guarded(self.cx.cheap(self.image).at(self.pixel), self.inside), differentiated)
        # A cubic in two dimensions has the most taps, 16, which is few enough to be written out.
        return self.cx.reduce("sum", where(self.inside, value, 0), self.shape, self.dims, window=True)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _sample(cx: Context, image: Lazy, grid: Lazy, mode: int, padding: int, corners: bool) -> Expr:
    loop = _Sampling(cx, image, grid, mode, padding, corners)
    return squeezed(loop.interpolated(), loop.shape, loop.dims)


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def _sample_backward(
    cx: Context, grad: Lazy, image: Lazy, grid: Lazy, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> list[Expr | Lazy | None]:
    if wanted[0] and not cx.target.is_gpu:
        raise Unsupported("on a CPU, PyTorch's kernel is faster")
    loop = _Sampling(cx, image, grid, mode, padding, corners)
    gain, places = cx.cheap(grad).at(loop.output), Places(loop.pixel, loop.shape, loop.inside)
    of_image = summed_into_zeros(cx, cx.result[0], places, loop.weighted(gain)) if wanted[0] else None
    batch, *point, component = coordinates(grid.shape)
    index, shape = [batch, *[Index()] * (image.rank - 1), *point], kept_shape(loop.shape, loop.dims)
    slopes = (cx.reduce("sum", loop.interpolated(tap) * gain, shape, [1]) for tap in reversed(loop.taps))
    return [of_image, _picked([reindexed(slope, shape, index) for slope in slopes], component)]


@dataclass(frozen=True)
class _Filter:
    radius: int
    weight: Callable[[Expr], Expr]  # at a distance below the radius


def _filter_weights(
    cx: Context, kind: _Filter, sizes: tuple[int, int], scale: float, like: Expr
) -> Callable[..., Expr]:
    """A function of an input's and an output's place. Each output's weights add up to one."""
    (inputs, outputs), widening = sizes, max(scale, 1)

    def raw(source: Expr, target: Expr) -> Expr:
        distance = abs(source - (target + 0.5) * scale + 0.5) * (1 / widening)
        return where((distance < kind.radius) & _pixel(source, inputs)[1], kind.weight(distance), 0)

    shape = (outputs, math.ceil(2 * kind.radius * widening) + 1)
    target, step = (scalar(entry, like.dtype) for entry in coordinates(shape))
    totals = cx.reduce("sum", raw(_first_tap(target, scale, kind.radius * widening) + step, target), shape, [1])

    def normalized(source: Expr, target: Expr) -> Expr:
        index, inside = _pixel(target, outputs)
        total = reindexed(totals, shape, [index, Index()])
        return where(inside & total.ne(0), binary("divide", raw(source, target), total), 0)

    return normalized


def _first_tap(own: Expr, scale: float, reach: float) -> Expr:
    return call("tl.floor", (own + 0.5) * scale + (0.5 - reach))


def _resized_along(
    cx: Context, kind: _Filter, value: Expr, shape: Shape, dim: int, corners: bool, factor: float | None, backward: bool
) -> Expr:
    """`value` over `shape`, with one dimension brought to the result's size."""
    old, new = shape[dim], cx.shape[dim]
    inputs, outputs = (new, old) if backward else (old, new)
    scale = (inputs - 1) / (outputs - 1) if corners else 1 / factor if factor else inputs / outputs
    weight, reach = _filter_weights(cx, kind, (inputs, outputs), scale, value), kind.radius * max(scale, 1)
    scale, reach = (1 / scale, reach / scale) if backward else (scale, reach)
    taps = math.ceil(2 * reach) + 1

    def places(own: Index, step: Index) -> tuple[Expr, Expr]:
        here = scalar(own, value.dtype)
        return _first_tap(here, scale, reach) + scalar(step, value.dtype), here

    other, own = places(*coordinates((taps, new))[::-1])
    table = cx.stash(weight(own, other) if backward else weight(other, own), (taps, new))
    loop = (taps, *shape[:dim], new, *shape[dim + 1 :])
    step, *index = coordinates(loop)
    pixel, inside = _pixel(places(index[dim], step)[0], old)
    share = reindexed(table, (taps, new), [step, index[dim]])
    term = where(inside & share.ne(0), reindexed(value, shape, with_entry(index, dim, pixel)) * share, 0)
    return cx.reduce("sum", term, loop, [0], window=True)


def _resize(kind: _Filter, backward: bool, cx: Context, x: Lazy, *rest: float | None) -> Expr:
    corners, *factors = rest[-3:]
    sizes = (*x.shape[2:], *cx.shape[2:])
    if not x.dtype.is_floating_point or not all(isinstance(n, int | float | None) for n in (*sizes, *factors)):
        raise Unsupported("it resizes integers, or its scale is known only at run time")
    if corners and 1 in sizes:
        raise Unsupported("it aligns the corners of a single pixel")
    if any(old == new and factor not in (None, 1) for old, new, factor in zip(sizes, sizes[2:], factors, strict=False)):
        raise Unsupported("eager may ignore a scale that leaves the size as it is")
    # Rows first: their taps are whole lines of memory, and when shrinking they leave the columns less to gather.
    between = (*cx.shape[:3], x.shape[3])
    rows = _resized_along(cx, kind, cx.cheap(x).expr, x.shape, 2, bool(corners), factors[0], backward)
    return _resized_along(cx, kind, cx.stash(rows, between), between, 3, bool(corners), factors[1], backward)


_FILTERS = {
    "bilinear": _Filter(1, lambda distance: 1 - distance),
    "bicubic": _Filter(2, lambda distance: _cubic(distance, distance < 1, _RESIZING_SHARPNESS)),
}
for _name, _kind in _FILTERS.items():
    lowers(getattr(aten, f"_upsample_{_name}2d_aa").default)(partial(_resize, _kind, False))
    lowers(getattr(aten, f"_upsample_{_name}2d_aa_backward").default)(partial(_resize, _kind, True))
