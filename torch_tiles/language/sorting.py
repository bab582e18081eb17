"""`tl.sort`, and what is made of it.

It is a bitonic network whose comparators all point one way, so those that reach past the end can be left out.
"""

from __future__ import annotations

from torch_tiles.ir.types import int32, int64
from torch_tiles.language.arithmetic import where
from torch_tiles.language.constants import static_axis, static_int
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import convert, to_tensor
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.shapes import arange, coordinates, ravel, take, zeros_like
from torch_tiles.language.tile import Operand, Static, method, tensor


def _exchange(x: tensor, distance: tensor, axis: int, descending: bool) -> tensor:
    """Put each element in order with the one whose place differs by the bits of `distance`."""
    size = x.shape[axis]
    places = coordinates(size, axis, len(x.shape))
    partners = places ^ distance
    if size & (size - 1):
        partners = where(partners < size, partners, places)
    other = take(x, partners, axis)
    keeps_smaller = places > partners if descending else places < partners
    low, high = where(keeps_smaller, x, other), where(keeps_smaller, other, x)
    swap = (low > high) | ((low != low) & (high == high)) if x.dtype.is_floating() else low > high
    return where(swap, other, x)


@DSLFunction
def _network(x: Operand, axis: Static, descending: Static) -> tensor:
    # Run-time loops: unrolled, the 55 stages for 1,024 elements take seconds to compile.
    for level in range((x.shape[axis] - 1).bit_length()):
        for bit in range(level, -1, -1):
            x = _exchange(x, where(bit == level, (2 << level) - 1, 1 << bit), axis, descending)
    return x


@method
def sort(x: Operand, dim: Static = None, descending: Static = False) -> tensor:
    """Sort along one dimension, by default the last. NaN counts as the largest value."""
    x = to_tensor(x)
    return _network(x, static_axis("dim", -1 if dim is None else dim, len(x.shape)), bool(descending))


def bitonic_merge(x: Operand, dim: Static = None, descending: Static = False) -> tensor:
    """Sort a sequence that rises and then falls. Here any other is sorted too."""
    return sort(x, dim, descending)


def topk(x: Operand, k: Static, dim: Static = None) -> tensor:
    """The `k` largest values along one dimension, by default the last, with the largest first."""
    x = to_tensor(x)
    axis = static_axis("dim", -1 if dim is None else dim, len(x.shape))
    if not 0 < static_int("k", k) <= x.shape[axis]:
        raise ArgumentError("k", f"cannot take {k} of {x.shape[axis]} values", f"use 1 to {x.shape[axis]}")
    return take(_network(x, axis, True), coordinates(k, axis, len(x.shape)), axis)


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
