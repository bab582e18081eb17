"""Checks what a graph assumes of its inputs and Dynamo's guards do not. A call that fails runs op by op, as in eager.

Dynamo checks only that one tensor is not passed twice, but a graph that changes an input is compiled for the way in
which all its inputs overlap. PyTorch 2.11 also misses a parameter that is given another layout through `.data`.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, compress
from typing import Any

import torch
from torch import fx

from torch_tiles.runtime.launch.tensor_readers import placement_digester
from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals.compilation import storage_identity

_MOST_PLACEMENTS = 1024  # of the parameters: one for each layer that shares the graph


def with_input_guards(
    graph: fx.GraphModule, example_inputs: Sequence[Any], written: set[int], function: Callable[..., Any]
) -> Callable[..., Any]:
    if (guard := input_guard(graph, example_inputs, written)) is None:
        return function

    def call(*args: Any) -> Any:
        if (problem := guard.problem(args)) is None:
            return function(*args)
        warnings.warn(f"{problem}, so this call runs uncompiled", stacklevel=2)
        return graph.forward(*args)

    return call


def input_guard(graph: fx.GraphModule, example_inputs: Sequence[Any], written: set[int]) -> "InputGuard | None":
    """None if there is nothing to check. It can be pickled."""
    guard = InputGuard(example_inputs, written, compilation.static_layouts(graph))
    return guard if guard.layouts or (guard.written and len(guard.places) > 1) else None


class InputGuard:
    """Parameters and buffers are many and seldom move, so what was found of them is kept for each placement."""

    def __init__(self, inputs: Sequence[Any], written: set[int], layouts: dict[int, Any]) -> None:
        self.places, self.fixed = compilation.dense_inputs(inputs)
        self.written = written.intersection(self.places)
        self.layouts = {place: layouts[place] for place in self.fixed if place in layouts}
        self.movable = sorted(set(self.places).difference(self.fixed)) if self.written else []
        self.groups = _folded_groups(inputs, self.places, self.written)
        self.traced = [_placement(inputs, group) for group in self.groups]
        self._is_fixed = [place in self.fixed for place in range(len(inputs))]
        self._known: dict[int, tuple[list[int], list[int]]] = {}

    def problem(self, args: Sequence[Any]) -> str | None:
        digest = placement_digester()(*compress(args, self._is_fixed))
        if digest in self._known and not self.groups and not self._movable_overlaps(args, *self._known[digest]):
            return None
        if any(_layout(args[place]) != layout for place, layout in self.layouts.items()):
            return "a parameter's layout has changed since it was traced (torch.compiler.reset() traces it again)"
        if self.written and not self._overlap_as_traced(args):
            return "inputs overlap otherwise than when they were traced"
        if len(self._known) >= _MOST_PLACEMENTS:
            self._known.clear()
        stretches = sorted(_stretch(args[place], place) for place in self.fixed)
        self._known[digest] = [start for start, _, _ in stretches], [0, *accumulate((s[1] for s in stretches), max)]
        return None

    def _movable_overlaps(self, args: Sequence[Any], starts: list[int], furthest_ends: list[int]) -> bool:
        """`furthest_ends[i]` is how far the fixed inputs that start before the i-th reach."""
        reached = 0
        for start, end, _ in sorted([_stretch(args[place], place) for place in self.movable]):
            if start < reached or start < furthest_ends[bisect_left(starts, end)]:
                return True
            reached = end
        return False

    def _overlap_as_traced(self, args: Sequence[Any]) -> bool:
        leader = {place: group[0] for group in self.groups for place in group}
        clashes = (pair for pair in overlapping_pairs(args, self.places) if not self.written.isdisjoint(pair))
        is_foreseen = all(leader.get(a, a) == leader.get(b, b) for a, b in clashes)
        return is_foreseen and [_placement(args, group) for group in self.groups] == self.traced


def _layout(tensor: torch.Tensor) -> Any:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _folded_groups(args: Sequence[Any], places: list[int], written: set[int]) -> list[list[int]]:
    """AOTAutograd passes a whole storage in place of its inputs, if any two of them overlap and any one is written."""
    sharing: dict[int, list[int]] = {}
    for place in places:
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
    if type(tensor) not in (
        torch.Tensor,
        torch.nn.Parameter,
    ):  # DistributedDataParallel makes a first call with fake tensors
        return 0, 0, place
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes, place
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize, place
