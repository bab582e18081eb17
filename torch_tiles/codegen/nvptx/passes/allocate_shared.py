"""Gives out shared memory. The operands of dots are held until released. Above them, scratch lives for one exchange.

In an exchange threads write buffers, pass a barrier, and read what others wrote. That is how a change of layout, a
gather, or a reduction or scan over several warps moves its data. Each op gets a list of them, in order of use.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, Layout
from torch_tiles.codegen.nvptx.layouts.shared import ALIGNMENT, BANK_ROW_BYTES, SharedBuffer
from torch_tiles.codegen.nvptx.layouts.tensor_maps import TENSOR_MAP_BYTES
from torch_tiles.codegen.nvptx.layouts.transfers import ROUND_BYTES, plan_transfer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.errors import Location, ResourceError
from torch_tiles.ir import Block, Op, Value

BLOCK, CLUSTER = 0, 1  # the levels of barriers
MBARRIER_BYTES = 8
_SLOTS_IN_LOOP = 4  # emit/cluster.py says why
_MOST_RESERVED_BYTES = 16 * 1024  # never reused, so more would leave room for fewer blocks


class Barrier(NamedTuple):
    level: int
    reason: str  # starts with the pass that placed it, and ends up as a comment in the PTX


@dataclass
class Exchange:
    sizes: list[int]  # of its buffers
    apart: Sequence[int] = ()  # the thread digits, off a fold's axis, that tell apart a block's writers
    members: int = 0  # how many elements of each operand a writer writes
    remote_writes: bool = False  # to other blocks of the cluster
    remote_reads: bool = False
    offsets: list[int] = field(default_factory=list)
    slots: range | None = None  # if it waits at an mbarrier; the offsets then count from a slot's start
    before_writes: Barrier | None = None
    before_reads: Barrier | None = None

    @property
    def memory(self) -> range:
        return range(self.offsets[0], round_up(self.offsets[-1] + self.sizes[-1]))


def round_up(size: int, unit: int = BANK_ROW_BYTES) -> int:
    return -(-size // unit) * unit


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def plan_exchanges(kernel: KernelIR) -> None:
    uses = kernel.body.use_counts()
    for op in kernel.body.walk():
        if exchanges := list(_exchanges_of(kernel, op, uses)):
            op.attributes["exchanges"] = exchanges


def _exchanges_of(kernel: KernelIR, op: Op, uses: Counter[Value]) -> Iterator[Exchange]:
    cta, layouts = kernel.cta, kernel.layouts
    may_differ = uses[op.result] if op.opcode in ("atomic", "atomic_cas") else op.attributes.get("volatile")
    if op.opcode == "convert":
        yield from _of_convert(kernel, op)
    elif op.opcode == "gather":
        layout = layouts[op.operands[0]]
        if (route := butterfly_of(layouts, op)) is None or not set(route[1]) <= set(cta.lanes):
            yield _publishing(cta, op.operands[0], layout, _spans_blocks(cta, layout))
    elif op.opcode == "reduce":
        layout, axis = layouts[op.operands[0]], op.attributes["axis"]
        if parts := [position for position in layout.positions(axis) if position not in cta.lanes]:
            apart = [p for p in range(cta.blocks.start) if layouts[op.results[0]].threads[p].dim is not None]
            most = max(1, ROUND_BYTES // sum(_folding(cta, op, parts, apart, 1, False).sizes))
            for left in range(layouts[op.results[0]].register_count, 0, -most):
                yield _folding(cta, op, parts, apart, min(left, most), False)
    elif op.opcode == "scan":
        yield from _of_scan(cta, op, layouts[op.operands[0]])
    elif may_differ and (replicas := layouts[op.result].positions(None)):
        # Every replica takes the first one's value. With values of their own, they could leave a loop apart.
        yield _publishing(cta, op.result, layouts[op.result], max(replicas) in cta.blocks)


def butterfly_of(layouts: Mapping[Value, Layout], gather: Op) -> tuple[int, list[int]] | None:
    """A gather with the attribute `xor` promises that its indices are the coordinates with those bits flipped."""
    layout, xor = layouts[gather.result], gather.attributes.get("xor")
    return layout.butterfly(gather.attributes["axis"], xor) if xor and layouts[gather.operands[0]] == layout else None


def _spans_blocks(cta: BlockShape, layout: Layout) -> bool:
    return any(layout.threads[position].dim is not None for position in cta.blocks)


def _publishing(cta: BlockShape, value: Value, layout: Layout, remote: bool) -> Exchange:
    """Each block writes its part of a tile as [register][thread apart], for any thread to look up elements in."""
    apart = [position for position in range(cta.blocks.start) if layout.threads[position].dim is not None]
    return Exchange([layout.register_count * cta.count(apart) * value.element.itemsize], apart, remote_reads=remote)


def _folding(cta: BlockShape, op: Op, parts: list[int], apart: list[int], members: int, flags: bool) -> Exchange:
    """Each operand has a buffer of [member][part][thread apart], where a part is what one warp folded."""
    itemsizes = [operand.element.itemsize for operand in op.operands] + ([1] if flags else [])
    sizes = [members * cta.count(parts) * cta.count(apart) * itemsize for itemsize in itemsizes]
    return Exchange(sizes, apart, members, remote_writes=max(parts) in cta.blocks)


def _of_convert(kernel: KernelIR, op: Op) -> Iterator[Exchange]:
    """Tiles that keep their shape and their block get a transfer each, and go together. The others are published."""
    cta, transfers = kernel.cta, op.attributes.setdefault("transfers", {})
    rings = sum(buffer.slots * buffer.slot_bytes for buffer in kernel.rings) + 2 * ALIGNMENT
    room = (
        min(ROUND_BYTES, (kernel.arch.shared_bytes - rings) // kernel.consumers // len(op.operands))
        if kernel.rings
        else ROUND_BYTES
    )
    for place, (source, result) in enumerate(zip(op.operands, op.results, strict=True)):
        before, after = kernel.layouts[source], kernel.layouts[result]
        if before.shape == after.shape and not (_spans_blocks(cta, before) or _spans_blocks(cta, after)):
            transfers[place] = plan_transfer(before, after, source.element.itemsize, kernel.arch.has_stmatrix, room)
            continue
        stays = before.shape == after.shape and all(before.threads[p] == after.threads[p] for p in cta.blocks)
        yield _publishing(cta, source, before, _spans_blocks(cta, before) and not stays)
    for round_ in range(max((len(transfer.rounds) for transfer in transfers.values()), default=0)):
        yield Exchange([transfer.size for transfer in transfers.values() if round_ < len(transfer.rounds)])


def _of_scan(cta: BlockShape, op: Op, layout: Layout) -> Iterator[Exchange]:
    axis, members = op.attributes["axis"], layout.register_count
    apart = [position for position in range(cta.blocks.start) if layout.threads[position].dim is not None]
    for level in layout.levels(axis):
        if isinstance(level, int):
            members //= level
            continue
        apart = [position for position in apart if position not in level]  # these hold the same totals from here on
        if level[0] not in cta.lanes:
            # Backwards the padding comes first, so a flag says whether a part has any element.
            yield _folding(cta, op, level, apart, members, op.attributes["reverse"] and layout.has_padding(axis))


def allocate_shared(kernel: KernelIR) -> None:
    """Memory that was not just read saves a barrier, so loops use the spare bytes, unless the gaps then cost more."""
    start, thrifty = _place_rings(kernel), min(kernel.spare_bytes, KernelIR.spare_bytes)
    allocator = _Allocator(kernel, start, kernel.spare_bytes)
    if allocator.size > kernel.spare_bytes > thrifty:
        allocator = _Allocator(kernel, start, thrifty)
    kernel.own_bytes = range(start, allocator.size)
    filled_at = (op.location for op in kernel.body.walk() if op.opcode == "fill_slot")
    check_shared_bytes(kernel, next(filled_at, allocator.grown_at))


def check_shared_bytes(kernel: KernelIR, blamed: Location | None) -> None:
    if (size := kernel.shared_bytes) > (arch := kernel.arch).shared_bytes:
        message = f"{kernel.function.name} needs {size} bytes of shared memory, and {arch} has {arch.shared_bytes}"
        pipelined = any(buffer.slots > 1 for buffer in kernel.buffers)
        hint = "lower num_stages, or use smaller tiles" if pipelined else "use smaller tiles"
        raise ResourceError(message, blamed, hint)


def _place_rings(kernel: KernelIR) -> int:
    """The copy engine's rings come first, and stay. Then come room to draft a tensor map, and their mbarriers."""
    size = 0
    for buffer in kernel.rings:
        kernel.buffers[buffer] = range(size, size + buffer.slots * buffer.slot_bytes)
        size = round_up(kernel.buffers[buffer].stop, ALIGNMENT)
    kernel.draft_map, size = size, size + (TENSOR_MAP_BYTES if kernel.rings else 0)
    for ring in dict.fromkeys(kernel.rings.values()):
        ring.mbarriers, size = size, size + 2 * ring.buffers[0].slots * MBARRIER_BYTES
    return round_up(size, ALIGNMENT)


class _Allocator:
    def __init__(self, kernel: KernelIR, start: int, spare: int) -> None:
        self.kernel, self.size, self.spare = kernel, start, spare
        self.loops = 0  # around the op at hand
        self.grown_at: Location | None = None  # the op that last needed more
        self.reserved = start  # nothing later lies below this
        self.held: dict[SharedBuffer, range] = {}
        self.recent: list[range] = []  # read since the last barrier that is sure to come: writing there takes another
        self.visit(kernel.body)

    def visit(self, block: Block) -> None:
        for op in block.ops:
            size = self.size
            if op.opcode == "allocate":
                self._hold(op.attributes["buffer"])
            elif op.opcode == "release":
                self.recent.append(self.held.pop(op.attributes["buffer"]))
            elif op.opcode == "barrier":
                self.recent = []
            for exchange in op.attributes.get("exchanges", ()):
                # `st.async` sends 4 bytes or more.
                sends = op.opcode == "reduce" and all(value.element.itemsize >= 4 for value in op.operands)
                if not (sends and exchange.remote_writes and self._reserve(exchange, block is self.kernel.body)):
                    self._place(exchange)
            self.grown_at = op.location if self.size > size else self.grown_at
            for region in op.regions:
                entering, self.recent = self.recent, list(self.recent)
                self.loops += op.opcode in ("for", "while")
                self.visit(region)
                self.loops -= op.opcode in ("for", "while")
                # The region may not run. A loop that holds buffers of its own ends each iteration with a barrier.
                settles = op.opcode == "for" and any(inner.opcode == "allocate" for inner in region.ops)
                self.recent = entering if settles else self.recent + entering

    def _lowest(self, size: int, alignment: int, taken: list[range]) -> int:
        starts = sorted(round_up(max(end, self.reserved), alignment) for end in (0, *(each.stop for each in taken)))
        return next(at for at in starts if not any(overlap(each, range(at, at + size)) for each in taken))

    def _find(self, size: int, alignment: int) -> int:
        held = list(self.held.values())
        unread = self._lowest(size, alignment, held + self.recent)
        spare = self.spare if self.loops else KernelIR.spare_bytes
        return unread if unread + size <= max(self.size, spare) else self._lowest(size, alignment, held)

    def _hold(self, buffer: SharedBuffer) -> None:
        size = buffer.slots * buffer.slot_bytes
        start = self._find(size, ALIGNMENT)
        self.held[buffer] = self.kernel.buffers[buffer] = range(start, start + size)
        self.size = max(self.size, round_up(start + size))

    def _place(self, exchange: Exchange) -> None:
        *offsets, total = itertools.accumulate(map(round_up, exchange.sizes), initial=0)
        is_small = self.size + total <= min(self.spare, KernelIR.spare_bytes)
        start = self.size if is_small else self._find(total, BANK_ROW_BYTES)
        exchange.offsets = [start + offset for offset in offsets]
        self.size, self.recent = max(self.size, start + total), [exchange.memory]

    def _reserve(self, exchange: Exchange, runs_once: bool) -> bool:
        """Slots of an mbarrier and the buffers, in bytes that nothing else ever uses, if there is room."""
        sizes = (round_up(size, MBARRIER_BYTES) for size in exchange.sizes)
        *offsets, slot_bytes = itertools.accumulate(sizes, initial=MBARRIER_BYTES)
        stop = self.size + slot_bytes * (1 if runs_once else _SLOTS_IN_LOOP)
        if stop <= _MOST_RESERVED_BYTES:
            exchange.offsets, exchange.slots, self.recent = offsets, range(self.size, stop, slot_bytes), []
            self.size = self.reserved = round_up(stop)
        return exchange.slots is not None
