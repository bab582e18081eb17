"""Runs a nest's launches in turn. Packages share this with `Schedule`, so it needs nothing of the compiler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_tiles.runtime import CompiledKernel

MOST_REMEMBERED_SIZES = 4096  # of one nest; a server that sees ever new sizes must not grow for good
Run = Callable[..., None]


class Bound(NamedTuple):
    """A nest's launches for given sizes."""

    launches: list[tuple[CompiledKernel, tuple[int, ...], list[int] | None]]  # with its grid and sizes, and its places
    workspaces: list[tuple[tuple[int, ...], torch.dtype]]

    def on(self, device: torch.device) -> Run:
        """A function of the nest's tensors and scalars."""
        launches = [(partial(kernel.launcher(device), *numbers), places) for kernel, numbers, places in self.launches]
        allocators = [partial(torch.empty, shape, dtype=dtype, device=device) for shape, dtype in self.workspaces]
        return in_sequence(launches, allocators)


def in_sequence(launches: Sequence[tuple[Run, list[int] | None]], allocators: Sequence[Callable[[], Any]]) -> Run:
    """Each launch has the places of its arguments, among those of the result and then what the allocators make."""
    if len(launches) == 1 and launches[0][1] is None and not allocators:
        return launches[0][0]

    def run(*arguments: Any) -> None:
        values = [*arguments, *(allocate() for allocate in allocators)]
        for launch, places in launches:
            launch(*(values if places is None else [values[place] for place in places]))

    return run
