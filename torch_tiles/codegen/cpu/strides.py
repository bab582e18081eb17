"""How a value changes from lane to lane of one vector, if need be under conditions that are tested at run time.

With `i = pid * 4096 + arange(4096)` and 16 lanes:

    i                step 1     the index facts prove it
    i % 768          step 1     likewise, as 16 divides 768
    i % 1001         step 1     if 0 <= i and i % 1001 + 15 < 1001 in the first lane
    i // 1001        step 0     under the same guards
    i < n            step 0     if the first and the last lane agree
    table[i] * 2     unknown

Steps shape accesses only. Values are never computed from them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from llvmlite import ir as ll

from torch_tiles.codegen.analysis.facts import may_wrap
from torch_tiles.codegen.cpu.points import Point, axes_of, viewed
from torch_tiles.codegen.llvm import constant
from torch_tiles.ir import OPS, Op, Value, constant_of

if TYPE_CHECKING:
    from torch_tiles.codegen.cpu.tiles import Tiles

# Keeps the distance between a vector's ends far from overflow.
_LARGEST_STEP = 1 << 24


@dataclass(frozen=True, slots=True)
class Stride:
    step: int
    guards: tuple[ll.Value, ...] = ()


def stride_of(tiles: Tiles, value: Value, point: Point) -> Stride | None:
    if point.dim is None or point.lanes is None:
        return Stride(0)
    runs = tiles.facts[value].runs[axes_of(value)[point.dim]]
    if runs.length >= point.lanes and abs(runs.step) <= _LARGEST_STEP:
        return Stride(runs.step)
    if value in tiles.held:
        return None
    return tiles.loops.once((Stride, value, point), point.depth, lambda: _derive(tiles, value, point))


def _derive(tiles: Tiles, value: Value, point: Point) -> Stride | None:
    if view := viewed(value, point):
        return stride_of(tiles, *view)
    op = value.producer
    if op is None or not (OPS[op.opcode].elementwise or op.opcode == "load"):
        return None
    steps: list[int] = []
    guards: list[ll.Value] = []
    for operand in op.operands:
        if (stride := stride_of(tiles, operand, point)) is None:
            return None
        steps.append(stride.step)
        guards += stride.guards
    own = _rule(tiles, op, steps, point) if any(steps) else Stride(0)
    if own is None or abs(own.step) > _LARGEST_STEP or (own.step and may_wrap(op, tiles.facts[op.operands[0]])):
        return None
    return Stride(own.step, tuple(dict.fromkeys([*guards, *own.guards])))


def _rule(tiles: Tiles, op: Op, steps: list[int], point: Point) -> Stride | None:
    """For an op with an operand that does change, and so is an integer or a pointer."""
    match op.opcode, steps:
        case (("add" | "offset"), [a, b]):
            return Stride(a + b)
        case "sub", [a, b]:
            return Stride(a - b)
        case "neg", [a]:
            return Stride(-a)
        case "mul", [a, b] if isinstance(factor := constant_of(op.operands[1 if a else 0]), int):
            return Stride((a or b) * factor)
        case "cast", [a] if op.result.dtype.is_int():
            return Stride(a)
        case "select", [0, a, b] if a == b:
            return Stride(a)
        case (("div" | "rem"), [a, 0]) if a > 0:
            return _within_one_quotient(tiles, op, a, point)
        case (("lt" | "le" | "gt" | "ge"), _):
            return _same_at_both_ends(tiles, op, steps, point)
    return None


def _within_one_quotient(tiles: Tiles, op: Op, step: int, point: Point) -> Stride | None:
    assert point.lanes
    span, known = step * (point.lanes - 1), constant_of(op.operands[1])
    if known is not None and known <= span:
        return None
    dividend, divisor = (tiles.at(operand, point.first) for operand in op.operands)

    def guard() -> ll.Value:
        builder, zero = tiles.builder, constant(dividend.type, 0)
        own = tiles.at(op.result, point.first)
        remainder = own if op.opcode == "rem" else builder.sub(dividend, builder.mul(own, divisor))
        room = builder.icmp_signed(">", builder.sub(divisor, remainder), constant(dividend.type, span))
        signs = builder.and_(builder.icmp_signed(">=", dividend, zero), builder.icmp_signed(">", divisor, zero))
        return builder.and_(room, signs)

    shared = tiles.loops.once((*op.operands, point), point.depth, guard)
    return Stride(step if op.opcode == "rem" else 0, (shared,))


def _same_at_both_ends(tiles: Tiles, op: Op, steps: list[int], point: Point) -> Stride:
    assert point.lanes
    builder, guards, lasts = tiles.builder, [], []
    for operand, step in zip(op.operands, steps, strict=True):
        first = tiles.at(operand, point.first)
        lasts.append(builder.add(first, constant(first.type, step * (point.lanes - 1))))
        if step:  # no lane in between wraps around
            guards.append(tiles.arithmetic.integer_op("lt" if step > 0 else "gt", [first, lasts[-1]], operand.dtype))
    agree = builder.icmp_unsigned("==", tiles.at(op.result, point.first), tiles.arithmetic.lower(op, lasts))
    return Stride(0, (*guards, agree))
