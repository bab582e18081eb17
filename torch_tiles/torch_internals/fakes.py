"""Corrects what tracing predicts, since kernels are built on it. `patches` says what is wrong."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._prims_common import is_non_overlapping_and_dense_or_false


def unique(pytorchs: Any, *args: Any, **kwargs: Any) -> Any:
    values, *integers = pytorchs(*args, **kwargs)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in integers)


def bincount(pytorchs: Any, mode: Any, op: Any, ids: Any, weights: Any = None, minlength: int = 0) -> Any:
    counts = pytorchs(mode, op, ids, weights, minlength)
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


def tangent_layout(pytorchs: Any, output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    is_static = output.layout == torch.strided and not output.is_nested and not output._has_symbolic_sizes_strides
    if is_static and not is_non_overlapping_and_dense_or_false(output):
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return pytorchs(output, *args, **kwargs)


def unique_of_unknown_length(x: torch.Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    """`aten._unique`, which tracing takes to find one value. It comes from gradients, where the graph cannot break."""
    shapes: Any = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
    settings, shapes.settings = shapes.settings, replace(shapes.settings, allow_dynamic_output_shape_ops=True)
    try:
        return torch.ops.aten._unique2.default(x, sorted, return_inverse, False)[:2]
    finally:
        shapes.settings = settings
