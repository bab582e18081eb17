"""Stores by the copy engine: the threads write a piece of the tile to shared memory, and one of them sends it."""

from __future__ import annotations

from collections import defaultdict

from torch_tiles.codegen.llvm import I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.asynchronous.boxes import Copier
from torch_tiles.codegen.nvptx.emit.buffers import PROXY_FENCE, Addresses
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.convert import write_vector
from torch_tiles.codegen.nvptx.layouts.boxes import boxes_of
from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, Offsets
from torch_tiles.codegen.nvptx.layouts.transfers import writing_side
from torch_tiles.codegen.nvptx.passes.allocate_shared import BLOCK, Barrier
from torch_tiles.ir import Op

_WAIT_FOR_READS = "cp.async.bulk.wait_group.read {};"


def emit_descriptor_store(context: Context, op: Op) -> None:
    builder, thread, index, value = context.builder, context.thread, context.arithmetic.index, op.operands[-1]
    (buffer, by_warps, depth, offset), layout = op.attributes["staging"], context.layouts[value]
    side, copier = writing_side(layout, 1, value.dtype.itemsize, buffer.shape), Copier(context, op)
    senders = context.cta.warps if by_warps else ()
    first_slot = thread.uniform(
        (p, context.cta.weight(p) // 2**LANE_DIGITS * depth * buffer.slot_bytes) for p in senders
    )
    origin = [
        thread.uniform((p, layout.threads[p].stride) for p in senders if layout.threads[p].dim == d) for d in (0, 1)
    ]
    start = index("add", first_slot, offset)
    addresses = Addresses(context, buffer, start, side.threads[:LANE_DIGITS] if by_warps else side.threads)
    writes = thread.is_first(layout.positions(None))

    def meet(reason: str) -> None:
        if by_warps:
            ptx.effect(builder, "bar.warp.sync -1;")
        else:
            context.shared.barrier(Barrier(BLOCK, f"emit/asynchronous/stores.py: {reason}"))

    pieces: dict[Offsets, list[list[int]]] = defaultdict(list)
    for vector in side.vectors:
        pieces[tuple(at - at % size for at, size in zip(layout.offsets[vector[0]], buffer.shape, strict=True))].append(
            vector
        )
    for number, (corner, vectors) in enumerate(sorted(pieces.items(), key=lambda piece: piece[0][::-1])):
        # The values come first, so that the engine has as long as can be to finish with the slot.
        values = [[context.registers.get(value, register) for register in vector] for vector in vectors]
        if number == 0 or number >= depth:
            ptx.effect(builder, _WAIT_FOR_READS.format(depth - 1 if number else 0))
            meet("the engine has read the buffer")
        slot = number % depth * buffer.slot_bytes
        for vector, registers in zip(vectors, values, strict=True):
            base, offset = addresses.at(tuple(a - b for a, b in zip(layout.offsets[vector[0]], corner, strict=True)))
            when = context.arithmetic.all_of(writes, thread.holds(layout, vector[0]))
            write_vector(context, side, ptx.Address(base, offset + slot), registers, when)
        ptx.effect(builder, PROXY_FENCE)
        meet("all have written the buffer")
        sends = thread.elected(
            ptx.TRUE if by_warps else index("eq", thread.uniform((p, 1) for p in context.cta.warps), 0)
        )
        for box in boxes_of(buffer, op.attributes["rows"]):
            row, column = (builder.add(a, I32(b + c)) for a, b, c in zip(origin, corner, box[1:], strict=True))
            copier.store(context.shared.base(index("add", start, slot + box.offset)), row, column, sends)
        ptx.effect(builder, "cp.async.bulk.commit_group;")


emit_descriptor_reduce = emit_descriptor_store


def finish(context: Context) -> None:
    """The block's shared memory must outlast the engine's reads of it."""
    if not context.opcodes.isdisjoint(("descriptor_store", "descriptor_reduce")):
        ptx.effect(context.builder, _WAIT_FOR_READS.format(0))
