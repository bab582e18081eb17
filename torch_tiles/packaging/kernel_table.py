"""A package's stand-in for a `Schedule`: it picks among kernels that were compiled beforehand, with no planner."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from torch_tiles.fx_lowering.execution.sequence import MOST_REMEMBERED_SIZES, in_sequence
from torch_tiles.packaging.arguments import evaluate
from torch_tiles.runtime import CompiledKernel


@dataclass(frozen=True)
class StoredLaunch:
    kernel: CompiledKernel
    numbers: str  # code over the nest's symbols, for a tuple of the grid and then the kernel's size arguments
    places: list[int] | None  # of its other arguments, among the nest's and then the workspaces


@dataclass(frozen=True)
class Variant:
    """The launches that compute a nest for some of its sizes."""

    condition: str  # code over the nest's symbols
    planned_for: tuple[int, ...]
    launches: list[StoredLaunch]
    workspaces: list[tuple[str, torch.dtype]]  # each shape as code

    def distance(self, sizes: list[int]) -> float:
        return sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(sizes, self.planned_for, strict=True))


class KernelTable(dict[tuple[Any, ...], Callable[..., None]]):
    """Maps (target, misaligned, *sizes) to a function of the nest's tensors and scalars."""

    def __init__(
        self, name: str, device: torch.device, symbols: list[str], variants: list[Variant], nest: bytes
    ) -> None:
        super().__init__()
        self.name, self.device, self.symbols, self.variants, self._nest = name, device, symbols, variants, nest

    def __missing__(self, key: tuple[Any, ...]) -> Callable[..., None]:
        _, misaligned, *sizes = key
        symbols = dict(zip(self.symbols, sizes, strict=True))
        fitting = [variant for variant in self.variants if not misaligned and evaluate(variant.condition, symbols)]
        if len(self) >= MOST_REMEMBERED_SIZES:
            self.clear()
        if fitting:
            self[key] = self._bound(min(fitting, key=lambda variant: variant.distance(sizes)), symbols)
        else:
            cause = "tensors that do not start on 16 bytes" if misaligned else f"the sizes {sizes}"
            warnings.warn(f"the package has no kernel {self.name} for {cause}, so one is compiled now", stacklevel=1)
            self[key] = self._schedule[key]
        return self[key]

    def _bound(self, variant: Variant, symbols: dict[str, int]) -> Callable[..., None]:
        launches = [
            (partial(each.kernel.launcher(self.device), *evaluate(each.numbers, symbols)), each.places)
            for each in variant.launches
        ]
        allocators = [
            partial(torch.empty, evaluate(shape, symbols), dtype=dtype, device=self.device)
            for shape, dtype in variant.workspaces
        ]
        return in_sequence(launches, allocators)

    @cached_property
    def _schedule(self) -> Any:
        from torch_tiles.packaging.variants import schedule_in

        return schedule_in(self._nest)
