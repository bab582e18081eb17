"""Where index facts may stand in for computing a value, beyond choosing the width of an access.

Two kinds of fact can be wrong in a kernel that is right. Those of `//` and `%` assume that nothing overflowed, which
holds of addresses and their masks but not of a hash. And `max_contiguous(rows % M, 128)` is a common way to ask for
vectors even where the rows do wrap, so it is believed only within one vector.
"""

from __future__ import annotations

from collections.abc import Callable

from torch_tiles.ir import Block, Op, Value
from torch_tiles.ir.provenance import value_flows

_MASK_POSITION = {"load": 1, "store": 2, "atomic": 2}
_LOGIC = ("and", "or", "xor", "broadcast", "expand_dims")


def hinted_values(body: Block) -> set[Value]:
    """The tiles whose facts rest on a promise of contiguity."""
    return _downstream(body, lambda op: op.opcode == "hint" and op.attributes["kind"] == "max_contiguous")


def steady_comparisons(body: Block) -> set[Value]:
    """The comparisons that need computing only once in each run over which the facts call them constant."""
    ops = list(body.walk())
    masks = {op.operands[_MASK_POSITION[op.opcode]] for op in ops if op.opcode in _MASK_POSITION and op.operands[2:]}
    for op in reversed(ops):
        if op.opcode in _LOGIC and op.result in masks:
            masks.update(op.operands)
    doubtful = _downstream(body, lambda op: op.opcode in ("div", "rem", "hint")) - masks
    return {op.result for op in ops if op.opcode in ("lt", "le", "gt", "ge") and op.result not in doubtful}


def _downstream(body: Block, is_source: Callable[[Op], bool]) -> set[Value]:
    """The tiles computed from the tiles that some ops give."""
    ops = list(body.walk())
    found = {result for op in ops if is_source(op) for result in op.results if result.shape}
    flows: list[tuple[Value, Value]] = []
    for op in ops if found else ():
        flows += value_flows(op) if op.regions else ((a, b) for a in op.operands for b in op.results)
    count = 0
    while count < len(found):
        count = len(found)
        for source, target in flows:
            if source in found:
                found.add(target)
    return found
