"""The runtime's only use of PyTorch's private and experimental API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])


def current_stream_getter() -> Callable[[int], int]:
    """A function from a device index to its current stream's handle, which builds no Stream object."""
    return torch._C._cuda_getCurrentRawStream


def run_at_trace_time(fn: F) -> F:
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


def example_tensor(dtype: torch.dtype) -> torch.Tensor:
    """A real, empty tensor, even while tensors are being faked or recorded."""
    with _disable_current_modes():
        return torch.empty(0, dtype=dtype, device="cpu")
