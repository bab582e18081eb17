"""`tl.map_elementwise`: a function of scalars, run on whole tiles.

The function is translated for scalars, and its ops are then repeated on tiles under a mask of the elements that reach
them. Both sides of a branch run, each with its own mask, and a loop goes on until no element is left in it:

    if x > 0:                       positive = x > 0
        y = tl.load(table + x)      y = tl.where(positive, tl.load(table + x, mask=positive), 0)
    else:
        y = 0
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.ir import OPS, Block, Op, Shape, TileType, Value
from torch_tiles.ir.types import int1
from torch_tiles.language import reductions
from torch_tiles.language.arithmetic import where
from torch_tiles.language.constants import static_int
from torch_tiles.language.context import ArgumentError, builder
from torch_tiles.language.conversion import broadcast_all, stretch, to_tensor
from torch_tiles.language.shapes import full, interleave, reshape, split, zeros
from torch_tiles.language.tile import Operand, Static, emit_all, tensor

Tiles = Sequence[tensor]
_SAME_FOR_ALL = ("constant", "program_id", "num_programs")


class _Lanes:
    """Repeats ops of scalars on tiles of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.tiles: dict[Value, tensor] = {}

    def run(self, block: Block, arguments: Tiles, active: tensor) -> Tiles:
        self.tiles.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops[:-1]:
            builder().location = op.location
            results = self._repeat(op, [self.tiles[value] for value in op.operands], active)
            self.tiles.update(zip(op.results, results, strict=True))
        return [self.tiles[value] for value in block.yielded]

    def _repeat(self, op: Op, operands: Tiles, active: tensor) -> Tiles:
        if op.opcode in _SAME_FOR_ALL:
            return [stretch(emit_all(op.opcode, **op.attributes)[0], self.shape)]
        if op.opcode in ("hint", "assume"):  # a promise about one element says nothing of the tile
            return operands[: len(op.results)]
        if op.opcode == "if":
            then = self.run(op.regions[0], [], active & operands[0])
            otherwise = self.run(op.regions[1], [], active & ~operands[0])
            return [where(operands[0], a, b) for a, b in zip(then, otherwise, strict=True)]
        if op.opcode == "while":
            test, body = op.regions
            return _loop(operands, active, lambda *state: self.run(test, *state)[0], lambda *s: self.run(body, *s))
        if op.opcode == "for":
            return self._counted_loop(op, operands, active)
        if op.opcode == "assert":
            operands = [operands[0] | ~active]
        elif op.opcode == "load":
            pointer, mask, other = operands if operands[1:] else (*operands, active, zeros(self.shape, op.result.dtype))
            operands = [pointer, mask & active, other]
        elif op.opcode in ("store", "atomic"):
            operands = [*operands[:2], operands[2] & active if operands[2:] else active]
        elif not (OPS[op.opcode].elementwise and op.attributes.get("pure", True)):
            hint = "it may compute on scalars, branch, loop, assert, load, store and update memory"
            raise CompilationError(f"`{op.opcode}` cannot be part of a function that is mapped", op.location, hint)
        return emit_all(op.opcode, *operands, **op.attributes)

    def _counted_loop(self, op: Op, operands: Tiles, active: tensor) -> Tiles:
        start, stop, step, *carried = operands

        def goes_on(values: Tiles, running: tensor) -> tensor:
            return ((step > 0) & (values[0] < stop)) | ((step < 0) & (values[0] > stop))

        def iterate(values: Tiles, running: tensor) -> Tiles:
            following = values[0] + step
            wrapped = (following > values[0]) != (step > 0)
            return [where(wrapped, stop, following), *self.run(op.regions[0], values, running)]

        return _loop([start, *carried], active, goes_on, iterate)[1:]


def _loop(
    initial: Tiles, active: tensor, test: Callable[[Tiles, tensor], tensor], body: Callable[[Tiles, tensor], Tiles]
) -> Tiles:
    """An element that has left the loop keeps its values."""
    kernel = builder()
    state = [active & test(initial, active), *initial]
    types = [tile.handle.type for tile in state]
    with kernel.region(types) as any_running:
        emit_all("yield", reductions.max(tensor(any_running.arguments[0])) > 0)
    with kernel.region(types) as iteration:
        running, *values = map(tensor, iteration.arguments)
        values = [where(running, new, old) for new, old in zip(body(values, running), values, strict=True)]
        emit_all("yield", running & test(values, running), *values)
    return emit_all("while", *state, regions=[any_running, iteration])[1:]


def _deal(tile: tensor, pack: int) -> Tiles:
    """Tile `i` of the result has element `i` of each run of `pack` elements."""
    if pack == 1:
        return [tile]
    even, odd = (_deal(half, pack // 2) for half in split(reshape(tile, tile.numel // 2, 2)))
    return [piece for pair in zip(even, odd, strict=True) for piece in pair]


def _collect(pieces: Tiles) -> tensor:
    return pieces[0] if len(pieces) == 1 else interleave(_collect(pieces[::2]), _collect(pieces[1::2]))


def map_elementwise(scalar_fn: Static, *args: Operand, pack: Static = 1) -> Any:
    """Call a function of scalars, which may branch and loop, on each element of the tiles.

    With `pack`, it takes that many elements of each tile in turn, and returns as many for each result.
    """
    if not args:
        raise CompilationError("there is nothing to map over", hint="pass at least one tile after the function")
    tiles, pack, kernel = broadcast_all(*map(to_tensor, args)), static_int("pack", pack), builder()
    if pack < 1 or pack.bit_count() > 1 or tiles[0].numel % pack:
        raise ArgumentError("pack", f"pack cannot be {pack}", f"use a power of two that divides {tiles[0].numel}")
    pieces, call_site = [piece for tile in tiles for piece in _deal(tile, pack)], kernel.location
    with kernel.region([TileType(piece.dtype) for piece in pieces]) as function:
        returned = kernel.call(scalar_fn, [tensor(argument) for argument in function.arguments], {})
        scalars = [to_tensor(value) for value in (returned if isinstance(returned, tuple) else [returned])]
        emit_all("yield", *scalars)
    groups = [slice(first, first + pack) for first in range(0, len(scalars), pack)]
    if len(scalars) % pack or any(len({scalar.dtype for scalar in scalars[group]}) > 1 for group in groups):
        message = f"the function returns ({', '.join(map(str, scalars))})"
        raise ArgumentError("scalar_fn", message, f"return {pack} scalars of one type for each result")
    results = _Lanes(pieces[0].shape).run(function, pieces, full(pieces[0].shape, True, int1))
    kernel.location = call_site
    mapped = tuple(reshape(_collect(results[group]), tiles[0].shape) for group in groups)
    return mapped if isinstance(returned, tuple) else mapped[0]
