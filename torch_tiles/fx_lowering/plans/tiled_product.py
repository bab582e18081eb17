"""Plans for large matrix products: persistent programs, each of which takes one tile of the result after another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch_tiles.fx_lowering.loops.expr import Expr, call, load, where
from torch_tiles.fx_lowering.loops.folds import FOLDS, Axes, State, reduce
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Origin, Store
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_size
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.plans.epilogue_costs import Tiling, ranked_tilings
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest, needs_wide_indices, through_memory
from torch_tiles.runtime import Target
from torch_tiles.torch_internals.ops import floor_divide

_ROOMY_REGISTERS = 128  # of accumulators in a thread, which leave it a hundred more


@dataclass(frozen=True, kw_only=True)
class TiledPlan(Plan):
    tiling: Tiling
    resident: int  # programs that the device runs at once
    is_tight: bool  # the accumulators leave few registers for the epilogue
    realigns: bool = False  # the inputs are first copied to where the copy engine can read them

    def programs(self, sizes: SizeValues) -> int:
        return min(super().programs(sizes), self.resident)


def tiled_plans(nest: TiledProduct, sizes: SizeValues, target: Target) -> list[TiledPlan]:
    """The one that should be fastest comes first."""
    wide = needs_wide_indices(replace(nest, axes=()), sizes)
    return [
        TiledPlan(
            (
                Dim("batch", nest.batch, 1),
                Dim("row", nest.rows, tiling.rows),
                Dim("column", (*nest.groups, *nest.columns), tiling.columns),
            ),
            tiling.warps,
            wide=wide,
            num_stages=tiling.stages,
            tiling=tiling,
            resident=target.multiprocessors,
            is_tight=tiling.elements_in_thread * nest.accumulators > _ROOMY_REGISTERS,
        )
        for tiling in ranked_tilings(nest, sizes, target)
    ]


def apply_tiled_plan(nest: Nest, plan: TiledPlan) -> PlannedNest:
    assert isinstance(nest, TiledProduct)
    planned = _with_partial_totals(nest, plan) if nest.totals else PlannedNest(nest)
    return _realigned(planned) if plan.realigns else planned


def _with_partial_totals(nest: TiledProduct, plan: TiledPlan) -> PlannedNest:
    """Each tile stores its own part of a reduction, and a second kernel merges the parts in a fixed order."""
    side = plan.dims[1 if nest.sums_columns else 2]
    pieces = 1 if nest.sums_columns else plan.tiling.pieces
    part = Axis(as_size(floor_divide(side.size + side.block - 1, side.block) * pieces))
    axes = (part, *(axis for axis in nest.result_axes if axis not in side.axes))
    left = tuple(axis for axis in axes if axis is part or axis in nest.totals[0].detail.axes)
    stores, merged = list[Store](), dict[tuple[str, State], State]()
    for kind, operands in dict.fromkeys((fold.detail.kind, fold.operands) for fold in nest.totals):
        own, parts = through_memory(_in_tile(kind, operands[0], side.axes), axes, nest.device, f"partial{len(merged)}")
        stores += own
        merged[kind, operands] = FOLDS[kind].merge(parts, left)
    finished = {fold: merged[fold.detail.kind, fold.operands][fold.detail.component] for fold in nest.totals}
    late = tuple(store for store in nest.stores if store not in nest.tile_stores)
    finish = Nest(nest.device, axes, late, (Origin("", "finish", ""), *nest.origins))
    return PlannedNest(
        replace(nest, stores=(*nest.tile_stores, *stores)),
        part,
        finish=finish.rewritten(lambda expr: finished.get(expr, expr)),
        workspace=tuple(store.buffer for store in stores),
    )


def _in_tile(kind: str, value: Expr, axes: Axes) -> State:
    if kind != "softmax":
        return reduce(kind, (value,), axes)
    # A tile whose scores are all masked adds nothing, where a whole row of them would give NaN.
    (peak,) = reduce("max", (value,), axes)
    return peak, *reduce("sum", (call("tl.exp", value - where(peak.eq(-math.inf), 0, peak)),), axes)


def _realigned(planned: PlannedNest) -> PlannedNest:
    """The copy engine reads only matrices that start on 16 bytes. A launch does not say which of them do not."""
    nest, copies, prepare = planned.nest, dict[Buffer, Buffer](), list[Nest]()
    assert isinstance(nest, TiledProduct)
    loads = [*nest.tile_loads, *(each for depth in nest.depths for each in nest.operands_over(depth))]
    for buffer in dict.fromkeys(each.detail.buffer for each in loads if not each.detail.buffer.aligned):
        span = as_size(1 + sum((size - 1) * step for size, step in zip(buffer.shape, buffer.strides, strict=True)))
        copies[buffer], element = Buffer("aligned", buffer.dtype, nest.device, (span,), (1,)), Axis(span)
        store = Store(copies[buffer], Index.of(element), load(buffer, Index.of(element)), (element,))
        prepare.append(Nest(nest.device, (element,), (store,), (Origin("", "align", ""),)))

    def from_copy(expr: Expr) -> Expr:
        is_copied = expr.op == "load" and expr.detail.buffer in copies
        return load(copies[expr.detail.buffer], expr.detail.index, *expr.operands) if is_copied else expr

    workspace = (*planned.workspace, *copies.values())
    return replace(planned, nest=nest.rewritten(from_copy), prepare=tuple(prepare), workspace=workspace)
