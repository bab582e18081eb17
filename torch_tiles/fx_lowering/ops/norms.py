"""Softmax, the norms and their gradients. Lowering them whole keeps traced graphs small and eager's strides exact."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, call, compute_dtype, fma, where
from torch_tiles.fx_lowering.loops.index import Index, coordinates
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, exact_quotient, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, Scalar, count, operand, reindexed, scalar
from torch_tiles.fx_lowering.ops.pointwise import rsqrt
from torch_tiles.fx_lowering.ops.reductions import average, kept_shape, squeezed, variance_and_mean
from torch_tiles.fx_lowering.ops.views import reshaped

Results = list[Expr | None]


def _peak_and_softmax(cx: Context, x: Lazy, dim: int) -> tuple[Expr, Expr]:
    value, dims = operand(x, cx.dtype, x.shape), x.dims(dim)
    peak = cx.reduce("max", value, x.shape, dims)
    weights = call("tl.exp", value - peak)
    return peak, weights * (1 / cx.reduce("sum", weights, x.shape, dims))


@lowers(aten._softmax)
def _softmax(cx: Context, x: Lazy, dim: int, half_to_float: bool) -> Expr:
    return _peak_and_softmax(cx, x, dim)[1]


@lowers(aten._safe_softmax)
def _safe_softmax(cx: Context, x: Lazy, dim: int, dtype: torch.dtype | None) -> Expr:
    peak, weights = _peak_and_softmax(cx, x, dim)
    return where(peak.eq(-torch.inf), 0, weights)


@lowers(aten._softmax_backward_data)
def _softmax_backward(cx: Context, grad: Lazy, y: Lazy, dim: int, dtype: torch.dtype) -> Expr:
    gain = grad.broadcast(y.shape)
    return y.expr * (gain - cx.reduce("sum", gain * y.expr, y.shape, y.dims(dim)))


@lowers(aten._log_softmax_backward_data)
def _log_softmax_backward(cx: Context, grad: Lazy, y: Lazy, dim: int, dtype: torch.dtype) -> Expr:
    gain = grad.broadcast(y.shape)
    return fma(call("tl.exp", y.expr), -cx.reduce("sum", gain, y.shape, y.dims(dim)), gain)


def _normalized(cx: Context, x: Expr, shape: Shape, dims: Sequence[int], eps: Scalar) -> tuple[Expr, Expr, Expr]:
    """The result, the mean and the inverse standard deviation."""
    variance, mean = variance_and_mean(cx, x, shape, dims)
    inverse_std = cx.stash(rsqrt(variance + scalar(eps, x.dtype)), kept_shape(shape, dims))
    return (x - mean) * inverse_std, mean, inverse_std


def _affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else fma(x, weight, bias)


def _input_gradient(cx: Context, gain: Expr, normalized: Expr, shape: Shape, dims: Sequence[int]) -> Expr:
    """The gradient of a normalisation, but for its last factor, the inverse standard deviation."""
    mean, slope = (average(cx.reduce("sum", term, shape, dims), shape, dims) for term in (gain, gain * normalized))
    return fma(normalized, -slope, gain - mean)


def _along(x: Lazy | None, index: Sequence[Index], dtype: torch.dtype) -> Any:
    return x and x.at(index).to(compute_dtype(dtype))


@lowers(aten.native_layer_norm)
def _layer_norm(cx: Context, x: Lazy, sizes: Shape, weight: Lazy | None, bias: Lazy | None, eps: Scalar) -> Results:
    first = x.rank - len(sizes)
    normalized, mean, inverse_std = _normalized(cx, x.expr, x.shape, range(first, x.rank), eps)
    scale, shift = (_along(vector, coordinates(x.shape)[first:], x.dtype) for vector in (weight, bias))
    return [_affine(normalized, scale, shift), mean, inverse_std]


@lowers(aten.native_layer_norm_backward)
def _layer_norm_backward(
    cx: Context, grad: Lazy, x: Lazy, sizes: Shape, mean: Lazy, inverse_std: Lazy, weight: Lazy | None, *_: Any
) -> Results:
    first, index = x.rank - len(sizes), coordinates(x.shape)
    gain, center, spread = (_along(tensor, index, x.dtype) for tensor in (grad, mean, inverse_std))
    normalized = (x.expr - center) * spread
    scaled = _affine(gain, _along(weight, index[first:], x.dtype), None)
    return [
        _input_gradient(cx, scaled, normalized, x.shape, range(first, x.rank)) * spread,
        *(cx.reduce("sum", term, x.shape, range(first)) for term in (gain * normalized, gain)),
    ]


class _Groups:
    """A tensor seen as [batch, group, channel of the group, place]."""

    def __init__(self, x: Lazy, groups: Size) -> None:
        members = exact_quotient(x.shape[1], groups)
        if members is None or 0 in x.shape:
            raise Unsupported("the size of a group is empty or known only at run time")
        self.dtype = x.dtype
        self.shape = (x.shape[0], groups, members, product(x.shape[2:]))
        self.index = coordinates(self.shape)

    def whole(self, x: Lazy) -> Expr:
        return _along(x, reshaped(self.index, self.shape, x.shape), self.dtype)

    def by_channel(self, x: Lazy | None) -> Any:
        return _along(x, [self.index[1] * self.shape[2] + self.index[2]], self.dtype)

    def by_group(self, x: Lazy) -> Expr:
        return _along(x, self.index[:2], self.dtype)

    def restored(self, expr: Expr, shape: Shape, dims: Sequence[int] = ()) -> Expr:
        """An expression with `dims` reduced, over the axes of `shape`."""
        return reindexed(expr, self.shape, reshaped(coordinates(shape), shape, kept_shape(self.shape, dims)))


@lowers(aten.native_group_norm)
def _group_norm(cx: Context, x: Lazy, weight: Lazy | None, bias: Lazy | None, *rest: Any) -> Results:
    *_, group_count, eps = rest
    groups = _Groups(x, group_count)
    normalized, *statistics = _normalized(cx, groups.whole(x), groups.shape, (2, 3), eps)
    result = _affine(normalized, groups.by_channel(weight), groups.by_channel(bias))
    return [groups.restored(result, x.shape), *(squeezed(value, groups.shape, (2, 3)) for value in statistics)]


@lowers(aten.native_group_norm_backward)
def _group_norm_backward(
    cx: Context, grad: Lazy, x: Lazy, mean: Lazy, inverse_std: Lazy, weight: Lazy | None, *rest: Any
) -> Results:
    groups = _Groups(x, rest[-2])
    shape, gain, spread = groups.shape, groups.whole(grad), groups.by_group(inverse_std)
    normalized = (groups.whole(x) - groups.by_group(mean)) * spread
    # Sums over places serve all three gradients, so the large tensors are reduced once.
    slopes, gains = (cx.reduce("sum", term, shape, [3]) for term in (gain * normalized, gain))
    small, scale = kept_shape(shape, [3]), groups.by_channel(weight)
    slope, shift = (
        average(cx.reduce("sum", _affine(sums, scale, None), small, [2]), shape, (2, 3)) for sums in (slopes, gains)
    )
    slope, shift = (cx.stash(value, kept_shape(shape, (2, 3))) for value in (slope, shift))
    result = fma(normalized, -slope, _affine(gain, scale, None) - shift) * spread
    vectors = (groups.restored(cx.reduce("sum", sums, small, [0]), x.shape[1:2], (0, 3)) for sums in (slopes, gains))
    return [groups.restored(result, x.shape), *vectors]


@lowers(aten.native_batch_norm_backward)
def _batch_norm_backward(cx: Context, grad: Lazy, x: Lazy, weight: Lazy | None, *rest: Any) -> Results:
    running_mean, running_variance, mean, inverse_std, training, eps, _ = rest
    index, dims = coordinates(x.shape), [dim for dim in range(x.rank) if dim != 1]
    gain, channel, kept = _along(grad, index, x.dtype), index[1:2], kept_shape(x.shape, dims)
    center = _along(mean if training else running_mean, channel, x.dtype)
    spread = _along(inverse_std if training else running_variance, channel, x.dtype)
    spread = spread if training else cx.stash(rsqrt(spread + scalar(eps, x.dtype)), kept)
    slopes, gains = (cx.reduce("sum", term, x.shape, dims) for term in (gain * (x.expr - center), gain))
    scale = cx.stash(_affine(spread, _along(weight, channel, x.dtype), None), kept)
    if training:
        share = 1 / count(product(x.shape[dim] for dim in dims), x.dtype)
        slope, shift = (cx.stash(total * share, kept) for total in (slopes * spread * spread, gains))
        gain = fma(x.expr - center, -slope, gain - shift)
    return [gain * scale, *(squeezed(total, x.shape, dims) for total in (slopes * spread, gains))]
