"""Chooses the dimension that a loop nest's vectors run along, and their length."""

from __future__ import annotations

from collections.abc import Sequence

from torch_tiles.codegen.analysis.facts import Runs
from torch_tiles.codegen.cpu.points import Sweep, axes_of
from torch_tiles.codegen.cpu.recipes import Recipe, Recipes
from torch_tiles.codegen.cpu.tiles import Tiles
from torch_tiles.ir import Op, Shape, Value, constant_of

# Below this many elements a row is not worth a vector, and vectors run across rows instead.
_SHORTEST_ROW = 4
# Costs up to which a step takes four or two registers. Cheap steps need that to hide the loop's own work and the
# latency of accumulators; costly steps would only spill and take longer to compile.
_FOUR_REGISTERS, _TWO_REGISTERS = 10, 60
# A vector that straddles a multiple of a divisor goes lane by lane, so at most one in this many should.
_VECTORS_PER_DIVISOR = 16


def runs_of(tiles: Tiles, value: Value) -> list[Runs]:
    """The index facts by extent."""
    return [tiles.facts[value].runs[axis] for axis in axes_of(value)]


def choose_sweep(
    tiles: Tiles, recipes: Recipes, recipe: Recipe, extents: Shape, users: Sequence[Op], axis: int | None = None
) -> Sweep:
    """For a nest that computes the recipe for its users, and reduces along `axis`."""
    if not extents:
        return Sweep(())
    ops = [value.producer for value, in_place in recipe.computed.items() if in_place and value.producer]
    accesses = [op for op in (*ops, *users) if op.opcode in ("load", "store")]
    dim = _choose_dim(extents, [runs_of(tiles, op.operands[0]) for op in accesses])
    host, combining = (
        tiles.arithmetic.host,
        [op for u in users if u.opcode in ("reduce", "scan") for op in u.regions[0].ops],
    )
    cost, register = recipes.cost(recipe) + len(combining), host.lanes
    lanes = register * (4 if cost <= _FOUR_REGISTERS else 2 if cost <= _TWO_REGISTERS else 1)
    if not host.has("avx512f") and any(_mixes_flags(op) for op in (*ops, *combining) if recipes.is_data(op)):
        lanes = register  # without mask registers, LLVM packs longer vectors of flags into bytes and back
    divisions = [op for op in ops if op.opcode in ("div", "rem") and not recipes.is_data(op)]
    for op in divisions:
        divisor = constant_of(op.operands[1])
        tested = 2 * register if divisor is None else _power_of_two_below(int(abs(divisor)) // _VECTORS_PER_DIVISOR)
        lanes = min(lanes, max(register, runs_of(tiles, op.result)[dim].length, tested))
    for op in accesses:
        runs = runs_of(tiles, op.operands[0])[dim]
        if abs(runs.step) > 1 or (runs.length == 1 and not divisions):
            lanes = register  # it takes code for each lane
    if cost > _FOUR_REGISTERS and extents[dim] % lanes == register and extents[dim] < 16 * register:
        lanes = register  # saves a second copy of the body
    return Sweep(extents, dim, min(lanes, _power_of_two_below(extents[dim])) if axis == dim else lanes)


def _choose_dim(extents: Shape, pointers: list[list[Runs]]) -> int:
    """The one along which most accesses are contiguous. Else the last, unless that is very short."""
    last = len(extents) - 1
    usual = last if extents[last] >= _SHORTEST_ROW else max(range(last, -1, -1), key=extents.__getitem__)

    def merit(dim: int) -> tuple[int, bool]:
        contiguous = sum(runs[dim].step == 1 and runs[dim].length > 1 for runs in pointers)
        return contiguous if extents[dim] >= _SHORTEST_ROW else 0, dim == usual

    return max(range(len(extents)), key=merit)


def _mixes_flags(op: Op) -> bool:
    return op.opcode in ("and", "or", "xor") and op.result.dtype.is_bool()


def _power_of_two_below(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
