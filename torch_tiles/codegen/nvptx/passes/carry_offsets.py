"""A loop that moves a vector of pointers by a scalar carries that scalar instead.

    for j in range(16):              for j in range(16):
        row = load(p)          ->        row = load(p + moved)
        p += stride                      moved += stride

A carried tile has one layout. A row is often wanted in several, and its pointers would be converted in each iteration.
"""

from __future__ import annotations

from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, replace_uses
from torch_tiles.ir import Block, Op, TileType, Value
from torch_tiles.ir.types import int64


def carry_offsets(kernel: KernelIR) -> None:
    for block in blocks_of(kernel.body):
        for loop in [op for op in block.ops if op.opcode == "for"]:
            for place, result in enumerate(loop.results):
                if result.element.is_ptr() and len(result.shape) == 1 and (step := _step(loop.regions[0], place)):
                    _carry_offset(block, loop, place, step)


def _step(body: Block, place: int) -> Value | None:
    move = body.yielded[place].producer
    if move is None or move.opcode != "offset" or move.operands[0] is not body.arguments[1 + place]:
        return None
    spread = move.operands[1].producer
    return spread.operands[0] if spread and spread.opcode == "broadcast" and not spread.operands[0].shape else None


def _carry_offset(block: Block, loop: Op, place: int, step: Value) -> None:
    (body,), start = loop.regions, loop.operands[3 + place]
    before, head, tail, after = (Writer({}, loop.location) for _ in range(4))
    argument, result = Value(TileType(int64)), Value(TileType(int64), loop)

    def moved(writer: Writer, offset: Value) -> Value:
        return writer.value("offset", start, writer.value("broadcast", offset, shape=start.shape))

    replace_uses(body.ops, {body.arguments[1 + place]: moved(head, argument)})
    replace_uses(block.ops, {loop.results[place]: moved(after, result)})
    body.arguments[1 + place], loop.results[place] = argument, result
    body.yielded[place] = tail.value("add", argument, tail.value("cast", step, to=int64))
    loop.operands[3 + place] = before.constant(0, int64)
    tail.insert(body, len(body.ops) - 1)
    head.insert(body, 0)
    before.insert(block, block.ops.index(loop))
    after.insert(block, block.ops.index(loop) + 1)
