"""Scans, one level of the axis's digits at a time.

Scanning [1024] with 4 neighbours a thread, 32 lanes, 4 warps and 2 repeats has those four levels. Going up, each
level scans its members and hands their total to the next. Coming down, each member is joined by what precedes it:

    4 registers   3 combines
    32 lanes      5 shuffles and combines
    4 warps       totals go through shared memory
    2 registers   nothing precedes the first; the second follows the first's total

A combiner has no identity, so what precedes a member comes with a predicate that says whether anything does.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import itemsize, scalar
from torch_tiles.codegen.nvptx.emit.ptx import FALSE, TRUE, Address, known
from torch_tiles.ir import Op


class _Span(NamedTuple):
    """The combination of some neighbouring elements, one value for each operand, unless there are none."""

    values: list[ll.Value]
    exists: ll.Value = TRUE


_EMPTY = _Span([], FALSE)
_Level = int | list[int]  # how many registers, or which thread digits


class _Scan:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op, self.thread, self.cta = context, op, context.thread, context.cta
        self.axis, self.layout = op.attributes["axis"], context.layouts[op.operands[0]]
        self.reverse = bool(op.attributes.get("reverse"))
        self.arithmetic, self.exchanges = context.arithmetic, iter(op.attributes.get("exchanges", ()))
        # Forwards the padding comes last and harms nothing. Backwards it comes first, and spans may be empty.
        self.ragged = self.reverse and self.layout.has_padding(self.axis)

    def run(self) -> list[list[ll.Value]]:
        axis, offsets, sign = self.axis, self.layout.offsets, -1 if self.reverse else 1
        at = [each[axis] for each in offsets]
        order = sorted(range(len(offsets)), key=lambda r: (offsets[r][:axis], offsets[r][axis + 1 :], sign * at[r]))
        members = []
        for register in order:
            values = [self.context.registers.scalar(operand, register) for operand in self.op.operands]
            members.append(_Span(values, self.thread.inside(self.layout, axis, at[register]) if self.ragged else TRUE))
        levels = self.layout.levels(axis)
        run = levels.pop(0) if levels and isinstance(levels[0], int) else 1
        assert isinstance(run, int)
        groups = self._accumulate(members, run)
        before = self._preceding(levels, [group[-1] for group in groups])
        results = [
            self._join(carry, span).values for carry, group in zip(before, groups, strict=True) for span in group
        ]
        return [values for _, values in sorted(zip(order, results, strict=True), key=lambda pair: pair[0])]

    def _join(self, earlier: _Span, later: _Span) -> _Span:
        """Where the earlier one exists so does the later, since the only elements that do not exist come first."""
        if known(earlier.exists) == 0:
            return later
        if not later.values:
            return earlier
        both = self.context.apply(self.op.regions[0], earlier.values, later.values)
        values = [self.arithmetic.choose(earlier.exists, *pair) for pair in zip(both, later.values, strict=True)]
        return _Span(values, later.exists)

    def _join_carries(self, outer: _Span, inner: _Span) -> _Span:
        """Either may be missing, since the first member of a level has nothing before it."""
        if known(outer.exists) == 0 or known(inner.exists) == 0:
            return inner if known(outer.exists) == 0 else outer
        joined = self._join(outer, inner).values
        values = [self.arithmetic.choose(inner.exists, *pair) for pair in zip(joined, outer.values, strict=True)]
        return _Span(values, self.arithmetic.any_of(outer.exists, inner.exists))

    def _accumulate(self, members: list[_Span], size: int) -> list[list[_Span]]:
        return [list(itertools.accumulate(members[at : at + size], self._join)) for at in range(0, len(members), size)]

    def _preceding(self, levels: list[_Level], members: list[_Span]) -> list[_Span]:
        """For each member, the combination of all that comes before it."""
        if not levels:
            return [_EMPTY] * len(members)
        level = levels[0]
        if isinstance(level, int):
            groups = self._accumulate(members, level)
            inner, totals = [[_EMPTY, *group[:-1]] for group in groups], [group[-1] for group in groups]
        else:
            across = self._across_lanes if level[0] in self.cta.lanes else self._across_warps
            pairs = across(level, members, levels[1:] != [])
            inner, totals = [[before] for before, _ in pairs], [total for _, total in pairs]
        outer = self._preceding(levels[1:], totals)
        return [self._join_carries(carry, span) for carry, spans in zip(outer, inner, strict=True) for span in spans]

    def _flip(self, positions: list[int], number: ll.Value) -> ll.Value:
        """Between a thread's number and its rank in the scan."""
        return self.arithmetic.index("sub", I32(self.cta.count(positions) - 1), number) if self.reverse else number

    def _across_lanes(self, positions: list[int], members: list[_Span], wants_total: bool) -> list[tuple[_Span, _Span]]:
        thread, index, count = self.thread, self.arithmetic.index, self.cta.count(positions)
        rank = self._flip(positions, thread.number(positions))

        def source(other_rank: ll.Value) -> ll.Value:
            return thread.peer(positions, self._flip(positions, index("and", other_rank, count - 1)))

        def fetched(span: _Span, lane: ll.Value, exists: ll.Value) -> _Span:
            theirs = thread.shuffle("idx", span.exists, lane) if self.ragged else TRUE
            values = [thread.shuffle("idx", value, lane) for value in span.values]
            return _Span(values, self.arithmetic.all_of(exists, theirs))

        distances = [1 << step for step in range(len(positions))]
        steps = [(source(index("sub", rank, distance)), index("ge", rank, distance)) for distance in distances]
        last, found = source(I32(count - 1)), []
        for span in members:
            for step in steps:
                span = self._join(fetched(span, *step), span)
            found.append((fetched(span, *steps[0]), fetched(span, last, TRUE) if wants_total else _EMPTY))
        return found

    def _across_warps(self, positions: list[int], members: list[_Span], wants_total: bool) -> list[tuple[_Span, _Span]]:
        """All members' spans go to every block concerned, in buffers of [member][rank][thread apart]."""
        context, thread, cta, index = self.context, self.thread, self.cta, self.arithmetic.index
        shared, count, exchange = context.shared, cta.count(positions), next(self.exchanges)
        apart, starts = exchange.apart, exchange.offsets
        blocks = [position for position in positions if position in cta.blocks]
        payloads = [[*span.values, span.exists] if self.ragged else span.values for span in members]
        row, types = cta.count(apart), [value.type for value in payloads[0]]
        rank = self._flip(positions, thread.number(positions))

        def addresses(slot: ll.Value, member: int, further: int, block: ll.Value | None = None) -> list[Address]:
            return [
                Address(shared.base(index("mul", slot, size), block), start + (member * count + further) * row * size)
                for start, size in zip(starts, map(itemsize, types), strict=True)
            ]

        with shared.writing(exchange):
            slot = index("add", index("mul", rank, row), thread.number(apart))
            writes = thread.is_first([p for p in range(cta.blocks.start) if p not in apart and p not in positions])
            for block in [thread.peer(blocks, I32(peer)) for peer in range(cta.count(blocks))] if blocks else [None]:
                for member, payload in enumerate(payloads):
                    for address, value in zip(addresses(slot, member, 0, block), payload, strict=True):
                        shared.write(address, [value], writes, bool(blocks))
        found = []
        for member in range(len(members)):
            running = before = _EMPTY
            for other in range(count if wants_total else count - 1):
                pairs = zip(addresses(thread.number(apart), member, other), types, strict=True)
                values = [scalar(context.builder, *shared.read(address, type_)) for address, type_ in pairs]
                running = self._join(running, _Span(values[:-1], values[-1]) if self.ragged else _Span(values))
                if other < count - 1:
                    before = self._pick(index("gt", rank, other), running, before)
            found.append((before, running))
        return found

    def _pick(self, condition: ll.Value, chosen: _Span, other: _Span) -> _Span:
        if not other.values:
            return _Span(chosen.values, self.arithmetic.all_of(condition, chosen.exists))
        values = [self.arithmetic.choose(condition, *pair) for pair in zip(chosen.values, other.values, strict=True)]
        exists = self.arithmetic.choose(condition, chosen.exists, other.exists) if self.ragged else other.exists
        return _Span(values, exists)


def emit_scan(context: Context, op: Op) -> None:
    for result, registers in zip(op.results, zip(*_Scan(context, op).run(), strict=True), strict=True):
        context.registers.define(result, registers)
