"""Plans near the planner's choice, which `mode="max-autotune"` times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from torch_tiles.fx_lowering.plans.plan import Plan, Walk
from torch_tiles.fx_lowering.plans.thresholds import WARP

_MOST_WARPS = 32
_MOST_BLOCKS = 16
_MOST_ELEMENTS_PER_THREAD = 128


def neighbours(plan: Plan) -> list[Plan]:
    """The plan itself, then those that halve or double one of its numbers."""

    def fits(other: Plan) -> bool:
        elements, threads = math.prod(dim.block for dim in other.dims), WARP * other.num_warps * other.num_ctas
        possible = 1 <= other.num_warps <= _MOST_WARPS and other.num_ctas <= _MOST_BLOCKS
        return possible and threads <= elements <= threads * _MOST_ELEMENTS_PER_THREAD

    return list(dict.fromkeys([plan, *filter(fits, _changed(plan))]))


def _changed(plan: Plan) -> Iterator[Plan]:
    yield replace(plan, ahead=0)
    for scale in (0.5, 2):
        yield replace(plan, num_warps=int(plan.num_warps * scale))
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
