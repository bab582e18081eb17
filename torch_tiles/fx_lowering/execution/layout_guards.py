"""Kernels trust what tracing predicted of a tensor. This makes it true of those that no guard of Dynamo's covers."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from torch_tiles.errors import LaunchError
from torch_tiles.torch_internals import hosting

Sizes = tuple[int, ...]


def with_layout(tensor: Any, shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Any:
    """Libraries and hooks on saved tensors are free to choose another layout."""
    if tensor is None or (tensor.stride() == strides and tensor.dtype == dtype) or tensor.shape != shape:
        return tensor
    if tensor.dtype == dtype and all(n == 1 or a == b for n, a, b in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor
    result = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None if step else 1) for step in strides)
    result[distinct].copy_(tensor[distinct])
    return result


def guard_input(tensor: Any, shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Any:
    """An input of a backward graph. Autograd has gradients that are not what their memory holds, or that have none."""
    if tensor is None:
        return None
    if not hosting.has_storage(tensor):
        raise NotImplementedError("a compiled backward pass takes no batched gradients; call it once for each")
    if hosting.is_zero_tensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    return with_layout(tensor.resolve_neg() if tensor.is_neg() else tensor, shape, strides, dtype)


def refuse_size(tensor: torch.Tensor, shape: Sizes, what: str) -> NoReturn:
    raise LaunchError(f"{what} has shape {list(tensor.shape)}, but was traced with shape {list(shape)}")


def refuse_dual_tensors(inputs: Sequence[Any]) -> None:
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("a compiled function takes no dual tensors; call torch.func.jvp inside it instead")


def make_writable(inputs: list[Any], place: int) -> None:
    """Copies a saved tensor that a kernel will overwrite, if a retained graph or a hook can still see it."""
    # Replacing it by a new tensor on the same memory lets the old one go, unless something else holds that.
    inputs[place] = tensor = inputs[place].detach()
    if not hosting.is_sole_owner(tensor) or tensor.storage_offset():
        inputs[place] = tensor.clone()
