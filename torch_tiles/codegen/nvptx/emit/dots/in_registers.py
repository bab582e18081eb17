"""Products whose operands are already in the layouts of `layouts/mma.py`."""

from __future__ import annotations

import functools

from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.dots import mma_sync, multiply_add
from torch_tiles.codegen.nvptx.emit.dots.multiply_add import Elements
from torch_tiles.codegen.nvptx.emit.packing import Register, scalar
from torch_tiles.codegen.nvptx.layouts.registers import Offsets
from torch_tiles.ir import DType, Op, Value


def emit_dot(context: Context, op: Op) -> None:
    plan, builder = context.kernel.dots[op], context.builder
    a, b, total = (_elements(context, *pair) for pair in zip(op.operands, plan.dtypes, strict=True))
    sums = {at: scalar(builder, total(at)) for at in plan.total.offsets}
    family = multiply_add if plan.instruction is None else mma_sync
    family.accumulate(context, op, a, b, sums)
    results = [context.arithmetic.cast(sums[at], plan.dtypes[2], op.result.dtype) for at in plan.total.offsets]
    context.registers.define(op.result, results)


def _elements(context: Context, value: Value, dtype: DType) -> Elements:
    """Each is made when an instruction first takes it."""

    @functools.cache
    def element(at: Offsets) -> Register | None:
        if (register := context.layouts[value].register_at.get(at)) is None:
            return None
        if dtype == value.dtype:
            return context.registers.get(value, register)
        return context.arithmetic.cast(context.registers.scalar(value, register), value.dtype, dtype)

    return element
