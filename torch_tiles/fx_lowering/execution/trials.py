"""Times ways to compute a part of a program, such as a generated product and the library's, on scratch tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_tiles.fx_lowering.execution.schedule import Schedule
from torch_tiles.fx_lowering.execution.tuning import Scratch, weighed_milliseconds
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program, Step, View
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.runtime import bench


def fastest_steps(choices: list[list[Step]], program: Program) -> int | None:
    """A `Stopwatch` for nests and products, at the sizes that were traced. The default comes first."""
    nests = [step for steps in choices for step in steps if isinstance(step, Nest)]
    device, scratch = nests[0].device, Scratch(sizes := program.hinted())
    # Made-up data could fail a check.
    if device.type != "cuda" or any(expr.op == "checked" for nest in nests for expr in nest.exprs):
        return None
    target, schedules = program.target(device), {nest: Schedule(nest, Settings(autotune=True)) for nest in nests}

    def layout(view: View) -> tuple[Any, ...]:
        return [*map(sizes, view.shape)], [*map(sizes, view.strides)], sizes(view.offset)

    def described(step: Step) -> Any:
        if isinstance(step, Call):
            return step.op_name, step.result.dtype, [*map(layout, step.args)]
        return [
            (each.source.text(commented=False), each.programs)
            for each in schedules[step].likely_launches(target, sizes)
        ]

    def bound(step: Step) -> Callable[[], object]:
        if isinstance(step, Nest):
            run = schedules[step][target, False, *map(sizes, schedules[step].symbols)]
            return partial(run, *(scratch[buffer] for buffer in step.buffers), *[1] * len(step.scalars))
        *operands, result = (
            scratch[each.buffer].as_strided(*layout(each)) for each in (*step.args, View.of(step.result))
        )
        return partial(step.target.overloadpacket, *operands, **step.kwargs, out=result)  # type: ignore[attr-defined]

    def milliseconds(number: int) -> float:
        with torch.autocast(device.type, enabled=False):
            return weighed_milliseconds([*map(bound, choices[number])], is_default=number == 0)

    key = [[*map(described, steps)] for steps in choices]
    return bench.fastest(nests[0].name, key, device, range(len(choices)), lambda _: True, milliseconds)
