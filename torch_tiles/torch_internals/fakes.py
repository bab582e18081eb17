"""Corrects what tracing predicts, since kernels are built on it. `unique` and `bincount` need this on PyTorch 2.11."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_impls import op_implementations_dict

aten = torch.ops.aten
_PYTORCHS: dict[Any, Callable[..., Any]] = dict(op_implementations_dict)
_PYTORCHS_TANGENT_LAYOUT = MemoryFormatMeta.from_tensor


def _unique(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    values, *integers = _PYTORCHS[op](mode, op, *args, **kwargs)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in integers)


def _bincount(mode: Any, op: Any, ids: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> Any:
    counts = _PYTORCHS[op](mode, op, ids, weights, minlength)
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


def _tangent_layout(output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A gradient is copied into the layout of its output, which loses values if that overlaps itself."""
    is_static = output.layout == torch.strided and not output.is_nested and not output._has_symbolic_sizes_strides
    if is_static and not is_non_overlapping_and_dense_or_false(output):
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return _PYTORCHS_TANGENT_LAYOUT(output, *args, **kwargs)


@contextmanager
def corrected() -> Iterator[None]:
    uniques = (aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)
    with (
        mock.patch.dict(op_implementations_dict, {**dict.fromkeys(uniques, _unique), aten.bincount.default: _bincount}),
        mock.patch.object(MemoryFormatMeta, "from_tensor", staticmethod(_tangent_layout)),
    ):
        yield


def unique_of_unknown_length(x: torch.Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    """`aten._unique`, which tracing takes to find one value. It comes from gradients, where the graph cannot break."""
    shapes: Any = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
    with mock.patch.object(shapes, "settings", replace(shapes.settings, allow_dynamic_output_shape_ops=True)):
        return aten._unique2.default(x, sorted, return_inverse, False)[:2]
