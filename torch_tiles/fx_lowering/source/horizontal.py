"""Writes the kernel of a horizontal fusion: a program finds its member by bisection, then runs the shared body."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest
from torch_tiles.fx_lowering.source.kernel import write_kernel
from torch_tiles.fx_lowering.source.values import KernelSource
from torch_tiles.runtime import cdiv


def write_horizontal_kernel(nest: Nest, plan: Plan) -> tuple[KernelSource, int]:
    """The source, and the number of programs."""
    assert nest.horizontal is not None
    members, body = nest.horizontal.members, write_kernel(PlannedNest(nest.horizontal.template), plan, "program")
    buffers = {buffer: f"tensor{number}" for number, buffer in enumerate(nest.buffers)}
    scalars = {scalar: f"number{number}" for number, scalar in enumerate(nest.scalars)}
    sizes = [math.prod(axis.size for axis in member.axes) for member in members]
    starts = list(itertools.accumulate((cdiv(size, plan.dims[0].block) for size in sizes), initial=0))
    names = ", ".join(["program", *body.sizes, *body.buffers, *body.scalars])

    def select(low: int, high: int) -> Iterator[str]:
        if high - low == 1:
            values = [f"program - {starts[low]}" if low else "program", str(sizes[low])]
            values += [*map(buffers.__getitem__, members[low].buffers), *map(scalars.__getitem__, members[low].scalars)]
            yield f"{names} = {', '.join(values)}"
            return
        middle = (low + high) // 2
        for header, half in ((f"if program < {starts[middle]}:", (low, middle)), ("else:", (middle, high))):
            yield header
            yield from (f"    {line}" for line in select(*half))

    lines = ("program = tl.program_id(0)", *select(0, len(members)), *body.lines)
    named_buffers, named_scalars = {n: b for b, n in buffers.items()}, {n: s for s, n in scalars.items()}
    return replace(body, lines=lines, sizes={}, buffers=named_buffers, scalars=named_scalars), starts[-1]
