"""The one planner. It looks at a footprint and a device's budget, and picks one plan, always the same."""

from __future__ import annotations

from dataclasses import replace

from torch_tiles.fx_lowering.loops.expr import Access
from torch_tiles.fx_lowering.loops.index import flattened
from torch_tiles.fx_lowering.planning.budget import VECTOR_BYTES, WARP, Budget, budget_of
from torch_tiles.fx_lowering.planning.footprint import Axes, Footprint
from torch_tiles.fx_lowering.planning.plan import Alignment, Dim, Plan, Walk
from torch_tiles.runtime import Target, cdiv, next_power_of_2

_SECTOR_BYTES = 32  # the least that memory transfers
_TRANSPOSE_SIDE = 64
_SHORTEST_ALIGNED_ROW = 128  # in a shorter row, the ragged ends are most of the vectors
_MOST_WARPS = 16


def choose_plan(footprint: Footprint, target: Target) -> Plan:
    planner = _Planner(footprint, budget_of(target))
    if not footprint.folded:
        return (len(footprint.axes) > 1 and planner.transposing()) or planner.pointwise()
    if len(footprint.folded) == 2:
        return planner.rows_and_columns()
    return planner.rows() if footprint.order[-1] in footprint.row_axes else planner.columns()


def row_fits(footprint: Footprint, target: Target) -> bool:
    """Whether one block can hold a row, and a row of column totals beside it."""
    return footprint.count(footprint.row_axes) * footprint.live_words <= 2 * budget_of(target).resident


def why_slow(footprint: Footprint, target: Target) -> str | None:
    """Why work like this is better done in separate kernels."""
    if not footprint.folded:
        return None
    sides = {axis in footprint.row_axes for access in footprint.major if (axis := footprint.fastest(access))}
    budget = budget_of(target)
    is_large = footprint.count(footprint.axes) > 16 * budget.least_work
    if len(footprint.folded) == 2:
        if footprint.order[-1] not in footprint.row_axes or not row_fits(footprint, target):
            return "a row and the column totals do not fit on the chip together"
    elif is_large and (footprint.revisits or footprint.scans):
        plan = choose_plan(footprint, target)
        if plan.looped and plan.programs(footprint.sizes) < budget.cores:
            return "too few rows to fill the device, so the reduction is split over programs"
    if is_large and len(sides) > 1 and all(len(a.index.axes) == len(footprint.axes) for a in footprint.major):
        return "their tensors are contiguous along different axes"
    return None


def _floor_power_of_2(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


class _Planner:
    def __init__(self, footprint: Footprint, budget: Budget) -> None:
        self.footprint, self.budget = footprint, budget
        self.vector = VECTOR_BYTES // footprint.itemsize
        self.words = _floor_power_of_2(footprint.live_words)
        self.total = self.count(footprint.axes)

    def count(self, axes: Axes) -> int:
        return max(1, self.footprint.count(axes))

    def whole(self, name: str, axes: Axes, alignment: Alignment | None = None) -> Dim:
        size = self.count(axes)
        if alignment:
            size = cdiv(size + alignment.vector - 1, alignment.vector) * alignment.vector
        if any(type(axis.size) is not int for axis in axes):
            # Four classes for each doubling: few kernels to compile, and at most a fifth of a tile idle.
            step = max(_floor_power_of_2(size) // 4, min(next_power_of_2(size), WARP * self.vector))
            size = cdiv(size, step) * step
        return Dim(name, axes, size, Walk.WHOLE, alignment=alignment)

    def spread(self, name: str, axes: Axes, block: int, alignment: Alignment | None = None) -> Dim:
        return Dim(name, axes, min(_floor_power_of_2(block), next_power_of_2(self.count(axes))), alignment=alignment)

    def looped(self, name: str, axes: Axes, block: int, others: Dim, alignment: Alignment | None = None) -> Dim:
        """A loop, shared among as many programs as it takes to fill the device if its results can wait."""
        footprint, size, parts = self.footprint, self.count(axes), 1
        programs = max(1, others.programs(footprint.sizes))
        can_split = len(footprint.folded) == 2 or not (footprint.revisits or footprint.scans)
        if can_split and size * others.block > 2 * self.budget.least_work:
            parts = min(self.budget.programs // programs, size * others.block // self.budget.least_work, size // block)
        if any(type(axis.size) is not int for axis in footprint.axes) and parts != self.budget.programs // programs:
            parts = _floor_power_of_2(parts)
        return Dim(name, axes, min(block, next_power_of_2(size)), Walk.LOOP, max(1, parts), alignment)

    def tile(self, elements: int) -> int:
        """`elements`, or fewer where the whole nest would not give each core two programs."""
        if not self.budget.is_gpu:
            return elements
        return max(min(elements, _floor_power_of_2(self.total // (2 * self.budget.cores))), WARP * self.vector)

    def finished(self, *dims: Dim, per_thread: int | None = None, num_ctas: int = 1) -> Plan:
        elements = 1
        for dim in dims:
            elements *= dim.block
        if per_thread is None:
            per_thread = max(self.vector, self.budget.thread_words // self.words)
        warps = next_power_of_2(cdiv(elements, num_ctas * WARP * per_thread))
        busy = min(4, next_power_of_2(cdiv(elements, WARP * self.vector)))
        return Plan(tuple(dim for dim in dims if dim.axes), min(max(warps, busy), _MOST_WARPS), num_ctas)

    def alignment(self, inner: Axes) -> Alignment | None:
        """How to start rows on vector boundaries, if they do not already and the major accesses would all gain."""
        footprint = self.footprint
        if not self.budget.is_gpu or not footprint.major or self.count(inner) < _SHORTEST_ALIGNED_ROW:
            return None
        start = footprint.major[0].index - flattened(inner)
        if not start.is_affine() or not start.axes.isdisjoint(inner):
            return None
        if all(footprint.sizes(step) % self.vector == 0 for step in (*start.terms.values(), start.constant)):
            return None
        along = [access for access in (*footprint.loads, *footprint.stores) if not access.index.axes.isdisjoint(inner)]
        same = sum(access.index == footprint.major[0].index for access in along)
        return Alignment(start, self.vector) if 2 * same > len(along) else None

    def pointwise(self) -> Plan:
        footprint = self.footprint
        accesses = [*footprint.loads, *footprint.stores]
        inner = footprint.innermost_run(footprint.order, accesses)
        outer, width = footprint.others(inner), self.count(inner)
        tile = self.tile(self.budget.tile * self.vector // 16 if self.budget.is_gpu else 2 * self.budget.tile)
        even = width & -width
        if outer and not self.budget.is_gpu and 16 <= width <= tile:
            columns = self.whole("column", inner)
        elif outer and (even >= min(width, 128) >= self.vector or width >= 2048):
            # Rows of one tile share what is broadcast along them, and no element needs a division.
            block = min(tile, 128 * self.vector, even if even >= 128 or width < 2048 else width // 8)
            columns = self.spread("column", inner, block if self.budget.is_gpu else tile, self.alignment(inner))
        else:
            return self.finished(self.spread("i", footprint.order, tile), per_thread=tile)
        if columns.alignment:
            columns = replace(columns, block=min(tile, _floor_power_of_2(width // 4)))
        return self.finished(self.spread("row", outer, tile // columns.block), columns, per_thread=tile)

    def transposing(self) -> Plan | None:
        """A tile with two contiguous sides, if the major accesses disagree about which axis is contiguous."""
        footprint, order = self.footprint, self.footprint.order

        def crosses(access: Access) -> bool:
            return footprint.fastest(access) not in (None, order[-1]) and order[-1] in access.index.terms

        crossing = next(filter(crosses, footprint.major), None)
        if crossing is None:
            return None
        first = (
            next(access for access in footprint.major if not crosses(access))
            if not all(map(crosses, footprint.major))
            else crossing
        )
        rows = footprint.innermost_run(
            tuple(a for a in footprint.ordered_by([crossing]) if a is not order[-1]), [crossing]
        )
        columns = footprint.innermost_run(footprint.others(rows), [first])
        height = self.spread("row", rows, _TRANSPOSE_SIDE)
        width = self.spread("column", columns, self.tile(_TRANSPOSE_SIDE**2) // height.block)
        height = self.spread("row", rows, self.tile(_TRANSPOSE_SIDE**2) // width.block)
        return self.finished(Dim("batch", footprint.others(rows + columns), 1), height, width, per_thread=16)

    def rows(self) -> Plan:
        """A reduction along contiguous memory: in registers, else across a cluster, else streamed."""
        footprint, budget = self.footprint, self.budget
        inner, outer = footprint.row_axes, footprint.others(footprint.row_axes)
        alignment, tile = self.alignment(inner), budget.tile // self.words
        row = self.whole("column", inner, alignment)
        blocks = next_power_of_2(cdiv(row.block * self.words, budget.resident))
        if row.block <= 2 * tile or (footprint.revisits and blocks == 1):
            return self.finished(self.spread("row", outer, self.tile(tile) // row.block or 1), row)
        one = Dim("row", outer, 1)
        if footprint.revisits and blocks <= budget.cluster and not footprint.scans:
            per_thread = budget.resident // self.words // (8 * WARP)
            return self.finished(one, row, per_thread=per_thread, num_ctas=blocks)
        block = tile if budget.is_gpu else tile // 4
        return self.finished(
            one, self.looped("column", inner, block, one, alignment), per_thread=max(self.vector, block // 256)
        )

    def columns(self) -> Plan:
        """A reduction across rows, with the tile's other side along contiguous memory."""
        footprint, budget = self.footprint, self.budget
        outer, inner = footprint.row_axes, footprint.others(footprint.row_axes)
        tile, height = budget.tile // self.words, self.whole("row", outer)
        widest, narrowest = (size // footprint.itemsize for size in (budget.segment_bytes, 2 * _SECTOR_BYTES))
        room = (budget.resident // self.words if footprint.revisits else 2 * tile) // height.block
        if room >= narrowest // 2:
            width = max(self.tile(tile) // height.block, min(room, narrowest))
            return self.finished(height, self.spread("column", inner, width))
        if footprint.revisits or footprint.scans or self.total <= budget.cores * budget.least_work:
            widest = max(narrowest // 2, min(widest, self.count(inner) // budget.cores))
        columns = self.spread("column", inner, widest)
        rows = self.looped("row", outer, max(1, tile // columns.block), columns)
        return self.finished(rows, columns, per_thread=max(self.vector, tile // 256))

    def rows_and_columns(self) -> Plan:
        """Each program takes rows in turn, finishing each row and keeping running column totals."""
        footprint = self.footprint
        row = self.whole("column", footprint.row_axes)
        per_thread = max(self.vector, self.budget.thread_words // self.words)
        height = _floor_power_of_2(self.budget.tile // self.words // row.block)
        return self.finished(
            self.looped("row", footprint.others(row.axes), height, row), row, per_thread=per_thread * 3 // 2
        )
