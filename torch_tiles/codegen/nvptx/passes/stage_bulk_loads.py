"""Gives each load by the copy engine a ring of slots in shared memory.

    a = descriptor_load(A, row, k)              slot = claim_slot()                waits until it is empty
    b = descriptor_load(B, k, column)    ->     fill_slot(A, row, k, slot);  fill_slot(B, k, column, slot)
    total = dot(a, b, total)                    slot = take_slot()                 waits until it is full
                                                total = wgmma(A[slot], B[slot], total)

Tiles that only the same dots read travel together, as here. A ring keeps its place for the whole kernel, so it runs on
from one loop into the next, and from one tile of a persistent loop into the next. Alike loads in different loops share
one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.boxes import box_rows, boxed_buffer
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR, Ring
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, within
from torch_tiles.codegen.nvptx.passes.slicing import Dependences
from torch_tiles.ir import Block, Op, Value


class Readers(NamedTuple):
    """Of a tile, the dots that can read it in shared memory, and the spans that must be whole panels for them."""

    dots: set[Op]
    spans: list[int]


class _Load(NamedTuple):
    op: Op
    buffer: SharedBuffer  # as it would be for this load alone
    is_multicast: bool


@dataclass
class _Site:
    """Loads that fill one slot."""

    loads: list[_Load]
    block: Block
    dots: set[Op]
    is_only_for_dots: bool
    is_ahead: bool  # a producer fills the slot before it is needed
    held: range  # the positions, among all ops, at which the slot is in use

    def can_share_with(self, earlier: _Site) -> bool:
        ours, theirs = (
            [(each.buffer.shape, each.buffer.dtype, each.buffer.width, each.is_multicast) for each in site.loads]
            for site in (self, earlier)
        )
        # In one loop, sharing would only halve how far ahead the loads can be, and an epilogue's would wait in line.
        competes = self.block is earlier.block and (self.loads[0].buffer.slots > 1 or (self.is_ahead and not self.dots))
        is_alike = ours == theirs and bool(self.dots) == bool(earlier.dots)
        return is_alike and earlier.held.stop <= self.held.start and not competes


def stage_bulk_loads(
    kernel: KernelIR, readers_of: Callable[[Value], Readers]
) -> Iterator[tuple[Value, SharedBuffer, Value]]:
    """Gives each tile with its buffer and its slot."""
    groups: list[list[_Site]] = []
    for site in sorted(_sites(kernel, readers_of), key=lambda site: site.held.start):
        if (group := next((group for group in groups if all(map(site.can_share_with, group))), None)) is None:
            groups.append(group := [])
        group.append(site)
    for number, group in enumerate(groups):
        slots, loads = max(site.loads[0].buffer.slots for site in group), group[0].loads
        buffers = [replace(load.buffer, name=f"ring{number}_{at}", slots=slots) for at, load in enumerate(loads)]
        ring = Ring(buffers, {buffer for buffer, load in zip(buffers, loads, strict=True) if load.is_multicast})
        kernel.rings.update(dict.fromkeys(buffers, ring))
        for site in group:
            last = site.loads[-1].op
            writer, pairs = Writer(kernel.facts, last.location), list(zip(site.loads, buffers, strict=True))
            for (op, *_), buffer in pairs:
                if not op.attributes["array"]:
                    writer.op("update_map", *op.operands, **op.attributes, buffer=buffer).location = op.location
            empty = writer.value("claim_slot", buffer=buffers[0])
            for (op, *_), buffer in pairs:
                writer.op("fill_slot", *op.operands, empty, **op.attributes, buffer=buffer).location = op.location
            full = writer.value("take_slot", buffer=buffers[0])
            writer.insert(site.block, site.block.ops.index(last))
            for (op, *_), buffer in pairs:
                op.opcode, op.operands, op.attributes = "read_shared", [full], {"buffer": buffer}
                yield op.result, buffer, full


def _sites(kernel: KernelIR, readers_of: Callable[[Value], Readers]) -> Iterator[_Site]:
    ops, dependences = list(kernel.body.walk()), Dependences(kernel.body)
    positions = {op: at for at, op in enumerate(ops)}

    def reads(tile: Value) -> int:
        """How many operands are the tile or its transpose."""
        users = [op for op in ops for operand in op.operands if operand is tile]
        return sum(reads(op.result) if op.opcode == "permute" else 1 for op in users)

    for block in blocks_of(kernel.body):
        site = None
        for op in (op for op in block.ops if op.opcode == "descriptor_load"):
            tile, (dots, spans) = op.result, readers_of(op.result)
            buffer = boxed_buffer("", tile.shape, tile.dtype, spans, _slots(kernel, dependences.around(op)))
            can_halve = box_rows(op.attributes["block"], buffer, kernel.cluster) is not None
            load = _Load(op, buffer, bool(kernel.roles and op.attributes.get("is_common") and can_halve))
            is_only_for_dots = reads(tile) == len(dots)
            if site and is_only_for_dots and site.is_only_for_dots and site.dots == dots:
                site.loads.append(load)
                continue
            users = [outer for outer in block.ops if outer is op or not dots.isdisjoint(within(outer))]
            last = max(positions[inner] for inner in within(users[-1]))
            held = range(positions[op], last + 1)
            yield (site := _Site([load], block, dots, is_only_for_dots, kernel.roles is not None, held))


def _slots(kernel: KernelIR, around: list[Op]) -> int:
    """A load outside the innermost loops has so long to arrive, while those run, that it needs only one."""
    loops = [op for op in around if op.opcode in ("for", "while")]
    if not kernel.roles or not loops or any(op.opcode in ("for", "while") for op in list(within(loops[0]))[1:]):
        return 1
    asked = (loop.attributes["num_stages"] for loop in loops if "num_stages" in loop.attributes)
    return max(1, int(min(kernel.max_slots, next(asked, kernel.function.options.num_stages))))
