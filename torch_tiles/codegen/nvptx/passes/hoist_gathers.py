"""A tile that a loop gathers from, but does not change, goes to shared memory once, before the loop.

    for j in range(16):                       write_shared(K, k)
        row = gather(k, full([1, 64], j), 0)  for j in range(16):
                                        ->        row = gather_shared(K, full([1, 64], j), 0)

The loop then needs no barrier, and each result can be read in whatever layout its users want.
"""

from __future__ import annotations

from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, within
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import Block, Op, Value
from torch_tiles.ir.types import int32

_MOST_BYTES = 64 * 1024  # for one loop: with more, fewer than three blocks would fit a multiprocessor


def hoist_gathers(kernel: KernelIR) -> None:
    if kernel.cta.num_ctas > 1 or not kernel.max_slots:
        return
    for block in blocks_of(kernel.body):
        for loop in [op for op in block.ops if op.opcode in ("for", "while")]:
            _hoist(kernel, block, loop)


def _fits_a_buffer(value: Value) -> bool:
    is_number = not value.element.is_ptr() and not value.dtype.is_bool()
    return is_number and len(value.shape) <= 2 and value.shape[-1] * value.dtype.itemsize % VECTOR_BYTES == 0


def _hoist(kernel: KernelIR, block: Block, loop: Op) -> None:
    inside = {value for op in within(loop) for value in op.results}
    inside |= {value for op in within(loop) for region in op.regions for value in region.arguments}
    gathers = [op for op in within(loop) if op.opcode == "gather" and "xor" not in op.attributes]
    gathers = [op for op in gathers if op.operands[0] not in inside and _fits_a_buffer(op.operands[0])]
    sources = dict.fromkeys(op.operands[0] for op in gathers)
    if not 0 < sum(value.type.numel * value.dtype.itemsize for value in sources) <= _MOST_BYTES:
        return
    writer = Writer(kernel.facts, gathers[0].location)
    slot = writer.constant(0, int32)
    for source in sources:
        buffer = SharedBuffer.of(kernel.buffer_name(), source.shape, source.dtype, len(source.shape) - 1, (), 1)
        writer.op("allocate", buffer=buffer)
        writer.op("write_shared", slot, source, buffer=buffer)
        for op in [op for op in gathers if op.operands[0] is source]:
            op.opcode, op.operands[0], op.attributes["buffer"] = "gather_shared", slot, buffer
    writer.op("barrier", reason="hoist_gathers: the tiles that the loop gathers from are written")
    writer.insert(block, block.ops.index(loop))
