"""Asks the copy engine to bring memory into L2. It takes no registers, so memory stays busy while threads compute."""

from __future__ import annotations

from torch_tiles.codegen.llvm import I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.ir import Op

_FIRST_ARCH = 90
_GRANULE_BYTES = 16


def emit_prefetch(context: Context, op: Op) -> None:
    """The first thread of each block asks for the block's share, cut to whole granules."""
    if context.arithmetic.arch < _FIRST_ARCH:
        return
    builder, thread, cta, index = context.builder, context.thread, context.cta, context.arithmetic.index
    pointer, count = (context.registers.scalar(operand) for operand in op.operands)
    share = index("div", index("mul", count, op.operands[0].dtype.itemsize), cta.num_ctas)
    share = builder.and_(share, I32(-_GRANULE_BYTES))
    start = builder.and_(builder.ptrtoint(pointer, I64), I64(-_GRANULE_BYTES))
    start = builder.add(start, builder.sext(index("mul", thread.number(cta.blocks), share), I64))
    when = context.arithmetic.all_of(thread.is_first(range(cta.blocks.start)), index("gt", share, 0))
    ptx.guarded(builder, "cp.async.bulk.prefetch.L2.global [$0], $1;", [start, share], when)
