"""Turns accesses through tensor descriptors into plain ones with a mask, for where no copy engine serves them.

x = descriptor_load(base, M, N, stride, row, column)

rows, columns = row + arange(0, 64), column + arange(0, 32)
x = load(base + rows[:, None] * stride + columns[None, :], 0 <= rows < M and 0 <= columns < N, 0)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from torch_tiles.codegen.analysis.facts import Facts, analyze
from torch_tiles.ir import Block, Builder, Function, Op, Value
from torch_tiles.ir.descriptors import ACCESSES, ALIGNMENT, Descriptor, offsets_of
from torch_tiles.ir.passes import simplify
from torch_tiles.ir.types import int64

BASE_RULE = f"a descriptor's base must be a multiple of {ALIGNMENT} bytes"
STRIDE_RULE = f"a descriptor's strides must be multiples of {ALIGNMENT} bytes"


def expand_descriptors(function: Function, stays: Callable[[Op], bool] = lambda op: False) -> None:
    chosen = {op for op in function.body.walk() if op.opcode in (*ACCESSES, "check_descriptor") and not stays(op)}
    if chosen:
        _expand_block(function.body, chosen, analyze(function), Builder(function.name, []))
        simplify(function)


def _expand_block(block: Block, chosen: set[Op], facts: Facts, builder: Builder) -> None:
    ops, block.ops = block.ops, []
    for op in ops:
        for region in op.regions:
            _expand_block(region, chosen, facts, builder)
        builder.block, builder.location = block, op.location
        if op in chosen and op.opcode == "check_descriptor":
            _assert_alignment(builder, Descriptor.of(op), facts)
            continue
        if op in chosen:
            _expand_access(builder, op)
        block.ops.append(op)


def _assert_alignment(builder: Builder, descriptor: Descriptor, facts: Facts) -> None:
    elements = ALIGNMENT // descriptor.base.dtype.itemsize
    for field in (descriptor.base, *descriptor.strides):
        if facts[field].divisor < elements:
            is_base = field is descriptor.base
            number = builder.value("bitcast", field, to=int64) if is_base else field
            rest = builder.value("and", number, builder.constant((ALIGNMENT if is_base else elements) - 1, int64))
            is_aligned = builder.value("eq", rest, builder.constant(0, int64))
            builder.op("assert", is_aligned, message=BASE_RULE if is_base else STRIDE_RULE, may_trap=True)


def _expand_access(builder: Builder, op: Op) -> None:
    """Changes the op in place, after what it needs has been appended."""
    (base, sizes, strides), block, value = Descriptor.of(op), op.attributes["block"], builder.value

    def like(scalar: Value, tile: Value) -> Value:
        return value("broadcast", scalar, shape=tile.shape)

    def spread(line: Value, dim: int) -> Value:
        for axis in (axis for axis in range(len(block)) if axis != dim):
            line = value("expand_dims", line, axis=axis)
        return value("broadcast", line, shape=block)

    pointers = value("broadcast", value("hint", base, kind="multiple_of", values=(ALIGNMENT,)), shape=block)
    conditions = []
    for dim, offset in enumerate(offsets_of(op)):
        steps = value("arange", start=0, size=block[dim])
        places = value("add", like(offset, steps), steps)
        started = value("ge", places, builder.constant(0, places.dtype, places.shape))
        conditions.append(spread(value("and", started, value("lt", places, like(sizes[dim], places))), dim))
        if dim < len(strides):
            stride = value("hint", strides[dim], kind="multiple_of", values=(ALIGNMENT // base.dtype.itemsize,))
            places = value("mul", value("cast", places, to=int64), like(stride, places))
        pointers = value("offset", pointers, spread(places, dim))
    inside = functools.reduce(lambda a, b: value("and", a, b), conditions)
    if op.opcode == "descriptor_load":
        padding = builder.constant(math.nan if op.attributes["padding"] == "nan" else 0, base.dtype, block)
        op.opcode, op.operands, op.attributes = "load", [pointers, inside, padding], {}
    elif op.opcode == "descriptor_store":
        op.opcode, op.operands, op.attributes = "store", [pointers, op.operands[-1], inside], {}
    else:
        attributes = {"kind": op.attributes["kind"], "sem": "relaxed", "scope": "gpu"}
        op.opcode, op.operands, op.attributes = "atomic", [pointers, op.operands[-1], inside], attributes
        op.results = [Value(op.operands[1].type, op)]
