"""Which ops AOTAutograd takes apart before the backend sees them, and which it may recompute in the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, VIEWS, aten, is_library_call
from torch_tiles.torch_internals import ops as op_info

_BEYOND_CORE = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update_functional,
    aten._batch_norm_no_update,
    aten.native_batch_norm,
    aten.elu,
    aten.linalg_vector_norm,
)
# PyTorch's own kernel beats the pieces, or the pieces compute something slightly different.
_KEPT_WHOLE = (aten.embedding_dense_backward, aten.bernoulli, aten.dot, aten.vdot, aten.mv, aten.isin)
# Cheap enough to compute again, though PyTorch's partitioner does not think so.
RECOMPUTABLE = (
    aten.cat,
    aten.constant_pad_nd,
    aten.embedding,
    aten.transpose,
    aten.masked_fill,
    aten.flip,
    aten.detach,
)


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """In pieces, so that the backward pass keeps two numbers for each row rather than the whole result."""
    if x.numel() == 0:
        return NotImplemented
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    whole = {overload for op in _KEPT_WHOLE for overload in op_info.overloads_of(op)}
    table = op_info.standard_decompositions(_BEYOND_CORE)
    table = {
        op: rule
        for op, rule in table.items()
        if not (op in LOWERINGS or op in VIEWS or op in whole or is_library_call(op))
    }
    return {**table, aten._log_softmax.default: _log_softmax}
