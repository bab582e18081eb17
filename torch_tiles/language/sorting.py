"""`tl.sort`: a bitonic network whose comparators all point one way, so those that reach past the end can be skipped."""

from __future__ import annotations

from torch_tiles.language.arithmetic import where
from torch_tiles.language.constants import static_axis
from torch_tiles.language.conversion import to_tensor
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.shapes import coordinates, take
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
