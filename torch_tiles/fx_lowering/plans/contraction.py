"""Plans for matrix products with few rows, which take as long as their weights need to arrive.

| Kind | For | Each program |
|---|---|---|
| lanes | a row or two, wide floats, a CPU | multiplies a few columns lane by lane, and sums the lanes at the end |
| tensor cores | more rows, or packed codes | gives each slice of the depth to its own warps, and sums the slices |

Where the columns are too few to fill the device, programs share the depth too, and a second kernel adds their parts.
"""

from __future__ import annotations

import math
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
from torch_tiles.fx_lowering.plans.tiler import floor_power_of_2
from torch_tiles.runtime import Target, cdiv, next_power_of_2

MOST_LANE_ROWS = 2  # with more, 16-bit lanes would need more instructions than memory leaves time for
_MMA_COLUMNS, _MMA_ROWS = 16, 8  # of one instruction, with the weights as its first operand
_WGMMA_COLUMNS = 64
_MOST_BLOCK_ROWS = 64  # the sums of more would not fit in registers
_LANE_WARPS = 4
_LANE_COLUMNS = 4  # a thread has a vector of each on its way
_LANE_COLUMNS_UNDER_NORM = 8  # which share the work of normalising the inputs
_PREFETCH_BYTES = 16 << 20  # what memory delivers in the few microseconds between two kernels; L2 holds twice that
_RESIDENT_PROGRAMS = 4  # on a multiprocessor, typically
LATE = AHEAD = True


class Tiling(NamedTuple):
    """For the tensor cores."""

    columns: int  # of all the products together
    warps: int
    slices: int
    depth: int  # in words of the weights
    stages: int
    registers: int | None = None  # of a thread, at most


# By (packed codes, more rows than one instruction takes, enough columns for wide tiles). Each program reads all the
# inputs, so more rows want wider tiles. With few columns the tiles stay narrow, and the warps share the depth.
_TILINGS = {
    (False, False, False): Tiling(16, 4, 4, 256, 4),
    (False, False, True): Tiling(16, 4, 4, 256, 4),
    (False, True, False): Tiling(32, 4, 2, 128, 6),
    (False, True, True): Tiling(64, 4, 1, 128, 4),
    (True, False, False): Tiling(16, 4, 4, 512, 3),
    (True, False, True): Tiling(16, 4, 4, 512, 3),
    (True, True, False): Tiling(32, 8, 8, 512, 4),
    (True, True, True): Tiling(128, 8, 2, 128, 3, 128),
}


@dataclass(frozen=True)
class ContractionPlan(Plan):
    slices: int = 0  # of each block of the depth, on the tensor cores; none for lanes
    run: int = 1  # neighbours along the depth that one lane adds up
    masks_codes: bool = False  # integers become floats by their bits, not by the slow conversion
    waits: bool = False  # for the kernel before, which may still be running
    releases_late: bool = False
    loads_ahead: bool = False
    early_programs: int = 0
    prefetched_columns: int = 0  # whose weights a program asks for before it waits for the kernel before


class Extents:
    """What the plans and their costs need to know of a contraction."""

    def __init__(self, nest: Contraction, sizes: SizeValues, target: Target) -> None:
        self.nest, self.sizes, self.target, self.roles = nest, sizes, target, nest.roles
        self.batch, self.rows, self.columns, self.depth, self.inner = map(self.count, nest.roles)
        loads = nest.weight_loads
        self.weight_bytes = sum(bytes_moved(load.detail, sizes) for load in loads)
        self.column_bytes = max(1, self.weight_bytes // (self.batch * self.columns))
        self.itemsize = loads[0].dtype.itemsize if loads else nest.dtype.itemsize
        self.is_packed = len(nest.terms) > len(nest.products)
        self.is_by_column = bool(loads) and loads[0].detail.index.terms.get(self.roles.columns[-1]) == 1
        self.waits = nest.overlaps and target.is_gpu and target.architecture.has_dependent_launch
        self.suits_tensor_cores = (
            target.is_gpu and nest.dtype.itemsize == 2 and (self.rows > MOST_LANE_ROWS or self.is_packed)
        )

    def count(self, axes: Iterable[Axis]) -> int:
        return max(1, math.prod(self.sizes(axis.size) for axis in axes))

    def dims(self, columns: int, rows: int, depth: int, parts: int, by_column: bool = False) -> tuple[Dim, ...]:
        roles = self.roles
        batch, column, row = (
            Dim("batch", roles.batch, 1),
            Dim("column", roles.columns, columns),
            Dim("row", roles.rows, rows),
        )
        inner = Dim("element", roles.inner, self.inner, Walk.WHOLE)
        loop = Dim("depth", roles.depth, depth, Walk.LOOP, parts)
        order = (batch, row, inner, loop, column) if by_column else (batch, column, row, inner, loop)
        return tuple(dim for dim in order if dim.axes)

    def parts(self, programs: int, wanted: int, block: int) -> int:
        """Programs to share the depth, if there would be under half as many as wanted. Each keeps two blocks."""
        return floor_power_of_2(min(wanted // programs, self.depth // (2 * block)))

    def even_block(self, most: int, unit: int) -> int:
        """A multiple of `unit` that covers the depth in as few blocks as `most` does, with the least left over."""
        blocks = cdiv(self.depth, most)
        whole = (size for size in range(most, most // 2 - 1, -unit) if size and self.depth % size == 0)
        return next(whole, None) or cdiv(cdiv(self.depth, blocks), unit) * unit

    def prefetched(self, columns: int, programs: int) -> int:
        if not self.waits:
            return 0
        share = _PREFETCH_BYTES // min(programs, _RESIDENT_PROGRAMS * self.target.multiprocessors)
        return min(columns, share // self.column_bytes)


def plan(nest: Contraction, sizes: SizeValues, target: Target, siblings: Sequence[Contraction] = ()) -> ContractionPlan:
    """`siblings` are all the contractions of a shared launch, which fill the device together."""
    shape = Extents(nest, sizes, target)
    own = [Extents(each, sizes, target) for each in siblings or [nest]]
    width = sum(each.batch * each.columns * len(each.nest.products) for each in own)
    kind = _tensor_core_plan if shape.suits_tensor_cores else _lanes_plan
    chosen = kind(shape, width, may_split=not siblings and not nest.roles.inner) if target.is_gpu else _cpu_plan(shape)
    return replace(
        chosen,
        releases_late=LATE,
        early_programs=_RESIDENT_PROGRAMS * target.multiprocessors,
        loads_ahead=AHEAD and target.is_gpu,
        waits=shape.waits,
        wide=any(needs_wide_indices(replace(each.nest, axes=()), sizes) for each in own),
    )


def _cpu_plan(shape: Extents) -> ContractionPlan:
    rows = min(next_power_of_2(shape.rows), 4)
    if shape.is_by_column:
        return ContractionPlan(
            shape.dims(min(next_power_of_2(max(2, shape.columns)), 1024), rows, 2, 1, by_column=True)
        )
    return ContractionPlan(shape.dims(4, rows, shape.even_block(64, 16), 1))


def _lanes_plan(shape: Extents, width: int, may_split: bool) -> ContractionPlan:
    cores, products, warps = shape.target.multiprocessors, len(shape.nest.products), _LANE_WARPS
    vector, rows = VECTOR_BYTES // shape.itemsize, min(next_power_of_2(shape.rows), 8)
    if shape.is_by_column:
        columns = min(max(2, next_power_of_2(shape.columns)), 4 * vector)
        depth = shape.even_block(WARP_SIZE * warps * vector * 2 // columns, 8)
        parts = shape.parts(cdiv(width, columns * products), 4 * cores, depth) if may_split else 1
        return ContractionPlan(shape.dims(columns, rows, depth, parts, by_column=True), warps, masks_codes=True)
    # A thread takes one vector of each of several columns, which share its work on the inputs.
    together = min(
        _LANE_COLUMNS_UNDER_NORM if shape.inner > 1 else _LANE_COLUMNS, floor_power_of_2(width // (2 * cores))
    )
    columns = max(1, together // products)
    depth = shape.even_block(WARP_SIZE * warps * vector, 8 * vector)
    programs = cdiv(width, columns * products)
    parts = shape.parts(programs, cores, depth) if may_split else 1
    return ContractionPlan(
        shape.dims(columns, rows, depth, parts),
        warps,
        run=vector,
        masks_codes=True,
        prefetched_columns=shape.prefetched(columns, programs) if parts == 1 else 0,
    )


def _tensor_core_plan(shape: Extents, width: int, may_split: bool) -> ContractionPlan:
    cores, products = shape.target.multiprocessors, len(shape.nest.products)
    rows = 1 if shape.rows == 1 else min(cdiv(shape.rows, _MMA_ROWS) * _MMA_ROWS, _MOST_BLOCK_ROWS)
    together, warps, slices, block, stages, registers = _TILINGS[
        shape.is_packed, rows > _MMA_ROWS, width >= _WGMMA_COLUMNS * cores
    ]
    columns = max(_WGMMA_COLUMNS if slices == 1 else _MMA_COLUMNS, together // products)
    if columns * products > together:
        block = max(slices * 32, block // 2)
    depth = shape.even_block(block, slices * 32)
    stage_bytes = depth * (columns * products * shape.itemsize + rows * len(shape.nest.terms) // products * 2)
    stages = min(stages, shape.target.shared_bytes * 3 // 4 // stage_bytes)  # the rest is for summing the slices
    programs = cdiv(width, columns * products) * cdiv(shape.rows, rows)
    parts = shape.parts(programs, cores, depth) if may_split else 1
    return ContractionPlan(
        shape.dims(columns, rows, depth, parts),
        warps,
        num_stages=max(1, stages),
        maxnreg=registers,
        slices=slices,
        prefetched_columns=shape.prefetched(columns, programs) if parts == 1 else 0,
    )
