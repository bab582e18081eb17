"""Checks that a function is well formed, so that no back end has to."""

from __future__ import annotations

from torch_tiles.errors import CompilationError
from torch_tiles.ir.nodes import Block, Function, Value
from torch_tiles.ir.ops import OPS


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
