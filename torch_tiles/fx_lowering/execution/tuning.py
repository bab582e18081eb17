"""Times a nest's candidate plans on scratch tensors, and remembers the winner on disk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from torch_tiles.fx_lowering.loops.program import Buffer
from torch_tiles.runtime import Target, cache
from torch_tiles.testing import do_bench

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.execution.launches import Launch

_CLEAR_WIN = 0.98  # a smaller gain over the planner's choice is noise


def fastest(candidates: Sequence[list[Launch]], target: Target, device: torch.device) -> int:
    """The winner's position. The planner's own choice comes first."""
    key = [[(each.source.text(commented=False), each.options, each.programs) for each in own] for own in candidates]
    card = torch.cuda.get_device_name(device)
    return cache.cached("plans", (key, card), lambda: _race(candidates, target, device))


def _race(candidates: Sequence[list[Launch]], target: Target, device: torch.device) -> int:
    kernels = [[launch.compile(target) for launch in launches] for launches in candidates]
    sizes, scratch = candidates[0][0].sizes, {}

    def tensor(buffer: Buffer) -> torch.Tensor:
        if buffer not in scratch:
            span = 1 + sum((sizes(n) - 1) * sizes(step) for n, step in zip(buffer.shape, buffer.strides, strict=True))
            scratch[buffer] = torch.ones(span, dtype=buffer.dtype, device=device)
        return scratch[buffer]

    def milliseconds(number: int) -> float:
        calls = []
        for launch, kernel in zip(candidates[number], kernels[number], strict=True):
            source = launch.source
            arguments = [*map(sizes, source.sizes.values()), *map(tensor, source.buffers.values())]
            calls.append((kernel.launcher(device), (launch.programs, 1, 1, *arguments, *[1] * len(source.scalars))))
        return float(do_bench(lambda: [run(*given) for run, given in calls], warmup=2, rep=10, return_mode="median"))

    times = [milliseconds(number) / (_CLEAR_WIN if number else 1) for number in range(len(candidates))]
    return times.index(min(times))
