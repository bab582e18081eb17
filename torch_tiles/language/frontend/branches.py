"""Joins the two sides of a run-time `if`.

The IR has no return. A scope instead says whether its function has returned (False, True or a run-time boolean)
and with what, in two entries that are joined like any variable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_tiles.errors import CompilationError, Location
from torch_tiles.ir import Block, Value
from torch_tiles.language.context import builder
from torch_tiles.language.conversion import common_type, convert, stretch, to_tensor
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

RETURNED, RESULT = "<returned>", "<result>"
_UNUSED = object()  # the value on a side from which nothing can read it


@dataclass(slots=True)
class Side:
    block: Block
    scope: Scope

    @property
    def has_returned(self) -> bool:
        return self.scope[RETURNED] is True

    def get(self, name: str) -> Any:
        """What code after the `if` sees of a name, if it came through this side."""
        unused = self.scope[RETURNED] is False if name == RESULT else self.has_returned and name != RETURNED
        return _UNUSED if unused else self.scope.get(name, _SET_ON_ONE_SIDE)


_SET_ON_ONE_SIDE = Unavailable("is set in only one branch of a run-time `if`", "give it a value before the `if`")


@dataclass(slots=True)
class Branch:
    """An `if` whose sides are built but not yet joined."""

    condition: tensor
    sides: tuple[Side, Side]
    before: Scope
    location: Location
    locate: Callable[[str], Location]  # where a name gets its value

    def join(self) -> Scope:
        """Append the `if` op, and give the scope that follows it."""
        kernel = builder()
        kernel.location = self.location
        scope: Scope = {}
        changed: dict[str, tuple[Any, list[Any]]] = {}
        yields: list[list[Value]] = [[], []]
        for name in self.sides[0].scope | self.sides[1].scope:
            a, b = (side.get(name) for side in self.sides)
            live = [value for value in (a, b) if value is not _UNUSED]
            if not live:
                continue
            if absent := [value for value in live if isinstance(value, Unavailable)]:
                scope[name] = absent[0]
            elif all(value is self.before.get(name, _UNUSED) for value in live):
                scope[name] = live[0]
            else:
                changed[name] = (live[0], self._join_leaves(name, a, b, yields))
        for side, values in zip(self.sides, yields, strict=True):
            with kernel.inside(side.block):
                kernel.op("yield", *values)
        results = iter(kernel.op("if", self.condition.handle, regions=[side.block for side in self.sides]).results)
        for name, (template, leaves) in changed.items():
            scope[name] = with_leaves(template, _filled(leaves, results))
        return scope

    def _join_leaves(self, name: str, a: Any, b: Any, yields: list[list[Value]]) -> list[Any]:
        """The leaves that both sides share, with _UNUSED in place of each that the `if` has to yield."""
        if a is _UNUSED or b is _UNUSED:
            live = leaves_of(b if a is _UNUSED else a)
            blanks = [_UNUSED if isinstance(leaf, tensor) else leaf for leaf in live]
            pairs = list(zip(blanks, live, strict=True) if a is _UNUSED else zip(live, blanks, strict=True))
        elif structure_of(a) == structure_of(b):
            pairs = list(zip(leaves_of(a), leaves_of(b), strict=True))
        else:
            raise self._mismatch(name, a, b)
        joined = []
        for pair in pairs:
            if is_same(*pair):
                joined.append(pair[0])
                continue
            live = [leaf for leaf in pair if leaf is not _UNUSED]
            if not all(map(is_numeric, live)) or len({v.handle.type for v in live if isinstance(v, tensor)}) > 1:
                raise self._mismatch(name, a, b)
            dtype = common_type(*live)
            shape = max(leaf.shape if isinstance(leaf, tensor) else () for leaf in live)
            for side, leaf, values in zip(self.sides, pair, yields, strict=True):
                with builder().inside(side.block):
                    values.append(stretch(convert(_filler(live[0]) if leaf is _UNUSED else leaf, dtype), shape).handle)
            joined.append(_UNUSED)
        return joined

    def _mismatch(self, name: str, a: Any, b: Any) -> CompilationError:
        subject = "the result" if name == RESULT else name
        message = f"{subject} is {describe(a)} if the condition holds, but {describe(b)} if not"
        return CompilationError(message, self.locate(name), "give it one dtype and shape on both paths, with .to()")


def _filled(leaves: list[Any], results: Iterator[Value]) -> Iterator[Any]:
    return (tensor(next(results)) if leaf is _UNUSED else leaf for leaf in leaves)


def _filler(like: tensor) -> tensor:
    """A value that is never read. A pointer keeps its origin, which decides what arguments the kernel writes."""
    origin = like.handle
    while origin.element.is_ptr() and origin.producer and origin.producer.operands and not origin.producer.regions:
        origin = origin.producer.operands[0]
    known = origin.element.is_ptr() and origin in builder().function.body.arguments
    return tensor(origin) if known else to_tensor(0)
