"""Lets independent reductions share their barrier, by making them one op.

a = sum(x * y, 1);  mean = a / n;  b = sum(x, 1)    ->    a, b = reduce(x * y, x);  mean = a / n
"""

from __future__ import annotations

from torch_tiles.codegen.nvptx.emit.reduce import identities_of
from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS
from torch_tiles.codegen.nvptx.passes.assign_layouts import LaidOut
from torch_tiles.ir import OPS, Block, Effect, Op, effect_of

_MOST_OPERANDS = 4
_REACH = 64  # ops that a reduction may wait for another, which keeps the search linear


def merge_reductions(code: LaidOut, block: Block) -> None:
    for op in block.ops:
        for region in op.regions:
            merge_reductions(code, region)
    place = 0
    while place < len(block.ops):
        if not (_can_share(code, block.ops[place]) and _join_next(code, block.ops, place)):
            place += 1


def _can_share(code: LaidOut, op: Op) -> bool:
    if op.opcode != "reduce" or identities_of(op.regions[0]) is None:
        return False
    positions = code.layouts[op.operands[0]].positions(op.attributes["axis"])
    return len(op.operands) < _MOST_OPERANDS and any(position >= LANE_DIGITS for position in positions)


def _join_next(code: LaidOut, ops: list[Op], place: int) -> bool:
    """Only arithmetic may lie between the two: it is computed on demand, so waiting holds no more registers."""
    first = ops[place]
    late, independent, dependent = set(first.results), list[Op](), list[Op]()
    for end, op in enumerate(ops[place + 1 : place + _REACH], place + 1):
        if _can_share(code, op) and late.isdisjoint(op.operands) and _is_alike(code, first, op):
            op.operands, op.regions = [*first.operands, *op.operands], [_side_by_side(*first.regions, *op.regions)]
            op.results = [*first.results, *op.results]
            for result in first.results:
                result.producer = op
            ops[place : end + 1] = [*independent, op, *dependent]
            return True
        if op.opcode not in OPS or op.regions or op.opcode in ("yield", "dot") or effect_of(op) != Effect.NONE:
            break
        if late.isdisjoint(op.operands):
            independent.append(op)
        else:
            dependent.append(op)
            late.update(op.results)
    return False


def _side_by_side(first: Block, second: Block) -> Block:
    a, b = len(first.yielded), len(second.yielded)
    arguments = [*first.arguments[:a], *second.arguments[:b], *first.arguments[a:], *second.arguments[b:]]
    return Block(arguments, [*first.ops[:-1], *second.ops[:-1], Op("yield", [*first.yielded, *second.yielded])])


def _is_alike(code: LaidOut, first: Op, second: Op) -> bool:
    same_layout = code.layouts[first.operands[0]] == code.layouts[second.operands[0]]
    return same_layout and first.attributes["axis"] == second.attributes["axis"]
