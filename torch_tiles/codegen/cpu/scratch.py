"""The memory that holds tiles between loop nests. Tiles whose lives do not overlap share it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir as ll

from torch_tiles.codegen.cpu.loops import Loops
from torch_tiles.codegen.llvm import I8, I64
from torch_tiles.ir import ElementType, Shape

CACHE_LINE = 64


@dataclass(eq=False, slots=True)
class Slot:
    size: int
    address: ll.Value
    offset: ll.Constant  # an operand of the address, set once all lives are known
    born: int
    last_used: int


@dataclass(frozen=True, slots=True)
class ScratchBuffer:
    slot: Slot
    element: ElementType
    strides: Shape  # in elements, one for each extent


def row_major(extents: Shape, innermost: int | None = None) -> Shape:
    """Dense strides, with one dimension moved last if asked."""
    order = sorted(range(len(extents)), key=lambda dim: dim == innermost)
    return tuple(math.prod(extents[d] for d in order[order.index(dim) + 1 :]) for dim in range(len(extents)))


class Scratch:
    def __init__(self, loops: Loops, base: ll.Value) -> None:
        self._loops, self._base = loops, base
        self._slots: list[Slot] = []
        self._clock = 0

    def allocate(self, element: ElementType, extents: Shape, innermost: int | None = None) -> ScratchBuffer:
        size = -(-math.prod(extents) * element.itemsize // CACHE_LINE) * CACHE_LINE
        offset = I64(0)
        address = self._loops.entry.gep(self._base, [offset], inbounds=True, source_etype=I8)
        self._slots.append(Slot(size, address, offset, self._clock, self._clock))
        return ScratchBuffer(self._slots[-1], element, row_major(extents, innermost))

    def address(self, buffer: ScratchBuffer) -> ll.Value:
        buffer.slot.last_used = self._clock
        return buffer.slot.address

    def tick(self) -> None:
        """Call between loop nests."""
        self._clock += 1

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around a kernel's own loop: what it uses from before must outlive all of its body."""
        self.tick()
        start = self._clock
        yield
        for slot in self._slots:
            if slot.born < start <= slot.last_used:
                slot.last_used = self._clock
        self.tick()

    def lay_out(self) -> int:
        """Give each slot the lowest offset that is free for its life, and return the bytes needed."""
        live: list[Slot] = []
        total = 0
        for slot in self._slots:
            live = [other for other in live if other.last_used >= slot.born]
            offset = 0
            for other in sorted(live, key=lambda other: other.offset.constant):
                if offset + slot.size <= other.offset.constant:
                    break
                offset = other.offset.constant + other.size
            slot.offset.constant = offset
            live.append(slot)
            total = max(total, offset + slot.size)
        return total
