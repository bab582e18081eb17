"""Keeps memory busy where the processor's own prefetcher would not.

A softmax reads its rows, spends most of its time on `exp` with no traffic at all, and then writes. So the costliest
pass prefetches what the later passes will store to, and the rows after the ones that earlier passes loaded, which are
most likely the next program's. In a tile of short rows that lie apart, each loop also asks for later rows.

A prefetch is a hint: it never faults, whatever the address.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch_tiles.codegen.cpu.nests import Nest, Prefetch
from torch_tiles.codegen.cpu.points import extents_of
from torch_tiles.codegen.cpu.recipes import Recipe, Recipes
from torch_tiles.codegen.cpu.scratch import CACHE_LINE
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.cpu.vectors import runs_of
from torch_tiles.ir import Value

_SHORT_ROW_BYTES = 512  # longer rows wake the processor's prefetcher
_LINES_AHEAD = 16  # about the misses that a core keeps in flight


def plan_prefetches(tiles: Tiles, recipes: Recipes, nests: Sequence[Nest], promised: set[Value]) -> None:
    def can_run_ahead(pointer: Value) -> bool:
        """Whether its rows are contiguous, and it is arithmetic on scalars, which is safe outside the tile too."""
        leaves = recipes.trace([pointer], tiles.held, promised).read
        known = all(isinstance(leaf, Value) and leaf in tiles.held and not extents_of(leaf) for leaf in leaves)
        return known and runs_of(tiles, pointer)[-1].step == 1

    for extents in dict.fromkeys(nest.extents for nest in nests):
        passes = [nest for nest in nests if nest.extents == extents]
        seen: set[Value] = set()
        fresh = []  # what each pass is the first to compute
        for nest in passes:
            fresh.append(recipes.trace(nest.inputs(), tiles.held, promised, seen))
            seen.update(fresh[-1].computed)
            for pointer in (*_loaded(recipes.trace(nest.inputs(), tiles.held, promised)), *_stored(nest)):
                nest.prefetches += _later_rows(tiles, pointer)
        if any(nest.axis is not None for nest in passes):
            busiest = max(range(len(passes)), key=lambda i: recipes.cost(fresh[i]))
            passes[busiest].prefetches += [
                *(Prefetch(pointer, 0, extents[0]) for recipe in fresh[:busiest] for pointer in _loaded(recipe)),
                *(Prefetch(pointer, 0, 0) for nest in passes[busiest + 1 :] for pointer in _stored(nest)),
            ]
    for nest in nests:
        nest.prefetches = [prefetch for prefetch in nest.prefetches if can_run_ahead(prefetch.pointer)]


def _loaded(recipe: Recipe) -> list[Value]:
    return [op.operands[0] for op in recipe.ops() if op.opcode == "load" and recipe.computed[op.result]]


def _stored(nest: Nest) -> list[Value]:
    return [task.inputs[0] for task in nest.tasks if task.kind == "store"]


def _later_rows(tiles: Tiles, pointer: Value) -> Iterator[Prefetch]:
    extents = extents_of(pointer)
    width = extents[-1] * pointer.dtype.itemsize
    if len(extents) > 1 and width <= _SHORT_ROW_BYTES:
        rows = runs_of(tiles, pointer)[-2]
        if rows.length == 1 or rows.step >= 2 * extents[-1]:  # the stride is unknown, or leaves a gap
            yield Prefetch(pointer, len(extents) - 2, _LINES_AHEAD // math.ceil(width / CACHE_LINE))
