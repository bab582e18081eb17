"""Shared memory. The operands of dots are held until released. Above them, scratch lives for one exchange."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I8, I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.packing import Register, itemsize, pack, unpack
from torch_tiles.codegen.nvptx.emit.ptx import TRUE, Address
from torch_tiles.codegen.nvptx.emit.registers import Registers
from torch_tiles.codegen.nvptx.emit.thread import Thread, appending_to
from torch_tiles.codegen.nvptx.layouts.shared import ALIGNMENT, SharedBuffer
from torch_tiles.codegen.nvptx.passes.place_barriers import BLOCK, CLUSTER, Barriers, MemoryAccess
from torch_tiles.errors import Location

SYMBOL = "shared$memory"  # no kernel's name has a dollar sign
BANK_ROW_BYTES = 128
ROUND_BYTES = 32 * 1024  # a larger exchange goes in rounds where it can, to leave room for more blocks
_SHARED_SPACE = 3
_MOST_RESERVED_BYTES = 16 * 1024
_SPARE_BYTES = 8 * 1024  # this much costs no occupancy, and a buffer of its own saves an exchange a barrier


def _whole_rows(size: int) -> int:
    return -(-size // BANK_ROW_BYTES) * BANK_ROW_BYTES


class SharedMemory:
    def __init__(self, thread: Thread, registers: Registers, barriers: Barriers) -> None:
        self._thread, self._builder, self._registers, self._barriers = thread, thread.builder, registers, barriers
        self.size = 0
        self.grown_at: Location | None = None  # the op that last needed more
        self._start: ll.Value | None = None
        self._peers_started = self._arrives_at_entry = False
        self._reserved = 0  # no later buffer lies below this
        self.held: dict[SharedBuffer, range] = {}
        self._alignment = BANK_ROW_BYTES

    def hold(self, buffer: SharedBuffer) -> None:
        size, taken = buffer.slots * buffer.slot_bytes, self.held.values()
        ends = (max(end, self._reserved) for end in (0, *(each.stop for each in taken)))
        starts = sorted(-(-end // ALIGNMENT) * ALIGNMENT for end in ends)
        start = next(at for at in starts if all(at + size <= each.start or each.stop <= at for each in taken))
        self.held[buffer] = range(start, start + size)
        self.size, self._alignment = max(self.size, _whole_rows(start + size)), ALIGNMENT
        self._barriers.before(MemoryAccess(self.held[buffer], True, keys=frozenset({(buffer, self._registers.depth)})))

    def touch(self, buffer: SharedBuffer, *, writes: bool) -> None:
        """Call this ahead of an access. Copies need not: their waits are barriers."""
        keys = frozenset({(buffer, self._registers.depth)} if writes else ())
        self._barriers.before(MemoryAccess(self.held[buffer], writes, keys=keys))

    def release(self, buffer: SharedBuffer) -> None:
        """Asynchronous reads last until their wait, so they count as made now."""
        self._barriers.note(MemoryAccess(self.held.pop(buffer), False))

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        """The offsets of buffers that are in use together."""
        sizes = [_whole_rows(size) for size in sizes]
        total = sum(sizes)
        start = self.size
        floor = max([self._reserved, *(_whole_rows(each.stop) for each in self.held.values())])
        if start + total > _SPARE_BYTES:
            busy = [a for a in self._barriers.accesses(BLOCK) if isinstance(a.memory, range)]
            ends = sorted(_whole_rows(access.memory.stop) for access in busy if isinstance(access.memory, range))
            room = [at for at in (floor, *ends) if floor <= at <= max(self.size, _SPARE_BYTES) - total]
            start = next((at for at in room if not any(a.overlaps(range(at, at + total)) for a in busy)), floor)
        self.size = max(self.size, start + total)
        return [start + sum(sizes[:index]) for index in range(len(sizes))]

    def reserve(self, size: int) -> int | None:
        """The offset of bytes that nothing else ever uses, if there is room."""
        start = self.size
        if start + size > _MOST_RESERVED_BYTES:
            return None
        self.size = self._reserved = _whole_rows(start + size)
        return start

    def begin(self, offsets: Sequence[int], sizes: Sequence[int], *, writes: bool, remote: bool = False) -> None:
        """Call this ahead of writing buffers and again ahead of reading them."""
        stop = _whole_rows(offsets[-1] + sizes[-1])
        if writes and remote:
            self.wait_for_peers()
        self._barriers.before(MemoryAccess(range(offsets[0], stop), writes, CLUSTER if remote else BLOCK))

    def wait_for_peers(self) -> None:
        """A block's memory exists once it has started. All say so at entry, so this seldom waits."""
        if not self._peers_started:
            self._peers_started, self._arrives_at_entry = True, not self._barriers.used_cluster
            for step in ("wait",) if self._arrives_at_entry else ("arrive.relaxed", "wait"):
                self._cluster_barrier(step, self._registers.outermost())

    def finish(self) -> None:
        """The arrival goes last in the entry block, after every mbarrier is set up."""
        if self._arrives_at_entry:
            self._cluster_barrier("arrive.relaxed", self._thread.entry)
        if self._start is not None:
            self._builder.module.get_global(SYMBOL).align = self._alignment

    def _cluster_barrier(self, step: str, block: ll.Block) -> None:
        with appending_to(self._builder, block):
            ptx.assembly(self._builder, f"barrier.cluster.{step}.aligned;", [], [], pure=False)

    def base(self, offset: ll.Value, block: ll.Value | None = None) -> ll.Value:
        """The address of a byte in this block's memory, or in that of another block of the cluster."""
        builder = self._builder
        if self._start is None:
            memory = ll.GlobalVariable(builder.module, ll.ArrayType(I8, 0), SYMBOL, _SHARED_SPACE)
            with appending_to(builder, self._thread.entry):
                self._start = builder.ptrtoint(memory, I32)
        address = builder.add(self._start, offset)
        return address if block is None else ptx.compute(builder, "mapa.shared::cluster.u32", I32, address, block)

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
