"""`tl.sort`, and what is made of it.

It is a bitonic network whose comparators all point one way, so those that reach past the end can be left out. Each
stage pairs the places that differ by a fixed xor, which on a GPU is another register or a shuffle more often than not:

    8 elements    1;  3, 1;  7, 2, 1
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch_tiles.ir.types import float32, int32, int64
from torch_tiles.language.arithmetic import maximum, minimum, where
from torch_tiles.language.constants import static_axis, static_int
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import broadcast_all, cast, convert, stretch, to_tensor
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.shapes import arange, coordinates, ravel, take, zeros_like
from torch_tiles.language.tile import Operand, Static, emit, method, tensor

Keys = tuple[tensor, ...]
# Past this many elements the stages run in a loop, through shared memory. Unrolled, they take seconds to compile.
_MOST_UNROLLED = 4096


def _distances(size: int) -> Iterator[int]:
    for level in range((size - 1).bit_length()):
        yield (2 << level) - 1
        yield from (1 << bit for bit in reversed(range(level)))


def _precedes(left: Sequence[tensor], right: Sequence[tensor]) -> tensor:
    less = left[0] < right[0]
    return less | ((left[0] == right[0]) & _precedes(left[1:], right[1:])) if left[1:] else less


def _exchange(keys: Keys, distance: int | tensor, axis: int, descending: bool) -> Keys:
    """Put each element in order with the one whose place differs by the bits of `distance`."""
    shape, size = keys[0].shape, keys[0].shape[axis]
    places = coordinates(size, axis, len(shape))
    partners = places ^ distance
    if isinstance(distance, int):
        others = [emit("gather", key, stretch(partners, shape), axis=axis, xor=distance) for key in keys]
        keeps_smaller = ((places & 1 << distance.bit_length() - 1) == 0) != descending
        may_overreach = size % (1 << distance.bit_length()) != 0
    else:
        others = [take(key, partners, axis) for key in keys]
        keeps_smaller, may_overreach = (places < partners) != descending, size.bit_count() > 1
    if len(keys) == 1 and keys[0].dtype.bits == 32:  # one instruction on a GPU
        chosen = [where(keeps_smaller, minimum(keys[0], others[0]), maximum(keys[0], others[0]))]
    else:
        swaps = _precedes(others, keys) == keeps_smaller  # swapping equal elements changes nothing
        chosen = [where(swaps, other, key) for other, key in zip(others, keys, strict=True)]
    if may_overreach:
        chosen = [where(partners < size, new, key) for new, key in zip(chosen, keys, strict=True)]
    return tuple(chosen)


@DSLFunction
def _rolled_network(keys: Operand, axis: Static, descending: Static) -> Any:
    for level in range((keys[0].shape[axis] - 1).bit_length()):
        for bit in range(level, -1, -1):
            keys = _exchange(keys, where(bit == level, (2 << level) - 1, 1 << bit), axis, descending)
    return keys


def _flip_negatives(bits: tensor) -> tensor:
    """Between a float's bits and an integer that is ordered as the float is."""
    return bits ^ ((bits >> bits.dtype.bits - 1) & bits.dtype.get_int_max_value())


def _to_key(x: tensor) -> tensor:
    if not x.dtype.is_floating():
        return x if x.dtype.bits >= 32 else convert(x, int32)
    integer = int64 if x.dtype.bits == 64 else int32
    x = x if x.dtype.bits == 64 else convert(x, float32)
    return where(x != x, integer.get_int_max_value(), _flip_negatives(cast(x, integer, bitcast=True)))


def _from_key(key: tensor, like: tensor) -> tensor:
    if like.dtype.is_floating():
        key = cast(_flip_negatives(key), like.dtype if like.dtype.bits == 64 else float32, bitcast=True)
    return convert(key, like.dtype)


@method
def sort(x: Operand, dim: Static = None, descending: Static = False) -> Any:
    """Sort along one dimension, by default the last. NaN counts as the largest value.

    A tuple of tiles is sorted as Python sorts tuples, so `tl.sort((values, places))` is stable and tells the order.
    """
    if isinstance(x, tuple) and not x:
        raise ArgumentError("x", "there is nothing to sort", "pass at least one tile")
    tiles = broadcast_all(*map(to_tensor, x if isinstance(x, tuple) else (x,)))
    if any(tile.dtype.is_ptr() for tile in tiles):
        raise ArgumentError("x", "pointers have no order", "sort their offsets")
    axis = static_axis("dim", -1 if dim is None else dim, len(tiles[0].shape))
    keys = tuple(map(_to_key, tiles))
    if tiles[0].numel > _MOST_UNROLLED:
        keys = _rolled_network(keys, axis, bool(descending))
    else:
        for distance in _distances(tiles[0].shape[axis]):
            keys = _exchange(keys, distance, axis, bool(descending))
    ordered = tuple(map(_from_key, keys, tiles))
    return ordered if isinstance(x, tuple) else ordered[0]


def bitonic_merge(x: Operand, dim: Static = None, descending: Static = False) -> tensor:
    """Sort a sequence that rises and then falls. Here any other is sorted too."""
    return sort(x, dim, descending)


def topk(x: Operand, k: Static, dim: Static = None) -> tensor:
    """The `k` largest values along one dimension, by default the last, with the largest first."""
    x = to_tensor(x)
    axis = static_axis("dim", -1 if dim is None else dim, len(x.shape))
    if not 0 < static_int("k", k) <= x.shape[axis]:
        raise ArgumentError("k", f"cannot take {k} of {x.shape[axis]} values", f"use 1 to {x.shape[axis]}")
    return take(sort(x, axis, True), coordinates(k, axis, len(x.shape)), axis)


@DSLFunction
def _count_below(ordered: Operand, bounds: Operand) -> tensor:
    """A binary search for each bound."""
    count = zeros_like(bounds)
    for bit in range(ordered.numel.bit_length() - 1, -1, -1):
        more = min(count + (1 << bit), ordered.numel)
        count = where(take(ordered, more - 1, 0) < bounds, more, count)
    return count


@method
def histogram(input: Operand, num_bins: Static, mask: Operand = None) -> tensor:
    """How often each of 0 to `num_bins - 1` occurs where the mask is on, as int32."""
    if not (input := to_tensor(input)).dtype.is_int():
        raise ArgumentError("input", f"histogram needs integers, not {input.dtype}", "cast it with .to(tl.int32)")
    values = convert(input, int64 if input.dtype.bits == 64 else int32)
    ordered = sort(ravel(values if mask is None else where(mask, values, -1)))
    bins = arange(0, static_int("num_bins", num_bins))
    return _count_below(ordered, bins + 1) - _count_below(ordered, bins)
