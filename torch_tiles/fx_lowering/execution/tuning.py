"""Times a nest's candidate plans on scratch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from torch_tiles.fx_lowering.loops.program import Buffer
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.runtime import CompiledKernel, Target, bench

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.execution.launches import Launch

_CLEAR_WIN = 0.98  # a smaller gain over the planner's choice is noise


class Scratch(dict[Buffer, torch.Tensor]):
    """Memory for each buffer, made on first need."""

    def __init__(self, sizes: SizeValues) -> None:
        super().__init__()
        self.sizes = sizes

    def __missing__(self, buffer: Buffer) -> torch.Tensor:
        pairs = zip(map(self.sizes, buffer.shape), map(self.sizes, buffer.strides), strict=True)
        self[buffer] = torch.ones(
            1 + sum((n - 1) * step for n, step in pairs), dtype=buffer.dtype, device=buffer.device
        )
        return self[buffer]


def weighed_milliseconds(calls: Sequence[Callable[[], object]], is_default: bool) -> float:
    """Any other choice must beat the default clearly."""
    time = bench.do_bench(lambda: [call() for call in calls], warmup=2, rep=10, return_mode="median")
    return time if is_default else time / _CLEAR_WIN


def fastest_plan(candidates: Sequence[list[Launch]], target: Target, device: torch.device) -> int:
    """The winner's position. The planner's own choice comes first."""
    key = [[(each.source.text(commented=False), each.options, each.programs) for each in own] for own in candidates]
    scratch = Scratch(sizes := candidates[0][0].sizes)

    def kernels(number: int) -> list[CompiledKernel]:
        return [launch.compile(target) for launch in candidates[number]]

    def milliseconds(number: int) -> float:
        calls = []
        for launch, kernel in zip(candidates[number], kernels(number), strict=True):
            source = launch.source
            arguments = [*map(sizes, source.sizes.values()), *(scratch[each] for each in source.buffers.values())]
            calls.append(
                partial(kernel.launcher(device), launch.programs, 1, 1, *arguments, *[1] * len(source.scalars))
            )
        return weighed_milliseconds(calls, is_default=number == 0)

    name = candidates[0][0].source.name
    return bench.fastest(name, key, device, range(len(candidates)), kernels, milliseconds) or 0
