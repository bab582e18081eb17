"""The cheapest ways to allocate, view and call from Python, for the code that runs a compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

_guards: Any = torch._C._dynamo.guards
# (tensor, shape, strides, offset): another tensor on the same memory, which autograd does not see as a view.
reinterpret_tensor = _guards._reinterpret_tensor
# (shape, strides, dtype), with no argument parser and no dispatcher. The CUDA one uses the current device.
EMPTY_STRIDED = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
has_storage = torch._C._has_storage
is_zero_tensor = torch.Tensor._is_zerotensor

_aten = torch.ops.aten
# Their Python functions take the schema's arguments as they are, and skip the boxed dispatcher.
_BINDINGS = {
    getattr(_aten, name).default: getattr(torch, name)
    for name in (
        "mm",
        "addmm",
        "bmm",
        "baddbmm",
        "convolution",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
}


def versioned_view(tensor: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    """As `reinterpret_tensor`, but slower, and a write to either tensor counts as a write to both."""
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset).detach()


@torch.fx.node.has_side_effect
def check_index(index: int, size: int, dim: int) -> None:
    if not -size <= index < size:
        raise IndexError(f"select(): index {index} out of range for size {size} at dimension {dim}")


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether no other tensor is on its memory, and that memory is PyTorch's own."""
    storage = tensor.untyped_storage()
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage`


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def fastest_form(target: Callable[..., Any]) -> Callable[..., Any]:
    if type(target) is not torch._ops.OpOverload:
        return target
    return _BINDINGS.get(target) or target._op


def current_device_getter() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def profiler_event(name: str) -> AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(name)
