"""A package's stand-in for a `Schedule`: it picks among kernels that were compiled beforehand, with no planner."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from torch_tiles.fx_lowering.execution.sequence import MOST_REMEMBERED_SIZES, Bound, evaluate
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
        if len(self) >= MOST_REMEMBERED_SIZES:
            self.clear()
        run = self[key] = self.bound(key).on(self.device)
        return run

    def bound(self, key: tuple[Any, ...]) -> Bound:
        _, misaligned, *sizes = key
        symbols = dict(zip(self.symbols, sizes, strict=True))
        fitting = [variant for variant in self.variants if not misaligned and evaluate(variant.condition, symbols)]
        if not fitting:
            cause = "tensors that do not start on 16 bytes" if misaligned else f"the sizes {sizes}"
            warnings.warn(f"the package has no kernel {self.name} for {cause}, so one is compiled now", stacklevel=1)
            return self._schedule.bound(key)
        nearest = min(fitting, key=lambda variant: variant.distance(sizes))
        launches = [(each.kernel, evaluate(each.numbers, symbols), each.places) for each in nearest.launches]
        return Bound(launches, [(evaluate(shape, symbols), dtype) for shape, dtype in nearest.workspaces])

    @cached_property
    def _schedule(self) -> Any:
        from torch_tiles.packaging.variants import schedule_in

        return schedule_in(self._nest)
