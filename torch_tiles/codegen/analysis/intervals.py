"""Bounds on signed integers while code is emitted, so that masks which cannot be off are never built.

With 128 threads and runs of 8, register 40 of `arange(0, 50264)` lies in [5120, 6136]. Less `head % 8` it lies in
[5113, 6143], so `cols >= 0` and `cols < 50257` are both true there, and the access needs no predicate.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

Interval = tuple[int, int]

# Each takes its extremes at the corners of its operands' intervals.
_AT_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}
_ORDERINGS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


def everything(bits: int) -> Interval:
    return -(1 << (bits - 1)), (1 << (bits - 1)) - 1


def fits(interval: Interval, bits: int) -> bool:
    least, most = everything(bits)
    return least <= interval[0] and interval[1] <= most


def decide(opcode: str, a: Interval, b: Interval) -> bool | None:
    """The outcome of a comparison, if the intervals settle it."""
    if opcode in _ORDERINGS:
        outcomes = {_ORDERINGS[opcode](x, y) for x, y in ((a[0], b[1]), (a[1], b[0]))}
        return outcomes.pop() if len(outcomes) == 1 else None
    return opcode == "ne" if a[1] < b[0] or b[1] < a[0] else None


def combine(opcode: str, a: Interval, b: Interval, bits: int) -> Interval:
    """Where the result of a binary op lies. One that may wrap can be anything."""
    if opcode in _AT_CORNERS:
        corners = list(itertools.starmap(_AT_CORNERS[opcode], itertools.product(a, b)))
    elif opcode == "div" and b[0] > 0:
        corners = [x // y if x >= 0 else -(-x // y) for x in a for y in b]
    elif opcode == "rem" and b[0] > 0:
        corners = [max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)]
    elif opcode == "and" and (a[0] >= 0 or b[0] >= 0):
        corners = [0, min(high for low, high in (a, b) if low >= 0)]
    else:
        return everything(bits)
    interval = min(corners), max(corners)
    return interval if fits(interval, bits) else everything(bits)
