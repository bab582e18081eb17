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

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import F32, I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.buffers import slot_offset
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import pack
from torch_tiles.codegen.nvptx.emit.shared import FIRST_TURN_BARRIER
from torch_tiles.codegen.nvptx.layouts.mma import DEPTH_BYTES, WARPGROUP_POSITION, WGMMA_ROWS, is_zero, wgmma_columns
from torch_tiles.codegen.nvptx.layouts.shared import PERIOD_ROWS, Factor
from torch_tiles.devices import WARPGROUP_SIZE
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

    signs = "" if b.buffer.dtype.is_int() else ", 1, 1"
    transposes = "".join(f", {_is_transposed(factor)}" for factor in (a, b) if factor and itemsize == 2)
    corners = [(row, column) for row, column in plan.total.offsets if row % WGMMA_ROWS == 0 and column % columns == 0]
    lines = ["wgmma.fence.sync.aligned;"]
    for k, (row, column) in itertools.product(range(0, b.buffer.shape[b.k], step), corners):
        places = [(r, c + i) for c in range(column, column + columns, 8) for r in (row, row + 8) for i in (0, 1)]
        totals = ", ".join(f"${plan.total.register_at[place]}" for place in places)
        first = named(left.at(row, k)) if left else named(*fragment(row, k))
        second, adds = named(right.at(column, k)), int(k > 0 or not fresh)
        lines.append(f"{plan.instruction} {{{totals}}}, {first}, {second}, {adds}{signs}{transposes};")
    lines.append("wgmma.commit_group.sync.aligned;")
    if op.attributes.get("waits"):
        lines.append("wgmma.wait_group.sync.aligned 0;")
    if op.attributes.get("awaits_turn"):
        _await_turn(context)
    registers.define(
        op.result, _updating(builder, "\n\t".join(lines), [context.type_of(op.result)] * count, operands, sums)
    )
    if op.attributes.get("passes_turn" if context.kernel.roles else "awaits_turn"):
        _pass_turn(context)


def _takes_turns(context: Context) -> bool:
    return context.cta.num_warps in ((8, 12) if context.kernel.roles else (8,))


def _at_turn(context: Context, verb: str, group: ll.Value, when: ll.Value) -> None:
    text = f"bar.{verb} $0, {2 * WARPGROUP_SIZE}; // place_waits: ping-pong"
    ptx.guarded(context.builder, text, [context.arithmetic.index("add", group, FIRST_TURN_BARRIER)], when)


def _await_turn(context: Context) -> None:
    """With no producer, a barrier starts each iteration, and the first warpgroup then needs no other's leave."""
    if _takes_turns(context):
        builder, group = context.builder, context.thread.uniform([(WARPGROUP_POSITION, 1)])
        waits = context.arithmetic.index("gt", group, 0)
        if context.kernel.roles:
            has_started = context.variable("turns", ptx.FALSE)
            waits = builder.or_(waits, builder.load(has_started))
            builder.store(ptx.TRUE, has_started)
        _at_turn(context, "sync", group, waits)


def _pass_turn(context: Context) -> None:
    if _takes_turns(context):
        index, group = context.arithmetic.index, context.thread.uniform([(WARPGROUP_POSITION, 1)])
        following = index("rem", index("add", group, 1), context.cta.num_warps // 4)
        _at_turn(context, "arrive", following, ptx.TRUE if context.kernel.roles else index("eq", group, 0))


def emit_wait_dots(context: Context, op: Op) -> None:
    running = [context.registers.scalars(value) for value in op.operands]
    for result, tile in zip(op.results, wait_for(context.builder, running, op.attributes["pending"]), strict=True):
        context.registers.define(result, tile)


def wait_for(builder: ll.IRBuilder, tiles: list[list[ll.Value]], pending: int) -> list[list[ll.Value]]:
    sums = [register for tile in tiles for register in tile]
    finished = iter(
        _updating(builder, f"wgmma.wait_group.sync.aligned {pending};", [each.type for each in sums], [], sums)
    )
    return [list(itertools.islice(finished, len(tile))) for tile in tiles]


def _updating(
    builder: ll.IRBuilder, text: str, types: list[ll.Type], operands: list[ll.Value], before: list[ll.Value]
) -> list[ll.Value]:
    """Assembly whose results start as `before` unless that is empty."""
    letters = ["l" if operand.type == I64 else "r" for operand in operands]
    constraints = ",".join(
        [*("=f" if type_ == F32 else "=r" for type_ in types), *letters, *map(str, range(len(before)))]
    )
    return ptx.assembly(builder, text, types, [*operands, *before], pure=False, constraints=constraints)
