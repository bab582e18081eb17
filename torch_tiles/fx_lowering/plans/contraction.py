"""Plans for matrix products with few rows, which take as long as their weights need to arrive.

| Kind | For | Each program |
|---|---|---|
| lanes | a row or two, wide floats, a CPU | multiplies a few columns lane by lane, and sums the lanes at the end |
| tensor cores | more rows, packed codes, 16-bit weights by column | gives each slice of the depth its own warps |

Where the columns are too few to fill the device, programs share the depth too, and a second kernel adds their parts.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_tiles.devices import VECTOR_BYTES, WARP_SIZE
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans import tensor_core_tiles
from torch_tiles.fx_lowering.plans.extents import Extents
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.planned_nest import needs_wide_indices
from torch_tiles.fx_lowering.plans.thresholds import thresholds_of
from torch_tiles.fx_lowering.plans.tiler import floor_power_of_2
from torch_tiles.runtime import Target, cdiv, next_power_of_2

MOST_ROWS = 128  # past this, arithmetic and not memory sets the time
_LANE_WARPS = 4  # small programs, which spread evenly and fit in beside the kernel before
_LANE_COLUMNS = 4  # a thread has a vector of each on its way
_LANE_COLUMNS_UNDER_NORM = 8  # which share the work of normalising the inputs
_MOST_LANE_BLOCK_ROWS = 8  # each holds a vector of inputs in a thread's registers
_CPU_ROWS, _CPU_COLUMNS, _CPU_DEPTH = 4, 4, 64  # four vectors along the depth hide the latency of a multiply-add


@dataclass(frozen=True)
class ContractionPlan(Plan):
    slices: int = 0  # of each block of the depth, on the tensor cores; none for lanes
    run: int = 1  # neighbours along the depth that one lane adds up
    is_gpu: bool = False
    peels: bool = False  # the first block of the depth comes before the loop, so that its weights can load first
    waits: bool = False  # for the kernel before, which may still be running


def plan(nest: Contraction, sizes: SizeValues, target: Target, siblings: Sequence[Contraction] = ()) -> ContractionPlan:
    """`siblings` are all the contractions of a shared launch, which fill the device together."""
    launch = [Extents(each, sizes, target) for each in siblings or [nest]]
    extents = next(each for each in launch if each.nest is nest)
    if extents.rows > 4 * MOST_ROWS:  # a symbolic size that was small when the graph was traced
        advice = 'compile such calls apart, or pass options={"library_products": True}'
        warnings.warn(f"{nest.name} was made for a few rows and is slow with many; {advice}", stacklevel=1)
    if extents.suits_tensor_cores:
        chosen = _tensor_core_plan(extents, launch)
    elif target.is_gpu:
        chosen = _lanes_plan(extents, launch)
    else:
        chosen = _cpu_plan(extents)
    # No index counts through all the axes, as a flat kernel's does.
    wide = any(needs_wide_indices(replace(each.nest, axes=()), sizes) for each in launch)
    return replace(
        chosen,
        is_gpu=target.is_gpu,
        wide=wide,
        waits=nest.overlaps and target.is_gpu and target.architecture.has_dependent_launch,
    )


def _cpu_plan(extents: Extents) -> ContractionPlan:
    rows = min(next_power_of_2(extents.rows), _CPU_ROWS)
    if extents.nest.is_by_column:
        page = thresholds_of(extents.target).segment_bytes // extents.itemsize
        return ContractionPlan(extents.dims(min(next_power_of_2(max(2, extents.columns)), page // rows), rows, 2))
    return ContractionPlan(extents.dims(_CPU_COLUMNS, rows, extents.even_block(_CPU_DEPTH, _CPU_DEPTH // 4)))


def _lanes_plan(extents: Extents, launch: Sequence[Extents]) -> ContractionPlan:
    width, may_split = sum(each.width for each in launch), len(launch) == 1 and not extents.roles.inner
    limits, products = thresholds_of(extents.target), len(extents.nest.products)
    vector, rows = VECTOR_BYTES // extents.itemsize, min(next_power_of_2(extents.rows), _MOST_LANE_BLOCK_ROWS)
    one_each = WARP_SIZE * _LANE_WARPS * vector  # weights, if each thread takes a vector
    if extents.nest.is_by_column:
        # Every weight of the tile has a running sum for each row, so more rows get a smaller tile.
        columns = min(max(2, next_power_of_2(extents.columns)), limits.segment_bytes // extents.itemsize)
        vectors = max(1, 2 * limits.thread_words // (vector * rows * products))
        depth, run, wanted = extents.even_block(one_each * vectors // columns, 8), 1, 2 * limits.programs
    else:
        most = _LANE_COLUMNS_UNDER_NORM if extents.inner > 1 else _LANE_COLUMNS
        columns = max(1, min(most, floor_power_of_2(width // limits.programs)) // products)
        depth, run, wanted = extents.even_block(one_each, 8 * vector), vector, limits.cores
    programs = cdiv(width, columns * products) * cdiv(extents.rows, rows)
    parts = extents.parts(programs, wanted, depth) if may_split else 1
    dims = extents.dims(columns, rows, depth, parts)
    return ContractionPlan(dims, _LANE_WARPS, run=run, peels=parts == 1)


def _tensor_core_plan(extents: Extents, launch: Sequence[Extents]) -> ContractionPlan:
    tile = tensor_core_tiles.choose(launch)[launch.index(extents)]
    return ContractionPlan(
        extents.dims(tile.columns, tile.rows, tile.depth, tile.parts),
        tile.tiling.warps,
        num_stages=tile.stages,
        maxnreg=tile.tiling.registers,
        slices=tile.tiling.slices,
        peels=tile.stages == tile.parts == 1,
    )
