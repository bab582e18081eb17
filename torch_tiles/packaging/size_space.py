"""The values that a program's symbols may take, and the ones among them that a package is compiled for."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy

from torch_tiles.fx_lowering.loops.sizes import UNKNOWN_SIZE_GUESS

_UNBOUNDED = 1 << 31  # stands for a size with no limit; plans for it have 64-bit indices
# A step of 4 leaves a whole row's block a quarter full at worst. Above 65,536, plans have stopped changing.
BOUNDED_RUNGS = tuple(4**power for power in range(1, 9))
Point = dict[sympy.Symbol, int]


class SizeSpace:
    def __init__(
        self, hints: Point, ranges: Mapping[sympy.Symbol, tuple[int | None, int | None]], assumptions: Sequence[Any]
    ) -> None:
        self.symbols, self._hints, self._ranges = list(hints), hints, ranges
        # Such as batch * length <= 128, which no symbol's own range shows.
        self._limits = [each for each in assumptions if isinstance(each, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)]

    def most(self, symbol: sympy.Symbol) -> int:
        return self._ranges.get(symbol, (None, None))[1] or _UNBOUNDED

    def clamped(self, symbol: sympy.Symbol, value: int) -> int:
        return min(max(value, self._ranges.get(symbol, (None, None))[0] or 1, 1), self.most(symbol))

    def example(self, symbols: list[sympy.Symbol]) -> Point:
        return {s: self._hints[s] if s in self._hints else self.clamped(s, UNKNOWN_SIZE_GUESS) for s in symbols}

    def ladder(
        self, symbols: list[sympy.Symbol], rungs: Sequence[int] = (*BOUNDED_RUNGS, _UNBOUNDED)
    ) -> Iterator[Point]:
        """Along each symbol from the example, and along all at once. A rung past a limit stops at that limit."""
        points = {}
        for moved in (*([symbol] for symbol in symbols), symbols) if symbols else ():
            for rung in rungs:
                if point := self._point(symbols, moved, rung):
                    points[tuple(point.values())] = point
        return iter(points.values())

    def _point(self, symbols: list[sympy.Symbol], moved: list[sympy.Symbol], rung: int) -> Point | None:
        def at(value: int) -> Point:
            return self.example(symbols) | {symbol: self.clamped(symbol, value) for symbol in moved}

        if not self._breaks_a_limit(at(rung)):
            return at(rung)
        largest = bisect_left(range(rung), True, lo=1, key=lambda value: self._breaks_a_limit(at(value))) - 1
        return None if self._breaks_a_limit(at(largest)) else at(largest)

    def _breaks_a_limit(self, point: Point) -> bool:
        return any(not limit.subs(point) for limit in self._limits if limit.free_symbols <= point.keys())
