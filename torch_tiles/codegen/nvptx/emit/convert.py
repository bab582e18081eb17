"""Moves tiles between threads through shared memory: a change of layout, a gather, or a copy to replicas.

A change of layout inside a block follows a plan of `swizzle.py`. Everything else publishes the tile register by
register, and each thread then works out from an element's coordinates which register of which thread held it.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import Register, itemsize, pack, unpack
from torch_tiles.codegen.nvptx.emit.ptx import Address
from torch_tiles.codegen.nvptx.emit.shared import BANK_ROW_BYTES
from torch_tiles.codegen.nvptx.layouts.registers import Layout, row_major_strides
from torch_tiles.codegen.nvptx.layouts.swizzle import Side, Transfer, plan_transfer
from torch_tiles.ir import Op, Value


def emit_convert(context: Context, op: Op) -> None:
    moves = []
    for source, result in zip(op.operands, op.results, strict=True):
        before, after = context.layouts[source], context.layouts[result]
        in_blocks = any(layout.threads[p].dim is not None for layout in (before, after) for p in context.cta.blocks)
        if in_blocks or before.shape != after.shape:
            context.registers.define(result, _look_up(context, source, after))
        else:
            moves.append(_Move(context, source, result))
    # The tiles of one op share a barrier.
    for round_ in range(max((len(move.rounds) for move in moves), default=0)):
        active = [move for move in moves if round_ < len(move.rounds)]
        sizes = [move.transfer.size for move in active]
        starts = context.shared.allocate(sizes)
        context.shared.begin(starts, sizes, writes=True)
        for move, start in zip(active, starts, strict=True):
            move.write(round_, start)
        context.shared.begin(starts, sizes, writes=False)
        for move, start in zip(active, starts, strict=True):
            move.read(round_, start)
    for move in moves:
        context.registers.define(move.result, [move.arrived[register] for register in range(len(move.arrived))])


class _Move:
    def __init__(self, context: Context, source: Value, result: Value) -> None:
        self.context, self.source, self.result, self.type = context, source, result, context.type_of(source)
        before, after = context.layouts[source], context.layouts[result]
        self.transfer = plan_transfer(before, after, itemsize(self.type), stmatrix=context.uses_wgmma)
        rounds: dict[tuple[int, ...], list[list[tuple[list[int], int]]]] = defaultdict(lambda: [[], []])
        for reads, side in enumerate((self.transfer.writer, self.transfer.reader)):
            for vector in side.vectors:
                round_, offset = self.transfer.locate(side, vector[0])
                rounds[round_][reads].append((vector, offset))
        self.rounds = list(rounds.values())
        self.arrived: dict[int, Register] = {}

    def write(self, round_: int, start: int) -> None:
        context, side = self.context, self.transfer.writer
        first = context.thread.is_first([p for p in side.layout.positions(None) if p not in context.cta.blocks])
        addresses = _Addresses(context, self.transfer, side, start)
        for vector, offset in self.rounds[round_][0]:
            when = context.arithmetic.all_of(first, context.thread.holds(side.layout, vector[0]))
            address, values = addresses.at(offset), [context.registers.get(self.source, r) for r in vector]
            if side.matrix is None:
                context.shared.write(address, values, when)
            else:
                words = pack(context.builder, values)
                sources = ", ".join(f"${index + 1}" for index in range(len(words)))
                text = f"stmatrix.sync.aligned.m8n8{side.matrix}.shared.b16 [$0+{address.offset}], {{{sources}}};"
                ptx.guarded(context.builder, text, [address.base, *words], when)

    def read(self, round_: int, start: int) -> None:
        context, side = self.context, self.transfer.reader
        addresses = _Addresses(context, self.transfer, side, start)
        for vector, offset in self.rounds[round_][1]:
            values = read_vector(context, side, vector, addresses.at(offset), self.type)
            self.arrived.update(zip(vector, values, strict=True))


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
        binary = all(
            w & (w - 1) == 0 and (digit.size == 2 or not w) for w, digit in zip(weights, side.threads, strict=True)
        )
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
            plain = builder.add(self.own, I32(added))
            flips = builder.mul(
                builder.and_(builder.lshr(plain, I32(swizzle.shift)), I32(swizzle.mask)), I32(swizzle.unit)
            )
            self.bases[added, flipped] = self.context.shared.base(builder.xor(builder.xor(plain, flips), I32(flipped)))
        return Address(self.bases[added, flipped], self.start + rest)


class _Published:
    """A tile in shared memory as [register][thread], each block holding its own part. Only first replicas write."""

    def __init__(self, context: Context, layout: Layout, registers: Sequence[Register], remote: bool) -> None:
        self.context, self.layout, self.remote, self.type = context, layout, remote, registers[0].type
        thread, cta, shared, size = context.thread, context.cta, context.shared, itemsize(self.type)
        self.holders = [p for p in range(cta.blocks.start) if layout.threads[p].dim is not None]
        self.row = cta.count(self.holders) * size
        sizes = [self.row * len(registers)]
        (self.start,) = starts = shared.allocate(sizes)
        shared.begin(starts, sizes, writes=True)
        base = shared.base(thread.number(self.holders, size))
        first = thread.is_first([position for position in layout.positions(None) if position not in cta.blocks])
        for index, register in enumerate(registers):
            shared.write(Address(base, self.start + index * self.row), [register], first)
        shared.begin(starts, sizes, writes=False, remote=remote)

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


def _spans_blocks(context: Context, layout: Layout) -> bool:
    return any(layout.threads[position].dim is not None for position in context.cta.blocks)


def _look_up(context: Context, source: Value, target: Layout) -> list[Register]:
    layout, index, first_block = context.layouts[source], context.arithmetic.index, context.cta.blocks.start
    stays = layout.shape == target.shape and layout.threads[first_block:] == target.threads[first_block:]
    published = _Published(context, layout, context.registers.all(source), _spans_blocks(context, layout) and not stays)
    found = []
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


def emit_gather(context: Context, op: Op) -> None:
    (source, indices), axis = op.operands, op.attributes["axis"]
    layout, target = context.layouts[source], context.layouts[op.result]
    published, found = _Published(context, layout, context.registers.all(source), _spans_blocks(context, layout)), []
    for register in range(target.register_count):
        coordinates = _coordinates(context, target, register)
        coordinates[axis] = context.registers.scalar(indices, register)
        within = context.builder.icmp_unsigned("<", coordinates[axis], I32(source.shape[axis]))
        found.append(
            published.read(coordinates, context.arithmetic.all_of(context.thread.holds(target, register), within))
        )
    context.registers.define(op.result, found)


def copy_to_replicas(context: Context, layout: Layout, registers: Sequence[Register]) -> Sequence[Register]:
    """Every replica gets what the first one holds."""
    replicas = layout.positions(None)
    if not replicas:
        return registers
    published = _Published(context, layout, registers, remote=max(replicas) in context.cta.blocks)
    return [
        published.read(_coordinates(context, layout, register), context.thread.holds(layout, register))
        for register in range(len(registers))
    ]
