"""Attention's forward and backward pass as steps of a program, and the launches that each becomes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.fx_lowering.attention.hooks import Hooks
from torch_tiles.fx_lowering.attention.problem import Blocks, Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.source import KernelWriter, Tiling
from torch_tiles.fx_lowering.attention.tiling import FEW_QUERIES, Tiles, choose_tiles, query_parts, tile_width
from torch_tiles.fx_lowering.loops.expr import Expr, nonnegative
from torch_tiles.fx_lowering.loops.index import Index
from torch_tiles.fx_lowering.loops.program import Buffer, GivenKernels, Nest, View
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues, as_size, contiguous_strides, product
from torch_tiles.fx_lowering.plans.divisors import certain_divisor
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.source.contraction import RELEASE, WAIT
from torch_tiles.fx_lowering.source.values import KernelSource
from torch_tiles.kernels.flex.forward import STATE_PADDING
from torch_tiles.runtime import Target, cdiv, next_power_of_2
from torch_tiles.torch_internals.ops import floor_divide

_ADDING = Tiles(8, 1)  # so few keys that their parts fill the GPU with programs
_MERGED_BY_A_WARP = 2048  # 64 numbers for each thread; one warp alone needs no barrier


@dataclass(frozen=True)
class Launch:
    source: KernelSource
    plan: Plan
    programs: int
    divisors: Mapping[Size, int]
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

    def products(self, sizes: SizeValues) -> tuple[int, torch.dtype]:
        return _forward_flops(self.problem, self.blocks, sizes), self.problem.dtype

    def launches(self, nest: Nest, target: Target, sizes: SizeValues) -> list[Launch]:
        problem, hooks = self.problem, self.problem.hooks
        tiles = choose_tiles("forward", problem, self.blocks, target, sizes)
        tiling, launch = _tiling(problem, tiles, self.blocks, sizes), partial(_launch, nest, problem, sizes, tiles)
        batch, heads, queries, keys = map(sizes, problem.axes.shape)
        results = {"out": self.out, "statistics": self.statistics}
        arguments = {**problem.operands, **results, "block_mask": self.blocks, "hooks": hooks, "tiling": tiling}
        if not tiles.parts:
            return [launch("forward", batch * heads * cdiv(queries, tiles.own), arguments)]

        state = (*problem.axes.shape[:3], tiles.parts, tile_width(self.out.size) + STATE_PADDING)
        states = _workspace("states", nest, product(state)) if tiles.parts > 1 else None
        split = {"states": states, "parts": tiles.parts}
        # With one tile for each program, looking at the mask first would only delay its loads.
        is_long = queries <= FEW_QUERIES and keys > tiles.parts * tiles.walked
        skips = hooks.mask is not None and self.blocks is None and is_long
        has_gaps = any(x.view.strides[2:] != (x.size, 1) for x in (problem.k, problem.v))
        prefetches = nest.overlaps and target.architecture.has_dependent_launch and not has_gaps and not self.blocks
        early = (f"flex.prefetch_split(k, v, tiling, {tiles.parts})", RELEASE, WAIT) if prefetches else ()
        programs = batch * heads // tiles.packed * tiles.parts * cdiv(queries * tiles.packed, tiles.own)
        first = launch("forward_split", programs, {**arguments, **split, "skips": skips}, early)
        if states is None:
            return [first]
        scaling = Hooks(hooks.gain, hooks.bounded, hidden_row=hooks.hidden_row)
        merging = replace(tiles, num_warps=next_power_of_2(cdiv(tiles.parts * self.out.size, _MERGED_BY_A_WARP)))
        arguments = {**results, "hooks": scaling, "tiling": tiling, **split}
        merge = _launch(nest, problem, sizes, merging, "merge_splits", batch * heads * queries, arguments)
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

    def products(self, sizes: SizeValues) -> tuple[int, torch.dtype]:
        return _forward_flops(self.problem, self.key_blocks, sizes) * 5 // 2, self.problem.dtype

    def _accumulated(self) -> list[View]:
        return [View.of(store.buffer) for store in self.problem.hooks.accumulate]

    def launches(self, nest: Nest, target: Target, sizes: SizeValues) -> list[Launch]:
        problem, hooks = self.problem, self.problem.hooks
        batch, heads, queries, keys = map(sizes, problem.axes.shape)
        row = partial(_workspace, nest=nest, count=product(problem.axes.shape[:3]))
        corrections = row("corrections") if problem.precision == "ieee" else None  # other dots round far more
        rows = {"logs": row("logs"), "offsets": row("offsets"), "corrections": corrections}
        # The rounding of `out` shows where a row's gradient nearly cancels: if one key has all the weight, unless many
        # other rows drown that, and in a learned slope or temperature, whose gradient is a sum along the row.
        sums_rows = any(problem.axes.key not in store.index.axes for store in hooks.accumulate)
        out = None if sums_rows or min(queries, keys) <= FEW_QUERIES else self.out

        blocks = self.key_blocks
        tiles = choose_tiles("backward_queries", problem, blocks, target, sizes)
        arguments: dict[str, Any] = {**problem.operands, "out": out, "dout": self.dout, "dq": self.dq}
        arguments |= {"statistics": self.statistics, "dlog": self.dlog, **rows, "block_mask": blocks, "hooks": hooks}
        arguments["tiling"] = _tiling(problem, tiles, blocks, sizes)
        programs = batch * heads * cdiv(queries, tiles.own)
        first = _launch(nest, problem, sizes, tiles, "backward_queries", programs, arguments)
        first = replace(first, workspace=tuple(view.buffer for view in rows.values() if view))
        return [first, *self._for_keys(nest, target, sizes, rows)]

    def _for_keys(self, nest: Nest, target: Target, sizes: SizeValues, rows: Mapping[str, Any]) -> list[Launch]:
        problem, blocks = self.problem, self.query_blocks
        batch, heads, _, keys = map(sizes, problem.axes.shape)
        tiles = choose_tiles("backward_keys", problem, blocks, target, sizes)
        tiles = replace(tiles, packed=1 if blocks and blocks.differs_by_head else self.dk.shared)
        groups, results = batch * heads // self.dk.shared, {"dk": self.dk, "dv": self.dv}
        parts = query_parts(problem, tiles, groups * cdiv(keys, tiles.own), blocks, target, sizes)
        sums = {f"{name}_parts": _parts_of(x, name, nest, problem, parts) for name, x in results.items() if parts > 1}
        arguments: dict[str, Any] = {**problem.operands, "dout": self.dout, **(sums or results)}
        arguments |= {"statistics": self.statistics, **rows, "block_mask": blocks}
        arguments["hooks"] = replace(problem.hooks, accumulate=())
        arguments |= {"tiling": _tiling(problem, tiles, blocks, sizes, owns_keys=True), "parts": parts}
        programs = groups * cdiv(keys, tiles.own) * parts
        first = _launch(nest, problem, sizes, tiles, "backward_keys", programs, arguments)
        if parts == 1:
            return [first]
        arguments = {
            **sums,
            **results,
            "tiling": _tiling(problem, _ADDING, None, sizes, owns_keys=True),
            "parts": parts,
        }
        adding = _launch(nest, problem, sizes, _ADDING, "add_parts", groups * cdiv(keys, _ADDING.own), arguments)
        return [replace(first, workspace=tuple(x.view.buffer for x in sums.values())), adding]


def _forward_flops(problem: Problem, blocks: Blocks | None, sizes: SizeValues) -> int:
    """Zero where blocks are skipped under a mask that is not causal, since only a run can tell how many."""
    whole, (*_, query, key) = 2 * sizes(product(problem.axes.shape)) * (problem.k.size + problem.v.size), problem.axes
    if problem.hooks.mask is nonnegative(Index.of(query) - Index.of(key)) and query.size == key.size:
        return whole // 2
    return 0 if blocks else whole


def _parts_of(gradient: Heads, name: str, nest: Nest, problem: Problem, parts: int) -> Heads:
    batch, heads, _, keys = problem.axes.shape
    shape = (as_size(batch * parts), as_size(floor_divide(heads, gradient.shared)), keys, gradient.size)
    buffer = _workspace(f"{name}_parts", nest, product(shape)).buffer
    return Heads(View(buffer, shape, contiguous_strides(shape)), gradient.shared)


def _workspace(name: str, nest: Nest, count: Size) -> View:
    return View.of(Buffer(name, torch.float32, nest.device, (count,), (1,)))


def _tiling(
    problem: Problem, tiles: Tiles, blocks: Blocks | None, sizes: SizeValues, owns_keys: bool = False
) -> Tiling:
    # A program walks whole blocks, but it is launched only for a tile that holds something.
    sides = [(tiles.own, tiles.own), (tiles.walked, blocks.size if blocks else tiles.walked)]
    (query_tile, query_unit), (key_tile, key_unit) = reversed(sides) if owns_keys else sides
    queries, keys = problem.axes.shape[2:]
    if queries == keys and type(keys) is not int:  # one kernel for whole tiles, and one for the rest
        query_unit = key_unit = math.lcm(query_unit, key_unit)
    ragged_queries = bool(tiles.parts or sizes(queries) % query_unit)
    return Tiling(query_tile, key_tile, ragged_queries, bool(sizes(keys) % key_unit), tiles.section, tiles.packed)


def _launch(
    nest: Nest,
    problem: Problem,
    sizes: SizeValues,
    tiles: Tiles,
    function: str,
    programs: int,
    arguments: Mapping[str, Any],
    early: Sequence[str] = (),
) -> Launch:
    source = KernelWriter(nest, problem, arguments["tiling"], sizes).kernel(function, arguments, early)
    wide = any(abs(sizes(size)) >= 2**31 for size in source.sizes.values())
    plan = Plan((), tiles.num_warps, wide=wide, num_stages=tiles.num_stages, maxnreg=tiles.maxnreg)
    views = [each.view for each in arguments.values() if isinstance(each, Heads)]
    return Launch(source, plan, programs, _divisors(source.sizes.values(), nest, problem, views, sizes))


def _divisors(
    parameters: Collection[Size], nest: Nest, problem: Problem, views: list[View], sizes: SizeValues
) -> dict[Size, int]:
    """Each that a kernel is told makes another kernel, so it learns only whether lengths and strides are aligned."""
    lengths = {symbol for size in problem.axes.shape[2:] if type(size) is not int for symbol in size.free_symbols}
    aligned = [symbol for symbol in lengths if sizes(symbol) % VECTOR_BYTES == 0]
    found = {size: certain_divisor(size, aligned) for size in parameters}
    tensors = [(view.buffer, (*view.strides, view.offset)) for view in views]
    tensors += [(each.buffer, (*each.index.terms.values(), each.index.constant)) for each in nest.loads]
    for buffer, steps in tensors:
        vector = VECTOR_BYTES // buffer.dtype.itemsize
        for step in steps:
            if found.get(step, vector) < vector and not step.free_symbols <= lengths and sizes(step) % vector == 0:
                found[step] = vector
    return found
