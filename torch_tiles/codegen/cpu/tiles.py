"""Tiles as recipes: a value is computed at the point where a loop asks for it.

For `y = exp(x - top[:, None])`, asking for y at (row, 16 columns from c) asks for x there, which is one vector load,
and for top at (row), which is one scalar load outside the column loop. Only `held` values exist anywhere else:
scalars in registers, and tiles in scratch memory.
"""

from __future__ import annotations

from dataclasses import replace

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.cpu.accesses import Accesses
from torch_tiles.codegen.cpu.loops import Loops
from torch_tiles.codegen.cpu.numbers import HostArithmetic
from torch_tiles.codegen.cpu.points import ZERO, Point, Sweep, axes_of, extents_of, viewed
from torch_tiles.codegen.cpu.scratch import Scratch, ScratchBuffer, row_major
from torch_tiles.codegen.llvm import I32, I64
from torch_tiles.ir import Op, Value


class Tiles:
    def __init__(
        self, loops: Loops, arithmetic: HostArithmetic, scratch: Scratch, facts: Facts, addressing: set[Value]
    ) -> None:
        self.loops, self.builder, self.arithmetic = loops, loops.builder, arithmetic
        self.scratch, self.facts, self._addressing = scratch, facts, addressing
        self.held: dict[Value, ll.Value | ScratchBuffer] = {}
        self.accesses = Accesses(self)

    def at(self, value: Value, point: Point) -> ll.Value:
        """The value's elements at a point: a vector, or a scalar if they are all the same."""
        held = self.held.get(value)
        if held is not None and not isinstance(held, ScratchBuffer):
            return held
        return self.loops.once((value, point), point.depth, lambda: self._compute(value, point))

    def lanes_at(self, value: Value, point: Point) -> ll.Value:
        """Likewise, but a vector whenever the point is one."""
        return self.spread(self.at(value, point), point.lanes)

    def scalar(self, value: Value) -> ll.Value:
        return self.at(value, Point())

    def spread(self, number: ll.Value, lanes: int | None) -> ll.Value:
        return number if lanes is None or llvm.lanes_of(number) else llvm.splat(self.builder, number, lanes)

    def lower(self, op: Op, operands: list[ll.Value]) -> ll.Value:
        """An elementwise op on any mix of scalars and vectors."""
        lanes = next(filter(None, map(llvm.lanes_of, operands)), None)
        condition = operands[:1] if op.opcode == "select" else []  # stays a scalar if it is one, and may be a branch
        return self.arithmetic.lower(op, condition + [self.spread(x, lanes) for x in operands[len(condition) :]])

    def _compute(self, value: Value, point: Point) -> ll.Value:
        if value in self.held:
            return self.read(self.held[value], point)
        is_uniform = point.dim is not None and self.facts[value].constancy(axes_of(value)[point.dim]) >= (
            point.lanes or 1
        )
        if is_uniform and value in self._addressing:
            return self.at(value, point.first)
        if view := viewed(value, point):
            return self.at(*view)
        op = value.producer
        assert op is not None
        match op.opcode:
            case "arange":
                return self._arange(op.attributes["start"], point)
            case "load":
                return self.accesses.load(op, point)
            case "reshape":
                return self.read(replace(self.held[op.operands[0]], strides=row_major(extents_of(value))), point)
            case "join":
                return self._join(op, point)
            case "gather":
                return self._gather(op, point)
        return self.lower(op, [self.at(operand, point) for operand in op.operands])

    def _arange(self, start: int, point: Point) -> ll.Value:
        coordinate = point.coordinates[0] if point.coordinates else ZERO
        first = self.builder.add(self.builder.trunc(coordinate.value, I32), I32(start))
        if point.lanes is None:
            return first
        return self.builder.add(self.spread(first, point.lanes), _multiples(I32, 1, point.lanes))

    def _join(self, op: Op, point: Point) -> ll.Value:
        last = len(point.coordinates) - 1
        sides = [self.lanes_at(side, point.pick(range(last))) for side in op.operands]
        if point.dim == last:
            return self.accesses.vector_from(sides)
        return self.builder.select(self.builder.icmp_unsigned("==", point.coordinates[last].value, I64(0)), *sides)

    def _gather(self, op: Op, point: Point) -> ll.Value:
        (source, index), axis, builder = op.operands, op.attributes["axis"], self.builder
        if not axes_of(source):
            return self.scalar(source)
        buffer, wide = self.held[source], llvm.vector_of(I64, point.lanes)
        strides = dict(zip(axes_of(source), buffer.strides, strict=True))
        xor, lanes = op.attributes.get("xor"), point.lanes or 1
        is_along = point.dim is not None and axes_of(index)[point.dim] == axis
        if xor and source.shape[axis].bit_count() == 1 and (lanes.bit_count() == 1 or not is_along):
            return self._butterfly(buffer, point, axes_of(source).index(axis), xor)
        across = tuple(0 if other == axis else strides[other] for other in axes_of(index))
        start = self.spread(self._address(replace(buffer, strides=across), point), point.lanes)
        # An index out of range gives some element of the tile, never other memory.
        chosen = builder.zext(self.lanes_at(index, point), wide)
        chosen = llvm.intrinsic(builder, "umin", chosen, llvm.constant(wide, source.shape[axis] - 1))
        offsets = builder.mul(chosen, llvm.constant(wide, strides.get(axis, 0)))
        if point.dim is not None and point.lanes:
            offsets = builder.add(offsets, _multiples(I64, across[point.dim], point.lanes))
        addresses = builder.gep(start, [offsets], source_etype=self.arithmetic.stored_type(source.element))
        return self.accesses.gather(addresses, source.element)

    def _butterfly(self, buffer: ScratchBuffer, point: Point, dim: int, xor: int) -> ll.Value:
        """The elements whose coordinates differ by the bits of `xor`: another vector, with its lanes shuffled."""
        lanes, own = point.lanes if point.dim == dim and point.lanes else 1, point.coordinates[dim]
        partner = point.moved(dim, replace(own, value=self.builder.xor(own.value, I64(xor & -lanes))))
        found, order = self.read(buffer, partner), [lane ^ xor % lanes for lane in range(lanes)]
        return llvm.shuffle(self.builder, found, order) if xor % lanes else found

    def allocate(self, value: Value) -> ScratchBuffer:
        return self.scratch.allocate(value.element, extents_of(value))

    def fill(self, buffer: ScratchBuffer, value: Value, sweep: Sweep) -> None:
        sweep.run(self.loops, lambda point: self.write(buffer, point, self.at(value, point)))

    def _address(self, buffer: ScratchBuffer, point: Point) -> ll.Value:
        address, stored = self.scratch.address(buffer), self.arithmetic.stored_type(buffer.element)
        for index, stride in zip(point.coordinates, buffer.strides, strict=True):
            offset = self.builder.mul(index.value, I64(stride), flags=["nsw"])
            address = self.builder.gep(address, [offset], inbounds=True, source_etype=stored)
        return address

    def read(self, buffer: ScratchBuffer, point: Point) -> ll.Value:
        stride = 1 if point.dim is None else buffer.strides[point.dim]
        return self.accesses.read(self._address(buffer, point), buffer.element, stride, point.lanes)

    def write(self, buffer: ScratchBuffer, point: Point, numbers: ll.Value) -> None:
        stride = 1 if point.dim is None else buffer.strides[point.dim]
        self.accesses.write(self._address(buffer, point), buffer.element, stride, self.spread(numbers, point.lanes))


def _multiples(element: ll.Type, step: int, lanes: int) -> ll.Constant:
    return ll.Constant(ll.VectorType(element, lanes), [step * lane for lane in range(lanes)])
