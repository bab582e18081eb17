"""Moves tiles between threads through shared memory: a change of layout, a gather, or a copy to replicas.

A change of layout inside a block follows a plan of `transfers.py`. Everything else publishes the tile register by
register, and each thread then works out from an element's coordinates which register of which thread held it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import Register, itemsize, pack, unpack
from torch_tiles.codegen.nvptx.emit.ptx import Address
from torch_tiles.codegen.nvptx.layouts.registers import Layout, row_major_strides
from torch_tiles.codegen.nvptx.layouts.shared import BANK_ROW_BYTES
from torch_tiles.codegen.nvptx.layouts.transfers import Side, Transfer
from torch_tiles.codegen.nvptx.passes.allocate_shared import Exchange, butterfly_of
from torch_tiles.ir import Op, Value


def emit_convert(context: Context, op: Op) -> None:
    exchanges, transfers, moves = iter(op.attributes["exchanges"]), op.attributes["transfers"], []
    for place, (source, result) in enumerate(zip(op.operands, op.results, strict=True)):
        if place in transfers:
            moves.append(_Move(context, source, result, transfers[place]))
        else:
            context.registers.define(result, _look_up(context, next(exchanges), source, context.layouts[result]))
    for round_, exchange in enumerate(exchanges):
        active = [move for move in moves if round_ < len(move.transfer.rounds)]
        with context.shared.writing(exchange):
            for move, start in zip(active, exchange.offsets, strict=True):
                move.write(round_, start)
        for move, start in zip(active, exchange.offsets, strict=True):
            move.read(round_, start)
    for move in moves:
        context.registers.define(move.result, [move.arrived[register] for register in range(len(move.arrived))])


class _Move:
    def __init__(self, context: Context, source: Value, result: Value, transfer: Transfer) -> None:
        self.context, self.source, self.result, self.transfer = context, source, result, transfer
        self.type = context.type_of(source)
        self.arrived: dict[int, Register] = {}

    def write(self, round_: int, start: int) -> None:
        context, side = self.context, self.transfer.writer
        first = context.thread.is_first([p for p in side.layout.positions(None) if p not in context.cta.blocks])
        addresses = _Addresses(context, self.transfer, side, start)
        for vector, offset in self.transfer.rounds[round_][0]:
            when = context.arithmetic.all_of(first, context.thread.holds(side.layout, vector[0]))
            values = [context.registers.get(self.source, register) for register in vector]
            write_vector(context, side, addresses.at(offset), values, when)

    def read(self, round_: int, start: int) -> None:
        context, side = self.context, self.transfer.reader
        addresses = _Addresses(context, self.transfer, side, start)
        for vector, offset in self.transfer.rounds[round_][1]:
            values = read_vector(context, side, vector, addresses.at(offset), self.type)
            self.arrived.update(zip(vector, values, strict=True))


def write_vector(context: Context, side: Side, address: Address, values: list[Register], when: ll.Value) -> None:
    if side.matrix is None:
        return context.shared.write(address, values, when)
    words = pack(context.builder, values)
    sources = ", ".join(f"${index + 1}" for index in range(len(words)))
    text = f"stmatrix.sync.aligned.m8n8{side.matrix}.shared.b16 [$0+{address.offset}], {{{sources}}};"
    ptx.guarded(context.builder, text, [address.base, *words], when)


def read_vector(context: Context, side: Side, vector: list[int], address: Address, type_: ll.Type) -> list[Register]:
    if side.matrix is None:
        return context.shared.read(address, type_, len(vector), context.thread.holds(side.layout, vector[0]))
    count = len(vector) * itemsize(type_) // 4
    results = ", ".join(f"${index}" for index in range(count))
    text = f"ldmatrix.sync.aligned.m8n8{side.matrix}.shared.b16 {{{results}}}, [${count}+{address.offset}];"
    words = ptx.assembly(context.builder, text, [I32] * count, [address.base], pure=False)
    return unpack(context.builder, words, type_, len(vector))


class _Addresses:
    """A swizzle is linear under xor, so where a thread's bits and an offset's are apart, few bases serve all."""

    def __init__(self, context: Context, transfer: Transfer, side: Side, start: int) -> None:
        self.context, self.swizzle, self.start = context, transfer.swizzle, start
        weights = transfer.weights(side)
        self.own = context.thread.weighted(enumerate(weights))
        reach = sum(weight * (digit.size - 1) for weight, digit in zip(weights, side.threads, strict=True))
        binary = all(w == 0 or (w.bit_count() == 1 and d.size == 2) for w, d in zip(weights, side.threads, strict=True))
        self.own_bits = functools.reduce(operator.or_, weights) if binary else (1 << reach.bit_length()) - 1
        self.bases: dict[tuple[int, int], ll.Value] = {}

    def at(self, offset: int) -> Address:
        swizzle, builder = self.swizzle, self.context.builder
        if not swizzle.mask:
            added, flipped, rest = 0, 0, offset
        elif offset & self.own_bits:
            period = (swizzle.mask + 1) << swizzle.shift
            added, flipped, rest = offset % period, 0, offset - offset % period
        else:
            added, flipped, rest = 0, swizzle(offset) % BANK_ROW_BYTES, offset - offset % BANK_ROW_BYTES
        if (added, flipped) not in self.bases:
            swizzled = self.context.shared.swizzled(swizzle, builder.add(self.own, I32(added)))
            self.bases[added, flipped] = self.context.shared.base(builder.xor(swizzled, I32(flipped)))
        return Address(self.bases[added, flipped], self.start + rest)


class _Published:
    """A tile in shared memory as [register][thread], each block holding its own part. Only first replicas write."""

    def __init__(self, context: Context, exchange: Exchange, layout: Layout, registers: Sequence[Register]) -> None:
        self.context, self.layout, self.type = context, layout, registers[0].type
        self.holders, self.remote, (self.start,) = exchange.apart, exchange.remote_reads, exchange.offsets
        thread, cta, shared, size = context.thread, context.cta, context.shared, itemsize(self.type)
        with shared.writing(exchange):
            base = shared.base(thread.number(self.holders, size))
            first = thread.is_first([position for position in layout.positions(None) if position not in cta.blocks])
            for index, register in enumerate(registers):
                shared.write(Address(base, self.start + index * cta.count(self.holders) * size), [register], first)

    def read_flipped(self, positions: list[int], registers: list[int]) -> list[Register]:
        """Registers of the thread that is this one but for some binary digits."""
        context, size = self.context, itemsize(self.type)
        flipped = sum(context.cta.count(self.holders[: self.holders.index(position)]) for position in positions)
        base = context.shared.base(context.builder.xor(context.thread.number(self.holders, size), I32(flipped * size)))
        pitch = context.cta.count(self.holders) * size
        return [context.shared.read(Address(base, self.start + each * pitch), self.type)[0] for each in registers]

    def read(self, coordinates: Sequence[ll.Value], when: ll.Value) -> Register:
        cta, index, layout = self.context.cta, self.context.arithmetic.index, self.layout
        builder = self.context.builder

        def located(digits: Sequence[tuple[int, int | None, int]], weights: Sequence[int]) -> ll.Value:
            total = I32(0)
            for (size, dim, stride), weight in zip(digits, weights, strict=True):
                if dim is not None:
                    digit = builder.urem(builder.udiv(coordinates[dim], I32(stride)), I32(size))
                    total = index("add", builder.mul(digit, I32(weight)), total)
            return total

        digits = [*(layout.threads[position] for position in self.holders), *layout.registers]
        weights = [itemsize(self.type) * weight for weight in row_major_strides([d.size for d in reversed(digits)])]
        blocks = layout.threads[cta.blocks.start :]
        block = located(blocks, [cta.weight(position) for position in cta.blocks]) if self.remote else None
        address = Address(self.context.shared.base(located(digits, weights[::-1]), block), self.start)
        return self.context.shared.read(address, self.type, 1, when, self.remote)[0]


def _coordinates(context: Context, layout: Layout, register: int) -> list[ll.Value]:
    return [context.thread.coordinate(layout, dim, offset) for dim, offset in enumerate(layout.offsets[register])]


def _look_up(context: Context, exchange: Exchange, source: Value, target: Layout) -> list[Register]:
    layout, index = context.layouts[source], context.arithmetic.index
    published, found = _Published(context, exchange, layout, context.registers.all(source)), []
    for register in range(target.register_count):
        coordinates = _coordinates(context, target, register)
        if layout.shape != target.shape:
            flat = I32(0)
            for coordinate, stride in zip(coordinates, row_major_strides(target.shape), strict=True):
                flat = index("add", index("mul", coordinate, stride), flat)
            pairs = zip(layout.shape, row_major_strides(layout.shape), strict=True)
            coordinates = [index("rem", index("div", flat, stride), size) for size, stride in pairs]
        found.append(published.read(coordinates, context.thread.holds(target, register)))
    return found


def _butterfly(context: Context, op: Op, flipped: int, positions: list[int]) -> list[Register]:
    """Each element's partner is in the same thread, in another lane, or at a known place of the published tile."""
    layout, axis, cta = context.layouts[op.result], op.attributes["axis"], context.cta
    partners = [layout.register_at[(*at[:axis], at[axis] ^ flipped, *at[axis + 1 :])] for at in layout.offsets]
    values = [context.registers.scalar(op.operands[0], register) for register in range(len(partners))]
    if "exchanges" in op.attributes:
        published = _Published(context, op.attributes["exchanges"][0], layout, values)
        return published.read_flipped(positions, partners)
    lanes = sum(map(cta.weight, positions))
    return [context.thread.shuffle("bfly", values[each], lanes) if lanes else values[each] for each in partners]


def emit_gather(context: Context, op: Op) -> None:
    route = butterfly_of(context.layouts, op)
    if route and not any(position in context.cta.blocks for position in route[1]):
        context.registers.define(op.result, _butterfly(context, op, *route))
        return
    (source, indices), axis = op.operands, op.attributes["axis"]
    layout, target = context.layouts[source], context.layouts[op.result]
    published, found = _Published(context, op.attributes["exchanges"][0], layout, context.registers.all(source)), []
    for register in range(target.register_count):
        coordinates = _coordinates(context, target, register)
        coordinates[axis] = context.registers.scalar(indices, register)
        within = context.builder.icmp_unsigned("<", coordinates[axis], I32(source.shape[axis]))
        when = context.arithmetic.all_of(context.thread.holds(target, register), within)
        found.append(published.read(coordinates, when))
    context.registers.define(op.result, found)


def define_in_replicas(context: Context, op: Op, by_register: dict[int, Register]) -> None:
    """Define an access's result. If it has an exchange, every replica gets what the first one holds."""
    layout, registers = context.layouts[op.result], [by_register[register] for register in range(len(by_register))]
    for exchange in op.attributes.get("exchanges", ()):
        published, holds = _Published(context, exchange, layout, registers), context.thread.holds
        registers = [published.read(_coordinates(context, layout, r), holds(layout, r)) for r in range(len(registers))]
    context.registers.define(op.result, registers)
