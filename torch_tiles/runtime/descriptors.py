"""Tensor descriptors as arguments of a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from torch_tiles.errors import LaunchError
from torch_tiles.ir.descriptors import ALIGNMENT, MAX_RANK

_MAX_SIZE = 2**31 - 1  # offsets are int32


class DescriptorError(LaunchError, ValueError):
    """A descriptor breaks one of the copy engine's rules."""


@dataclass
class TensorDescriptor:
    """A kernel gets it as the result of `tl.make_tensor_descriptor`. An autotuner's hook may change `block_shape`."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():  # a graph makes it again, with real tensors, when it runs
            self.check()

    @staticmethod
    def from_tensor(tensor: torch.Tensor, block_shape: Sequence[int], padding: str = "zero") -> TensorDescriptor:
        return TensorDescriptor(tensor, tensor.shape, tensor.stride(), block_shape, padding)

    def check(self) -> None:
        """The block is checked at a launch."""
        ranks = [len(self.shape), len(self.strides), len(self.block_shape)]
        if len(set(ranks)) > 1 or not 1 <= ranks[0] <= MAX_RANK:
            raise DescriptorError(f"shape, strides and block_shape need one length from 1 to {MAX_RANK}, not {ranks}")
        if self.strides[-1] != 1:
            raise DescriptorError(f"a descriptor's last stride must be 1, and the strides are {list(self.strides)}")
        itemsize = self.base.dtype.itemsize
        check_array(self.base.data_ptr(), self.shape, [stride * itemsize for stride in self.strides[:-1]])


def set_allocator(allocator: Callable[[int, int, int | None], Any] | None) -> None:
    """Triton needs scratch memory for the descriptors that a kernel makes, and asks `allocator` for it.

    Here the launcher makes them, or else the kernel's own module has the room. So it is accepted and never called.
    """
    if allocator is not None and not callable(allocator):
        raise TypeError(f"an allocator is a function of (size, alignment, stream), not {type(allocator).__name__}")


class NullAllocator:
    """What programs give `set_allocator` to take their own away."""

    def __call__(self, size: int, alignment: int, stream: int | None) -> NoReturn:
        raise RuntimeError("a NullAllocator has no memory to give")


def check_array(address: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """The strides count bytes, and leave out that of the contiguous dimension."""
    if address % ALIGNMENT:
        message = f"a descriptor's base must be a multiple of {ALIGNMENT} bytes, and is {address % ALIGNMENT} past one"
        raise DescriptorError(message)
    if any(stride % ALIGNMENT or stride < 0 for stride in strides):
        message = f"a descriptor's strides must be multiples of {ALIGNMENT} bytes and not negative"
        raise DescriptorError(f"{message}; they are {list(strides)} bytes")
    if not all(0 <= size <= _MAX_SIZE for size in sizes):
        raise DescriptorError(f"a descriptor's sizes must be from 0 to {_MAX_SIZE}, not {list(sizes)}")
