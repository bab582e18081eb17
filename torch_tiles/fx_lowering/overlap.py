"""Guards a graph that changes an input against calls whose inputs overlap otherwise than those it was traced with.

Dynamo checks only that one tensor is not passed twice. Such a call runs Dynamo's graph op by op, as eager would.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_tiles.torch_internals import compilation


class _Overlap(NamedTuple):
    places: tuple[int, int]
    offsets: tuple[int, int]
    storage_bytes: int  # AOTAutograd passes the whole storage in their place
    in_one_storage: bool


def with_overlap_guard(
    graph: fx.GraphModule, example_inputs: Sequence[Any], written: set[int], function: Callable[..., Any]
) -> Callable[..., Any]:
    movable = compilation.movable_inputs(example_inputs)
    if len(movable) < 2 or written.isdisjoint(movable):
        return function
    # Tracing sees no overlap between two storages, as when a NumPy array is wrapped twice.
    traced = {overlap for overlap in _overlaps(example_inputs, movable, written) if overlap.in_one_storage}

    def call(*args: Any) -> Any:
        if _overlaps(args, movable, written) == traced:
            return function(*args)
        warnings.warn("inputs overlap otherwise than when they were traced, so this call runs uncompiled", stacklevel=2)
        return graph.forward(*args)

    return call


def _overlaps(args: Sequence[Any], movable: list[int], written: set[int]) -> set[_Overlap]:
    """Each pair of inputs whose stretches of memory meet, if one is written."""
    found: set[_Overlap] = set()
    open_ends: list[tuple[int, int]] = []
    for start, end, place in sorted([_stretch(args[place], place) for place in movable]):
        open_ends = [(stop, other) for stop, other in open_ends if stop > start]
        for _, other in open_ends:
            if start < end and (place in written or other in written):
                a, b = args[other], args[place]
                is_one = compilation.storage_identity(a) == compilation.storage_identity(b)
                offsets = (int(a.storage_offset()), int(b.storage_offset()))
                found.add(_Overlap((other, place), offsets, a.untyped_storage().nbytes(), is_one))
        open_ends.append((end, place))
    return found


def _stretch(tensor: torch.Tensor, place: int) -> tuple[int, int, int]:
    if type(tensor) is not torch.Tensor:  # DistributedDataParallel makes a first call with fake tensors
        return 0, 0, place
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes, place
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize, place
