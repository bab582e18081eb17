"""The one planner. It looks at a footprint and a device's budget, and picks one plan, always the same."""

from __future__ import annotations

import math
from dataclasses import replace

from torch_tiles.fx_lowering.loops.expr import Access
from torch_tiles.fx_lowering.plans.footprint import Axes, Footprint
from torch_tiles.fx_lowering.plans.plan import Dim, Plan, Walk
from torch_tiles.fx_lowering.plans.thresholds import VECTOR_BYTES, WARP, Budget, budget_of
from torch_tiles.fx_lowering.plans.tiler import MOST_WARPS, Tiler, floor_power_of_2
from torch_tiles.runtime import Target, cdiv, next_power_of_2

_TRANSPOSE_SIDE = 64
_SCATTERED_WORDS = 3  # an element of a row that lies in pieces also needs registers for its address and mask
_LOOP_WARPS = 8
_ROWS_FOLDED_AT_ONCE = 8  # for each read and write of the running results
_LONG_LOOP_ITERATIONS = 16
_FEWEST_RELAYED_BLOCKS = 8  # a loop over fewer is done before a relay's slots are cleared
_MOST_SLOTS_READ = 1024  # by one block


def choose_plan(footprint: Footprint, target: Target) -> Plan:
    planner = _Planner(footprint, budget_of(target))
    if not footprint.folded:
        plan = (len(footprint.axes) > 1 and planner.transposing()) or planner.pointwise()
    elif len(footprint.folded) == 2:
        plan = planner.rows_and_columns()
    else:
        plan = planner.rows() if footprint.order[-1] in footprint.row_axes else planner.columns(footprint.order)
        plan = planner.chained(plan) or plan
    return replace(plan, ahead=planner.prefetch_distance(plan), folds_each_iteration=planner.folds_each_iteration)


def row_fits(footprint: Footprint, target: Target) -> bool:
    """Whether a program can hold a row, and a row of column totals beside it."""
    return _blocks_for_row(footprint, budget_of(target)) is not None


def _blocks_for_row(footprint: Footprint, budget: Budget) -> int | None:
    held = 2 * footprint.count(footprint.row_axes) * footprint.live_words
    if held <= budget.resident:
        return 1
    if budget.cluster == 1 or not footprint.is_one_stretch(footprint.row_axes):
        return None
    # Larger clusters leave too many multiprocessors idle, above all since ragged rows need programs in eights.
    is_ragged = footprint.count(footprint.row_axes) * footprint.itemsize % VECTOR_BYTES
    blocks = next_power_of_2(cdiv(held, 2 * budget.cluster_share))
    return blocks if blocks <= budget.cluster // (4 if is_ragged else 2) else None


def repays_a_launch(elements: int, target: Target) -> bool:
    """Whether work of this size can gain more from a second kernel than that costs."""
    return elements > 16 * budget_of(target).least_work


def why_slow(footprint: Footprint, target: Target) -> str | None:
    """Why work like this is better done in separate kernels."""
    if not footprint.folded:
        return None
    sides = {axis in footprint.row_axes for access in footprint.major if (axis := footprint.fastest(access))}
    budget = budget_of(target)
    is_large = repays_a_launch(footprint.count(footprint.axes), target)
    if len(footprint.folded) == 2:
        if footprint.order[-1] not in footprint.row_axes or not row_fits(footprint, target):
            return "a row and the column totals do not fit on the chip together"
        matrix = footprint.row_axes + footprint.column_axes
        if footprint.others(matrix) and footprint.count(matrix) < 4 * budget.least_work:
            return "each matrix of the batch is too small to keep a program busy"
    elif is_large and (footprint.revisits or footprint.scans):
        plan = choose_plan(footprint, target)
        if plan.looped and plan.programs(footprint.sizes) < budget.cores:
            return "too few rows to fill the device, so the reduction is split over programs"
    if is_large and len(sides) > 1 and all(len(a.index.axes) == len(footprint.axes) for a in footprint.major):
        return "their tensors are contiguous along different axes"
    return None


def _plan(*dims: Dim, warps: int, num_ctas: int = 1) -> Plan:
    return Plan(tuple(dim for dim in dims if dim.axes), warps, num_ctas)


class _Planner(Tiler):
    @property
    def folds_each_iteration(self) -> bool:
        """A CPU keeps a loop's lanes in memory, and those of a tile's reduction in registers."""
        footprint = self.footprint
        if self.budget.is_gpu or not footprint.is_plain or len(footprint.folded) != 1:
            return False
        # Down columns each row of each input is a stream of its own, and the hardware prefetcher follows only a few.
        return footprint.order[-1] in footprint.row_axes or self.words == 1

    def prefetch_distance(self, plan: Plan) -> int:
        """Memory would idle while a block reduces its rows. Other kernels keep it busy without help."""
        if not self.budget.prefetch_bytes or not self.footprint.folded or len(plan.dims) < 2:
            return 0
        *_, rows, columns = plan.dims
        streams = sum(load.buffer.dtype.itemsize for load in self.footprint.loads if load.index == plan.flat_index())
        if columns.walk is not Walk.WHOLE or self.total * streams < 8 * self.budget.prefetch_bytes:
            return 0
        if rows.walk is Walk.LOOP:
            return rows.block * rows.parts
        if self.footprint.itemsize >= 4 and rows.block >= plan.num_warps:
            return 0  # no barrier, and little arithmetic for each byte
        return floor_power_of_2(self.budget.prefetch_bytes * 3 // 2 // (streams * self.count(columns.axes)))

    def pointwise(self) -> Plan:
        footprint = self.footprint
        inner = footprint.innermost_run(footprint.order, [*footprint.loads, *footprint.stores])
        outer, width = footprint.others(inner), self.count(inner)
        tile = self.tile(self.budget.tile * self.vector // 16 if self.budget.is_gpu else 2 * self.budget.tile)
        even = width & -width
        if outer and not self.budget.is_gpu and 16 <= width <= tile:
            columns = self.whole("column", inner)
        elif outer and (even >= min(width, 128) >= self.vector or (width >= 2048 and not self.is_ragged(inner))):
            # Rows of one tile share what is broadcast along them, and no element needs a division.
            block = min(tile, 128 * self.vector, even if even >= 128 or width < 2048 else width // 8)
            columns = self.spread("column", inner, block if self.budget.is_gpu else tile, self.alignment(inner))
        else:
            flat = self.spread("i", footprint.order, tile)
            return _plan(flat, warps=self.warps(flat, per_thread=tile))
        if columns.alignment:
            columns = replace(columns, block=min(tile, floor_power_of_2(width // 4)))
        rows = self.spread("row", outer, tile // columns.block)
        return _plan(rows, columns, warps=self.warps(rows, columns, per_thread=tile))

    def transposing(self) -> Plan | None:
        """A tile with two contiguous sides, if the major accesses disagree about which axis is contiguous."""
        footprint, fastest = self.footprint, self.footprint.order[-1]

        def crosses(access: Access) -> bool:
            return footprint.fastest(access) not in (None, fastest) and fastest in access.index.terms

        crossing = next(filter(crosses, footprint.major), None)
        if crossing is None:
            return None
        straight = next((access for access in footprint.major if not crosses(access)), crossing)
        rows = footprint.innermost_run(
            tuple(a for a in footprint.ordered_by([crossing]) if a is not fastest), [crossing]
        )
        columns = footprint.innermost_run(footprint.others(rows), [straight])
        # A ragged row wastes part of a sector at both ends of each piece, so its pieces are longer.
        narrowness = self.narrowness(columns) if self.count(columns) > _TRANSPOSE_SIDE else 1
        tile = self.tile(self.transposed_side(rows, columns) ** 2)
        width = self.spread("column", columns, tile // self.spread("row", rows, math.isqrt(tile) // narrowness).block)
        height = self.spread("row", rows, tile // width.block)
        batch = Dim("batch", footprint.others(rows + columns), 1)
        return _plan(batch, height, width, warps=self.warps(height, width, per_thread=16 // narrowness))

    def transposed_side(self, rows: Axes, columns: Axes) -> int:
        """A whole segment of memory each way, where a tile that large is cheap to hold."""
        side = self.budget.segment_bytes // max(2, *(access.buffer.dtype.itemsize for access in self.footprint.major))
        fills = self.narrowness(columns) == 1 and min(self.count(rows), self.count(columns)) >= side > _TRANSPOSE_SIDE
        return side if self.budget.is_gpu and self.footprint.is_light and fills else _TRANSPOSE_SIDE

    def rows(self) -> Plan:
        """A reduction along contiguous memory: in registers, else across a cluster, else streamed."""
        footprint, budget = self.footprint, self.budget
        inner, outer = footprint.row_axes, footprint.others(footprint.row_axes)
        alignment = self.alignment(inner)
        tile = budget.tile // self.words // self.narrowness(inner, alignment)
        row, one = self.whole("column", inner, alignment), Dim("row", outer, 1)
        crossing = [a for a in footprint.major if footprint.fastest(a) in outer and a.index.axes >= set(inner)]
        if crossing and budget.is_gpu and tile // row.block < 2 * self.vector:
            return self.columns(footprint.ordered_by(crossing))  # whose tile is long enough both ways
        held, room = row.block * self.words, budget.resident
        if not footprint.is_one_stretch(inner):
            held *= _SCATTERED_WORDS
        weighted = any(load.index.axes == set(inner) for load in footprint.loads if load not in footprint.major)
        if weighted:
            # Weights need registers too: all at once in a ragged row, whose loads cannot wait for their uses.
            held, room = held * (footprint.itemsize // 2 if alignment else 1), 2 * budget.cluster_share or room
        if row.block <= 2 * tile or (footprint.revisits and held <= room):
            rows = self.spread("row", outer, self.tile(tile) // row.block or 1)
            return _plan(rows, row, warps=self.warps(rows, row))
        clustered = footprint.revisits and not footprint.scans and footprint.is_one_stretch(inner)
        for scale in (2,) if weighted else (1, 2):
            if clustered and budget.cluster > 1 and held <= budget.cluster * budget.cluster_share * scale:
                blocks = next_power_of_2(cdiv(held, budget.cluster_share * scale))
                return _plan(one, row, warps=_LOOP_WARPS * scale, num_ctas=blocks)
        if not budget.is_gpu:
            block = 2 * tile  # several pages, since the hardware prefetcher starts over at each jump
        elif self.count(outer) >= 4 * budget.programs:
            block = tile if footprint.scans else tile // 2
        else:  # the few programs that cannot be split must keep memory busy alone
            block = 2 * tile if footprint.revisits or footprint.scans else tile
        stream = replace(self.looped("column", inner, block, (one,), 4 * budget.programs), alignment=alignment)
        warps = self.warps(stream, per_thread=max(self.vector, self.per_thread // 2))
        return _plan(one, stream, warps=min(warps, _LOOP_WARPS))

    def columns(self, order: Axes) -> Plan:
        """A reduction across rows, with the tile's other side along contiguous memory."""
        footprint, budget = self.footprint, self.budget
        outer, inner = footprint.row_axes, tuple(axis for axis in order if axis not in footprint.row_axes)
        tile, height = 2 * budget.tile // self.words, self.whole("row", outer)
        widest, narrowest = (size // footprint.itemsize for size in (budget.segment_bytes, budget.segment_bytes // 8))
        room = (2 * tile if footprint.revisits else tile) // height.block
        if room >= (narrowest if footprint.revisits or self.total <= budget.cores * budget.least_work else widest):
            columns = self.spread("column", inner, max(self.tile(tile // 2) // height.block, min(room, 2 * narrowest)))
            return _plan(height, columns, warps=self.warps(height, columns))
        if footprint.revisits or footprint.scans or self.total <= budget.cores * budget.least_work:
            widest = max(narrowest, min(widest, self.count(inner) // budget.cores))
        elif not budget.is_gpu:
            widest *= 4  # as for rows
        elif footprint.is_light and footprint.itemsize == 2 and self.narrowness(inner) == self.words == 1:
            # As many bytes in flight as with 32-bit elements, if each program's loop is still long.
            tile *= 2 if self.total >= _LONG_LOOP_ITERATIONS * budget.programs * 2 * tile else 1
        columns = self.spread("column", inner, widest)
        block = max(1, tile // columns.block // (1 if budget.is_gpu else 2))
        if self.folds_each_iteration:
            block = max(block, _ROWS_FOLDED_AT_ONCE)
        rows = self.looped("row", outer, block, (columns,), budget.programs)
        return _plan(
            rows, columns, warps=self.warps(rows, columns, per_thread=self.per_thread // self.narrowness(inner))
        )

    def chained(self, streamed: Plan) -> Plan | None:
        """A scan with too few rows to fill a GPU. Each block gets a program, which hands its total on."""
        footprint, budget, loop = self.footprint, self.budget, streamed.looped
        if not budget.is_gpu or footprint.reduces or loop is None:
            return None
        others, tile = footprint.others(loop.axes), 2 * budget.tile // self.words
        if self.words == 1 and any(store.buffer.dtype.itemsize == 8 for store in footprint.stores):
            tile //= 2  # the running values are wider than what is loaded
        if loop is streamed.dims[-1]:
            rows, neighbours = Dim("row", others, 1), 1
        else:  # narrow enough that a group of blocks takes longer than its total needs to reach the next
            widest, narrowest = (budget.segment_bytes // share // footprint.itemsize for share in (1, 8))
            rows = self.spread("column", others, max(narrowest, min(widest, math.isqrt(4 * self.count(others)))))
            neighbours = rows.programs(footprint.sizes)
        height = max(2, tile // rows.block)
        if (
            rows.programs(footprint.sizes) >= 2 * budget.programs
            or self.count(loop.axes) < _FEWEST_RELAYED_BLOCKS * height
        ):
            return None
        group = min(floor_power_of_2(budget.programs // neighbours), _MOST_SLOTS_READ // rows.block)
        chain = Dim(loop.name, loop.axes, height, alignment=loop.alignment, scan_group=max(2, group))
        dims = (rows, chain) if loop is streamed.dims[-1] else (chain, rows)
        return _plan(*dims, warps=self.warps(*dims, per_thread=2 * self.per_thread))

    def rows_and_columns(self) -> Plan:
        """Each program takes rows in turn, finishing each row and keeping running column totals.

        The totals take so many registers that a multiprocessor runs one block, and prefetching keeps memory busy.
        """
        footprint, budget = self.footprint, self.budget
        row, blocks = self.whole("column", footprint.row_axes), _blocks_for_row(footprint, budget) or 1
        # A cluster lies within one section of the chip, so large ones leave some multiprocessors unused.
        programs = budget.programs // 2 if blocks <= 2 else budget.programs * 3 // 7
        batch = Dim("batch", footprint.others(row.axes + footprint.column_axes), 1)
        programs = max(1, programs // blocks)
        height = floor_power_of_2(
            self.tile(5 * budget.tile // self.words if budget.is_gpu else 4 * budget.tile) // row.block
        )
        rows = self.looped("row", footprint.column_axes, height, (batch, row), programs)
        alignment = None if batch.axes else self.alignment(row.axes)
        if alignment and height <= 2 and len(footprint.innermost_run(rows.axes, footprint.major[:1])) == len(rows.axes):
            # Rows that lie a whole vector's length apart have the same head, so their columns stay in the same lanes.
            single = self.looped("row", rows.axes, 1, (row,), programs * height)
            if single.parts >= self.vector:
                rows = replace(single, parts=single.parts // self.vector * self.vector)
                row = self.whole("column", row.axes, replace(alignment, shifted=()))
        if blocks > 1:
            return _plan(batch, rows, row, warps=MOST_WARPS, num_ctas=blocks)
        if rows.block > _LOOP_WARPS:
            # Each thread holds pieces of several short rows, and the statistics of each.
            return _plan(batch, replace(rows, block=rows.block // self.narrowness(row.axes)), row, warps=MOST_WARPS)
        vectors, most = cdiv(row.block, WARP * self.vector), 2 * self.per_thread // self.vector
        along = max(cdiv(vectors, most), cdiv(_LOOP_WARPS, height))
        choices = range(along, max(along, min(2 * along - 1, MOST_WARPS // rows.block)) + 1)
        along = min(choices, key=lambda warps: cdiv(vectors, warps) * warps)  # the fewest idle lanes
        return _plan(batch, rows, row, warps=min(min(along, vectors) * rows.block, MOST_WARPS))
