"""Attention's forward and backward pass as steps of a program, and the launches that each becomes."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_tiles.fx_lowering.attention.hooks import Hooks
from torch_tiles.fx_lowering.attention.problem import Blocks, Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.source import KernelWriter, Tiling
from torch_tiles.fx_lowering.attention.tiling import Kernel, Tiles, choose_tiles, tile_width
from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.program import Buffer, GivenKernels, Nest, View
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues, product
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.source.values import KernelSource
from torch_tiles.kernels.flex.forward import STATE_PADDING
from torch_tiles.runtime import Target, cdiv


@dataclass(frozen=True)
class Launch:
    source: KernelSource
    plan: Plan
    programs: int
    workspace: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Forward(GivenKernels):
    problem: Problem
    blocks: Blocks | None
    out: Heads
    statistics: Statistics
    checks: tuple[View, ...]  # made by steps that check the hooks' indices, which must therefore run first

    def roots(self) -> list[Expr]:
        return self.problem.hooks.roots()

    def reads(self) -> list[View]:
        return [*self.problem.views, *(self.blocks.views if self.blocks else ()), *self.checks]

    def writes(self) -> list[View]:
        return [self.out.view, *self.statistics.views]

    def launches(self, nest: Nest, target: Target, sizes: SizeValues) -> list[Launch]:
        problem, hooks = self.problem, self.problem.hooks
        kernel = _Kernel(nest, problem, "forward", self.blocks, target, sizes)
        tiles, (batch, heads, queries, keys) = kernel.tiles, map(sizes, problem.axes.shape)
        results = {"out": self.out, "statistics": self.statistics}
        tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **results, "blocks": self.blocks}
        if not tiles.parts:
            return [kernel.launch("forward", batch * heads * cdiv(queries, tiles.own), hooks, tensors)]
        state = (*problem.axes.shape[:3], tiles.parts, tile_width(self.out.size) + STATE_PADDING)
        states = _workspace("states", nest, product(state)) if tiles.parts > 1 else None
        split = {"states": states, "PARTS": tiles.parts}
        # With one tile for each program, looking at the mask first would only delay its loads.
        skips = hooks.mask is not None and self.blocks is None and keys > tiles.parts * tiles.walked
        programs = batch * heads // tiles.packed * tiles.parts
        first = kernel.launch("forward_split", programs, hooks, {**tensors, **split, "SKIPS": skips})
        if states is None:
            return [first]
        scaling = Hooks(hooks.gain, hidden_row=hooks.hidden_row, bounded=hooks.bounded)
        merge = kernel.launch("merge_splits", batch * heads * queries, scaling, results | split)
        return [replace(first, workspace=(states.buffer,)), merge]


@dataclass(frozen=True)
class Backward(GivenKernels):
    problem: Problem
    key_blocks: Blocks | None  # for each block of queries
    query_blocks: Blocks | None
    out: Heads
    dout: Heads
    statistics: Statistics
    dlog: View | None  # the gradient of the natural logarithm of the sum of exponentials
    dq: Heads
    dk: Heads
    dv: Heads

    def roots(self) -> list[Expr]:
        return self.problem.hooks.roots()

    def reads(self) -> list[View]:
        lists = [view for blocks in (self.key_blocks, self.query_blocks) if blocks for view in blocks.views]
        given = [self.out.view, self.dout.view, *self.statistics.views, *([self.dlog] if self.dlog else [])]
        return [*self.problem.views, *lists, *given, *self._accumulated()]

    def writes(self) -> list[View]:
        return [self.dq.view, self.dk.view, self.dv.view, *self._accumulated()]

    def _accumulated(self) -> list[View]:
        return [View.of(store.buffer) for store in self.problem.hooks.accumulate]

    def launches(self, nest: Nest, target: Target, sizes: SizeValues) -> list[Launch]:
        problem, hooks = self.problem, self.problem.hooks
        batch, heads, queries, keys = map(sizes, problem.axes.shape)
        rows = {name: _workspace(name, nest, product(problem.axes.shape[:3])) for name in ("logs", "offsets")}
        both = {
            "q": problem.q,
            "k": problem.k,
            "v": problem.v,
            "dout": self.dout,
            "statistics": self.statistics,
            **rows,
        }

        kernel = _Kernel(nest, problem, "backward_queries", self.key_blocks, target, sizes)
        tensors = both | {"out": self.out, "dlog": self.dlog, "dq": self.dq, "blocks": self.key_blocks}
        first = kernel.launch("backward_queries", batch * heads * cdiv(queries, kernel.tiles.own), hooks, tensors)

        kernel = _Kernel(nest, problem, "backward_keys", self.query_blocks, target, sizes)
        if not (self.query_blocks and self.query_blocks.differs_by_head):
            kernel.tiles = replace(kernel.tiles, packed=self.dk.shared)
        programs = batch * heads // self.dk.shared * cdiv(keys, kernel.tiles.own)
        tensors = both | {"dk": self.dk, "dv": self.dv, "blocks": self.query_blocks}
        second = kernel.launch("backward_keys", programs, replace(hooks, accumulate=()), tensors)
        return [replace(first, workspace=tuple(view.buffer for view in rows.values())), second]


def _workspace(name: str, nest: Nest, count: Size) -> View:
    return View.of(Buffer(name, torch.float32, nest.device, (count,), (1,)))


class _Kernel:
    def __init__(
        self, nest: Nest, problem: Problem, kind: Kernel, blocks: Blocks | None, target: Target, sizes: SizeValues
    ) -> None:
        self.nest, self.problem, self.blocks, self.sizes, self.owns_keys = (
            nest,
            problem,
            blocks,
            sizes,
            kind == "backward_keys",
        )
        self.tiles: Tiles = choose_tiles(kind, problem, blocks, target, sizes)

    def launch(self, function: str, programs: int, hooks: Hooks, arguments: dict[str, Any]) -> Launch:
        tiles, (queries, keys) = self.tiles, map(self.sizes, self.problem.axes.shape[2:])
        # A program walks whole blocks, but it is launched only for a tile that holds something.
        sides = [(tiles.own, tiles.own), (tiles.walked, self.blocks.size if self.blocks else tiles.walked)]
        (query_tile, query_unit), (key_tile, key_unit) = reversed(sides) if self.owns_keys else sides
        ragged_queries = bool(tiles.parts or queries % query_unit)
        ragged_keys = bool(keys % key_unit)
        tiling = Tiling(query_tile, key_tile, ragged_queries, ragged_keys, tiles.section, tiles.packed)
        writer = KernelWriter(self.nest, self.problem, tiling, self.sizes)
        source = writer.kernel(function, {"hooks": hooks, **arguments, "tiling": tiling})
        wide = any(abs(self.sizes(size)) >= 2**31 for size in source.sizes.values())
        return Launch(
            source,
            Plan((), tiles.num_warps, wide=wide, num_stages=tiles.num_stages, maxnreg=tiles.maxnreg),
            programs,
        )
