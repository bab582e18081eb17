"""Matrix products on Hopper: four warps multiply 64 rows by up to 256 columns, asynchronously.

An operand in shared memory is given by a descriptor, which holds in units of 16 bytes

    bits 0 to 13    where the instruction's part of the tile starts
    bits 16 to 29   the distance between panels, used when k is the slow dimension
    bits 32 to 45   the distance between groups of eight rows

and in bits 62 and 63 the panels' width. A whole dot is one piece of inline assembly and so is its wait, which the
accumulators pass through. LLVM can therefore move no use of them in between.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import F32, I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.buffers import slot_offset
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import pack
from torch_tiles.codegen.nvptx.emit.shared import FIRST_TURN_BARRIER
from torch_tiles.codegen.nvptx.layouts.mma import DEPTH_BYTES, WARPGROUP_POSITION, WGMMA_ROWS, is_zero, wgmma_columns
from torch_tiles.codegen.nvptx.layouts.shared import PERIOD_ROWS, Factor
from torch_tiles.ir import Op

_UNIT_SHIFT = 4
_ADDRESS_MASK = (1 << 14) - 1
_WIDTH_CODES = {128: 1, 64: 2, 32: 3}


class _Descriptors:
    def __init__(self, context: Context, op: Op, position: int) -> None:
        self.builder, self.factor = context.builder, op.attributes["ab"[position]]
        (buffer, k), builder, digits = self.factor, context.builder, context.layouts[op.result].threads
        own = [(p, digit) for p, digit in enumerate(digits) if p >= WARPGROUP_POSITION and digit.dim == position]
        group = context.thread.uniform((p, buffer.plain_offset(1 - k, digit.stride)) for p, digit in own)
        address = context.shared.base(builder.add(group, slot_offset(context, buffer, op.operands[position])))
        self.start = builder.and_(builder.lshr(address, I32(_UNIT_SHIFT)), I32(_ADDRESS_MASK))

    def at(self, outer: int, depth: int) -> ll.Value:
        (buffer, k), builder = self.factor, self.builder
        offset = buffer.plain_offset(k, depth) + buffer.plain_offset(1 - k, outer)
        low = offset >> _UNIT_SHIFT | buffer.panel_bytes >> _UNIT_SHIFT << 16
        high = PERIOD_ROWS * buffer.width >> _UNIT_SHIFT | _WIDTH_CODES[buffer.width] << 30
        low_word = builder.add(self.start, I32(low))
        return ptx.assembly(builder, f"mov.b64 $0, {{$1, {high}}};", [I64], [low_word], pure=True)[0]


def _is_transposed(factor: Factor) -> int:
    return int(factor.k != factor.buffer.fast)


def emit_wgmma(context: Context, op: Op) -> None:
    plan, builder, registers = context.kernel.dots[op], context.builder, context.registers
    a, b = op.attributes.get("a"), op.attributes["b"]
    itemsize, count = b.buffer.dtype.itemsize, plan.total.register_count
    step, columns = DEPTH_BYTES // itemsize, wgmma_columns(context.cta, op.result.shape)
    fresh = is_zero(op.operands[2])
    sums = [] if fresh else registers.scalars(op.operands[2])
    left, right = _Descriptors(context, op, 0) if a else None, _Descriptors(context, op, 1)
    operands: list[ll.Value] = []

    def named(*values: ll.Value) -> str:
        operands.extend(values)
        return ptx.braces(count + len(operands) - len(values), len(values))

    def fragment(row: int, k: int) -> list[ll.Value]:
        places = [(r, half) for half in (k, k + step // 2) for r in (row, row + 8)]
        words = [[plan.a.register_at[r, at + i] for i in range(step // 8)] for r, at in places]
        return [pack(builder, [registers.get(op.operands[0], register) for register in word])[0] for word in words]

    transposes = "".join(f", {_is_transposed(factor)}" for factor in (a, b) if factor and itemsize == 2)
    corners = [(row, column) for row, column in plan.total.offsets if row % WGMMA_ROWS == 0 and column % columns == 0]
    lines = ["wgmma.fence.sync.aligned;"]
    for k, (row, column) in itertools.product(range(0, b.buffer.shape[b.k], step), corners):
        places = [(r, c + i) for c in range(column, column + columns, 8) for r in (row, row + 8) for i in (0, 1)]
        totals = ", ".join(f"${plan.total.register_at[place]}" for place in places)
        first = named(left.at(row, k)) if left else named(*fragment(row, k))
        second, adds = named(right.at(column, k)), int(k > 0 or not fresh)
        lines.append(f"{plan.instruction} {{{totals}}}, {first}, {second}, {adds}, 1, 1{transposes};")
    lines.append("wgmma.commit_group.sync.aligned;")
    if op.attributes.get("waits"):
        lines.append("wgmma.wait_group.sync.aligned 0;")
    ping_pong = op.attributes.get("ping_pong") and context.cta.num_warps == 8
    with _one_warpgroup_first(context) if ping_pong else nullcontext():
        registers.define(op.result, _updating(builder, "\n\t".join(lines), count, operands, sums))


@contextmanager
def _one_warpgroup_first(context: Context) -> Iterator[None]:
    """The second warpgroup starts once the first has issued its own."""
    group, index = context.thread.uniform([(WARPGROUP_POSITION, 1)]), context.arithmetic.index
    operands = f"{FIRST_TURN_BARRIER}, {context.cta.block_threads}; // place_waits: ping-pong"
    ptx.guarded(context.builder, f"bar.sync {operands}", [], index("eq", group, 1))
    yield
    ptx.guarded(context.builder, f"bar.arrive {operands}", [], index("eq", group, 0))


def emit_wait_dots(context: Context, op: Op) -> None:
    running = [context.registers.scalars(value) for value in op.operands]
    for result, tile in zip(op.results, wait_for(context.builder, running, op.attributes["pending"]), strict=True):
        context.registers.define(result, tile)


def wait_for(builder: ll.IRBuilder, tiles: list[list[ll.Value]], pending: int) -> list[list[ll.Value]]:
    sums = [register for tile in tiles for register in tile]
    finished = iter(_updating(builder, f"wgmma.wait_group.sync.aligned {pending};", len(sums), [], sums))
    return [list(itertools.islice(finished, len(tile))) for tile in tiles]


def _updating(
    builder: ll.IRBuilder, text: str, count: int, operands: list[ll.Value], before: list[ll.Value]
) -> list[ll.Value]:
    """Assembly with `count` float results, which start as `before` unless that is empty."""
    letters = ["l" if operand.type == I64 else "r" for operand in operands]
    constraints = ",".join([*["=f"] * count, *letters, *map(str, range(len(before)))])
    return ptx.assembly(builder, text, [F32] * count, [*operands, *before], pure=False, constraints=constraints)
