"""Distances, medians and gradients that PyTorch has no decomposition for, written with ops that have a lowering."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiles.fx_lowering.graph_passes.editing import plans_for_gpu
from torch_tiles.fx_lowering.loops.sizes import as_shape
from torch_tiles.fx_lowering.lowering.registry import aten
from torch_tiles.fx_lowering.ops.bags import MAX, MEAN
from torch_tiles.fx_lowering.ops.sorting import LONGEST_SORT

_MOST_POINTS_WITHOUT_MATMUL = 25  # eager's own threshold
_MEAN_LOSS = 1


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _lengths(gaps: Tensor, order: float) -> Tensor:
    return (gaps.sum(-1) if gaps.numel() == 0 else torch.linalg.vector_norm(gaps, order, dim=-1)).contiguous()


def _distances(x: Tensor, y: Tensor, order: float, mode: int | None) -> Any:
    if order == 2 and mode != 2 and max(x.shape[-2], y.shape[-2]) > _MOST_POINTS_WITHOUT_MATMUL:
        return NotImplemented
    return _lengths(x.unsqueeze(-2) - y.unsqueeze(-3), order)


def _distances_backward(grad: Tensor, x: Tensor, y: Tensor, order: float, distances: Tensor) -> Tensor:
    gaps, distances = x.unsqueeze(-2) - y.unsqueeze(-3), distances.unsqueeze(-1)
    if order == 2:
        return (gaps * (grad.unsqueeze(-1) / distances).masked_fill(distances == 0, 0)).sum(-2).contiguous()
    if order in (0, 1):
        slopes = gaps.sign() * order
    elif math.isinf(order):
        slopes = gaps.sign() * (gaps.abs() == distances)
    else:
        slopes = (gaps.sign() * (gaps.abs() / distances) ** (order - 1)).masked_fill(gaps == 0, 0)
    return (slopes * grad.unsqueeze(-1)).sum(-2).contiguous()


def _pair_distances(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _lengths(x[first] - x[second], order)


def _pair_distances_backward(grad: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    if grad.numel() == 0:
        return x.new_zeros(x.shape)
    points = torch.arange(x.shape[0], device=x.device)
    low, high = torch.minimum(points[:, None], points), torch.maximum(points[:, None], points)
    pair = (low * (2 * x.shape[0] - 3 - low) // 2 + high - 1).clamp(min=0)
    return _distances_backward(grad[pair].masked_fill(low == high, 0), x, x, order, distances[pair])


def _median(x: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool) -> Any:
    """A stable sort breaks ties as eager does on a CPU. It puts NaN last, so the first NaN follows the numbers."""
    if not x.dim() or x.dtype == torch.bool or not 0 < x.shape[dim] <= LONGEST_SORT:
        return NotImplemented
    numbers = (x == x).sum(dim, keepdim=True)
    place = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        place = torch.where(numbers < x.shape[dim], numbers, place)
    picked = (each.gather(dim, place) for each in x.sort(dim=dim, stable=True))
    return tuple((each if keepdim else each.squeeze(dim)).contiguous() for each in picked)


def _multi_margin_backward(
    grad: Tensor, x: Tensor, target: Tensor, power: int, margin: float, weight: Tensor | None = None, reduction: int = 1
) -> Any:
    if x.numel() == 0:
        return NotImplemented
    scores, labels = torch.atleast_2d(_wide(x)), target.reshape(-1, 1)
    shortfall = margin - scores.gather(1, labels) + scores
    is_label = torch.arange(scores.shape[1], device=x.device) == labels
    slopes = torch.where(is_label | ~(shortfall > 0), 0, shortfall * 2 if power == 2 else torch.ones_like(scores))
    gain = _wide(grad).reshape(-1, 1) / (scores.numel() if reduction == _MEAN_LOSS else scores.shape[1])
    gain = gain if weight is None else gain * weight.reshape(-1)[labels]
    return (torch.where(is_label, -slopes.sum(1, True), slopes) * gain).to(x.dtype).contiguous().view(x.shape)


def _weight_norm_backward(grad: Tensor, direction: Tensor, size: Tensor, norms: Tensor, dim: int) -> Any:
    if direction.dim() < 2:
        return NotImplemented
    unit, others = _wide(direction) / norms, [each for each in range(direction.dim()) if each != dim]
    along = (grad * unit).sum(others, keepdim=True)
    return ((grad - unit * along) * (_wide(size) / norms)).to(direction.dtype).contiguous(), along.to(size.dtype)


def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Any:
    room = math.prod(sizes)
    if room == 0:
        return NotImplemented
    grad, mask = (each.reshape(-1) for each in torch.broadcast_tensors(grad, mask))
    taken, total = mask.cumsum(0), mask.shape[0]
    # What the mask leaves out fills the end with zeros, so each place is written once.
    places = torch.where(mask, taken, total + taken - torch.arange(total, device=mask.device)) - 1
    packed = torch.empty_like(grad).scatter(0, places, grad.masked_fill(~mask, 0))
    return aten.constant_pad_nd(packed, [0, room - total]).view(sizes)


def _bags_of(ids: Tensor, offsets: Tensor, bags: int) -> tuple[Tensor, Tensor]:
    """The bag of each id, and whether it has one. The forward op does not always return them."""
    starts = ids.new_zeros(ids.shape[0] + 1, dtype=torch.int32)
    found = starts.index_add(0, offsets, torch.ones_like(offsets, dtype=torch.int32)).cumsum(0)[:-1] - 1
    return found.clamp(max=bags - 1), found < bags


def _worth_gathering(grad: Tensor, ids: Tensor) -> bool:
    return plans_for_gpu(grad) and 0 not in (grad.numel(), ids.numel())


def _bag_backward(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    unreliable_bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_count: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or by_count or torch.are_deterministic_algorithms_enabled() or not _worth_gathering(grad, ids):
        return NotImplemented
    gain, sizes = _wide(grad), sizes[: grad.shape[0], None]
    if mode == MAX:
        places, gain = winners.long().masked_fill(sizes == 0, 0), gain.masked_fill(sizes == 0, 0)
        return gain.new_zeros(rows, gain.shape[1]).scatter_add(0, places, gain).to(grad.dtype)
    bag, has_bag = _bags_of(ids, offsets, grad.shape[0])
    gain = (gain / sizes.clamp(min=1) if mode == MEAN else gain)[bag].masked_fill(~has_bag[:, None], 0)
    gain = gain if weights is None else gain * weights[:, None]
    return aten.embedding_dense_backward(gain, ids, rows, padding, False).to(grad.dtype)


def _bag_weights_backward(
    grad: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, unreliable_bags: Tensor, mode: int, padding: int = -1
) -> Any:
    if not _worth_gathering(grad, ids):
        return NotImplemented
    bag, has_bag = _bags_of(ids, offsets, grad.shape[0])
    return (_wide(grad[bag]) * table[ids]).sum(1).masked_fill(~has_bag | (ids == padding), 0).to(grad.dtype)


def _into_own_elements(scatter: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a sum is expanded. PyTorch 2.11 traces a scatter into that as expanded too, which it is not."""
    if 0 in as_shape(x.stride()) and 0 not in as_shape(x.shape):
        return scatter(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)
    return NotImplemented


_SCATTERS = (aten.diagonal_scatter.default, aten.select_scatter.default, aten.slice_scatter.default)
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{scatter: partial(_into_own_elements, scatter) for scatter in _SCATTERS},
    aten._cdist_forward.default: _distances,
    aten._cdist_backward.default: _distances_backward,
    aten._pdist_forward.default: _pair_distances,
    aten._pdist_backward.default: _pair_distances_backward,
    aten.median.dim: partial(_median, skips_nan=False),
    aten.nanmedian.dim: partial(_median, skips_nan=True),
    aten.multi_margin_loss_backward.default: _multi_margin_backward,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten._embedding_bag_backward.default: _bag_backward,
    aten._embedding_bag_per_sample_weights_backward.default: _bag_weights_backward,
}
