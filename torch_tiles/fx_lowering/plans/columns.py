"""Plans for a reduction across rows, with the tile's other side along contiguous memory."""

from dataclasses import replace

from torch_tiles.devices import MULTIPROCESSOR_REGISTERS, WARP_SIZE
from torch_tiles.fx_lowering.plans.footprint import Axes
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.thresholds import LOOP_WARPS
from torch_tiles.fx_lowering.plans.tiler import Tiler

_ROWS_FOLDED_AT_ONCE = 8  # for each read and write of the running results
_LONG_LOOP = 16  # iterations; the first and last then hardly count


def plan(tiler: Tiler, order: Axes) -> Plan:
    footprint, limits = tiler.footprint, tiler.limits
    outer, inner = footprint.row_axes, tuple(axis for axis in order if axis not in footprint.row_axes)
    tile, height = 2 * limits.tile // tiler.words, tiler.whole("row", outer)
    widest, narrowest = tiler.segment, tiler.segment // 8
    is_small = tiler.total <= limits.cores * limits.least_work
    room = (2 * tile if footprint.revisits else tile) // height.block  # for columns that are held whole
    if room >= (narrowest if footprint.revisits or is_small else widest):
        columns = tiler.spread("column", inner, max(tiler.tile(tile // 2) // height.block, min(room, 2 * narrowest)))
        return Plan.of(height, columns, warps=tiler.warps(height, columns))
    if footprint.revisits or footprint.scans or is_small:  # the rows are not split, so columns must fill the device
        widest = max(narrowest, min(widest, tiler.count(inner) // limits.cores))
    elif not tiler.is_gpu:
        widest *= 4  # several pages, since the hardware prefetcher starts over at each jump
    elif footprint.is_light and footprint.itemsize == 2 and tiler.narrowness(inner) == tiler.words == 1:
        # As many bytes in flight as with 32-bit elements, if each program's loop is still long.
        tile *= 2 if tiler.total >= _LONG_LOOP * limits.programs * 2 * tile else 1
    columns = tiler.spread("column", inner, widest)
    block = max(1, tile // columns.block // (1 if tiler.is_gpu else 2))
    if tiler.folds_each_iteration:
        block = max(block, _ROWS_FOLDED_AT_ONCE)
    rows = tiler.looped("row", outer, block, (columns,), limits.programs)
    per_thread = tiler.per_thread // tiler.narrowness(inner)
    streamed = Plan.of(rows, columns, warps=tiler.warps(rows, columns, per_thread=per_thread))
    # Told no limit, the assembler saves registers by making a masked loop's loads wait for each other's arithmetic.
    is_masked = type(rows.size) is not int or rows.size % rows.block != 0
    has_long_steps = not footprint.is_plain and not footprint.scans and not footprint.revisits and tiler.words == 1
    if tiler.is_gpu and is_masked and has_long_steps and rows.parts > 1 and streamed.num_warps == LOOP_WARPS:
        return replace(streamed, maxnreg=MULTIPROCESSOR_REGISTERS // (2 * LOOP_WARPS * WARP_SIZE))
    return streamed
