"""Runs a nest's launches in turn. Packages share this with `Schedule`, so it needs nothing of the compiler."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_tiles.runtime import CompiledKernel

MOST_REMEMBERED_SIZES = 4096  # of one nest; a server that sees ever new sizes must not grow for good
Run = Callable[..., None]


class Bound(NamedTuple):
    """A nest's launches for given sizes."""

    # Each with its grid and sizes, and the places of its other arguments among the nest's and then the workspaces.
    launches: list[tuple[CompiledKernel, tuple[int, ...], list[int] | None]]
    workspaces: list[tuple[tuple[int, ...], torch.dtype]]

    def on(self, device: torch.device) -> Run:
        """A function of the nest's tensors and scalars."""
        launches = [(partial(kernel.launcher(device), *numbers), places) for kernel, numbers, places in self.launches]
        allocators = [partial(torch.empty, shape, dtype=dtype, device=device) for shape, dtype in self.workspaces]
        if len(launches) == 1 and launches[0][1] is None and not allocators:
            return launches[0][0]

        def run(*arguments: Any) -> None:
            values = [*arguments, *(allocate() for allocate in allocators)]
            for launch, places in launches:
                launch(*(values if places is None else [values[place] for place in places]))

        return run


def evaluate(code: int | str, names: dict[str, Any]) -> Any:
    """A size, or sizes, written as Python over the names of symbols."""
    return code if isinstance(code, int) else eval(code, {"math": math, "torch": torch, "inf": math.inf, **names})
