"""Which ops AOTAutograd takes apart before the backend sees them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from torch_tiles.fx_lowering.graph_passes import formulas
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, VIEWS, aten, is_library_call
from torch_tiles.fx_lowering.ops import checks, randomness, sorting
from torch_tiles.torch_internals import fakes
from torch_tiles.torch_internals import ops as op_info

_BEYOND_CORE = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update_functional,
    aten._batch_norm_no_update,
    aten.native_batch_norm,
    aten.elu,
    aten._batch_norm_with_update,
    aten.batch_norm_backward,
    aten.dist,
    aten.narrow_copy,
    aten.permute_copy,
    aten.rrelu_with_noise_backward,
    aten.unbind_copy,
    aten.view_copy,
    aten.as_strided_copy,
    aten.tril_indices,
    aten.triu_indices,
)
_MOST_COMPARISONS = 256  # for each element; past this, sorting as PyTorch does is cheaper


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """In pieces, so that the backward pass keeps two numbers for each row rather than the whole result."""
    if any(type(size) is int and size == 0 for size in x.shape):
        return x.float() if half_to_float else x.clone()
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    taken = mask.reshape(-1).cumsum(0).view(mask.shape) - 1
    return torch.where(mask, source.reshape(-1)[taken * mask], x).contiguous()


def _view_copy(x: torch.Tensor, shape: list[int]) -> Any:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


def _is_in(elements: torch.Tensor, choices: torch.Tensor, assume_unique: bool = False, invert: bool = False) -> Any:
    if not isinstance(choices.numel(), int) or choices.numel() > _MOST_COMPARISONS:
        return NotImplemented
    found = (elements.unsqueeze(-1) == choices.reshape(-1)).any(-1).contiguous()
    return ~found if invert else found


def _group_norm(x: torch.Tensor, *rest: Any) -> Any:
    int(x.shape[1]), int(rest[-2])  # the lowering splits the channels into groups, so it needs both as plain numbers
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if not x.is_cpu or last is None or x.is_contiguous() or not x.is_contiguous(memory_format=last):
        return NotImplemented
    # Eager keeps a CPU tensor's channels last, under emulation too, which 2.14's tracing does not know.
    result, *statistics = aten.native_group_norm.default(x.contiguous(), *rest)
    return result.contiguous(memory_format=last), *statistics


def _guard_row_length(x: torch.Tensor, dim: int = -1, *_: Any, **also: Any) -> Any:
    """The lowering relies on a bound, and a backward graph is lowered too late to ask for one."""
    if x.dim():
        sorting.longest_row(x.shape[dim])
    return NotImplemented


def _unless_integral(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For integers, eager cuts off the ends first, and where a step lands depends on each device's precision."""

    def spaced(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        return rule(*args, dtype=dtype, **kwargs) if dtype is None or dtype.is_floating_point else NotImplemented

    return spaced


def _on_probabilities(loss: Callable[..., Any]) -> Callable[..., Any]:
    def refusing(x: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return loss(checks.as_probabilities(x, "input"), checks.as_probabilities(target, "target"), *args, **kwargs)

    return refusing


_OURS: dict[Any, Callable[..., Any]] = {
    aten.native_group_norm.default: _group_norm,
    aten._log_softmax.default: _log_softmax,
    aten.masked_scatter.default: _masked_scatter,
    aten.view_copy.default: _view_copy,
    aten.sort.default: _guard_row_length,
    aten.sort.stable: _guard_row_length,
    aten.topk.default: lambda x, k, *rest: _guard_row_length(x, *rest),
    aten.isin.Tensor_Tensor: _is_in,
    aten._unique.default: fakes.unique_of_unknown_length,
}


@cache
def decompositions(eager_random: bool = False) -> dict[Any, Callable[..., Any]]:
    def kept_whole(op: Any) -> bool:
        return op in LOWERINGS or op in VIEWS or is_library_call(op) or op_info.is_random(op)

    table = {op: rule for op, rule in op_info.standard_decompositions(_BEYOND_CORE).items() if not kept_whole(op)}
    table |= {op: _unless_integral(table[op]) for op in table if op.overloadpacket in (aten.linspace, aten.logspace)}
    table[aten.binary_cross_entropy.default] = _on_probabilities(table[aten.binary_cross_entropy.default])
    table |= _OURS | formulas.DECOMPOSITIONS | ({} if eager_random else randomness.DECOMPOSITIONS)
    return {op: op_info.unless_data_decides(rule) for op, rule in table.items()}
