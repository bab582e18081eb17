"""Removes ops whose results nothing uses."""

from __future__ import annotations

from torch_tiles.ir.nodes import Block, Function, Value
from torch_tiles.ir.ops import Effect, effect_of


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
