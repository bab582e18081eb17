"""Writes large matrix products and their epilogue as a persistent, warp-specialised kernel.

describe each matrix to the copy engine
for each of this program's tiles:
    for each depth, for each block of it: add its terms on the tensor cores
    the epilogue, whose whole tiles the copy engine loads and stores
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.folds import Axes
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.program import Store
from torch_tiles.fx_lowering.loops.sizes import product
from torch_tiles.fx_lowering.loops.tiled_product import Matrix, TiledProduct, leaves_of
from torch_tiles.fx_lowering.plans.epilogue_costs import is_one_block
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest
from torch_tiles.fx_lowering.plans.tiled_product import TiledPlan
from torch_tiles.fx_lowering.source.body import Body, Code
from torch_tiles.fx_lowering.source.geometry import Geometry
from torch_tiles.fx_lowering.source.kernel import KernelWriter
from torch_tiles.fx_lowering.source.values import KernelSource
from torch_tiles.runtime import cdiv

_BAND_ROWS = 1024  # tiles are taken down a band of rows and then across, so that those under way share operands in L2


class _Side(NamedTuple):
    """Of a matrix, as the kernel walks it."""

    block: int
    start: str  # of the current block


def write_tiled_product(planned: PlannedNest, plan: TiledPlan) -> KernelSource:
    return _TileWriter(planned, plan).write()


class _PieceGeometry(Geometry):
    """The epilogue's, for a piece of a tile. Which piece that is has been worked out already."""

    def __init__(self, plan: Plan, planned: PlannedNest, writer: _TileWriter, blocks: dict[Dim, Code]) -> None:
        self._given = blocks
        super().__init__(plan, planned, Code("tile"), writer.body, writer.typed, writer.geometry.sizes)

    def _program_blocks(self, program: Code) -> dict[Dim, Code]:
        return {dim: self._widened(block) for dim, block in self._given.items()}


class _TileWriter(KernelWriter):
    nest: TiledProduct

    def __init__(self, planned: PlannedNest, plan: TiledPlan) -> None:
        super().__init__(planned, Plan(()), "")
        self.planned, self.plan, self.tiling = planned, plan, plan.tiling
        self.preamble: list[str] = []
        self.descriptors: dict[str, str] = {}
        self.sides: dict[Axes, _Side] = {}
        # The compiler would keep the copy engine from a tensor that is both read and written, so it gets two names.
        in_place = [buffer for buffer in self.nest.writes() if buffer in self.nest.reads()]
        self.overwritten = {buffer: f"over{number}" for number, buffer in enumerate(in_place)}

    def write(self) -> KernelSource:
        nest, lines = self.nest, self.body.lines
        tiles, row, column = self._locate_tile()
        self._enter(row, column, pieces=1)
        if not self.tiling.takes_turns and self.tiling.pieces == 1:
            for expr in nest.epilogue:
                if expr.op == "load" and not nest.fills_tile(expr.axes) and expr.detail.index.is_affine():
                    self.value(expr)  # nothing would hide its latency after the products
        totals: dict[Expr, Code] = {}
        for depth, block in zip(nest.depths, self.tiling.depths, strict=True):
            totals |= self._multiply(depth, block)
        if self.tiling.pieces == 1:
            self.stores(list(nest.stores))
        else:
            self._store_in_pieces(totals, row, column)
        loop = f"for tile in tl.range(tl.program_id(0), {tiles}, tl.num_programs(0), warp_specialize=True):"
        return replace(
            source := self.source(),
            lines=(*self.preamble, loop, *(f"    {line}" for line in lines)),
            buffers=source.buffers | {name: buffer for buffer, name in self.overwritten.items()},
        )

    def _locate_tile(self) -> tuple[str, Code, Code]:
        """The number of tiles, and how many of them lie above this one and to its left."""
        body, band = self.body, _BAND_ROWS // self.tiling.rows
        down, across = (
            cdiv(dim.size, dim.block) if type(dim.size) is int else f"tl.cdiv({self._size(dim.axes)}, {dim.block})"
            for dim in self.plan.dims
        )
        top = body.assign("band_top", f"tile // ({band} * {across}) * {band}")
        place = body.assign("place", f"tile % ({band} * {across})")
        height = body.assign("band_height", f"tl.minimum({down} - {top}, {band})")
        row = body.assign("tile_row", f"{top} + {place} % {height}")
        return f"{down} * {across}", row, body.assign("tile_column", f"{place} // {height}")

    def _size(self, axes: Axes) -> Code:
        code = self.geometry.size(product(axis.size for axis in axes))
        return Code(f"{code}.to(tl.int32)") if self.plan.wide and code.text.isidentifier() else code

    def _enter(self, row: Code, column: Code, pieces: int) -> None:
        """From here on, values are those of one block of the rows and one of the columns."""
        rows, columns = self.plan.dims
        blocks = {rows: row, replace(columns, block=columns.block // pieces): column}
        self.sides |= {dim.axes: _Side(dim.block, f"{block} * {dim.block}") for dim, block in blocks.items()}
        if self.planned.part is not None:
            blocks[Dim("total_part", (self.planned.part,), 1)] = row if self.nest.sums_columns else column
        self.body = Body(self.body.lines, self.body.names)
        self.geometry = _PieceGeometry(Plan(tuple(blocks), wide=self.plan.wide), self.planned, self, blocks)

    def _multiply(self, depth: Axis, block: int) -> dict[Expr, Code]:
        """Writes the products over one depth, and gives each accumulator under the expression that it then holds."""
        nest, body = self.nest, self.body
        counter = "0" if is_one_block(depth, block) else body.fresh("k")
        self.sides[depth,] = _Side(block, counter)
        totals = {fold: body.assign("total", self._start(fold)) for fold in nest.products_over(depth)}
        lines, operands = [], dict[Expr, str]()
        for load in nest.operands_over(depth):
            matrix = nest.operand(load)
            assert matrix is not None
            operands[load] = body.fresh("left" if nest.is_left(load) else "right")
            is_transposed = (matrix.outer if nest.is_left(load) else matrix.inner) == (depth,)
            lines.append(f"{operands[load]} = {self._loaded(matrix)}{'.T' * is_transposed}")
        for fold, total in totals.items():
            lines += [f"{total} = tl.dot({operands[a]}, {operands[b]}, {total})" for a, b in nest.factors(fold)]
        if not is_one_block(depth, block):
            lines = [f"for {counter} in range(0, {self._size((depth,))}, {block}):", *(f"    {x}" for x in lines)]
        body.lines += lines
        held = {nest.starts.get(fold, fold): total for fold, total in totals.items()}
        return {expr: body.remember(expr, total) for expr, total in held.items()}

    def _start(self, fold: Expr) -> Code:
        if (total := self.nest.starts.get(fold)) is None:
            return Code(f"tl.zeros([{self.tiling.rows}, {self.tiling.columns}], tl.float32)")
        return self.value(next(operand for operand in total.operands if operand is not fold))

    def _store_in_pieces(self, totals: dict[Expr, Code], row: Code, column: Code) -> None:
        pieces = self.tiling.pieces
        needed = leaves_of([store.value for store in self.nest.stores], totals)
        cut = {expr: self._cut(total, pieces) for expr, total in totals.items() if expr in needed}
        for number in range(pieces):
            self._enter(row, self.body.assign("piece", f"{column} * {pieces} + {number}"), pieces)
            for expr, parts in cut.items():
                self.body.remember(expr, parts[number])
            self.stores(list(self.nest.stores))

    def _cut(self, tile: Code, pieces: int) -> list[Code]:
        if pieces == 1:
            return [tile]
        halves = [Code(self.body.fresh("half")) for _ in range(2)]
        shape = [self.tiling.rows, 2, self.tiling.columns * pieces // self.tiling.pieces // 2]
        self.body.add(f"{halves[0]}, {halves[1]} = tl.split(tl.reshape({tile}, {shape}).permute(0, 2, 1))")
        return [piece for half in halves for piece in self._cut(half, pieces // 2)]

    def _access(self, pointer: str, matrix: Matrix) -> tuple[str, str]:
        """A descriptor, and where the current block lies in it."""
        size, outer, inner = self.geometry.size, self.sides[matrix.outer], self.sides[matrix.inner]
        base = f"{pointer}.to(tl.pointer_type(tl.uint8))" if matrix.buffer.dtype == torch.bool else pointer
        base += f" + {size(matrix.offset)}" if matrix.offset != 0 else ""
        shape = ", ".join(size(product(axis.size for axis in side)).text for side in (matrix.outer, matrix.inner))
        arguments = f"{base}, [{shape}], [{size(matrix.pitch)}, 1], [{outer.block}, {inner.block}]"
        if arguments not in self.descriptors:
            self.descriptors[arguments] = self.body.fresh(f"{pointer}_tiles")
            self.preamble.append(f"{self.descriptors[arguments]} = tl.make_tensor_descriptor({arguments})")
        return self.descriptors[arguments], f"[{outer.start}, {inner.start}]"

    def _loaded(self, matrix: Matrix) -> str:
        descriptor, corner = self._access(self.pointers[matrix.buffer], matrix)
        return f"{descriptor}.load({corner})"

    def _code(self, expr: Expr) -> tuple[Code, str | None]:
        if expr.op == "load" and (matrix := self.nest.loaded_tile(expr)):
            return Code(self._loaded(matrix) + " != 0" * (expr.dtype == torch.bool)), "x"
        return super()._code(expr)

    def _store(self, store: Store) -> str:
        if (matrix := self.nest.stored_tile(store)) is None:
            return super()._store(store)
        descriptor, corner = self._access(self.overwritten.get(store.buffer, self.pointers[store.buffer]), matrix)
        return f"{descriptor}.store({corner}, {self.typed(store.value)})"
