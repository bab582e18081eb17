"""A tile that a loop reads, but does not change, may go to shared memory once, before the loop.

    for j in range(16):                       write_shared(K, k)
        row = gather(k, full([1, 64], j), 0)  for j in range(16):
                                        ->        row = gather_shared(K, full([1, 64], j), 0)

A gather then needs no barrier, and can be read in whatever layout its users want. A large operand of `mma.sync`, such
as 16 queries of size 512 that every warp needs whole, is read again in each iteration instead of filling the registers.
"""

from __future__ import annotations

from torch_tiles.codegen.nvptx.layouts.mma import plan_dot, suits_wgmma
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


def stage_invariants(kernel: KernelIR) -> None:
    if kernel.cta.num_ctas > 1 or not kernel.max_slots:
        return
    for block in blocks_of(kernel.body):
        for loop in [op for op in block.ops if op.opcode in ("for", "while")]:
            _stage(kernel, block, loop)


def _fits_a_buffer(value: Value) -> bool:
    is_number = not value.element.is_ptr() and not value.dtype.is_bool()
    return is_number and len(value.shape) <= 2 and value.shape[-1] * value.dtype.itemsize % VECTOR_BYTES == 0


def _staged_positions(kernel: KernelIR, op: Op) -> list[int]:
    """Of the operands that the op would rather read from a buffer."""
    if op.opcode == "gather" and "xor" not in op.attributes:
        return [0]
    if op.opcode != "dot" or suits_wgmma(op, kernel.cta, kernel.arch):
        return []
    plan = plan_dot(op, kernel.cta, kernel.arch, whole_rows=True)
    found = []
    for position, layout in enumerate((plan.a, plan.b)):
        is_replicated = kernel.cta.num_warps > 1 and set(kernel.cta.warps) <= set(layout.positions(None))
        most = _MOST_REPLICATED_REGISTERS if is_replicated else _MOST_OPERAND_REGISTERS
        if layout.register_count * op.operands[position].dtype.itemsize > 4 * most:
            found.append(position)
    return found


def _stage(kernel: KernelIR, block: Block, loop: Op) -> None:
    inside = {value for op in within(loop) for value in op.results}
    inside |= {value for op in within(loop) for region in op.regions for value in region.arguments}
    uses = [
        (inner, op, position)
        for region in loop.regions
        for inner in blocks_of(region)
        for op in inner.ops
        for position in _staged_positions(kernel, op)
        if op.operands[position] not in inside and _fits_a_buffer(op.operands[position])
    ]
    sources = dict.fromkeys(op.operands[position] for _, op, position in uses)
    if not 0 < sum(value.type.numel * value.dtype.itemsize for value in sources) <= _MOST_BYTES:
        return
    before, buffers = Writer(kernel.facts, loop.location), {}
    for source in sources:
        load = source.producer or loop
        shape = copy_shape(kernel.facts, load) if load in block.ops and load.opcode == "load" else None
        fast = shape[0] if shape else len(source.shape) - 1
        buffer = buffers[source] = SharedBuffer.of(kernel.buffer_name(), source.shape, source.dtype, fast, (), 1)
        writer = Writer(kernel.facts, load.location) if shape else before
        writer.op("allocate", buffer=buffer)
        if shape:
            replace_load(block, load, buffer, shape[1], writer, writer.constant(0, int32))
        else:
            writer.op("write_shared", writer.constant(0, int32), source, buffer=buffer)
    if before.ops:
        before.op("barrier", reason="stage_invariants: the tiles that the loop reads are written")
    slot = before.constant(0, int32)
    before.insert(block, block.ops.index(loop))
    for inner, op, position in uses:
        buffer = buffers[op.operands[position]]
        if op.opcode == "gather":
            op.opcode, op.operands[0], op.attributes["buffer"] = "gather_shared", slot, buffer
        else:
            reader = Writer(kernel.facts, op.location)
            op.operands[position] = reader.value("read_shared", slot, buffer=buffer)
            reader.insert(inner, inner.ops.index(op))
