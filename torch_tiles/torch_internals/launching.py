"""Launching kernels, eagerly and while Dynamo traces."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# A tensor's Python object holds its at::Tensor first, and a pointer to that is the C interface's handle.
TENSOR_HANDLE_OFFSET = object.__basicsize__
CLASS_OFFSET = object.__basicsize__ - 8  # every object's header ends with a pointer to its class
_TENSOR_IMPL_BYTES = 184  # its largest size in a supported version; the dispatch keys come last


def linked_libraries() -> ctypes.CDLL:
    """Where the functions of PyTorch, and of the libraries that it has loaded, are found."""
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def tensor_library() -> ctypes.CDLL | None:
    """Where PyTorch's stable C interface, `aoti_torch_*`, is found. None unless the offsets above are true."""
    probe = torch.empty(0, device="cpu")
    found = [ctypes.c_void_p.from_address(id(probe) + at).value for at in (CLASS_OFFSET, TENSOR_HANDLE_OFFSET)]
    if found == [id(type(probe)), probe._cdata]:
        return linked_libraries()
    warnings.warn("this PyTorch lays out tensors in a way we do not know, so launches take longer", stacklevel=1)
    return None


class Bit(NamedTuple):
    offset: int
    mask: int


def negation_bit() -> Bit | None:
    """Where a TensorImpl says that its values are the negatives of its memory. The C interface does not tell."""
    plain = torch.empty(0, device="cpu").view(0)
    negated = plain._neg_view()
    keys = [torch._C._dispatch_keys(x).raw_repr() for x in (plain, negated)]
    for offset in range(0, _TENSOR_IMPL_BYTES, 8):
        if [ctypes.c_uint64.from_address(x._cdata + offset).value for x in (plain, negated)] == keys:
            return Bit(offset, keys[0] ^ keys[1]) if keys[0] != keys[1] else None
    return None


def current_stream_getter() -> Callable[[int], int]:
    """A function from a device index to its current stream's handle, which builds no Stream object."""
    return torch._C._cuda_getCurrentRawStream


def run_at_trace_time(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def has_one_value(number: Any) -> bool:
    """Whether a number that is being traced is the same in every run of the graph."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def fix_value(number: Any) -> Any:
    """The present value of a number that is being traced. The graph is compiled again when it changes."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def never_traced(fn: F) -> F:
    """Keep Dynamo out of `fn` and all that it calls. Unlike `torch.compiler.disable`, this adds no wrapper."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn
