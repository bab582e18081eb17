"""Times a nest's candidate plans on scratch tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from torch_tiles.fx_lowering.loops.program import Buffer
from torch_tiles.runtime import CompiledKernel, Target, bench

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.execution.launches import Launch

_CLEAR_WIN = 0.98  # a smaller gain over the planner's choice is noise


def fastest_plan(candidates: Sequence[list[Launch]], target: Target, device: torch.device) -> int:
    """The winner's position. The planner's own choice comes first."""
    key = [[(each.source.text(commented=False), each.options, each.programs) for each in own] for own in candidates]
    sizes, scratch = candidates[0][0].sizes, {}

    def tensor(buffer: Buffer) -> torch.Tensor:
        if buffer not in scratch:
            span = 1 + sum((sizes(n) - 1) * sizes(step) for n, step in zip(buffer.shape, buffer.strides, strict=True))
            scratch[buffer] = torch.ones(span, dtype=buffer.dtype, device=device)
        return scratch[buffer]

    def kernels(number: int) -> list[CompiledKernel]:
        return [launch.compile(target) for launch in candidates[number]]

    def milliseconds(number: int) -> float:
        calls = []
        for launch, kernel in zip(candidates[number], kernels(number), strict=True):
            source = launch.source
            arguments = [*map(sizes, source.sizes.values()), *map(tensor, source.buffers.values())]
            calls.append((kernel.launcher(device), (launch.programs, 1, 1, *arguments, *[1] * len(source.scalars))))
        time = bench.do_bench(lambda: [run(*given) for run, given in calls], warmup=2, rep=10, return_mode="median")
        return time / _CLEAR_WIN if number else time

    name = candidates[0][0].source.name
    return bench.fastest(name, key, device, range(len(candidates)), kernels, milliseconds) or 0
