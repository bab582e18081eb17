"""What the passes before the choice of layouts share: copying ops, and making new scalar ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

from torch_tiles.codegen.analysis.facts import Fact, Facts, Runs
from torch_tiles.codegen.nvptx.layouts.shared import Factor, SharedBuffer
from torch_tiles.errors import Location
from torch_tiles.ir import OPS, Block, DType, Op, Value, make_op
from torch_tiles.ir.ops import VIEWS


def copy_op(op: Op, copies: dict[Value, Value]) -> Op:
    """A copy that reads the copies of its operands, where they have any. Its results join `copies`."""
    operands = [copies.get(operand, operand) for operand in op.operands]
    regions = [copy_block(region, copies) for region in op.regions]
    copy = Op(op.opcode, operands, dict(op.attributes), regions, op.location)
    copy.results = [Value(result.type, copy) for result in op.results]
    copies.update(zip(op.results, copy.results, strict=True))
    return copy


def copy_block(block: Block, copies: dict[Value, Value]) -> Block:
    arguments = [Value(argument.type) for argument in block.arguments]
    copies.update(zip(block.arguments, arguments, strict=True))
    return Block(arguments, [copy_op(op, copies) for op in block.ops])


def within(op: Op) -> Iterator[Op]:
    """The op, and those of its regions."""
    return Block([], [op]).walk()


def blocks_of(block: Block) -> Iterator[Block]:
    yield block
    for op in list(block.walk()):
        yield from op.regions


def replace_uses(ops: Sequence[Op], replacements: dict[Value, Value]) -> None:
    for op in Block([], list(ops)).walk():
        op.operands = [replacements.get(operand, operand) for operand in op.operands]


def is_arithmetic(op: Op) -> bool:
    """Whether each thread computes the op by itself, from registers, and so at any place after its operands."""
    is_pure = op.attributes.get("pure", True) and not OPS[op.opcode].effect
    return is_pure and (OPS[op.opcode].elementwise or op.opcode in VIEWS or not op.operands)


def read_together(ops: Sequence[Op], at: int) -> list[Op]:
    """An op, and if it reads a buffer, the reads that follow at once. They need one barrier."""
    run = takewhile(lambda op: op.opcode in ("read_shared", "release") or is_arithmetic(op), islice(ops, at, None))
    return [op for op in run if op.opcode == "read_shared"] if ops[at].opcode == "read_shared" else [ops[at]]


def buffers_of(op: Op) -> set[SharedBuffer]:
    """Those that the op or its regions touch."""
    named = [value for inner in within(op) for value in inner.attributes.values()]
    buffers = {each for each in named if isinstance(each, SharedBuffer)}
    return buffers | {each.buffer for each in named if isinstance(each, Factor)}


class Writer:
    """Collects new ops, of whose results nothing is known."""

    def __init__(self, facts: Facts, location: Location | None) -> None:
        self.facts, self.location = facts, location
        self.ops: list[Op] = []

    def op(self, opcode: str, *operands: Value, **attributes: Any) -> Op:
        self.ops.append(op := make_op(opcode, operands, self.location, **attributes))
        self.facts.update({result: Fact((Runs(),) * len(result.shape)) for result in op.results})
        return op

    def insert(self, block: Block, at: int) -> None:
        block.ops[at:at] = self.ops

    def value(self, opcode: str, *operands: Value, **attributes: Any) -> Value:
        return self.op(opcode, *operands, **attributes).result

    def constant(self, number: int, dtype: DType) -> Value:
        return self.value("constant", value=float(number) if dtype.is_floating() else dtype.wrap(number), dtype=dtype)
