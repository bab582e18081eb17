"""Instructions on shared memory, and barriers. The passes have decided where things lie and where barriers go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I8, I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.packing import Register, itemsize, pack, unpack
from torch_tiles.codegen.nvptx.emit.ptx import TRUE, Address
from torch_tiles.codegen.nvptx.emit.registers import Registers
from torch_tiles.codegen.nvptx.emit.thread import Thread
from torch_tiles.codegen.nvptx.layouts.shared import ALIGNMENT, BANK_ROW_BYTES, Swizzle
from torch_tiles.codegen.nvptx.passes.allocate_shared import CLUSTER, Barrier, Exchange
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR

SYMBOL = "shared$memory"  # no kernel's name has a dollar sign
_SHARED_SPACE = 3
# Named barriers. Number 0 is the whole block's, and each of up to two consumers has one of its own.
FIRST_CONSUMER_BARRIER, FIRST_TURN_BARRIER = 1, 3


class SharedMemory:
    def __init__(self, thread: Thread, registers: Registers, kernel: KernelIR) -> None:
        self._thread, self._builder, self._registers = thread, thread.builder, registers
        self._kernel = kernel
        self._alignment = ALIGNMENT if kernel.buffers or kernel.tensor_maps else BANK_ROW_BYTES
        self._start: ll.Value | None = None
        self._own: ll.Value | None = None
        self._peers_started = self._arrives_at_entry = self._used_cluster_barrier = False

    def barrier(self, barrier: Barrier | None) -> None:
        if barrier and barrier.level == CLUSTER:
            self._used_cluster_barrier = True
            ptx.effect(self._builder, "barrier.cluster.arrive.aligned;")
            ptx.effect(self._builder, f"barrier.cluster.wait.aligned; // {barrier.reason}")
        elif barrier and self._kernel.roles:
            text = f"bar.sync $0, {self._kernel.cta.block_threads}; // {barrier.reason}"
            ptx.assembly(
                self._builder, text, [], [self._builder.add(self._consumer(), I32(FIRST_CONSUMER_BARRIER))], pure=False
            )
        elif barrier:
            ptx.effect(self._builder, f"bar.sync 0; // {barrier.reason}")

    @contextmanager
    def writing(self, exchange: Exchange) -> Iterator[None]:
        """Around the writes of an exchange. Its reads follow."""
        if exchange.remote_writes:
            self.wait_for_peers()
        self.barrier(exchange.before_writes)
        yield
        self.barrier(exchange.before_reads)

    def wait_for_peers(self) -> None:
        """A block's memory exists once it has started. All say so at entry, so this seldom waits."""
        if not self._peers_started:
            self._peers_started, self._arrives_at_entry = True, not self._used_cluster_barrier
            for step in ("wait",) if self._arrives_at_entry else ("arrive.relaxed", "wait"):
                self._cluster_barrier(step, self._registers.outermost())

    def finish(self) -> None:
        """The arrival goes last in the entry block, after every mbarrier is set up."""
        if self._arrives_at_entry:
            self._cluster_barrier("arrive.relaxed", self._thread.entry)

    def _cluster_barrier(self, step: str, block: ll.Block) -> None:
        with self._builder.goto_block(block):
            ptx.effect(self._builder, f"barrier.cluster.{step}.aligned; // emit/shared.py: all blocks have started")

    def _consumer(self) -> ll.Value:
        return self._thread.role() if self._kernel.consumers > 1 else I32(0)

    def base(self, offset: ll.Value, block: ll.Value | None = None) -> ll.Value:
        """The address of a byte in this consumer's memory, or in that of another block of the cluster."""
        builder = self._builder
        if self._start is None:
            memory = ll.GlobalVariable(builder.module, ll.ArrayType(I8, 0), SYMBOL, _SHARED_SPACE)
            memory.align = self._alignment
            with builder.goto_block(self._thread.entry):
                self._start = builder.add(builder.ptrtoint(memory, I32), self._own_offset())
        address = builder.add(self._start, offset)
        return address if block is None else ptx.compute(builder, "mapa.shared::cluster.u32", I32, address, block)

    def common(self, offset: ll.Value) -> ll.Value:
        """What to give `base` for a byte of the rings, which all roles have in common."""
        return self._builder.sub(offset, self._own_offset())

    def _own_offset(self) -> ll.Value:
        if self._own is None:
            with self._builder.goto_block(self._thread.entry):
                self._own = self._thread.arithmetic.index("mul", self._consumer(), self._kernel.own_stride)
        return self._own

    def swizzled(self, swizzle: Swizzle, offset: ll.Value) -> ll.Value:
        shifted = self._builder.lshr(offset, I32(swizzle.shift - (swizzle.unit.bit_length() - 1)))
        return self._builder.xor(offset, self._builder.and_(shifted, I32(swizzle.mask * swizzle.unit)))

    def write(self, address: Address, values: Sequence[Register], when: ll.Value = TRUE, remote: bool = False) -> None:
        name, size = "st.shared::cluster" if remote else "st.shared", len(values) * itemsize(values[0].type)
        if ptx.known(when) != 0:
            ptx.store(self._builder, name, address, size, pack(self._builder, values), when)

    def read(
        self, address: Address, type_: ll.Type, count: int = 1, when: ll.Value = TRUE, remote: bool = False
    ) -> list[Register]:
        """Gives zeros where `when` is false."""
        name, size = "ld.shared::cluster" if remote else "ld.shared", count * itemsize(type_)
        zeros = [word(0) for word in ptx.word_types(size, itemsize(type_))]
        return unpack(self._builder, ptx.load(self._builder, name, address, size, zeros, when), type_, count)
