"""A plan: how a nest's axes become the dimensions of a tile, a grid and a loop."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from torch_tiles.fx_lowering.loops.expr import Access
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues, product


class Walk(enum.Enum):
    SPREAD = "each program takes one block"
    WHOLE = "one block holds it all"
    LOOP = "each program steps through its blocks"


@dataclass(frozen=True)
class Alignment:
    """Each row's tile starts early, on a multiple of `vector` elements, so that a ragged row keeps wide accesses."""

    row_start: Index
    vector: int
    shifted: tuple[Access, ...] = ()  # vectors that all rows share, read from copies that start at each possible offset


@dataclass(frozen=True)
class Dim:
    name: str
    axes: tuple[Axis, ...]  # flattened, outermost first
    block: int
    walk: Walk = Walk.SPREAD
    parts: int = 1  # programs that share a looped dimension, block by block in turn
    alignment: Alignment | None = None
    least: int = 0  # a symbolic size is at least this, so that most of the tile needs no mask
    in_runs: bool = False  # each part takes neighbouring blocks instead, which a CPU's prefetcher can follow
    scan_group: int = 0  # for a scan spread over programs, the blocks in a group (see `kernels/relay.py`)

    @property
    def size(self) -> Size:
        return product(axis.size for axis in self.axes)

    @property
    def slack(self) -> int:
        return self.alignment.vector - 1 if self.alignment else 0

    def programs(self, sizes: SizeValues) -> int:
        return -(-(sizes(self.size) + self.slack) // self.block) if self.walk is Walk.SPREAD else self.parts


@dataclass(frozen=True)
class Plan:
    dims: tuple[Dim, ...]  # the contiguous one last
    num_warps: int = 4
    num_ctas: int = 1
    wide: bool = False  # indices need 64 bits
    ahead: int = 0  # how far along the first dimension a program prefetches, for whichever program gets there
    folds_each_iteration: bool = False  # the loop's reductions keep one running result, not one for each lane
    num_stages: int = 3  # of the pipeline that feeds a loop's dots
    maxnreg: int | None = None

    @staticmethod
    def of(*dims: Dim, warps: int, num_ctas: int = 1) -> Plan:
        return Plan(tuple(dim for dim in dims if dim.axes), warps, num_ctas)

    @property
    def looped(self) -> Dim | None:
        return next((dim for dim in self.dims if dim.walk is Walk.LOOP), None)

    @property
    def chained(self) -> Dim | None:
        return next((dim for dim in self.dims if dim.scan_group), None)

    def flat_index(self) -> Index:
        return flattened([axis for dim in self.dims for axis in dim.axes])

    def programs(self, sizes: SizeValues) -> int:
        return math.prod(dim.programs(sizes) for dim in self.dims)
