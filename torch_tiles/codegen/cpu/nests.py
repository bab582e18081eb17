"""One loop nest: picks its vectors, and emits its tasks in the innermost loop."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from torch_tiles.codegen.cpu.folds import emit_reductions
from torch_tiles.codegen.cpu.points import Point, Sweep, axes_of
from torch_tiles.codegen.cpu.recipes import Recipes
from torch_tiles.codegen.cpu.scratch import Buffer
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.ir import Op, Shape, Value

# Below this many elements a row is not worth a vector, and vectors run across rows instead.
_SHORTEST_ROW = 4
# Costs up to which a step takes four or two registers. Cheap steps need that to hide the loop's own work and the
# latency of accumulators; costly steps would only spill and take longer to compile.
_FOUR_REGISTERS, _TWO_REGISTERS = 10, 48


@dataclass(eq=False, slots=True)
class Task:
    kind: Literal["keep", "copy", "store", "reduce"]
    inputs: list[Value]
    op: Op | None = None
    writes: set[Hashable] = field(default_factory=set)
    buffers: list[Buffer] = field(default_factory=list)  # one for each input of a keep or a copy
    reads: dict[Hashable, bool] = field(default_factory=dict)  # as in a Recipe


@dataclass(slots=True)
class Nest:
    extents: Shape
    axis: int | None  # that its reductions run along
    tasks: list[Task]


def emit_nest(tiles: Tiles, recipes: Recipes, nest: Nest) -> None:
    kept = [task for task in nest.tasks if task.kind == "keep"]
    for task in kept:
        task.buffers = [tiles.allocate(task.inputs[0])]
    reductions = [task.op for task in nest.tasks if task.op and task.kind == "reduce"]

    def body(point: Point) -> None:
        # Reductions read their operands first, since a copy may overwrite them.
        for task in nest.tasks:
            if task.op and task.kind == "store":
                tiles.accesses.store(task.op, point)
            elif task.kind != "reduce":
                numbers = [tiles.at(value, point) for value in task.inputs]
                for buffer, number in zip(task.buffers, numbers, strict=True):
                    tiles.write(buffer, point, number)

    sweep = _choose_sweep(tiles, recipes, nest)
    if nest.axis is None:
        sweep.run(tiles.loops, body)
    else:
        emit_reductions(tiles, sweep, nest.axis, reductions, body)
    tiles.held.update((task.inputs[0], task.buffers[0]) for task in kept)
    tiles.scratch.tick()


def vector_dim(extents: Shape) -> int:
    """The last dimension, unless it is very short."""
    last = len(extents) - 1
    return last if extents[last] >= _SHORTEST_ROW else max(range(last, -1, -1), key=extents.__getitem__)


def _choose_sweep(tiles: Tiles, recipes: Recipes, nest: Nest) -> Sweep:
    recipe = recipes.trace((value for task in nest.tasks for value in task.inputs), tiles.held)
    accesses = [op for op in recipe.ops() if op.opcode == "load" and recipe.computed[op.result]]
    accesses += [task.op for task in nest.tasks if task.op and task.kind == "store"]
    pointers = [[tiles.facts[op.operands[0]].runs[axis] for axis in axes_of(op.operands[0])] for op in accesses]
    usual, extents, register = vector_dim(nest.extents), nest.extents, tiles.arithmetic.host.lanes

    def merit(dim: int) -> tuple[int, bool]:
        contiguous = sum(runs[dim].step == 1 and runs[dim].length > 1 for runs in pointers)
        return contiguous if extents[dim] >= _SHORTEST_ROW else 0, dim == usual

    dim = max(range(len(extents)), key=merit)
    cost = recipes.cost(recipe) + sum(
        len(task.op.regions[0].ops) for task in nest.tasks if task.op and task.kind == "reduce"
    )
    lanes = register * (4 if cost <= _FOUR_REGISTERS else 2 if cost <= _TWO_REGISTERS else 1)
    for runs in pointers:
        lanes = min(lanes, max(register, runs[dim].length if abs(runs[dim].step) <= 1 else 1))
    if cost > _FOUR_REGISTERS and extents[dim] % lanes == register:
        lanes = register  # saves a second copy of the body
    if nest.axis == dim:
        lanes = min(lanes, 1 << (extents[dim].bit_length() - 1))
    return Sweep(extents, dim, lanes)
