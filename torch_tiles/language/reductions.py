"""Reductions and scans."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch_tiles.ir import Block, DType, Effect, Op, TileType, Value, effect_of
from torch_tiles.ir.types import bfloat16, float32, int32, uint32
from torch_tiles.language.arithmetic import maximum, minimum, where
from torch_tiles.language.constants import static_axis
from torch_tiles.language.context import ArgumentError, builder
from torch_tiles.language.conversion import arithmetic_type, broadcast_all, check_dtype, convert, stretch, to_tensor
from torch_tiles.language.shapes import coordinates, expand_dims, ravel, zeros
from torch_tiles.language.tile import Operand, Static, emit_all, method, tensor

Tiles = tuple[tensor, ...]


def _yield_failure(block: Block, failed_before: Tiles, asserts: list[Op]) -> None:
    """Move the block's asserts to the list, and have it also yield the number of one that fails."""
    (*ops, end), block.ops = block.ops, []
    with builder().inside(block):
        failed = maximum(*failed_before) if failed_before else zeros((), int32)
        for op in ops:
            if op.opcode == "assert":
                asserts.append(op)
                failed = where(tensor(op.operands[0]), failed, len(asserts))
                continue
            block.ops.append(op)
            if op.opcode == "if":
                for side in op.regions:
                    _yield_failure(side, (), asserts)
                op.results.append(Value(TileType(int32), op))
                failed = maximum(failed, tensor(op.results[-1]))
        emit_all("yield", *map(tensor, end.operands), failed)


def _checked_fold(opcode: str, tiles: Tiles, combiner: Block, **attributes: Any) -> Tiles:
    """Every target also runs a combiner on padding, so an assert in it cannot stop the kernel there.

    One more operand carries the number of an assert that failed, or zero, and is checked afterwards.
    """
    kernel, count = builder(), len(tiles)
    left, right = Value(TileType(int32)), Value(TileType(int32))
    combiner.arguments = [*combiner.arguments[:count], left, *combiner.arguments[count:], right]
    asserts: list[Op] = []
    _yield_failure(combiner, (tensor(left), tensor(right)), asserts)
    *results, failed = emit_all(opcode, *tiles, zeros(tiles[0].shape, int32), regions=[combiner], **attributes)
    call_site = kernel.location
    for number, op in enumerate(asserts, 1):
        kernel.location = op.location
        emit_all("assert", failed != number, **op.attributes)
    kernel.location = call_site
    return tuple(results)


def _fold(opcode: str, tiles: Tiles, combine_fn: Static, **attributes: Any) -> Tiles:
    kernel = builder()
    scalars = [TileType(tile.dtype) for tile in tiles]
    with kernel.region(scalars * 2) as combiner:
        returned = kernel.call(combine_fn, [tensor(argument) for argument in combiner.arguments], {})
        results = list(returned) if isinstance(returned, tuple) else [returned]
        for position, (result, tile) in enumerate(zip(results, tiles, strict=False)):
            if isinstance(result, int | float):
                results[position] = convert(result, tile.dtype)
        if [result.handle.type if isinstance(result, tensor) else None for result in results] != scalars:
            found, needed = (", ".join(map(str, values)) for values in (results, scalars))
            message = f"the combiner returns ({found}), but its inputs are ({needed})"
            raise ArgumentError("combine_fn", message, "return one scalar for each input, cast to that input's type")
        if any(effect_of(op) & (Effect.READ | Effect.WRITE) for op in combiner.ops):
            raise ArgumentError("combine_fn", "a combiner cannot access memory", "pass what it needs as another input")
        emit_all("yield", *results)
    if any(op.opcode == "assert" for op in combiner.walk()):
        return _checked_fold(opcode, tiles, combiner, **attributes)
    return emit_all(opcode, *tiles, regions=[combiner], **attributes)


def _inputs(input: Operand) -> Tiles:
    if isinstance(input, tuple) and not input:
        raise ArgumentError("input", "there is nothing to combine", "pass at least one tile")
    return tuple(broadcast_all(*map(to_tensor, input if isinstance(input, tuple) else (input,))))


@method
def reduce(input: Operand, axis: Static, combine_fn: Static, keep_dims: Static = False) -> Any:
    """Combine a tile, or a tuple of tiles, along one axis or (with None) all of them.

    `combine_fn(*left, *right)` must be associative and commutative.
    """
    tiles = _inputs(input)
    rank = len(tiles[0].shape)
    axes = tuple(range(rank)) if axis is None else (static_axis("axis", axis, rank),)
    for dim in axes:
        # Outer dimensions go first: they mostly lie within a thread, which leaves less to exchange.
        tiles = _fold("reduce", tiles, combine_fn, axis=0 if axis is None else dim)
    if keep_dims:
        tiles = tuple(expand_dims(tile, axes) for tile in tiles)
    return tiles if isinstance(input, tuple) else tiles[0]


@method
def associative_scan(input: Operand, axis: Static, combine_fn: Static, reverse: Static = False) -> Any:
    """The inclusive running combination along one axis. `combine_fn(*earlier, *later)` must be associative."""
    tiles = _inputs(input)
    axis = static_axis("axis", axis, len(tiles[0].shape))
    tiles = _fold("scan", tiles, combine_fn, axis=axis, reverse=bool(reverse))
    return tiles if isinstance(input, tuple) else tiles[0]


def _widen_float(tile: tensor) -> tensor:
    return convert(tile, float32) if tile.dtype.is_floating() and tile.dtype.bits < 32 else tile


def _summand(input: Operand, dtype: Static) -> tensor:
    if dtype is not None:
        check_dtype("dtype", dtype)
        return convert(input, dtype)
    own: DType = arithmetic_type(input)
    if own.is_int() and own.bits < 32:
        own = int32 if own.is_int_signed() else uint32
    return convert(input, own)


@method
def sum(input: Operand, axis: Static = None, keep_dims: Static = False, dtype: Static = None) -> tensor:
    """Narrow integers sum in 32 bits. 16-bit floats add up in fp32 and round once, to their own type."""
    input = _summand(input, dtype)
    return convert(reduce(_widen_float(input), axis, operator.add, keep_dims), input.dtype)


def _running(input: tensor, axis: Static, combine: Static, reverse: Static, dtype: Static) -> tensor:
    result = associative_scan(_widen_float(input), axis, combine, reverse)
    return result if input.dtype == bfloat16 and dtype is None else convert(result, input.dtype)


@method
def cumsum(input: Operand, axis: Static = 0, reverse: Static = False, dtype: Static = None) -> tensor:
    """The running sum. Types are as for `sum`, except that bf16 gives fp32."""
    return _running(_summand(input, dtype), axis, operator.add, reverse, dtype)


@method
def cumprod(input: Operand, axis: Static = 0, reverse: Static = False) -> tensor:
    """The running product, in the input's type except that bf16 gives fp32."""
    return _running(convert(input, arithmetic_type(input)), axis, operator.mul, reverse, None)


def _integers(name: str, input: Operand) -> tensor:
    if not (input := to_tensor(input)).dtype.is_int():
        hint = "take a float's bits with .to(tl.int32, bitcast=True)"
        raise ArgumentError("input", f"{name} needs integers, not {input.dtype}", hint)
    return input


@method
def xor_sum(input: Operand, axis: Static = None, keep_dims: Static = False) -> tensor:
    return reduce(_integers("xor_sum", input), axis, operator.xor, keep_dims)


@method
def reduce_or(input: Operand, axis: Static = None, keep_dims: Static = False) -> tensor:
    return reduce(_integers("reduce_or", input), axis, operator.or_, keep_dims)


def _best_with_index(input: Operand, axis: Static, beats: Callable[[Any, Any], tensor], keep_dims: Static) -> Tiles:
    def combine(a: tensor, a_index: tensor, b: tensor, b_index: tensor) -> Tiles:
        earlier = a_index < b_index
        wins = beats(a, b) | ((a == b) & earlier)
        if a.dtype.is_floating():
            wins |= (b != b) & ((a == a) | earlier)
        return where(wins, a, b), where(wins, a_index, b_index)

    input = convert(input, arithmetic_type(input))
    values = _widen_float(ravel(input) if axis is None else input)
    dim = static_axis("axis", 0 if axis is None else axis, len(values.shape))
    indices = stretch(coordinates(values.shape[dim], dim, len(values.shape)), values.shape)
    best, index = reduce((values, indices), dim, combine)
    results = (best if input.dtype == bfloat16 else convert(best, input.dtype), index)
    kept = tuple(range(len(input.shape))) if axis is None else dim
    return tuple(expand_dims(result, kept) for result in results) if keep_dims else results


def _best(input: Operand, axis: Static, combine: Static, keep_dims: Static) -> tensor:
    dtype = arithmetic_type(input)
    if dtype.bits < 32:
        dtype = float32 if dtype.is_floating() else int32
    return reduce(convert(input, dtype), axis, combine, keep_dims)


@method
def max(
    input: Operand,
    axis: Static = None,
    return_indices: Static = False,
    return_indices_tie_break_left: Static = True,
    keep_dims: Static = False,
) -> Any:
    """The largest value, ignoring NaN, in at least 32 bits; or that and the index of its first occurrence."""
    if return_indices:
        return _best_with_index(input, axis, operator.gt, keep_dims)
    return _best(input, axis, maximum, keep_dims)


@method
def min(
    input: Operand,
    axis: Static = None,
    return_indices: Static = False,
    return_indices_tie_break_left: Static = True,
    keep_dims: Static = False,
) -> Any:
    """The smallest value, ignoring NaN, in at least 32 bits; or that and the index of its first occurrence."""
    if return_indices:
        return _best_with_index(input, axis, operator.lt, keep_dims)
    return _best(input, axis, minimum, keep_dims)


@method
def argmax(input: Operand, axis: Static, tie_break_left: Static = True, keep_dims: Static = False) -> tensor:
    """The int32 index of the first largest value."""
    return _best_with_index(input, axis, operator.gt, keep_dims)[1]


@method
def argmin(input: Operand, axis: Static, tie_break_left: Static = True, keep_dims: Static = False) -> tensor:
    """The int32 index of the first smallest value."""
    return _best_with_index(input, axis, operator.lt, keep_dims)[1]
