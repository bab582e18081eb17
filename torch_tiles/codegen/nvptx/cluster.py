"""Passes values between the blocks of a cluster with no cluster barrier, whose fence waits on global memory.

    at entry    each block sets up a mailbox (an mbarrier) and tells it how many bytes will come
    senders     st.async writes into a peer's buffer and counts the bytes at its mailbox
    receivers   wait until their own mailbox has them all

A mailbox serves once, so this is for exchanges outside control flow. A block cannot exit too early, since it waits
for everything that is sent to it.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I1, I32, I64
from torch_tiles.codegen.nvptx import ptx
from torch_tiles.codegen.nvptx.barriers import BLOCK, Barriers
from torch_tiles.codegen.nvptx.packing import itemsize, to_bits
from torch_tiles.codegen.nvptx.ptx import Address
from torch_tiles.codegen.nvptx.shared import SharedMemory
from torch_tiles.codegen.nvptx.thread import Thread, appending_to


class Mailbox:
    def __init__(self, thread: Thread, shared: SharedMemory, barriers: Barriers, offset: int, expected: int) -> None:
        self._builder, self._shared, self._barriers, self._offset = thread.builder, shared, barriers, offset
        with appending_to(thread.builder, thread.entry):
            first, self._own = thread.is_first(range(thread.team.blocks.start)), shared.base(I32(offset))
            ptx.guarded(thread.builder, "mbarrier.init.shared.b64 [$0], 1;", [self._own], first)
            expect = f"mbarrier.arrive.expect_tx.shared.b64 $0, [$1], {expected};"
            ptx.guarded(thread.builder, expect, [self._own], first, [I64(0)])
            ptx.assembly(thread.builder, "fence.mbarrier_init.release.cluster;", [], [], pure=False)
        shared.wait_for_peers()

    def send(self, block: ll.Value, address: Address, value: ll.Value, when: ll.Value) -> None:
        """`address` lies in the memory of `block`. The value has 4 or 8 bytes."""
        name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{8 * itemsize(value.type)}"
        operands = [address.base, to_bits(self._builder, value), self._shared.base(I32(self._offset), block)]
        ptx.guarded(self._builder, f"{name} [$0+{address.offset}], $1, [$2];", operands, when)

    def wait(self) -> None:
        builder = self._builder
        polling, received = builder.append_basic_block("polling"), builder.append_basic_block("received")
        builder.branch(polling)
        builder.position_at_end(polling)
        text = "mbarrier.try_wait.parity.acquire.cluster.shared.b64 $0, [$1], 0;"
        builder.cbranch(*ptx.assembly(builder, text, [I1], [self._own], pure=False), received, polling)
        builder.position_at_end(received)
        self._barriers.emit(BLOCK)  # lanes may leave the loop apart, and a block acts as one from here
