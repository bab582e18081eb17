"""Corrects what PyTorch 2.11's tracing predicts of some ops, since kernels are built on the prediction."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_impls import op_implementations_dict

aten = torch.ops.aten
_PYTORCHS: dict[Any, Callable[..., Any]] = dict(op_implementations_dict)


def _unique(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    values, *integers = _PYTORCHS[op](mode, op, *args, **kwargs)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in integers)


def _bincount(mode: Any, op: Any, ids: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> Any:
    counts = _PYTORCHS[op](mode, op, ids, weights, minlength)
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


def with_true_dtypes() -> AbstractContextManager[Any]:
    uniques = (aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)
    return mock.patch.dict(
        op_implementations_dict, dict.fromkeys(uniques, _unique) | {aten.bincount.default: _bincount}
    )


def unique_of_unknown_length(x: torch.Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    """`aten._unique`, which tracing takes to find one value. It comes from gradients, where the graph cannot break."""
    shapes: Any = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
    with mock.patch.object(shapes, "settings", replace(shapes.settings, allow_dynamic_output_shape_ops=True)):
        return aten._unique2.default(x, sorted, return_inverse, False)[:2]
