"""The variables that a run-time loop carries from one iteration to the next."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from torch_tiles.errors import CompilationError, Location
from torch_tiles.ir import Block, TileType, Value
from torch_tiles.language.context import builder
from torch_tiles.language.conversion import to_tensor
from torch_tiles.language.frontend.variables import (
    Scope,
    Unavailable,
    describe,
    is_numeric,
    is_same,
    leaves_of,
    structure_of,
    with_leaves,
)
from torch_tiles.language.tile import tensor

SET_IN_LOOP = Unavailable("is set only inside a run-time loop", "give it a value before the loop")
COUNTER = Unavailable("is a loop's counter, which ends with its loop", "copy it to a variable set before the loop")


class Carried:
    """The tiles in the variables that exist before a loop and may be assigned in it."""

    def __init__(self, before: Scope, assigned: dict[str, ast.AST], locate: Callable[[ast.AST], Location]) -> None:
        self.before, self.assigned, self.locate = before, assigned, locate
        self.names = [name for name in assigned if not isinstance(before.get(name, SET_IN_LOOP), Unavailable)]
        leaves = leaves_of(tuple(before[name] for name in self.names))
        self.initial = [leaf.handle for leaf in leaves if isinstance(leaf, tensor)]

    @property
    def types(self) -> list[TileType]:
        return [value.type for value in self.initial]

    def scope_with(self, values: Sequence[Value]) -> Scope:
        scope, remaining = dict(self.before), iter(values)
        for name in self.names:
            leaves = (tensor(next(remaining)) if isinstance(v, tensor) else v for v in leaves_of(scope[name]))
            scope[name] = with_leaves(scope[name], leaves)
        return scope

    def promote_changed_constants(self, end: Scope) -> bool:
        """Turn the Python numbers that the body changed into tiles. If there were any, it must be built again."""
        promoted = False
        for name in self.names:
            if structure_of(self.before[name]) != structure_of(end[name]):
                continue
            leaves = leaves_of(self.before[name])
            for position, (old, new) in enumerate(zip(leaves, leaves_of(end[name]), strict=True)):
                if isinstance(old, int | float) and is_numeric(new) and not is_same(old, new):
                    leaves[position], promoted = to_tensor(old), True
            self.before[name] = with_leaves(self.before[name], iter(leaves))
        return promoted

    def _next_values(self, start: Scope, end: Scope, regions: Sequence[Block]) -> list[Value]:
        values = []
        for name in self.names:
            old, new = start[name], end[name]
            if isinstance(new, Unavailable):
                if any(self._is_read(name, region) for region in regions):
                    raise new.error(name, self.locate(self.assigned[name]))
                new = old
            if structure_of(old) != structure_of(new) or not all(map(_can_follow, leaves_of(old), leaves_of(new))):
                message = f"{name} is {describe(old)} before the loop, but {describe(new)} after its body"
                hint = "start it with its final dtype and shape, as in tl.zeros([BLOCK], tl.float32), or cast it back"
                raise CompilationError(message, self.locate(self.assigned[name]), hint)
            pairs = zip(leaves_of(old), leaves_of(new), strict=True)
            values += [to_tensor(after).handle for leaf, after in pairs if isinstance(leaf, tensor)]
        return values

    def _arguments(self, region: Block) -> list[Value]:
        return region.arguments[len(region.arguments) - len(self.initial) :]

    def _is_read(self, name: str, region: Block) -> bool:
        uses = region.use_counts()
        leaves = leaves_of(self.scope_with(self._arguments(region))[name])
        return any(uses[leaf.handle] for leaf in leaves if isinstance(leaf, tensor))

    def finish(
        self, opcode: str, bounds: Sequence[Value], regions: list[Block], end: Scope, **attributes: Any
    ) -> Scope:
        """Append the loop, whose last region is its body, and give the scope that follows it."""
        kernel, body = builder(), regions[-1]
        arguments = self._arguments(body)
        with kernel.inside(body):
            following = self._next_values(self.scope_with(arguments), end, regions)
            changes = [new is not old for old, new in zip(arguments, following, strict=True)]
            kernel.op("yield", *(value for value, changed in zip(following, changes, strict=True) if changed))
        if not all(changes):
            for region in regions:
                self._drop_unchanged(region, changes)
        initial = [value for value, changed in zip(self.initial, changes, strict=True) if changed]
        results = iter(kernel.op(opcode, *bounds, *initial, regions=regions, **attributes).results)
        final = [next(results) if changed else value for value, changed in zip(self.initial, changes, strict=True)]
        scope = self.scope_with(final)
        for name in self.assigned.keys() & end.keys():
            if isinstance(end[name], Unavailable):
                scope[name] = end[name]
            elif name not in self.names:
                scope[name] = SET_IN_LOOP
        return scope

    def _drop_unchanged(self, region: Block, changes: list[bool]) -> None:
        """Use the outer value itself, so that a block pointer's unit stride, say, is still seen to be constant."""
        triples = zip(self._arguments(region), self.initial, changes, strict=True)
        outer = {argument: initial for argument, initial, changed in triples if not changed}
        region.arguments = [argument for argument in region.arguments if argument not in outer]
        for op in region.walk():
            op.operands = [outer.get(operand, operand) for operand in op.operands]


def _can_follow(old: Any, new: Any) -> bool:
    if not isinstance(old, tensor):
        return is_same(old, new)
    return is_numeric(new) and to_tensor(new).handle.type == old.handle.type
