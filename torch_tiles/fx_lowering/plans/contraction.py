"""Plans for matrix products with few rows, which take as long as their weights need to arrive.

| Kind | For | Each program |
|---|---|---|
| lanes | a row or two, wide floats, a CPU | multiplies a few columns lane by lane, and sums the lanes at the end |
| tensor cores | more rows, or packed codes | gives each slice of the depth to its own warps, and sums the slices |

Where the columns are too few to fill the device, programs share the depth too, and a second kernel adds their parts.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tiles.devices import VECTOR_BYTES, WARP_SIZE
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans.footprint import bytes_moved
from torch_tiles.fx_lowering.plans.plan import Dim, Plan, Walk
from torch_tiles.fx_lowering.plans.planned_nest import needs_wide_indices
from torch_tiles.fx_lowering.plans.thresholds import thresholds_of
from torch_tiles.fx_lowering.plans.tiler import floor_power_of_2
from torch_tiles.runtime import Target, cdiv, next_power_of_2

MOST_ROWS = 128  # past this, arithmetic and not memory sets the time
MOST_LANE_ROWS = 2  # with more, or more than one for 8-bit weights, lanes need too many instructions
_LANE_WARPS = 4  # small programs, which spread evenly and fit in beside the kernel before
_LANE_COLUMNS = 4  # a thread has a vector of each on its way
_LANE_COLUMNS_UNDER_NORM = 8  # which share the work of normalising the inputs
_MOST_LANE_BLOCK_ROWS = 8  # each holds a vector of inputs in a thread's registers
_MMA_COLUMNS, _MMA_ROWS, _MMA_DEPTH = 16, 8, 16  # of one instruction, with the weights as its first operand
_WGMMA_COLUMNS = 64
MOST_BLOCK_ROWS = 64  # the sums of more would not fit in registers
_CPU_ROWS, _CPU_COLUMNS, _CPU_DEPTH = 4, 4, 64  # four vectors along the depth hide the latency of a multiply-add


class Tiling(NamedTuple):
    """For the tensor cores."""

    columns: int  # of all the products together
    warps: int
    slices: int  # one is a plain matrix product, which runs as `wgmma` where there is one
    depth_bytes: int  # of a column's weights in each iteration; memory serves shorter pieces than 256 more slowly
    stages: int  # with one, weights go straight to registers
    registers: int | None = None  # of a thread, if more would keep a second program off the multiprocessor
    programs: int = 1  # for each multiprocessor; the depth is shared out if there would be under half as many


# The fastest of sweeps on an H100 and an H200. Each program reads all the inputs, so more rows want wider tiles.
# Where the columns are too few for those, the warps share the depth.
_TILINGS = {
    # (packed codes, most rows, enough columns for wide tiles)
    (False, 8, False): Tiling(16, 4, 4, 512, 4),
    (False, 8, True): Tiling(16, 4, 4, 512, 4),
    (False, 64, False): Tiling(32, 4, 2, 256, 6),
    (False, 64, True): Tiling(64, 4, 1, 256, 4),
    (True, 8, False): Tiling(16, 8, 8, 1024, 1),
    (True, 8, True): Tiling(16, 4, 4, 512, 3),
    (True, 16, False): Tiling(32, 8, 8, 512, 2, registers=128),
    (True, 16, True): Tiling(128, 4, 2, 128, 3),
    (True, 64, False): Tiling(64, 4, 2, 128, 3, programs=2),
    (True, 64, True): Tiling(128, 8, 2, 128, 3),
}
_BY_COLUMN = Tiling(128, 8, 2, 128, 4, programs=2)  # the columns are then the piece that memory serves
_PACKED_ACROSS_COLUMNS = Tiling(128, 4, 4, 512, 4, programs=2)


@dataclass(frozen=True)
class ContractionPlan(Plan):
    slices: int = 0  # of each block of the depth, on the tensor cores; none for lanes
    run: int = 1  # neighbours along the depth that one lane adds up
    is_gpu: bool = False
    peels: bool = False  # the first block of the depth comes before the loop, so that its weights can load first
    waits: bool = False  # for the kernel before, which may still be running


class Extents:
    """What the plans and their costs need to know of a contraction."""

    def __init__(self, nest: Contraction, sizes: SizeValues, target: Target) -> None:
        self.nest, self.sizes, self.target, self.roles = nest, sizes, target, nest.roles
        self.batch, self.rows, self.columns, self.depth, self.inner = map(self._count, nest.roles)
        self.weight_bytes = sum(bytes_moved(load.detail, sizes) for load in nest.weight_loads)
        self.itemsize = (nest.weight_loads[0].dtype if nest.weight_loads else nest.dtype).itemsize
        self.terms = len(nest.terms) // len(nest.products)  # of a product, at each place of the depth
        self.packed = nest.codes_per_word
        has_much_work = self.rows > min(MOST_LANE_ROWS, self.itemsize) or self.packed > 1  # for each byte
        self.suits_tensor_cores = target.is_gpu and nest.dtype.itemsize == 2 and has_much_work

    def _count(self, axes: Iterable[Axis]) -> int:
        return max(1, math.prod(self.sizes(axis.size) for axis in axes))

    def dims(self, columns: int, rows: int, depth: int, parts: int = 1) -> tuple[Dim, ...]:
        roles = self.roles
        column, loop = Dim("column", roles.columns, columns), Dim("depth", roles.depth, depth, Walk.LOOP, parts)
        first, last = (loop, column) if self.nest.is_by_column and not self.suits_tensor_cores else (column, loop)
        inputs = Dim("row", roles.rows, rows), Dim("element", roles.inner, self.inner, Walk.WHOLE)
        order = (*inputs, first, last) if first is loop else (first, *inputs, last)
        return tuple(dim for dim in (Dim("batch", roles.batch, 1), *order) if dim.axes)

    def parts(self, programs: int, wanted: int, block: int) -> int:
        """Programs to share the depth, if there would be under half as many as wanted. Each keeps two blocks."""
        return floor_power_of_2(min(wanted // programs, self.depth // (2 * block)))

    def even_block(self, most: int, unit: int) -> int:
        """A multiple of `unit`, up to `most`, that divides the depth or else leaves little over."""
        most = max(unit, most // unit * unit)
        if any(type(axis.size) is not int for axis in self.roles.depth):  # few kernels for all its values
            return min(most, next_power_of_2(cdiv(self.depth, unit)) * unit)
        whole = (size for size in range(most, most // 2, -unit) if self.depth % size == 0)
        return next(whole, None) or cdiv(cdiv(self.depth, cdiv(self.depth, most)), unit) * unit


def plan(nest: Contraction, sizes: SizeValues, target: Target, siblings: Sequence[Contraction] = ()) -> ContractionPlan:
    """`siblings` are all the contractions of a shared launch, which fill the device together."""
    extents, launch = Extents(nest, sizes, target), [Extents(each, sizes, target) for each in siblings or [nest]]
    if extents.rows > 4 * MOST_ROWS:  # a symbolic size that was small when the graph was traced
        advice = 'compile such calls apart, or pass options={"library_products": True}'
        warnings.warn(f"{nest.name} was made for a few rows and is slow with many; {advice}", stacklevel=1)
    if target.is_gpu:
        width = sum(each.batch * each.columns * len(each.nest.products) for each in launch)
        kind = _tensor_core_plan if extents.suits_tensor_cores else _lanes_plan
        chosen = kind(extents, width, may_split=not siblings and not nest.roles.inner)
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


def _lanes_plan(extents: Extents, width: int, may_split: bool) -> ContractionPlan:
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


def _tiling(extents: Extents, width: int, rows: int) -> Tiling:
    if extents.nest.is_by_column and extents.packed > extents.terms:
        return _PACKED_ACROSS_COLUMNS
    if extents.nest.is_by_column:
        segment = thresholds_of(extents.target).segment_bytes // extents.itemsize
        return _BY_COLUMN._replace(columns=min(_BY_COLUMN.columns, segment * len(extents.nest.products)))
    kind = extents.packed > 1, width >= _WGMMA_COLUMNS * extents.target.multiprocessors
    return next(each for (packed, most, wide), each in _TILINGS.items() if (packed, wide) == kind and rows <= most)


def _tensor_core_plan(extents: Extents, width: int, may_split: bool) -> ContractionPlan:
    cores, products = extents.target.multiprocessors, len(extents.nest.products)
    rows = 1 if extents.rows == 1 else min(max(_MMA_ROWS, next_power_of_2(extents.rows)), MOST_BLOCK_ROWS)
    tiling = _tiling(extents, width, rows)
    columns = max(_WGMMA_COLUMNS if tiling.slices == 1 else _MMA_COLUMNS, tiling.columns // products)
    # Where products need more columns than the tiling has, a shorter block keeps its size.
    words = len(extents.nest.words) or 1
    most = tiling.depth_bytes // extents.itemsize // (2 if columns * words > tiling.columns else 1)
    depth = extents.even_block(most, tiling.slices * _MMA_DEPTH)
    stage_bytes = depth * (columns * words * extents.itemsize + rows * extents.terms * extents.nest.dtype.itemsize)
    stages = max(1, min(tiling.stages, extents.target.shared_bytes * 3 // 4 // stage_bytes))  # the rest sums slices
    programs = cdiv(width, columns * products) * cdiv(extents.rows, rows)
    parts = extents.parts(programs, tiling.programs * cores, depth) if may_split else 1
    return ContractionPlan(
        extents.dims(columns, rows, depth, parts),
        tiling.warps,
        num_stages=stages,
        maxnreg=tiling.registers,
        slices=tiling.slices,
        peels=stages == parts == 1,
    )
