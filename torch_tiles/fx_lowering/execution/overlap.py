"""Guards a graph that changes an input against calls whose inputs overlap otherwise than those it was traced with.

Dynamo checks only that one tensor is not passed twice. Such a call runs Dynamo's graph op by op, as eager would.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals.compilation import storage_identity


def with_overlap_guard(
    graph: fx.GraphModule, example_inputs: Sequence[Any], written: set[int], function: Callable[..., Any]
) -> Callable[..., Any]:
    if (is_foreseen := overlap_test(example_inputs, written)) is None:
        return function

    def call(*args: Any) -> Any:
        if is_foreseen(args):
            return function(*args)
        warnings.warn("inputs overlap otherwise than when they were traced, so this call runs uncompiled", stacklevel=2)
        return graph.forward(*args)

    return call


def overlap_test(example_inputs: Sequence[Any], written: set[int]) -> Callable[[Sequence[Any]], bool] | None:
    """Whether a call's inputs overlap as these do; None if no overlap matters. It can be pickled."""
    movable = compilation.movable_inputs(example_inputs)
    if len(movable) < 2 or written.isdisjoint(movable):
        return None
    groups = _folded_groups(example_inputs, movable, written)
    return partial(_is_foreseen, movable, written, groups, [_placement(example_inputs, group) for group in groups])


def _is_foreseen(
    movable: list[int], written: set[int], groups: list[list[int]], traced: Any, args: Sequence[Any]
) -> bool:
    leader = {place: group[0] for group in groups for place in group}
    clashes = (pair for pair in overlapping_pairs(args, movable) if not written.isdisjoint(pair))
    stay_apart = all(leader.get(a, a) == leader.get(b, b) for a, b in clashes)
    return stay_apart and [_placement(args, group) for group in groups] == traced


def _folded_groups(args: Sequence[Any], movable: list[int], written: set[int]) -> list[list[int]]:
    """AOTAutograd passes a whole storage in place of its inputs, if any two of them overlap and any one is written."""
    sharing: dict[int, list[int]] = {}
    for place in movable:
        sharing.setdefault(storage_identity(args[place]), []).append(place)
    return [
        group for group in sharing.values() if not written.isdisjoint(group) and any(overlapping_pairs(args, group))
    ]


def _placement(args: Sequence[Any], group: list[int]) -> tuple[int, int, list[int]]:
    tensors = [args[place] for place in group]
    storages = len(set(map(storage_identity, tensors)))
    return storages, tensors[0].untyped_storage().nbytes(), [int(tensor.storage_offset()) for tensor in tensors]


def overlapping_pairs(args: Sequence[Any], places: list[int]) -> Iterator[tuple[int, int]]:
    """Each pair of inputs whose stretches of memory meet, in one storage or, as with a NumPy array's, in two."""
    open_ends: list[tuple[int, int]] = []
    for start, end, place in sorted([_stretch(args[place], place) for place in places]):
        if start < end:
            open_ends = [(stop, other) for stop, other in open_ends if stop > start]
            yield from ((other, place) for _, other in open_ends)
            open_ends.append((end, place))


def _stretch(tensor: torch.Tensor, place: int) -> tuple[int, int, int]:
    if type(tensor) is not torch.Tensor:  # DistributedDataParallel makes a first call with fake tensors
        return 0, 0, place
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes, place
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize, place
