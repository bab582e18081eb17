"""Launch grids, and the arithmetic that sizes them."""

from __future__ import annotations

import operator
from typing import Any

from torch_tiles.devices import GRID_LIMITS
from torch_tiles.errors import LaunchError


def cdiv(numerator: int, denominator: int) -> int:
    """Divide and round up."""
    return (numerator + denominator - 1) // denominator


def next_power_of_2(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    power = 1
    while power < number:  # under torch.compile this guards on a range of sizes, where bit_length would fix the size
        power *= 2
    return power


def checked_grid(grid: Any) -> tuple[int, int, int]:
    """Three extents, from the one to three that a user gave."""
    if type(grid) is tuple and 0 < len(grid) <= 3:  # the usual case, tested with no call
        x, y, z = (*grid, 1, 1)[:3]
        if type(x) is type(y) is type(z) is int and 0 <= x < 2**31 and 0 <= y < 2**16 and 0 <= z < 2**16:
            return x, y, z
    x, y, z = (_checked_extent(extent, axis) for axis, extent in enumerate(padded_grid(grid)))
    return x, y, z


def padded_grid(grid: Any) -> list[Any]:
    if not isinstance(grid, (tuple, list)) or not 0 < len(grid) <= 3:
        raise LaunchError(f"the grid must be a tuple of one to three integers, as in kernel[(4,)], not {grid!r}")
    return [*grid, 1, 1][:3]


def _checked_extent(extent: Any, axis: int) -> int:
    try:
        count = operator.index(extent)
    except TypeError:
        raise LaunchError(f"axis {axis} of the grid must be an integer, not {extent!r}") from None
    if not 0 <= count <= GRID_LIMITS[axis]:
        raise LaunchError(f"axis {axis} of the grid is {count}; it must be from 0 to {GRID_LIMITS[axis]}")
    return count
