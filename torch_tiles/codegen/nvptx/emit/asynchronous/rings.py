"""Rings of slots in shared memory, between the thread that starts copies and the warps that read the tiles.

Each slot has two mbarriers. `full` counts the bytes that arrive, and `empty` the warps that are done with them:

    filling     wait for empty,  expect the bytes at full,  start the copies
    reading     wait for full,  use the tile,  arrive at empty

Each side walks round the ring with a slot and the parity of its lap, which says which phase to wait for. A multicast
ring is filled by both blocks of a cluster, half a tile each, so a slot is empty only when the warps of both say so.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I16, I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.asynchronous.boxes import Copier
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.layouts.boxes import boxes_of
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.allocate_shared import MBARRIER_BYTES
from torch_tiles.ir import Op

_FULL, _EMPTY = 0, 1
_WAIT = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra again; }"


def _mbarrier(
    context: Context, buffer: SharedBuffer, which: int, slot: ll.Value, block: ll.Value | None = None
) -> ll.Value:
    index, first = context.arithmetic.index, context.kernel.rings[buffer].mbarriers
    offset = index("add", index("mul", slot, MBARRIER_BYTES), first + which * buffer.slots * MBARRIER_BYTES)
    return context.shared.base(context.shared.common(offset), block)


def _place(context: Context, buffer: SharedBuffer, side: int) -> tuple[ll.Value, ll.Value]:
    """Variables for the slot and the parity that this side waits for next. An unused slot counts as emptied."""
    ring = context.kernel.rings[buffer]
    return context.variable((ring, side, "slot"), I32(0)), context.variable((ring, side, "parity"), I32(side))


def _advance(context: Context, buffer: SharedBuffer, side: int) -> tuple[ll.Value, ll.Value]:
    """Give that slot and parity, and move on."""
    builder, (slots, parities) = context.builder, _place(context, buffer, side)
    slot, parity = builder.load(slots) if buffer.slots > 1 else I32(0), builder.load(parities)
    wraps = builder.icmp_unsigned("==", slot, I32(buffer.slots - 1))
    builder.store(builder.select(wraps, I32(0), builder.add(slot, I32(1))), slots)
    builder.store(builder.xor(parity, builder.zext(wraps, I32)), parities)
    return slot, parity


def _wait(context: Context, buffer: SharedBuffer, side: int) -> ll.Value:
    slot, parity = _advance(context, buffer, side)
    ptx.assembly(context.builder, _WAIT, [], [_mbarrier(context, buffer, side, slot), parity], pure=False)
    return slot


def wait_until_filled(context: Context, buffer: SharedBuffer) -> None:
    """For the side that fills: all the copies that it has started have arrived."""
    builder, (slots, parities) = context.builder, _place(context, buffer, _EMPTY)
    for slot in map(I32, range(buffer.slots)):
        in_this_lap = builder.zext(builder.icmp_unsigned("<", slot, builder.load(slots)), I32)
        parity = builder.xor(builder.load(parities), in_this_lap)
        ptx.assembly(builder, _WAIT, [], [_mbarrier(context, buffer, _FULL, slot), parity], pure=False)


def emit_start_rings(context: Context, op: Op) -> None:
    builder, kernel = context.builder, context.kernel
    with builder.if_then(context.thread.elected(context.arithmetic.index("eq", context.thread.warp(), 0))):
        for address in context.tensor_maps.values():
            ptx.assembly(builder, "prefetch.tensormap [$0];", [], [address], pure=False)
        for ring in dict.fromkeys(kernel.rings.values()):
            buffer, readers = ring.buffers[0], kernel.cta.num_warps * (kernel.cluster if ring.multicast else 1)
            for slot in range(buffer.slots):
                for which, count in ((_FULL, 1), (_EMPTY, readers)):
                    address = _mbarrier(context, buffer, which, I32(slot))
                    ptx.assembly(builder, f"mbarrier.init.shared.b64 [$0], {count};", [], [address], pure=False)
        ptx.effect(builder, "fence.mbarrier_init.release.cluster;")
    reason = "// emit/asynchronous/rings.py: the mbarriers are set up"
    ptx.effect(builder, f"bar.sync 0; {reason}")
    if any(ring.multicast for ring in kernel.rings.values()):
        ptx.effect(builder, "barrier.cluster.arrive.relaxed.aligned;")
        ptx.effect(builder, f"barrier.cluster.wait.aligned; {reason}")


def emit_claim_slot(context: Context, op: Op) -> None:
    buffer = op.attributes["buffer"]
    slot, size = _wait(context, buffer, _EMPTY), sum(each.slot_bytes for each in context.kernel.rings[buffer].buffers)
    text = f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};"
    ptx.assembly(context.builder, text, [], [_mbarrier(context, buffer, _FULL, slot)], pure=False)
    context.registers.define(op.result, [slot])


def emit_fill_slot(context: Context, op: Op) -> None:
    builder, kernel, index, buffer = context.builder, context.kernel, context.arithmetic.index, op.attributes["buffer"]
    copier, slot = Copier(context, op), context.registers.scalar(op.operands[-1])
    full = _mbarrier(context, buffer, _FULL, slot)
    start = index("add", index("mul", slot, buffer.slot_bytes), kernel.buffers[buffer].start)
    start, boxes = context.shared.base(context.shared.common(start)), boxes_of(buffer, op.attributes["rows"])
    if buffer not in kernel.rings[buffer].multicast:
        for box in boxes:
            copier.load(index("add", start, box.offset), I32(box.row), I32(box.column), full)
        return
    is_second = index("eq", context.thread.special("cluster.ctarank", kernel.cluster), 1)
    for first, second in zip(boxes[::2], boxes[1::2], strict=True):
        offset, row, column = (builder.select(is_second, I32(b), I32(a)) for a, b in zip(first, second, strict=True))
        copier.load(builder.add(start, offset), row, column, full, I16(0b11))


def emit_drain_ring(context: Context, op: Op) -> None:
    """A block must outlive the last arrivals of its peer's warps."""
    for _ in range(op.attributes["buffer"].slots):
        _wait(context, op.attributes["buffer"], _EMPTY)


def emit_take_slot(context: Context, op: Op) -> None:
    context.registers.define(op.result, [_wait(context, op.attributes["buffer"], _FULL)])


def emit_skip_slot(context: Context, op: Op) -> None:
    _advance(context, op.attributes["buffer"], _FULL)


def emit_free_slot(context: Context, op: Op) -> None:
    """One lane speaks for its warp, to each block that fills the ring. A slot below zero is none."""
    builder, arithmetic, buffer = context.builder, context.arithmetic, op.attributes["buffer"]
    slot, lane = context.registers.scalar(op.operands[0]), context.thread.number(context.cta.lanes)
    if op.attributes["after_reads"]:
        ptx.effect(builder, "bar.warp.sync -1;")
    blocks = context.kernel.cluster if context.kernel.rings[buffer].multicast else 1
    when = arithmetic.index("lt", lane, blocks)
    if op.attributes.get("may_be_none"):
        when = arithmetic.all_of(when, builder.icmp_signed(">=", slot, I32(0)))
    space, block = ("shared", None) if blocks == 1 else ("shared::cluster", arithmetic.index("rem", lane, blocks))
    ptx.guarded(
        builder, f"mbarrier.arrive.{space}.b64 _, [$0];", [_mbarrier(context, buffer, _EMPTY, slot, block)], when
    )
