"""Fills and reads the buffers of `layouts/shared.py`: with `cp.async` from global memory, or from and to registers."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.convert import read_vector, write_vector
from torch_tiles.codegen.nvptx.emit.memory import Footprint
from torch_tiles.codegen.nvptx.emit.packing import Register
from torch_tiles.codegen.nvptx.emit.ptx import Address
from torch_tiles.codegen.nvptx.layouts.registers import Digit, Offsets
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.layouts.transfers import matrix_side, plain_side, writing_side
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import Op, Value

PROXY_FENCE = "fence.proxy.async.shared::cta;"  # without it, wgmma and the copy engine need not see what a thread wrote


def slot_offset(context: Context, buffer: SharedBuffer, slot: Value) -> ll.Value:
    """In bytes from the start of shared memory."""
    index, start = context.arithmetic.index, context.kernel.buffers[buffer].start
    offset = index("add", index("mul", context.registers.scalar(slot), buffer.slot_bytes), start)
    return context.shared.common(offset) if buffer in context.kernel.rings else offset


class Addresses:
    """Elements that are whole periods of the swizzle apart share a register, which is set up outside all loops."""

    def __init__(self, context: Context, buffer: SharedBuffer, slot: ll.Value, threads: Sequence[Digit]) -> None:
        self.context, self.buffer, self.slot, self.threads = context, buffer, slot, threads
        self.bases: dict[Offsets, ll.Value] = {}

    def at(self, offsets: Offsets) -> Address:
        buffer, context = self.buffer, self.context
        near = tuple(offset % buffer.period(dim) for dim, offset in enumerate(offsets))
        if near not in self.bases:
            coordinates = [
                context.thread.weighted((p, digit.stride) for p, digit in enumerate(self.threads) if digit.dim == dim)
                for dim in range(len(near))
            ]
            with context.builder.goto_block(context.registers.outermost()):
                own = [context.builder.add(c, I32(o)) for c, o in zip(coordinates, near, strict=True)]
                base = context.shared.base(_swizzled(context, buffer, own))
            self.bases[near] = context.builder.add(base, self.slot)
        return Address(self.bases[near], sum(buffer.plain_offset(d, o - near[d]) for d, o in enumerate(offsets)))


def _swizzled(context: Context, buffer: SharedBuffer, coordinates: list[ll.Value]) -> ll.Value:
    builder, column, columns = context.builder, coordinates.pop(buffer.fast), I32(buffer.columns)
    plain = builder.mul(builder.udiv(column, columns), I32(buffer.panel_bytes))
    plain = builder.add(plain, builder.mul(builder.urem(column, columns), I32(buffer.dtype.itemsize)))
    for row in coordinates:
        plain = builder.add(plain, builder.mul(row, I32(buffer.width)))
    return context.shared.swizzled(buffer.swizzle, plain)


def _addresses(context: Context, op: Op, threads: Sequence[Digit]) -> Addresses:
    buffer = op.attributes["buffer"]
    return Addresses(context, buffer, slot_offset(context, buffer, op.operands[0]), threads)


def emit_copy(context: Context, op: Op) -> None:
    (_, wanted, pointer, *mask), arithmetic, thread = op.operands, context.arithmetic, context.thread
    buffer, run, layout = op.attributes["buffer"], op.attributes["run"], context.layouts[pointer]
    size, addresses = run * buffer.dtype.itemsize, _addresses(context, op, layout.threads)
    footprint = Footprint(context, pointer, mask[0] if mask else None, size)
    copies = arithmetic.all_of(context.registers.scalar(wanted), thread.is_first(layout.positions(None)))
    name = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global"
    for first, *_ in layout.vectors(buffer.fast, run):
        when = arithmetic.all_of(copies, thread.holds(layout, first))
        target, source = addresses.at(layout.offsets[first]), footprint.address(first)
        text, operands = f"{name} [$0+{target.offset}], [$1+{source.offset}], {size}", [target.base, source.base]
        if mask and ptx.known(on := footprint.is_on(first)) != 1:
            text, operands = f"{text}, $2", [*operands, arithmetic.choose(on, I32(size), I32(0))]
        ptx.guarded(context.builder, f"{text};", operands, when)


def emit_opaque_zero(context: Context, op: Op) -> None:
    context.registers.define(op.result, [context.thread.zero_after(I32(op.attributes["number"]))])


def emit_commit_copies(context: Context, op: Op) -> None:
    ptx.effect(context.builder, "cp.async.commit_group;")


def emit_wait_copies(context: Context, op: Op) -> None:
    ptx.effect(context.builder, f"cp.async.wait_group {op.attributes['pending']};")
    if context.kernel.uses_wgmma and "fenced_later" not in op.attributes:
        ptx.effect(context.builder, PROXY_FENCE)


def emit_write_shared(context: Context, op: Op) -> None:
    buffer, value, thread = op.attributes["buffer"], op.operands[1], context.thread
    layout, itemsize = context.layouts[value], buffer.dtype.itemsize
    side = plain_side(layout, buffer.fast, itemsize)
    if context.arch.has_stmatrix:
        side = writing_side(layout, buffer.fast, itemsize, buffer.shape)
    addresses, first = _addresses(context, op, side.threads), thread.is_first(layout.positions(None))
    for vector in side.vectors:
        when = context.arithmetic.all_of(first, thread.holds(layout, vector[0]))
        values = [context.registers.get(value, register) for register in vector]
        write_vector(context, side, addresses.at(layout.offsets[vector[0]]), values, when)
    if op.attributes.get("for_wgmma") and "fenced_later" not in op.attributes:
        ptx.effect(context.builder, PROXY_FENCE)


def emit_gather_shared(context: Context, op: Op) -> None:
    """Neighbours that share their index are read as a vector. An index outside the buffer gives zero."""
    buffer, axis, indices, layout = (
        op.attributes["buffer"],
        op.attributes["axis"],
        op.operands[1],
        context.layouts[op.result],
    )
    builder, thread, start = context.builder, context.thread, context.kernel.buffers[buffer].start
    alike = 1 if axis == buffer.fast else context.facts[indices].constancy(buffer.fast)
    side = plain_side(layout, buffer.fast, buffer.dtype.itemsize, min(VECTOR_BYTES, alike * buffer.dtype.itemsize))
    found: dict[int, Register] = {}
    for vector in side.vectors:
        coordinates = [thread.coordinate(layout, dim, at) for dim, at in enumerate(layout.offsets[vector[0]])]
        coordinates[axis] = context.registers.scalar(indices, vector[0])
        within = builder.icmp_unsigned("<", coordinates[axis], I32(buffer.shape[axis]))
        address = Address(context.shared.base(_swizzled(context, buffer, coordinates)), start)
        when = context.arithmetic.all_of(thread.holds(layout, vector[0]), within)
        found.update(
            zip(vector, context.shared.read(address, context.type_of(op.result), len(vector), when), strict=True)
        )
    context.registers.define(op.result, [found[register] for register in range(len(found))])


def emit_read_shared(context: Context, op: Op) -> None:
    buffer, layout = op.attributes["buffer"], context.layouts[op.result]
    itemsize = buffer.dtype.itemsize
    side = plain_side(layout, buffer.fast, itemsize)
    if side.size < VECTOR_BYTES:
        side = matrix_side(layout, buffer.fast, itemsize) or side
    addresses = _addresses(context, op, side.threads)
    vectors = {register: vector for vector in side.vectors for register in vector}

    def read(register: int) -> dict[int, Register]:
        vector, type_ = vectors[register], context.type_of(op.result)
        values = read_vector(context, side, vector, addresses.at(layout.offsets[vector[0]]), type_)
        return dict(zip(vector, values, strict=True))

    context.registers.defer_reads(op.result, read)
