"""Makes type-checked ops, and checks that a whole function is well formed, so that no back end has to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_tiles.errors import CompilationError, Location
from torch_tiles.ir.nodes import Block, Function, Op, Options, Parameter, Value
from torch_tiles.ir.ops import OPS
from torch_tiles.ir.types import MAX_TILE_ELEMENTS, DType, Shape, TileType


def make_op(
    opcode: str,
    operands: Sequence[Value],
    location: Location | None = None,
    regions: Sequence[Block] = (),
    **attributes: Any,
) -> Op:
    """An op with its results, in no block yet."""
    op = Op(opcode, list(operands), attributes, list(regions), location)
    op.results = [Value(result_type, op) for result_type in OPS[opcode].rule(op)]
    for result in op.results:
        if not 0 < result.type.numel <= MAX_TILE_ELEMENTS or any(size < 1 for size in result.shape):
            message = f"a tile of shape {list(result.shape)} is outside the limit of 1 to {MAX_TILE_ELEMENTS} elements"
            raise CompilationError(message, location, "loop over smaller blocks")
    return op


class Builder:
    def __init__(self, name: str, parameters: Sequence[Parameter], options: Options | None = None) -> None:
        self.block = Block([Value(TileType(parameter.type)) for parameter in parameters])
        self.function = Function(name, list(parameters), self.block, options or Options())
        self.location: Location | None = None

    def op(self, opcode: str, *operands: Value, regions: Sequence[Block] = (), **attributes: Any) -> Op:
        op = make_op(opcode, operands, self.location, regions, **attributes)
        self.block.ops.append(op)
        return op

    def value(self, opcode: str, *operands: Value, **attributes: Any) -> Value:
        """Append an op that has one result."""
        return self.op(opcode, *operands, **attributes).result

    def constant(self, number: int | float, dtype: DType, shape: Shape = ()) -> Value:
        exact = float(number) if dtype.is_floating() else dtype.wrap(int(number))
        scalar = self.value("constant", value=exact, dtype=dtype)
        return self.value("broadcast", scalar, shape=shape) if shape else scalar

    @contextmanager
    def region(self, argument_types: Sequence[TileType] = ()) -> Iterator[Block]:
        """Build into a fresh block, which the caller ends with a `yield` and hands to an op."""
        with self.inside(Block([Value(argument_type) for argument_type in argument_types])) as block:
            yield block

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer


def verify(function: Function) -> None:
    _verify_block(function.body, set(), is_region=False)


def _verify_block(block: Block, visible: set[Value], is_region: bool) -> None:
    defined = list(block.arguments)
    visible.update(defined)
    yields = [op for op in block.ops if op.opcode == "yield"]
    if yields != (block.ops[-1:] if is_region else []) or (is_region and not yields):
        raise CompilationError("invalid IR: a yield must end each region and stand nowhere else")
    for op in block.ops:
        if not visible.issuperset(op.operands):
            raise CompilationError(f"invalid IR: {op.opcode} uses a value that is not in scope", op.location)
        for region in op.regions:
            _verify_block(region, visible, is_region=True)
        if OPS[op.opcode].rule(op) != [result.type for result in op.results]:
            raise CompilationError(f"invalid IR: the results of {op.opcode} break its type rule", op.location)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)
