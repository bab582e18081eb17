"""Input checks and launch settings that the ready-made ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.runtime import Target, cdiv, next_power_of_2
from torch_tiles.torch_internals.launching import never_traced, run_at_trace_time

FLAT_BLOCK = 1024  # with 4 warps, one 16-byte access for each thread in a 16-bit type
MAX_HEAD_SIZE = 256  # of attention; the totals of a wider one do not fit in registers
_ELEMENTS_PER_WARP = 512
_MAX_WARPS = 16
_library = torch.library.Library("torch_tiles", "FRAGMENT")


def check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


@run_at_trace_time
def device_limits(device: torch.device) -> tuple[bool, bool, int, int]:
    """Whether it is a GPU, whether it has `wgmma`, its multiprocessors and one block's shared bytes."""
    target = Target.for_device(device)
    return target.is_gpu, target.is_gpu and target.architecture.has_wgmma, target.multiprocessors, target.shared_bytes


@run_at_trace_time
def dot_precision(dtype: torch.dtype) -> str:
    """fp32 uses TF32 only where PyTorch's own products may."""
    return "ieee" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether a tensor descriptor can stand for it."""
    strides = [stride * tensor.itemsize for stride in tensor.stride()[:-1]]
    return tensor.stride(-1) == 1 and not any(number % VECTOR_BYTES for number in (tensor.data_ptr(), *strides))


def whole_on_hopper(schema: str, allocate: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function whose launches depend on addresses there, which tracing cannot see: a graph calls it as one op.

    `allocate` takes the same arguments, and makes the results without filling them.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = _library.define(schema, tags=[torch.Tag.needs_exact_strides])
        _library.impl(name, never_traced(lambda *arguments: function(*arguments)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"torch_tiles::{name}", allocate, lib=_library)
        op = getattr(torch.ops.torch_tiles, name)

        def call(*arguments: Any) -> Any:
            is_whole = torch.compiler.is_compiling() and device_limits(arguments[0].device)[1]
            return op(*arguments) if is_whole else function(*arguments)

        return call

    return decorate


def row_count(tensor: Tensor) -> int:
    return tensor.numel() // max(tensor.shape[-1], 1)


def flat_grid(tensor: Tensor) -> tuple[int]:
    return (cdiv(tensor.numel(), FLAT_BLOCK),)


def row_settings(columns: int) -> dict[str, Any]:
    """Launch keywords for a program that holds `columns` elements at a time."""
    block = next_power_of_2(columns)
    return {"BLOCK": block, "num_warps": min(max(block // _ELEMENTS_PER_WARP, 1), _MAX_WARPS)}
