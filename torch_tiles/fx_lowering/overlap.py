"""Guards a graph that changes an input against calls whose inputs overlap otherwise than those it was traced with.

Dynamo checks only that one tensor is not passed twice. Such a call runs Dynamo's graph op by op, as eager would.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_tiles.torch_internals import compilation


def with_overlap_guard(
    graph: fx.GraphModule, example_inputs: Sequence[Any], written: set[int], function: Callable[..., Any]
) -> Callable[..., Any]:
    movable = compilation.movable_inputs(example_inputs)
    if len(movable) < 2 or written.isdisjoint(movable):
        return function
    traced = _overlaps(example_inputs, movable, written)

    def call(*args: Any) -> Any:
        if _overlaps(args, movable, written) == traced:
            return function(*args)
        warnings.warn("inputs overlap otherwise than when they were traced, so this call runs uncompiled", stacklevel=2)
        return graph.forward(*args)

    return call


def _overlaps(args: Sequence[Any], movable: list[int], written: set[int]) -> list[tuple[int, ...]]:
    """Each pair of inputs whose stretches of memory meet, if one is written, with where they start."""
    storages = [compilation.storage_identity(args[place]) for place in movable]
    if len(set(storages)) == len(storages):
        return []
    sharing: dict[int, list[int]] = {}
    for storage, place in zip(storages, movable, strict=True):
        sharing.setdefault(storage, []).append(place)
    found: list[tuple[int, ...]] = []
    for places in sharing.values():
        spans = {place: _span(args[place]) for place in places}
        for a, b in itertools.combinations(places, 2):
            if (a in written or b in written) and spans[a].start < spans[b].stop and spans[b].start < spans[a].stop:
                found.append((a, b, spans[a].start, spans[b].start))
    return found


def _span(tensor: torch.Tensor) -> range:
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start * tensor.itemsize, (last + 1) * tensor.itemsize) if tensor.numel() else range(0)
