"""The plan for a nest that sorts: a program holds its rows whole."""

from dataclasses import replace

from torch_tiles.devices import WARP_SIZE
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.thresholds import MOST_WARPS
from torch_tiles.fx_lowering.plans.tiler import Tiler, floor_power_of_2
from torch_tiles.runtime import next_power_of_2

_THREAD_ELEMENTS = 4  # every stage is code for each, and the stages are many
_TILE = 4 * WARP_SIZE * _THREAD_ELEMENTS  # four warps of short rows; on a CPU, each stage's copy then stays in L1


def plan(tiler: Tiler) -> Plan:
    footprint = tiler.footprint
    whole = tiler.whole("column", footprint.row_axes)
    # Stages pair places by their bits, so only a power of two keeps a pair in one thread or warp.
    row = replace(whole, block=next_power_of_2(whole.block), least=0)
    tile = tiler.tile(_TILE)
    rows = tiler.spread("row", footprint.others(row.axes), tile // row.block)
    warps = min(floor_power_of_2(rows.block * row.block // (WARP_SIZE * _THREAD_ELEMENTS)), MOST_WARPS)
    return Plan.of(rows, row, warps=warps)
