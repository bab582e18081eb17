"""One attention's tensors and hooks, as a step of the program holds them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from torch_tiles.fx_lowering.attention.hooks import Axes, Hooks
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.loops.sizes import as_size, contiguous_strides, product


@dataclass(frozen=True)
class Heads:
    """[batch, head, position, feature]. A stride may be zero."""

    view: View
    shared: int = 1  # how many neighbouring heads of queries use each of these

    @property
    def size(self) -> int:
        return self.view.shape[3]


@dataclass(frozen=True)
class Blocks:
    """For each block of a program's own positions, the blocks of the others that it meets."""

    own_size: int
    size: int
    lists: tuple[tuple[View, View], ...]  # counts and indices: of the partial blocks, then of any full ones

    @property
    def views(self) -> list[View]:
        return [view for pair in self.lists for view in pair]

    @property
    def differs_by_head(self) -> bool:
        return any(view.strides[1] != 0 for view in self.views)


@dataclass(frozen=True)
class Statistics:
    """See `kernels.flex.Statistics`."""

    log: View | None = None
    peak: View | None = None
    shift: View | None = None

    @staticmethod
    def stacked(both: View, axes: Axes) -> Statistics:
        """A mask such as `finfo.min` may be a row's peak, and then has to be kept apart from the logarithm."""
        log = View(both.buffer, axes.shape[:3], contiguous_strides(axes.shape[:3]), both.offset)
        return Statistics(log, shift=replace(log, offset=as_size(both.offset + product(log.shape))))

    @property
    def views(self) -> list[View]:
        return [view for view in (self.log, self.peak, self.shift) if view]


@dataclass(frozen=True)
class Problem:
    axes: Axes
    q: Heads
    k: Heads
    v: Heads
    hooks: Hooks
    precision: str  # of the dots

    @property
    def dtype(self) -> torch.dtype:
        return self.q.view.buffer.dtype

    @property
    def operands(self) -> dict[str, Heads]:
        return {"q": self.q, "k": self.k, "v": self.v}

    @property
    def views(self) -> list[View]:
        return [heads.view for heads in self.operands.values()]
