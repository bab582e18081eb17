"""The passes that every target runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from torch_tiles.ir.builder import make_op, verify
from torch_tiles.ir.nodes import Block, Function, Op, Value, constant_of, iterations_of
from torch_tiles.ir.ops import FOLDS, MASK_POSITION, Effect, effect_of
from torch_tiles.ir.printer import print_function
from torch_tiles.stages import Stages

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "offset": 0, "mul": 1, "div": 1}
_COMMUTATIVE = {"add", "or", "xor", "mul"}


def optimize(function: Function) -> None:
    stages = Stages(function.name)
    stages.show("tile_ir", lambda: print_function(function))
    fusion = (contract_products, remove_dead_code) if function.options.enable_fp_fusion else ()
    stages.run((simplify, remove_dead_code, *fusion), function, print_function, verify)
    verify(function)


def simplify(function: Function) -> None:
    """Drops ops that change nothing, and computes each pure value once."""
    _simplify_block(function.body, {}, {})


def _simplify_block(block: Block, known: dict[Hashable, Op], replaced: dict[Value, Value]) -> None:
    kept, waiting = [], block.ops[::-1]
    while waiting:
        op = waiting.pop()
        op.operands = [replaced.get(operand, operand) for operand in op.operands]
        if op.opcode == "for" and iterations_of(op) == 1:  # as when one block covers a whole dimension
            (body,), (start, _, _, *initial) = op.regions, op.operands
            replaced.update(zip(body.arguments, (start, *initial), strict=True))
            waiting += [Op("forward", body.yielded, results=op.results), *reversed(body.ops[:-1])]
            continue
        if op.opcode == "forward":  # the end of such a loop's body
            replaced.update(zip(op.results, op.operands, strict=True))
            continue
        _drop_full_mask(op)
        _fold_integer_cast(op)
        if op.opcode == "reduce" and len(op.operands) == 1 and op.operands[0].shape[op.attributes["axis"]] == 1:
            op.opcode, op.attributes, op.regions = "reshape", {"shape": op.result.shape}, []
        for region in op.regions:
            # A combiner runs on single elements, apart from the code around it, so it shares nothing with that.
            _simplify_block(region, {} if op.opcode in FOLDS else dict(known), replaced)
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
    position = MASK_POSITION.get(op.opcode)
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


def remove_dead_code(function: Function) -> None:
    _sweep(function.body, set())


def _sweep(block: Block, used: set[Value]) -> None:
    kept = []
    for op in reversed(block.ops):
        # A while loop may be waiting for another program, which shows in no result.
        if op.opcode == "while" or effect_of(op) & ~Effect.READ or not used.isdisjoint(op.results):
            for region in op.regions:
                _sweep(region, used)
            used.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]


def contract_products(function: Function) -> None:
    """Turns `a * b + c` into an fma, unless the product has another use that would then see a different value."""
    _contract_block(function.body, function.body.use_counts())


def _contract_block(block: Block, uses: Counter[Value]) -> None:
    rewritten: list[Op] = []

    def negated(value: Value, user: Op) -> Value:
        rewritten.append(make_op("neg", [value], user.location))
        return rewritten[-1].result

    for op in block.ops:
        for region in op.regions:
            _contract_block(region, uses)
        if op.opcode in ("add", "sub") and op.result.dtype.is_floating():
            for side, product in enumerate(op.operands):
                if product.producer is None or product.producer.opcode != "mul" or uses[product] > 1:
                    continue
                (a, b), addend = product.producer.operands, op.operands[1 - side]
                if op.opcode == "sub":
                    a, addend = (negated(a, op), addend) if side else (a, negated(addend, op))
                op.opcode, op.operands = "fma", [a, b, addend]
                break
        rewritten.append(op)
    block.ops = rewritten
