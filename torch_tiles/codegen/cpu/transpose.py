"""Turns a tile in scratch memory so that another dimension is contiguous, in blocks of 8 by 8.

A block is eight vectors. Swapping its off-diagonal halves, then their quarters and then single elements transposes
it in registers, with three shuffles a vector where a strided read takes eight loads.
"""

from __future__ import annotations

import math

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.points import Point, Sweep
from torch_tiles.codegen.cpu.scratch import ScratchBuffer
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.llvm import I64
from torch_tiles.ir import Shape

BLOCK = 8


def transposed(tiles: Tiles, source: ScratchBuffer, extents: Shape, dim: int) -> ScratchBuffer:
    """A copy that is contiguous along `dim`. Both that and the source's contiguous extent are at least BLOCK."""
    loops, builder, across = tiles.loops, tiles.builder, source.strides.index(1)
    target = tiles.scratch.allocate(source.element, extents, innermost=dim)
    blocks = tuple(math.ceil(size / BLOCK) if d in (dim, across) else size for d, size in enumerate(extents))

    def turn(block: Point) -> None:
        # The last block overlaps the one before it, if BLOCK does not divide the extent.
        starts = {
            d: llvm.intrinsic(
                builder, "smin", builder.mul(block.coordinates[d].value, I64(BLOCK)), I64(extents[d] - BLOCK)
            )
            for d in (dim, across)
        }

        def line(along: int, other: int, number: int) -> Point:
            point = block.moved(other, loops.index(builder.add(starts[other], I64(number))))
            return point.moved(along, loops.index(starts[along]), BLOCK)

        lines = _transpose(builder, [tiles.read(source, line(across, dim, number)) for number in range(BLOCK)])
        for number, vector in enumerate(lines):
            tiles.write(target, line(dim, across, number), vector)

    Sweep(blocks, dim).run(loops, turn)
    return target


def _transpose(builder: ll.IRBuilder, lines: list[ll.Value]) -> list[ll.Value]:
    for half in (4, 2, 1):
        upper = [BLOCK + lane - half if lane & half else lane for lane in range(BLOCK)]
        lower = [BLOCK + lane if lane & half else lane + half for lane in range(BLOCK)]
        lines = [
            llvm.shuffle(builder, lines[i & ~half], lower if i & half else upper, lines[i | half]) for i in range(BLOCK)
        ]
    return lines
