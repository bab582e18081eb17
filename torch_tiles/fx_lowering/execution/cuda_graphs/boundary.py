"""All that replaying needs to know of a program. A package stores it, so it holds nothing of the compiler's."""

from dataclasses import dataclass
from typing import Any

import torch


def extent(shape: Any, strides: Any) -> Any:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Boundary:
    """How inputs and outputs, named by position, cross into and out of a CUDA graph. `StaticTensors` works it out."""

    input_count: int
    peak_bytes: int
    devices: set[torch.device]
    numbers: list[int]  # inputs that are no tensors
    shaped: list[int]  # inputs whose sizes vary
    in_place: list[int]  # inputs that the graph uses where they lie
    saved: list[int]  # those of them that a forward graph computed
    copied_in: list[int]
    passed_through: dict[int, int]  # for each output that views an input, that input
    static_outputs: list[int]  # outputs that stay in the graph's memory, for the backward pass
    copied_out: list[int]
    shares_pool: bool
