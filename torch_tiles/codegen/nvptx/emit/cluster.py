"""Passes values between the blocks of a cluster with no cluster barrier, whose fence waits on global memory.

    at entry    each block sets up an mbarrier and its buffers
    senders     st.async writes into a peer's buffer and counts the bytes at its mbarrier
    receivers   say how many bytes will come, and wait until they have them all

In a loop, four slots of them are used in rotation. A peer can write to a slot again only after it has had this
block's next three messages, and a barrier of the block lies between the reads of the slot and the second of those.
A block cannot exit too early, since it waits for everything that is sent to it.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I1, I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import itemsize, to_bits
from torch_tiles.codegen.nvptx.emit.ptx import Address


class MbarrierExchange:
    def __init__(self, context: Context, slots: range) -> None:
        thread, builder, shared = context.thread, context.builder, context.shared
        self._context = context
        with builder.goto_block(thread.entry):
            self._first = thread.is_first(range(thread.cta.blocks.start))
            for offset in slots:
                ptx.guarded(builder, "mbarrier.init.shared.b64 [$0], 1;", [shared.base(I32(offset))], self._first)
            ptx.effect(builder, "fence.mbarrier_init.release.cluster;")
        shared.wait_for_peers()
        self.slot, self._parity = I32(slots.start), I32(0)
        if len(slots) > 1:
            iteration = self._count_iterations()
            self.slot = builder.add(self.slot, builder.mul(builder.urem(iteration, I32(len(slots))), I32(slots.step)))
            self._parity = builder.and_(builder.udiv(iteration, I32(len(slots))), I32(1))

    def _count_iterations(self) -> ll.Value:
        """How often the program has been here before. LLVM keeps the counter in a register."""
        builder = self._context.builder
        with builder.goto_block(self._context.thread.entry):
            counter = builder.alloca(I32)
            builder.store(I32(0), counter)
        iteration = builder.load(counter)
        builder.store(builder.add(iteration, I32(1)), counter)
        return iteration

    def send(self, block: ll.Value, address: Address, value: ll.Value, when: ll.Value) -> None:
        """`address` lies in the memory of `block`. The value has 4 or 8 bytes."""
        builder = self._context.builder
        name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{8 * itemsize(value.type)}"
        operands = [address.base, to_bits(builder, value), self._context.shared.base(self.slot, block)]
        ptx.guarded(builder, f"{name} [$0+{address.offset}], $1, [$2];", operands, when)

    def wait(self, expected_bytes: int) -> None:
        builder, own = self._context.builder, self._context.shared.base(self.slot)
        text = f"mbarrier.arrive.expect_tx.shared.b64 $0, [$1], {expected_bytes};"
        ptx.guarded(builder, text, [own], self._first, [I64(0)])
        polling, received = builder.append_basic_block("polling"), builder.append_basic_block("received")
        builder.branch(polling)
        builder.position_at_end(polling)
        text = "mbarrier.try_wait.parity.acquire.cluster.shared.b64 $0, [$1], $2;"
        builder.cbranch(*ptx.assembly(builder, text, [I1], [own, self._parity], pure=False), received, polling)
        builder.position_at_end(received)
