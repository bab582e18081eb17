"""Lets independent reductions share their barrier, by making them one op.

a = sum(x * y, 1);  mean = a / n;  b = sum(x, 1)    ->    a, b = reduce(x * y, x);  mean = a / n
"""

from __future__ import annotations

import math

from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of
from torch_tiles.ir import Block, Effect, Op, effect_of

_MOST_OPERANDS = 4  # each holds its partial results in registers until the last is ready
_REACH = 64  # ops that a reduction may wait for another, which keeps the search linear


def merge_reductions(kernel: KernelIR) -> None:
    for block in blocks_of(kernel.body):
        place = 0
        while place < len(block.ops):
            if not (_can_share(kernel, block.ops[place]) and _join_next(kernel, block.ops, place)):
                place += 1


def flatten_reductions(kernel: KernelIR) -> None:
    """`sum(sum(x, 0), 0)` becomes one sum of all elements, so that a thread shuffles one value, not a row."""
    uses = kernel.body.use_counts()
    for block in blocks_of(kernel.body):
        for last in [op for op in block.ops if op.opcode == "reduce" and len(op.results) == 1 and not op.result.shape]:
            chain = [last]
            while (op := chain[-1].operands[0].producer) in block.ops and uses[chain[-1].operands[0]] == 1:
                if op is None or not _has_the_same_combiner(op, last):
                    break
                chain.append(op)
            (tile,) = chain[-1].operands
            if len(chain) > 1 and (layout := kernel.layouts[tile].reshaped((tile.type.numel,))):
                flat = Writer(kernel.facts, last.location)
                last.operands = [flat.value("reshape", tile, shape=layout.shape)]
                kernel.layouts[last.operands[0]] = layout
                flat.insert(block, block.ops.index(last))
                block.ops = [op for op in block.ops if op not in chain[1:]]


def _has_the_same_combiner(op: Op, other: Op) -> bool:
    if op.opcode != "reduce" or len(op.results) != 1 or not all(identities_of(each.regions[0]) for each in (op, other)):
        return False
    a, b = (each.regions[0].yielded[0].producer for each in (op, other))
    return a is not None and b is not None and (a.opcode, a.attributes) == (b.opcode, b.attributes)


def identities_of(combiner: Block) -> list[int | float] | None:
    """One for each operand, if each has one plain op, which gives the same bits whichever side comes first."""
    count, found = len(combiner.yielded), []
    for place, value in enumerate(combiner.yielded):
        op = value.producer
        if op is None or set(op.operands) != set(combiner.arguments[place::count]) or (number := _identity(op)) is None:
            return None
        found.append(number)
    return found


def _identity(op: Op) -> int | float | None:
    dtype = op.result.dtype
    if dtype.is_floating():
        strict = op.attributes.get("propagate_nan")
        extremes = {"min": math.inf, "max": -math.inf} if strict else {"min": math.nan, "max": math.nan}
        return {"add": -0.0, "mul": 1.0, **extremes}.get(op.opcode)
    extremes = {"min": dtype.get_int_max_value(), "max": dtype.get_int_min_value()}
    return {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": dtype.wrap(-1), **extremes}.get(op.opcode)


def _can_share(kernel: KernelIR, op: Op) -> bool:
    if op.opcode != "reduce" or identities_of(op.regions[0]) is None:
        return False
    positions = kernel.layouts[op.operands[0]].positions(op.attributes["axis"])
    return len(op.operands) < _MOST_OPERANDS and any(position >= LANE_DIGITS for position in positions)


def _join_next(kernel: KernelIR, ops: list[Op], place: int) -> bool:
    """Only arithmetic may lie between the two: it is computed on demand, so waiting holds no more registers."""
    first = ops[place]
    late, independent, dependent = set(first.results), list[Op](), list[Op]()
    for end, op in enumerate(ops[place + 1 : place + _REACH], place + 1):
        if _can_share(kernel, op) and late.isdisjoint(op.operands) and _is_alike(kernel, first, op):
            op.operands, op.regions = [*first.operands, *op.operands], [_side_by_side(*first.regions, *op.regions)]
            op.results = [*first.results, *op.results]
            for result in first.results:
                result.producer = op
            ops[place : end + 1] = [*independent, op, *dependent]
            return True
        if op.regions or op.opcode in ("convert", "relabel", "dot") or effect_of(op) != Effect.NONE:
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


def _is_alike(kernel: KernelIR, first: Op, second: Op) -> bool:
    pairs = ((first.operands[0], second.operands[0]), (first.results[0], second.results[0]))
    same_layouts = all(kernel.layouts[a] == kernel.layouts[b] for a, b in pairs)
    return same_layouts and first.attributes["axis"] == second.attributes["axis"]
