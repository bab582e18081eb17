"""Plans for a reduction along contiguous memory: in registers, else across a cluster, else streamed."""

from dataclasses import replace

from torch_tiles.devices import MULTIPROCESSOR_REGISTERS, WARP_SIZE
from torch_tiles.fx_lowering.plans import columns
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.thresholds import LOOP_WARPS
from torch_tiles.fx_lowering.plans.tiler import Tiler
from torch_tiles.runtime import cdiv, next_power_of_2

_SCATTERED_WORDS = 3  # an element of a row that lies in pieces also needs registers for its address and mask
_WAVES = 4  # of streaming programs; with fewer, the last wave's idle cores show


def plan(tiler: Tiler) -> Plan:
    footprint, limits = tiler.footprint, tiler.limits
    inner, outer = footprint.row_axes, footprint.others(footprint.row_axes)
    alignment = tiler.alignment(inner)
    tile = limits.tile // tiler.words // tiler.narrowness(inner, alignment)
    row, one = tiler.whole("column", inner, alignment), Dim("row", outer, 1)
    crossing = [a for a in footprint.major if footprint.fastest(a) in outer and a.index.axes >= set(inner)]
    if crossing and tiler.is_gpu and tile // row.block < 2 * tiler.vector:
        return columns.plan(tiler, footprint.ordered_by(crossing))  # whose tile is long enough both ways
    held, room = row.block * tiler.words, limits.resident
    if not footprint.is_one_stretch(inner):
        held *= _SCATTERED_WORDS
    weighted = any(load.index.axes == set(inner) for load in footprint.loads if load not in footprint.major)
    if weighted:
        # Weights need registers too: all at once in a ragged row, whose loads cannot wait for their uses.
        held, room = held * (footprint.itemsize // 2 if alignment else 1), 2 * limits.cluster_share or room
    if row.block <= 2 * tile or (footprint.revisits and held <= room):
        rows = tiler.spread("row", outer, tiler.tile(tile) // row.block or 1)
        return Plan.of(rows, row, warps=tiler.warps(rows, row))
    if limits.cluster > 1 and footprint.revisits and not footprint.scans and footprint.is_one_stretch(inner):
        for scale in (2,) if weighted else (1, 2):  # half of each multiprocessor, or else all of it
            if (blocks := next_power_of_2(cdiv(held, limits.cluster_share * scale))) <= limits.cluster:
                # Left alone, the assembler may take a few registers more, and with them the other half.
                registers = MULTIPROCESSOR_REGISTERS // (2 * LOOP_WARPS * WARP_SIZE) if scale == 1 else None
                return replace(Plan.of(one, row, warps=LOOP_WARPS * scale, num_ctas=blocks), maxnreg=registers)
    if not tiler.is_gpu:
        block = 2 * tile  # several pages, since the hardware prefetcher starts over at each jump
    elif tiler.count(outer) >= _WAVES * limits.programs:
        block = tile if footprint.scans else tile // 2
    else:  # the few programs that cannot be split must keep memory busy alone
        block = 2 * tile if footprint.revisits or footprint.scans else tile
    stream = replace(tiler.looped("column", inner, block, (one,), _WAVES * limits.programs), alignment=alignment)
    warps = tiler.warps(stream, per_thread=max(tiler.vector, tiler.per_thread // 2))
    return Plan.of(one, stream, warps=min(warps, LOOP_WARPS))
