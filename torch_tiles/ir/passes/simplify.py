"""Drops ops that change nothing, and computes each pure value once."""

from __future__ import annotations

from collections.abc import Hashable

from torch_tiles.ir.nodes import Block, Function, Op, Value, constant_of
from torch_tiles.ir.ops import Effect, effect_of

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "offset": 0, "mul": 1, "div": 1}
_COMMUTATIVE = {"add", "or", "xor", "mul"}


def simplify(function: Function) -> None:
    _simplify_block(function.body, {}, {})


def _simplify_block(block: Block, known: dict[Hashable, Op], replaced: dict[Value, Value]) -> None:
    kept = []
    for op in block.ops:
        op.operands = [replaced.get(operand, operand) for operand in op.operands]
        _drop_full_mask(op)
        _fold_integer_cast(op)
        for region in op.regions:
            # A combiner runs on single elements, apart from the code around it, so it shares nothing with that.
            _simplify_block(region, {} if op.opcode in ("reduce", "scan") else dict(known), replaced)
        if (same := _unchanged_operand(op)) is not None:
            replaced[op.result] = same
            continue
        if not op.regions and effect_of(op) == Effect.NONE:
            # The repr tells 0.0 from -0.0, and makes NaN equal to itself.
            first = known.setdefault((op.opcode, *op.operands, repr(op.attributes)), op)
            if first is not op:
                replaced.update(zip(op.results, first.results, strict=True))
                continue
        kept.append(op)
    block.ops = kept


def _drop_full_mask(op: Op) -> None:
    position = {"load": 1, "store": 2, "atomic": 2}.get(op.opcode)
    if position is not None and len(op.operands) == 3 and constant_of(op.operands[position]) == 1:
        del op.operands[position:]


def _fold_integer_cast(op: Op) -> None:
    """A stride of one stays known when it is widened."""
    if op.opcode == "cast" and not op.result.shape and isinstance(number := constant_of(op.operands[0]), int):
        dtype = op.result.dtype
        if dtype.is_int() and not dtype.is_bool():
            op.opcode, op.operands, op.attributes = "constant", [], {"value": dtype.wrap(number), "dtype": dtype}


def _unchanged_operand(op: Op) -> Value | None:
    if op.opcode in ("cast", "bitcast", "broadcast", "reshape") and op.operands[0].type == op.result.type:
        return op.operands[0]
    if op.opcode == "select" and (condition := constant_of(op.operands[0])) is not None:
        return op.operands[1 if condition else 2]
    if op.opcode in _RIGHT_IDENTITY and op.operands[1].dtype.is_int():
        left, right = op.operands
        if constant_of(right) == _RIGHT_IDENTITY[op.opcode]:
            return left
        if op.opcode in _COMMUTATIVE and constant_of(left) == _RIGHT_IDENTITY[op.opcode]:
            return right
    return None
