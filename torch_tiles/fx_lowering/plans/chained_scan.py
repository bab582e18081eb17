"""The plan for a scan with too few rows to fill a GPU. Each block gets a program, which hands its total on."""

import math

from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.tiler import Tiler, floor_power_of_2

_FEWEST_BLOCKS = 8  # a loop over fewer is done before the chain's slots are cleared
_MOST_SLOTS_READ = 1024  # by one block, which holds them in registers


def plan(tiler: Tiler, streamed: Plan) -> Plan | None:
    """A plan that is faster than `streamed`, in which each program loops over its whole row."""
    footprint, limits, loop = tiler.footprint, tiler.limits, streamed.looped
    if not tiler.is_gpu or footprint.reduces or loop is None or not footprint.has_identities:
        return None
    others, tile = footprint.others(loop.axes), 2 * limits.tile // tiler.words
    if tiler.words == 1 and any(store.buffer.dtype.itemsize == 8 for store in footprint.stores):
        tile //= 2  # the running values are wider than what is loaded
    if loop is streamed.dims[-1]:
        rows, neighbours = Dim("row", others, 1), 1
    else:  # narrow enough that a group of blocks takes longer than its total needs to reach the next
        width = max(tiler.segment // 8, min(tiler.segment, math.isqrt(4 * tiler.count(others))))
        rows = tiler.spread("column", others, width)
        neighbours = rows.programs(footprint.sizes)
    height = max(2, tile // rows.block)
    if rows.programs(footprint.sizes) >= 2 * limits.programs or tiler.count(loop.axes) < _FEWEST_BLOCKS * height:
        return None
    group = min(floor_power_of_2(limits.programs // neighbours), _MOST_SLOTS_READ // rows.block)
    chain = Dim(loop.name, loop.axes, height, alignment=loop.alignment, scan_group=max(2, group))
    dims = (rows, chain) if loop is streamed.dims[-1] else (chain, rows)
    return Plan.of(*dims, warps=tiler.warps(*dims, per_thread=2 * tiler.per_thread))
