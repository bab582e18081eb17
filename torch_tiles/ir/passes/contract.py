"""Turns `a * b + c` into an fma, unless the product has another use that would then see a different value."""

from __future__ import annotations

from collections import Counter

from torch_tiles.ir.builder import make_op
from torch_tiles.ir.nodes import Block, Function, Op, Value


def contract_products(function: Function) -> None:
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
