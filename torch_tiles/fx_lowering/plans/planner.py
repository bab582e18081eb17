"""Picks one plan for a footprint and a target, always the same, and lists its neighbours for `mode="max-autotune"`."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch_tiles.devices import MAX_REGISTERS, MAX_THREADS, MULTIPROCESSOR_REGISTERS, WARP_SIZE
from torch_tiles.fx_lowering.plans import chained_scan, columns, pointwise, rows, rows_and_columns, sorting
from torch_tiles.fx_lowering.plans.footprint import Footprint
from torch_tiles.fx_lowering.plans.plan import Plan, Walk
from torch_tiles.fx_lowering.plans.tiler import Tiler, floor_power_of_2, repays_a_launch
from torch_tiles.runtime import Target

_MOST_ELEMENTS_PER_THREAD = 128  # more would spill


def choose_plan(footprint: Footprint, target: Target) -> Plan:
    tiler = Tiler(footprint, target)
    if footprint.sorts:
        return sorting.plan(tiler)
    plan = _folding_plan(tiler) if footprint.folded else pointwise.transposing_plan(tiler) or pointwise.plan(tiler)
    # With no limit the assembler trades registers for occupancy, and a streamed row then has fewer loads in flight.
    may_have_all = plan.num_warps * WARP_SIZE * MAX_REGISTERS <= MULTIPROCESSOR_REGISTERS
    return replace(plan, maxnreg=MAX_REGISTERS) if target.is_gpu and may_have_all and not plan.maxnreg else plan


def _folding_plan(tiler: Tiler) -> Plan:
    footprint = tiler.footprint
    if len(footprint.folded) == 2:
        plan = rows_and_columns.plan(tiler)
    else:
        plan = rows.plan(tiler) if footprint.folds_rows else columns.plan(tiler, footprint.order)
        plan = chained_scan.plan(tiler, plan) or plan
    return replace(plan, ahead=_prefetch_distance(tiler, plan), folds_each_iteration=tiler.folds_each_iteration)


def _prefetch_distance(tiler: Tiler, plan: Plan) -> int:
    """Memory would idle while a block reduces its rows. Other kernels keep it busy without help."""
    footprint, ahead_bytes = tiler.footprint, tiler.limits.prefetch_bytes
    if not ahead_bytes or len(plan.dims) < 2:
        return 0
    *_, height, width = plan.dims
    element_bytes = sum(load.buffer.dtype.itemsize for load in footprint.loads if load.index == plan.flat_index())
    if width.walk is not Walk.WHOLE or tiler.total * element_bytes < 8 * ahead_bytes:
        return 0  # the rows are streamed, or so few that they may well be in the cache
    if height.walk is Walk.LOOP:
        return height.block * height.parts
    if footprint.itemsize >= 4 and height.block >= plan.num_warps:
        return 0  # no barrier, and little arithmetic for each byte
    return floor_power_of_2(ahead_bytes * 3 // 2 // (element_bytes * tiler.count(width.axes)))


def why_slow(footprint: Footprint, target: Target) -> str | None:
    """Why work like this is better done in separate kernels."""
    if not footprint.folded:
        return None
    tiler = Tiler(footprint, target)
    is_large = repays_a_launch(tiler.total, target)
    if len(footprint.folded) == 2:
        if reason := rows_and_columns.why_slow(tiler):
            return reason
    elif is_large and (footprint.revisits or footprint.scans):
        plan = choose_plan(footprint, target)
        if plan.looped and plan.programs(footprint.sizes) < tiler.limits.cores:
            return "too few rows to fill the device, so the reduction is split over programs"
    sides = {axis in footprint.row_axes for access in footprint.major if (axis := footprint.fastest(access))}
    if is_large and len(sides) > 1 and all(len(a.index.axes) == len(footprint.axes) for a in footprint.major):
        return "their tensors are contiguous along different axes"
    return None


def neighbours(plan: Plan, target: Target) -> list[Plan]:
    """The plan itself, then those that halve or double one of its numbers."""

    def fits(other: Plan) -> bool:
        elements, threads = math.prod(dim.block for dim in other.dims), WARP_SIZE * other.num_warps * other.num_ctas
        possible = 1 <= other.num_warps <= MAX_THREADS // WARP_SIZE and other.num_ctas <= target.max_cluster
        return possible and threads <= elements <= threads * _MOST_ELEMENTS_PER_THREAD

    return list(dict.fromkeys([plan, *filter(fits, _changed(plan))]))


def _changed(plan: Plan) -> Iterator[Plan]:
    yield replace(plan, ahead=0)
    for scale in (0.5, 2):
        yield replace(plan, num_warps=int(plan.num_warps * scale), maxnreg=None)  # a limit suits one size of block
        if plan.num_ctas > 1:
            yield replace(plan, num_ctas=int(plan.num_ctas * scale))
        for place, dim in enumerate(plan.dims):
            if dim.walk is Walk.LOOP and not dim.alignment and plan.dims[-1].alignment:
                continue  # each program's rows must keep one head
            others = []
            if dim.walk is not Walk.WHOLE and dim.block * scale >= (dim.alignment.vector if dim.alignment else 1):
                others.append(replace(dim, block=int(dim.block * scale)))
            if dim.scan_group * scale >= 2:
                others.append(replace(dim, scan_group=int(dim.scan_group * scale)))
            if dim.parts > 1:
                others.append(replace(dim, parts=int(dim.parts * scale)))
            for other in others:
                yield replace(plan, dims=(*plan.dims[:place], other, *plan.dims[place + 1 :]))
