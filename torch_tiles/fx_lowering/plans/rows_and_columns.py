"""The plan for reducing both ways: each program finishes row after row, and keeps running column totals.

The totals take so many registers that a multiprocessor runs one block, and prefetching keeps memory busy.
"""

from dataclasses import replace

from torch_tiles.devices import WARP_SIZE
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.thresholds import LOOP_WARPS, MOST_WARPS
from torch_tiles.fx_lowering.plans.tiler import Tiler, floor_power_of_2
from torch_tiles.runtime import cdiv, next_power_of_2


def blocks_for_row(tiler: Tiler) -> int | None:
    """How many blocks it takes to hold a row, and a row of column totals beside it, if any number will do."""
    footprint, limits, width = tiler.footprint, tiler.limits, tiler.count(tiler.footprint.row_axes)
    held = 2 * width * footprint.live_words
    if held <= limits.resident:
        return 1
    if limits.cluster == 1 or not footprint.is_one_stretch(footprint.row_axes):
        return None
    # Larger clusters leave too many multiprocessors idle. Ragged rows leave more, as their number of clusters is
    # rounded down to a multiple of the vector's length.
    blocks = next_power_of_2(cdiv(held, 2 * limits.cluster_share))
    return blocks if blocks <= limits.cluster // (4 if width % tiler.vector else 2) else None


def why_slow(tiler: Tiler) -> str | None:
    footprint = tiler.footprint
    if not footprint.folds_rows or blocks_for_row(tiler) is None:
        return "a row and the column totals do not fit on the chip together"
    matrix = footprint.row_axes + footprint.column_axes
    if footprint.others(matrix) and footprint.count(matrix) < 4 * tiler.limits.least_work:
        return "each matrix of the batch is too small to keep a program busy"
    return None


def plan(tiler: Tiler) -> Plan:
    footprint, limits = tiler.footprint, tiler.limits
    row, blocks = tiler.whole("column", footprint.row_axes), blocks_for_row(tiler) or 1
    # A block for each multiprocessor. A cluster lies within one section of the chip, so large ones reach 6 in 7.
    programs = max(1, (limits.programs // 2 if blocks <= 2 else limits.programs * 3 // 7) // blocks)
    batch = Dim("batch", footprint.others(row.axes + footprint.column_axes), 1)
    tile = tiler.tile(limits.beside_totals // tiler.words if tiler.is_gpu else limits.beside_totals)
    height = floor_power_of_2(tile // row.block)
    rows = tiler.looped("row", footprint.column_axes, height, (batch, row), programs)
    alignment = None if batch.axes else tiler.alignment(row.axes)
    if alignment and height <= 2 and len(footprint.innermost_run(rows.axes, footprint.major[:1])) == len(rows.axes):
        # Rows that lie a whole vector's length apart have the same head, so their columns stay in the same lanes.
        single = tiler.looped("row", rows.axes, 1, (row,), programs * height)
        if single.parts >= tiler.vector:
            rows = replace(single, parts=single.parts // tiler.vector * tiler.vector)
            row = tiler.whole("column", row.axes, replace(alignment, shifted=()))
    if blocks > 1:
        return Plan.of(batch, rows, row, warps=MOST_WARPS, num_ctas=blocks)
    if rows.block > LOOP_WARPS:
        # Each thread holds pieces of several short rows, and the statistics of each.
        return Plan.of(batch, replace(rows, block=rows.block // tiler.narrowness(row.axes)), row, warps=MOST_WARPS)
    vectors, most = cdiv(row.block, WARP_SIZE * tiler.vector), 2 * tiler.per_thread // tiler.vector
    fewest = max(cdiv(vectors, most), cdiv(LOOP_WARPS, height))  # warps along a row
    choices = range(fewest, max(fewest, min(2 * fewest - 1, MOST_WARPS // rows.block)) + 1)
    along = min(choices, key=lambda warps: cdiv(vectors, warps) * warps)  # the fewest idle lanes
    return Plan.of(batch, rows, row, warps=min(min(along, vectors) * rows.block, MOST_WARPS))
