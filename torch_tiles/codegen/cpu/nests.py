"""One loop nest, with its tasks side by side in the innermost loop."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch_tiles.codegen.cpu.folds import emit_reductions
from torch_tiles.codegen.cpu.points import Point, Sweep, axes_of, extents_of, only_relabels
from torch_tiles.codegen.cpu.recipes import Recipe, Recipes
from torch_tiles.codegen.cpu.scratch import ScratchBuffer
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.codegen.cpu.transpose import BLOCK, transposed
from torch_tiles.codegen.cpu.vectors import choose_sweep, runs_of
from torch_tiles.ir import Op, Shape, Value


@dataclass(eq=False, slots=True)
class Task:
    kind: Literal["keep", "copy", "store", "reduce"]
    inputs: list[Value]
    op: Op | None = None
    writes: set[Hashable] = field(default_factory=set)
    buffers: list[ScratchBuffer] = field(default_factory=list)  # one for each input of a keep or a copy
    reads: dict[Hashable, bool] = field(default_factory=dict)  # as in a Recipe


class Prefetch(NamedTuple):
    """What the pointers will be `ahead` places further along a dimension."""

    pointer: Value
    dim: int
    ahead: int


@dataclass(slots=True)
class Nest:
    extents: Shape
    axis: int | None  # that its reductions run along
    tasks: list[Task]
    prefetches: list[Prefetch] = field(default_factory=list)

    def inputs(self) -> list[Value]:
        return [value for task in self.tasks for value in task.inputs]


def emit_nest(tiles: Tiles, recipes: Recipes, nest: Nest) -> None:
    kept = [task for task in nest.tasks if task.kind == "keep"]
    for task in kept:
        task.buffers = [tiles.allocate(task.inputs[0])]
    reductions = [task.op for task in nest.tasks if task.op and task.kind == "reduce"]

    def body(point: Point) -> None:
        for prefetch in nest.prefetches:
            tiles.accesses.prefetch(point, *prefetch)
        for task in nest.tasks:
            if task.op and task.kind == "store":
                tiles.accesses.store(task.op, point)
            elif task.kind != "reduce":
                numbers = [tiles.at(value, point) for value in task.inputs]
                for buffer, number in zip(task.buffers, numbers, strict=True):
                    tiles.write(buffer, point, number)

    recipe = recipes.trace(nest.inputs(), tiles.held)
    sweep = choose_sweep(tiles, recipes, recipe, nest.extents, [task.op for task in nest.tasks if task.op], nest.axis)
    turned = _transpose_inputs(tiles, recipe, sweep)
    if nest.axis is None:
        sweep.run(tiles.loops, body)
    else:
        emit_reductions(tiles, sweep, nest.axis, reductions, body)
    for value in turned:
        del tiles.held[value]
    tiles.held.update((task.inputs[0], task.buffers[0]) for task in kept)
    tiles.scratch.tick()


def _transpose_inputs(tiles: Tiles, recipe: Recipe, sweep: Sweep) -> list[Value]:
    """Hold the inputs that are contiguous across the sweep's vectors in scratch memory, turned to suit it."""
    extents, dim, turned = sweep.extents, sweep.dim, []
    assert dim is not None
    for value, in_place in recipe.computed.items():
        op = value.producer
        if op is None or not in_place or only_relabels(op) or extents[dim] < BLOCK:
            continue
        if op.opcode == "permute" and isinstance(source := tiles.held.get(op.operands[0]), ScratchBuffer):
            strides = dict(zip(axes_of(op.operands[0]), source.strides, strict=True))
            buffer = replace(source, strides=tuple(strides[op.attributes["order"][axis]] for axis in axes_of(value)))
            if buffer.strides[dim] == 1 or extents[buffer.strides.index(1)] < BLOCK:
                continue
        elif op.opcode == "load" and (across := _contiguous_elsewhere(tiles, op, dim)) is not None:
            buffer = tiles.scratch.allocate(value.element, extents, innermost=across)
            tiles.fill(buffer, value, Sweep(extents, across, tiles.arithmetic.host.lanes))
        else:
            continue
        tiles.held[value] = transposed(tiles, buffer, extents, dim)
        turned.append(value)
    return turned


def _contiguous_elsewhere(tiles: Tiles, load: Op, dim: int) -> int | None:
    runs, extents = runs_of(tiles, load.operands[0]), extents_of(load.result)
    if runs[dim].length > 1 and abs(runs[dim].step) <= 1:
        return None
    return next((d for d, r in enumerate(runs) if r.step == 1 and min(r.length, extents[d]) >= BLOCK), None)
