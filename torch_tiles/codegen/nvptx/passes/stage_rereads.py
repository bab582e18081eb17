"""Tiles that are read again and again go to shared memory once, and each use reads them from there.

    for j in range(16):                       write_shared(K, k)
        row = gather(k, full([1, 64], j), 0)  for j in range(16):
                                        ->        row = gather_shared(K, full([1, 64], j), 0)

That is for three kinds of use. A gather in a loop then needs no barrier, and is made in whatever layout its users want.
A large operand of `mma.sync` in a loop, such as 16 queries of size 512, no longer fills the registers. Nor do the
operands of a dot by multiply-adds, of which each thread needs whole rows and columns.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.mma import Split, plan_dot, runs_on_tensor_cores, suits_wgmma
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, within
from torch_tiles.codegen.nvptx.passes.stage_operands import copy_shape, replace_load
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import Block, Op, Value
from torch_tiles.ir.types import int32

_MOST_BYTES = 64 * 1024  # for one loop: with more, fewer than three blocks would fit a multiprocessor
_MOST_OPERAND_REGISTERS = 64  # a quarter of what a thread can have
_MOST_REPLICATED_REGISTERS = 24  # every warp holds all of it: a few rows, whose dots leave time to read them


class _Use(NamedTuple):
    block: Block
    op: Op
    position: int
    views: list[Op]  # that lead from the staged tile to the operand


def stage_rereads(kernel: KernelIR) -> None:
    if kernel.cta.num_ctas > 1 or not kernel.max_slots:
        return
    uses: dict[Value, list[_Use]] = defaultdict(list)
    for block in blocks_of(kernel.body):
        for op in block.ops:
            for position in _rereading_positions(kernel, op):
                source, views = op.operands[position], list[Op]()
                while op.opcode == "dot" and (view := source.producer) and _is_undone_on_reading(view):
                    source, views = view.operands[0], [view, *views]
                uses[source].append(_Use(block, op, position, views))
    for block in blocks_of(kernel.body) if uses else ():
        room: dict[Op, int] = defaultdict(lambda: _MOST_BYTES)
        for source in [*block.arguments, *(result for op in block.ops for result in op.results)]:
            if source in uses and _fits_a_buffer(source):
                _stage(kernel, block, source, uses[source], room)


def _is_undone_on_reading(op: Op) -> bool:
    widens = op.opcode == "cast" and op.operands[0].dtype.itemsize < op.result.dtype.itemsize
    return widens or op.opcode == "permute"


def _fits_a_buffer(value: Value) -> bool:
    is_number = not value.element.is_ptr() and not value.dtype.is_bool()
    return is_number and len(value.shape) <= 2 and value.shape[-1] * value.dtype.itemsize % VECTOR_BYTES == 0


def _rereading_positions(kernel: KernelIR, op: Op) -> list[int]:
    if op.opcode == "gather" and "xor" not in op.attributes:
        return [0]
    if op.opcode != "dot" or suits_wgmma(op, kernel.cta, kernel.arch):
        return []
    plan, found = plan_dot(op, kernel.cta, kernel.arch, Split.ROWS), []
    for position, layout in enumerate((plan.a, plan.b)):
        is_replicated = kernel.cta.num_warps > 1 and set(kernel.cta.warps) <= set(layout.positions(None))
        most = _MOST_REPLICATED_REGISTERS if is_replicated else _MOST_OPERAND_REGISTERS
        if plan.instruction is None or layout.register_count * op.operands[position].dtype.itemsize > 4 * most:
            found.append(position)
    return found


def _stage(kernel: KernelIR, block: Block, source: Value, uses: list[_Use], room: dict[Op, int]) -> None:
    """`room` has the bytes that are left before each op of the block that defines the source."""
    ops, load = {use.op for use in uses}, source.producer
    users = [op for op in block.ops if not ops.isdisjoint(within(op))]
    shape = copy_shape(kernel.facts, load) if load and load.opcode == "load" else None
    is_exact = any(op.opcode == "dot" and not runs_on_tensor_cores(op, kernel.arch) for op in ops)
    loops = [inner for op in users for inner in within(op) if inner.opcode in ("for", "while")]
    is_in_loop = any(not ops.isdisjoint(within(loop)) for loop in loops)
    # A load that is read once is left to `stage_operands`, which may put it in a ring.
    if not (is_in_loop or (is_exact and (not shape or len(uses) > 1))):
        return
    room[users[0]] -= source.type.numel * source.dtype.itemsize
    if room[users[0]] < 0:
        return
    fast = shape[0] if shape else len(source.shape) - 1
    buffer = SharedBuffer.of(kernel.buffer_name(), source.shape, source.dtype, fast, (), 1)
    writer = Writer(kernel.facts, (load if load and shape else users[0]).location)
    writer.op("allocate", buffer=buffer)
    if load and shape:
        replace_load(block, load, buffer, shape[1], writer, writer.constant(0, int32))
    else:
        writer.op("write_shared", writer.constant(0, int32), source, buffer=buffer)
        writer.insert(block, block.ops.index(users[0]))
    for number, use in enumerate(uses):
        _read(kernel, use, buffer, number)


def _read(kernel: KernelIR, use: _Use, buffer: SharedBuffer, number: int) -> None:
    op, reader = use.op, Writer(kernel.facts, use.op.location)
    value = reader.constant(0, int32)
    if op.opcode == "gather":
        op.opcode, op.attributes["buffer"] = "gather_shared", buffer
    else:
        if number:  # or the assembler would keep what an earlier use has read
            value = reader.value("opaque_zero", number=number)
        value = reader.value("read_shared", value, buffer=buffer)
        for view in use.views:
            value = reader.value(view.opcode, value, **view.attributes)
    op.operands[use.position] = value
    reader.insert(use.block, use.block.ops.index(op))
