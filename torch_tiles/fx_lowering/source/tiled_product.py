"""Writes large matrix products and their epilogue as a persistent, warp-specialised kernel.

describe each matrix to the copy engine
for each of this program's tiles:
    for each depth, for each block of it: add its terms on the tensor cores
    the epilogue, whose whole tiles the copy engine loads and stores
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.folds import Axes
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Store
from torch_tiles.fx_lowering.loops.sizes import product
from torch_tiles.fx_lowering.loops.tiled_product import Matrix, TiledProduct, leaves_of
from torch_tiles.fx_lowering.plans.epilogue_costs import is_one_block
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest
from torch_tiles.fx_lowering.plans.tiled_product import TiledPlan
from torch_tiles.fx_lowering.source.body import ATOM, Body, Code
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
        self.blocks: dict[Dim, Code] = {}  # the tile's place in the batch and among the rows
        # The compiler would keep the copy engine from a tensor that is both read and written, so it gets two names.
        in_place = [buffer for buffer in self.nest.writes() if buffer in self.nest.reads()]
        self.overwritten = {buffer: f"over{number}" for number, buffer in enumerate(in_place)}

    def write(self) -> KernelSource:
        nest, lines = self.nest, self.body.lines
        tiles, column = self._locate_tile()
        self._enter(column)
        if not self.tiling.takes_turns and self._is_whole:
            for expr in nest.epilogue:
                if expr.op == "load" and not nest.fills_tile(expr.axes) and expr.detail.index.is_affine():
                    self.value(expr)  # nothing would hide its latency after the products
        totals: dict[Expr, Code] = {}
        for depth, block in zip(nest.depths, self.tiling.depths, strict=True):
            totals |= self._multiply(depth, block)
        if self._is_whole:
            self.stores(list(nest.stores))
        else:
            self._store_in_pieces(totals, column)
        loop = f"for tile in tl.range(tl.program_id(0), {tiles}, tl.num_programs(0), warp_specialize=True):"
        return replace(
            source := self.source(),
            lines=(*self.preamble, loop, *(f"    {line}" for line in lines)),
            buffers=source.buffers | {name: buffer for buffer, name in self.overwritten.items()},
        )

    @property
    def _is_whole(self) -> bool:
        """Whether the epilogue takes the accumulators as they are."""
        return self.tiling.pieces == 1 and not self.nest.groups and not self.nest.strand

    def _locate_tile(self) -> tuple[str, Code]:
        """Gives the number of tiles, and how many of them lie to the left of this one."""
        body, band, (batch, rows, columns) = self.body, _BAND_ROWS // self.tiling.rows, self.plan.dims
        down, across = (
            cdiv(dim.size, dim.block) if type(dim.size) is int else f"tl.cdiv({self._size(dim.axes)}, {dim.block})"
            for dim in (rows, columns)
        )
        tile, tiles = Code("tile"), f"{down} * {across}"
        if batch.axes:
            self.blocks[batch] = body.assign("matrix", f"tile // ({tiles})")
            tile, tiles = body.assign("in_matrix", f"tile % ({tiles})"), f"{self._size(batch.axes)} * {tiles}"
        top = body.assign("band_top", f"{tile} // ({band} * {across}) * {band}")
        place = body.assign("place", f"{tile} % ({band} * {across})")
        height = body.assign("band_height", f"tl.minimum({down} - {top}, {band})")
        self.blocks[rows] = row = body.assign("tile_row", f"{top} + {place} % {height}")
        column, width = body.assign("tile_column", f"{place} // {height}"), columns.block * self._strands
        self.sides[rows.axes] = _Side(rows.block, f"{row} * {rows.block}")
        self.sides[self.nest.product_columns] = _Side(width, f"{column} * {width}")
        return tiles, column

    @property
    def _strands(self) -> int:
        return self.nest.strand.size if self.nest.strand else 1

    def _size(self, axes: Axes) -> Code:
        code = self.geometry.size(product(axis.size for axis in axes))
        return code if code.text.isdigit() else self._narrowed(code)

    def _narrowed(self, code: Code) -> Code:
        return Code(f"{code.within(ATOM)}.to(tl.int32)") if self.plan.wide else code

    def _enter(self, column: Code, is_piece: bool = False) -> None:
        """From here on, values are those of one block of the columns: the tile's, or a piece of it."""
        nest, (_, rows, columns) = self.nest, self.plan.dims
        width, blocks = columns.block // (self.tiling.pieces if is_piece else 1), dict(self.blocks)
        if is_piece and nest.groups:
            blocks[Dim("group", nest.groups, 1)], column = column, Code("0")
        dim = Dim("column", nest.columns if is_piece else columns.axes, width)
        if is_piece:
            self.sides[nest.columns] = _Side(width, "0" if nest.groups else f"{column} * {width}")
        if is_piece and nest.strand and nest.interleaves:
            self.sides[*nest.columns, nest.strand] = _Side(2 * width, "0" if nest.groups else f"{column} * {2 * width}")
        if self.planned.part is not None:
            blocks[Dim("total_part", (self.planned.part,), 1)] = self.blocks[rows] if nest.sums_columns else column
        plan = Plan((*blocks, dim), wide=self.plan.wide)
        blocks |= {} if is_piece and nest.groups else {dim: column}
        self.body = Body(self.body.lines, self.body.names)
        self.geometry = _PieceGeometry(plan, self.planned, self, blocks)

    def _multiply(self, depth: Axis, block: int) -> dict[Expr, Code]:
        """Writes the products over one depth, and gives each accumulator under the expression that it then holds."""
        nest, body = self.nest, self.body
        counter = "0" if is_one_block(depth, block) else body.fresh("k")
        self.sides[depth,] = _Side(block, counter)
        folds = nest.products[:1] if nest.strand else nest.products_over(depth)
        totals = {fold: body.assign("total", self._start(fold)) for fold in folds}
        lines, operands = [], dict[Expr, str]()
        for load in dict.fromkeys(load for fold in folds for pair in nest.factors(fold) for load in pair):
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
            return Code(f"tl.zeros([{self.tiling.rows}, {self.tiling.columns * self._strands}], tl.float32)")
        return self.value(next(operand for operand in total.operands if operand is not fold))

    def _store_in_pieces(self, totals: dict[Expr, Code], column: Code) -> None:
        nest, pieces, strands = self.nest, self.tiling.pieces, self._strands
        width = self.tiling.columns * strands
        if nest.strand:
            (total,) = totals.values()
            if nest.interleaves:
                parts = [
                    each for piece in self._cut(total, width, pieces) for each in self._unzipped(piece, width // pieces)
                ]
            else:
                parts = self._cut(total, width, pieces * strands)
            cut = {fold: parts[number::strands] for number, fold in enumerate(nest.products)}
        else:
            needed = leaves_of([store.value for store in nest.stores], totals)
            cut = {expr: self._cut(total, width, pieces) for expr, total in totals.items() if expr in needed}
        # Interleaved stores leave as one, in the place of the first.
        stores = [store for store in nest.stores if not (self._is_interleaved(store) and store.index.constant % 2)]
        for number in range(pieces):
            self._enter(self.body.assign("piece", f"{column} * {pieces} + {number}"), is_piece=True)
            for expr, parts in cut.items():
                self.body.remember(expr, parts[number])
            self.stores(stores)

    def _cut(self, tile: Code, width: int, count: int) -> list[Code]:
        """Into equal ranges of columns."""
        if count == 1:
            return [tile]
        halves = self._split("half", f"tl.reshape({tile}, {[self.tiling.rows, 2, width // 2]}).permute(0, 2, 1)")
        return [piece for half in halves for piece in self._cut(half, width // 2, count // 2)]

    def _unzipped(self, tile: Code | str, width: int) -> list[Code]:
        """Its even columns and its odd ones."""
        return self._split("strand", f"tl.reshape({tile}, {[self.tiling.rows, width // 2, 2]})")

    def _split(self, stem: str, pairs: str) -> list[Code]:
        first, second = (Code(self.body.fresh(stem)) for _ in range(2))
        self.body.add(f"{first}, {second} = tl.split({pairs})")
        return [first, second]

    def _is_interleaved(self, store: Store) -> bool:
        matrix = self.nest.stored_tile(store)
        return matrix is not None and self.nest.strand in matrix.inner

    def _access(self, pointer: str, matrix: Matrix) -> tuple[str, str]:
        """A descriptor, and where the current block lies in it."""
        size, outer, inner = self.geometry.size, self.sides[matrix.outer], self.sides[matrix.inner]
        base = f"{pointer}.to(tl.pointer_type(tl.uint8))" if matrix.buffer.dtype == torch.bool else pointer
        base += f" + {size(matrix.offset)}" if matrix.offset != 0 else ""
        stacked = [axis for axis, _ in matrix.stacked]
        shape = [*(axis.size for axis in stacked), *(product(a.size for a in x) for x in (matrix.outer, matrix.inner))]
        strides = [*(stride for _, stride in matrix.stacked), matrix.pitch, 1]
        lists = (shape, strides, [1] * len(stacked) + [outer.block, inner.block])
        arguments = ", ".join([base, *(_listed(map(size, each)) for each in lists)])
        if arguments not in self.descriptors:
            self.descriptors[arguments] = self.body.fresh(f"{pointer}_tiles")
            self.preamble.append(f"{self.descriptors[arguments]} = tl.make_tensor_descriptor({arguments})")
        places = [self._narrowed(self.geometry.index(Index.of(axis))) for axis in stacked]
        return self.descriptors[arguments], _listed([*places, outer.start, inner.start])

    def _loaded(self, matrix: Matrix) -> str:
        descriptor, corner = self._access(self.pointers[matrix.buffer], matrix)
        block = f"{self.sides[matrix.outer].block}, {self.sides[matrix.inner].block}"
        return f"{descriptor}.load({corner})" + f".reshape({block})" * bool(matrix.stacked)

    def _code(self, expr: Expr) -> tuple[Code, str | None]:
        if expr.op != "load" or (matrix := self.nest.loaded_tile(expr)) is None:
            return super()._code(expr)
        code = self._loaded(matrix) + " != 0" * (expr.dtype == torch.bool)
        if self.nest.strand not in matrix.inner:
            return Code(code), "x"
        if (matrix, 0) not in self.body.known:
            for number, strand in enumerate(self._unzipped(code, self.sides[matrix.inner].block)):
                self.body.remember((matrix, number), strand)
        return self.body.known[matrix, expr.detail.index.constant % 2], None

    def _store(self, store: Store) -> str:
        if (matrix := self.nest.stored_tile(store)) is None:
            return super()._store(store)
        value = self.typed(store.value)
        if self._is_interleaved(store) and (odd := self.nest.other_strand(store)):
            value = Code(f"tl.interleave({value}, {self.typed(odd.value)})")
        if matrix.stacked:
            value = Code(f"{value.within(ATOM)}[{'None, ' * len(matrix.stacked)}:, :]")
        descriptor, corner = self._access(self.overwritten.get(store.buffer, self.pointers[store.buffer]), matrix)
        return f"{descriptor}.store({corner}, {value})"


def _listed(items: Iterable[Code | str]) -> str:
    return f"[{', '.join(map(str, items))}]"
