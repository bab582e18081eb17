"""Plans for a nest that reduces nothing: flat, in rows, or transposing."""

import math
from dataclasses import replace

from torch_tiles.fx_lowering.loops.expr import Access
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.tiler import Tiler, floor_power_of_2

_BLOCK_THREADS = 128  # a row of the tile gives each at most one vector
_LONG_ROW = 2048  # in eighths, its last block idles too few lanes to matter
_SHORTEST_CPU_ROW = 16  # one vector of fp32
_TRANSPOSE_SIDE = 64  # the square that fills a tile


def plan(tiler: Tiler) -> Plan:
    footprint, limits = tiler.footprint, tiler.limits
    inner = footprint.innermost_run(footprint.order, [*footprint.loads, *footprint.stores])
    outer, width = footprint.others(inner), tiler.count(inner)
    # On a GPU two vectors for each thread, which leaves the most blocks running at once.
    tile = tiler.tile(limits.tile // footprint.itemsize if tiler.is_gpu else 2 * limits.tile)
    even = width & -width  # the largest block that leaves no lane idle
    divides_well = even >= min(width, _BLOCK_THREADS) >= tiler.vector
    if outer and not tiler.is_gpu and _SHORTEST_CPU_ROW <= width <= tile:
        columns = tiler.whole("column", inner)
    elif outer and (divides_well or (width >= _LONG_ROW and not tiler.is_ragged(inner))):
        # Rows of one tile share what is broadcast along them, and no element needs a division.
        block = min(tile, _BLOCK_THREADS * tiler.vector, even if divides_well else width // 8)
        columns = tiler.spread("column", inner, block if tiler.is_gpu else tile, tiler.alignment(inner))
    else:
        flat = tiler.spread("i", footprint.order, tile)
        return Plan.of(flat, warps=tiler.warps(flat, per_thread=tile))
    if columns.alignment:
        columns = replace(columns, block=min(tile, floor_power_of_2(width // 4)))
    rows = tiler.spread("row", outer, tile // columns.block)
    return Plan.of(rows, columns, warps=tiler.warps(rows, columns, per_thread=tile))


def transposing_plan(tiler: Tiler) -> Plan | None:
    """A tile with two contiguous sides, if the major accesses disagree about which axis is contiguous."""
    footprint = tiler.footprint

    def crosses(access: Access) -> bool:
        return (
            footprint.fastest(access) not in (None, *footprint.order[-1:]) and footprint.order[-1] in access.index.terms
        )

    if (crossing := next(filter(crosses, footprint.major), None)) is None:
        return None
    straight = next((access for access in footprint.major if not crosses(access)), crossing)
    crossing_order = tuple(axis for axis in footprint.ordered_by([crossing]) if axis is not footprint.order[-1])
    rows = footprint.innermost_run(crossing_order, [crossing])
    columns = footprint.innermost_run(footprint.others(rows), [straight])
    # A whole segment of memory each way, where a tile that large is full and cheap to hold.
    side = tiler.limits.segment_bytes // max(2, *(access.buffer.dtype.itemsize for access in footprint.major))
    fills = tiler.narrowness(columns) == 1 and min(tiler.count(rows), tiler.count(columns)) >= side > _TRANSPOSE_SIDE
    tile = tiler.tile((side if tiler.is_gpu and footprint.is_light and fills else _TRANSPOSE_SIDE) ** 2)
    # A ragged row wastes part of a sector at both ends of each piece, so its pieces are longer.
    narrowness = tiler.narrowness(columns) if tiler.count(columns) > _TRANSPOSE_SIDE else 1
    width = tiler.spread("column", columns, tile // tiler.spread("row", rows, math.isqrt(tile) // narrowness).block)
    height = tiler.spread("row", rows, tile // width.block)
    batch = Dim("batch", footprint.others(rows + columns), 1)
    return Plan.of(batch, height, width, warps=tiler.warps(height, width, per_thread=16 // narrowness))
