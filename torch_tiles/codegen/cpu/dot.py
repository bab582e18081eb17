"""Matrix products, blocked for registers.

With AVX2, a block of 6 rows by 16 columns of the result stays in 12 registers for the whole inner dimension. Each
step loads one row of `b` and multiplies it by six numbers of `a`. Both operands are first copied to scratch memory in
the type that sums them, `b` in panels of one block's columns so that those loads are consecutive.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.loops import Index
from torch_tiles.codegen.cpu.points import ZERO, Point, Sweep, axes_of, extents_of
from torch_tiles.codegen.cpu.scratch import ScratchBuffer
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.llvm import I64
from torch_tiles.ir import Op, Value
from torch_tiles.ir.types import float32

_BLOCK_ROWS, _BLOCK_REGISTERS = 6, 2


def _within(value: Value, batch: Index, row: Index, column: Index, lanes: int = 1) -> Point:
    """A point of a matrix or of a batch of them, given by all three coordinates."""
    point = Point((batch, row, column)).moved(2, column, lanes)
    return point.pick([axis + 3 - len(value.shape) for axis in axes_of(value)])


def emit_dot(tiles: Tiles, op: Op) -> None:
    (a, b, start), result = op.operands, op.result
    loops, builder, arithmetic = tiles.loops, tiles.builder, tiles.arithmetic
    dtype = float32 if result.dtype.is_floating() and result.dtype.bits < 32 else result.dtype
    batches, rows, inner = (1, *a.shape)[-3:]
    width = _BLOCK_REGISTERS * arithmetic.host.lanes * 4 // max(4, dtype.itemsize)
    left, panel = tiles.scratch.allocate(dtype, extents_of(a)), tiles.scratch.allocate(dtype, (inner, width))
    output = tiles.allocate(result)

    def summable(value: Value, point: Point) -> ll.Value:
        return arithmetic.cast(tiles.lanes_at(value, point), value.dtype, dtype)

    def block(batch: Index, top: Index, height: int, column: Index, lanes: int) -> None:
        lines = [loops.index(builder.add(top.value, I64(row))) for row in range(height)]
        places = [_within(result, batch, line, column, lanes) for line in lines]
        totals = [loops.variable(arithmetic.type_of(dtype, place.lanes)) for place in places]
        for total, place in zip(totals, places, strict=True):
            builder.store(summable(start, place), total)
        with loops.count(0, inner) as k:
            factors = tiles.read(panel, Point((k, ZERO)).moved(1, ZERO, lanes))
            for total, line in zip(totals, lines, strict=True):
                factor = tiles.spread(tiles.read(left, _within(a, batch, line, k)), llvm.lanes_of(factors))
                if dtype.is_floating():
                    builder.store(llvm.intrinsic(builder, "fmuladd", factor, factors, loops.read(total)), total)
                else:
                    builder.store(builder.add(builder.mul(factor, factors), loops.read(total)), total)
        for total, place in zip(totals, places, strict=True):
            tiles.write(output, place, arithmetic.cast(loops.read(total), dtype, result.dtype))

    def strip(point: Point) -> None:
        (batch, column), lanes = point.coordinates, point.lanes or 1
        with loops.count(0, inner) as k:
            tiles.write(panel, Point((k, ZERO)).moved(1, ZERO, lanes), summable(b, _within(b, batch, k, column, lanes)))
        whole = rows - rows % _BLOCK_ROWS
        if whole:
            with loops.count(0, whole, _BLOCK_ROWS) as top:
                block(batch, top, _BLOCK_ROWS, column, lanes)
        if whole < rows:
            block(batch, loops.index(whole), rows - whole, column, lanes)

    last = len(extents_of(a)) - 1
    Sweep(extents_of(a), last, width).run(loops, lambda point: tiles.write(left, point, summable(a, point)))
    Sweep((batches, b.shape[-1]), 1, width).run(loops, strip)
    held: ScratchBuffer | ll.Value = output if extents_of(result) else tiles.read(output, Point())
    tiles.held[result] = held
