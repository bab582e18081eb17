"""Keeps memory busy while a row that takes several passes is worked on.

A softmax reads its row, spends most of its time on `exp` with no traffic at all, and then writes. So the costliest
pass prefetches what the later passes will store to, and the tile that lies after the one that earlier passes loaded,
which is most likely the next program's.

A tile of short rows that lie far apart defeats the processor's own prefetcher, so its loops ask for later rows.

A prefetch is a hint: it never faults, whatever the address.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_tiles.codegen.cpu.nests import Nest
from torch_tiles.codegen.cpu.points import extents_of
from torch_tiles.codegen.cpu.recipes import Recipes
from torch_tiles.codegen.cpu.scratch import CACHE_LINE, row_major
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.cpu.vectors import runs_of
from torch_tiles.ir import Value

_SHORT_ROW_BYTES = 512  # longer rows wake the processor's prefetcher
_LINES_AHEAD = 16  # about the misses that a core keeps in flight


def plan_prefetches(tiles: Tiles, recipes: Recipes, nests: Sequence[Nest], promised: set[Value]) -> None:
    _across_passes(tiles, recipes, nests, promised)
    for nest in nests:
        recipe = recipes.trace((value for task in nest.tasks for value in task.inputs), tiles.held)
        loads = [op for op in recipe.ops() if op.opcode == "load" and recipe.computed[op.result]]
        for op in [*loads, *(task.op for task in nest.tasks if task.op and task.kind == "store")]:
            if ahead := _rows_ahead(tiles, op.operands[0]):
                nest.prefetches.append((op.operands[0], ahead))


def _rows_ahead(tiles: Tiles, pointer: Value) -> int:
    """How many elements lie between a row and the one to prefetch, or 0 for a tile that needs none."""
    if len(extents := extents_of(pointer)) < 2:
        return 0
    (rows, columns), width = runs_of(tiles, pointer)[-2:], extents[-1] * pointer.dtype.itemsize
    apart = rows.length >= extents[-2] and rows.step >= 2 * extents[-1]
    if not apart or columns.step != 1 or width > _SHORT_ROW_BYTES:
        return 0
    return rows.step * (_LINES_AHEAD // math.ceil(width / CACHE_LINE))


def _across_passes(tiles: Tiles, recipes: Recipes, nests: Sequence[Nest], promised: set[Value]) -> None:
    def is_dense(pointer: Value) -> bool:
        """Whether the tile is one stretch of memory, whose address is known before any of the nests has run."""
        extents, recipe = extents_of(pointer), recipes.trace([pointer], tiles.held, promised)
        steps = tuple(
            runs.step if runs.length >= size else 0 for runs, size in zip(runs_of(tiles, pointer), extents, strict=True)
        )
        return steps == row_major(extents) and all(thing in tiles.held for thing in recipe.read)

    for extents in {nest.extents for nest in nests if nest.axis is not None}:
        passes = [nest for nest in nests if nest.extents == extents]
        seen: set[Value] = set()
        costs, loads = [], []
        for nest in passes:
            recipe = recipes.trace((value for task in nest.tasks for value in task.inputs), tiles.held, promised, seen)
            costs.append(recipes.cost(recipe))
            loads.append([op.operands[0] for op in recipe.ops() if op.opcode == "load" and recipe.computed[op.result]])
            seen.update(recipe.computed)
        busiest = costs.index(max(costs))
        stores = [task.inputs[0] for nest in passes[busiest + 1 :] for task in nest.tasks if task.kind == "store"]
        wanted = [(pointer, math.prod(extents)) for earlier in loads[:busiest] for pointer in earlier]
        wanted += [(pointer, 0) for pointer in stores]
        passes[busiest].prefetches = [(pointer, ahead) for pointer, ahead in wanted if is_dense(pointer)]
