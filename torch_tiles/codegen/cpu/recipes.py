"""What computing a tile involves: the ops behind it, their cost, and the memory that they read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field

from torch_tiles.codegen.cpu.points import only_relabels
from torch_tiles.ir import OPS, Effect, Function, Op, Value
from torch_tiles.ir.provenance import alias_groups

# Roughly in vector instructions. A tile that costs WORTH_KEEPING is cheaper to write and read than to compute again.
_COSTS = {"load": 2, "gather": 8, "div": 5, "rem": 8, "math": 20, "extern": 20, "constant": 0, "arange": 0}
WORTH_KEEPING = 5


@dataclass(slots=True)
class Recipe:
    """Each entry says whether the value is only ever needed at the point that is being computed."""

    computed: dict[Value, bool] = field(default_factory=dict)
    read: dict[Hashable, bool] = field(default_factory=dict)  # values that exist already, and regions of memory

    def ops(self) -> list[Op]:
        return [value.producer for value in self.computed if value.producer]


class Recipes:
    def __init__(self, function: Function) -> None:
        self._groups = alias_groups(function)
        ops = list(function.body.walk())
        self.position = {op: position for position, op in enumerate(ops)}
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self.written: set[Hashable] = set()
        # Indices and masks are always computed again: in scratch memory their strides would be lost.
        self.addressing: set[Value] = set()
        for op in reversed(ops):
            for operand in op.operands:
                self.users[operand].append(op)
            if OPS[op.opcode].effect & Effect.WRITE:
                self.written |= self.regions(op)
            if op.opcode == "load":
                self.addressing.update(op.operands[:2])
            elif op.opcode == "store":
                self.addressing.update(op.operands[::2])
            elif not op.regions and not self.addressing.isdisjoint(op.results):
                self.addressing.update(v for v in op.operands if v.element.is_ptr() or v.dtype.is_int())

    def is_data(self, op: Op) -> bool:
        return self.addressing.isdisjoint(op.results)

    def regions(self, access: Op) -> set[Hashable]:
        """The parts of global memory that an access may touch. Different parts never overlap."""
        return set(self._groups[access.operands[0]])

    def trace(self, roots: Iterable[Value], *existing: Container[Value]) -> Recipe:
        """Follow operands back from the roots as far as values that exist."""
        recipe, pending = Recipe(), [(root, True) for root in roots]
        while pending:
            value, in_place = pending.pop()
            op = value.producer
            if op is None or any(value in values for values in existing):
                recipe.read[value] = in_place and recipe.read.get(value, True)
            elif value not in recipe.computed or (recipe.computed[value] and not in_place):
                recipe.computed[value] = in_place
                if op.opcode == "load":
                    recipe.read.update(dict.fromkeys(self.regions(op), False))
                stays = OPS[op.opcode].elementwise or op.opcode == "load" or only_relabels(op)
                pending += [(operand, in_place and stays) for operand in op.operands]
        return recipe

    def cost(self, recipe: Recipe) -> int:
        """For each vector, leaving out addresses and what is broadcast."""
        total = 0
        for value, in_place in recipe.computed.items():
            op = value.producer
            if op and in_place and value not in self.addressing and not only_relabels(op) and op.opcode != "broadcast":
                total += _COSTS.get(op.opcode, 1)
        return total
