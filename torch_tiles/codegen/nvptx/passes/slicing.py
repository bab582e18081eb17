"""The part of a block that some of its ops depend on: their operands, and the loops and branches around them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.nvptx.passes.rewriting import copy_op
from torch_tiles.ir import Block, Op, Value
from torch_tiles.ir.ops import CONTROL_FLOW
from torch_tiles.ir.provenance import value_flows

# Ops with effects that every copy of a program may repeat.
REPEATABLE = ("assert", "assume", "check_descriptor", "prefetch", "gdc_wait", "gdc_launch_dependents")


class Dependences:
    def __init__(self, block: Block) -> None:
        self.parents = {inner: op for op in block.walk() for region in op.regions for inner in region.ops}
        self.owners = {value: op for op in block.walk() for value in op.results}
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        for op in (op for op in block.walk() if op.opcode in CONTROL_FLOW):
            self.owners.update({argument: op for region in op.regions for argument in region.arguments})
            for source, target in value_flows(op):
                self.sources[target].append(source)
            # A loop carries a value as a whole: what enters, its arguments and its result.
            for region in op.regions if op.opcode != "if" else ():
                for argument, result in zip(reversed(region.arguments), reversed(op.results), strict=False):
                    self.sources[argument].append(result)
                    self.sources[result].append(argument)

    def around(self, op: Op) -> list[Op]:
        """The ops whose regions hold it, innermost first."""
        return [self.parents[op], *self.around(self.parents[op])] if op in self.parents else []

    def slice(self, roots: Iterable[Op], values: Iterable[Value] = ()) -> Slice:
        found, pending_ops, pending = Slice(), list(roots), list(values)
        while pending_ops or pending:
            if pending_ops and (op := pending_ops.pop()) not in found.ops:
                found.ops.add(op)
                pending += _steering(op)
                pending_ops += self.around(op)[:1]
            elif pending and (value := pending.pop()) not in found.values:
                found.values.add(value)
                pending += self.sources[value]
                pending_ops += [self.owners[value]] if value in self.owners else []
        return found


def _steering(op: Op) -> list[Value]:
    """The values that the op needs whichever of its results are wanted."""
    if op.opcode == "for":
        return op.operands[:3]
    return op.regions[0].yielded if op.opcode == "while" else op.operands


class Slice:
    def __init__(self) -> None:
        self.ops: set[Op] = set()
        self.values: set[Value] = set()

    def copy(self, ops: list[Op], facts: Facts | None, copies: dict[Value, Value]) -> list[Op]:
        """Those of the ops that are in the slice, with loops that carry only what it needs."""
        copied = self._copy(ops, copies)
        if facts is not None:
            facts.update({copy: facts[value] for value, copy in copies.items()})
        return copied

    def _copy(self, ops: list[Op], copies: dict[Value, Value]) -> list[Op]:
        chosen = [op for op in ops if op in self.ops]
        return [
            self._copy_control_flow(op, copies) if op.opcode in CONTROL_FLOW else copy_op(op, copies) for op in chosen
        ]

    def _copy_control_flow(self, op: Op, copies: dict[Value, Value]) -> Op:
        kept = [result in self.values for result in op.results]

        def needed(values: list[Value], carried: bool = True) -> list[Value]:
            leading = len(values) - len(kept) if carried else len(values)
            return values[:leading] + [value for value, keep in zip(values[leading:], kept, strict=False) if keep]

        is_loop = op.opcode != "if"
        copy = Op(
            op.opcode, [copies.get(v, v) for v in needed(op.operands, is_loop)], dict(op.attributes), [], op.location
        )
        for region in op.regions:
            arguments = [copies.setdefault(value, Value(value.type)) for value in needed(region.arguments, is_loop)]
            inner, is_test = self._copy(region.ops[:-1], copies), op.opcode == "while" and region is op.regions[0]
            yielded = [copies.get(value, value) for value in needed(region.yielded, not is_test)]
            copy.regions.append(Block(arguments, [*inner, Op("yield", yielded, location=op.location)]))
        copy.results = [copies.setdefault(value, Value(value.type, copy)) for value in needed(op.results)]
        return copy
