"""What a variable can hold, taken apart into the leaves that control flow passes along."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tiles.errors import CompilationError, Location
from torch_tiles.language.block_pointer import BlockPointer
from torch_tiles.language.tile import tensor

Scope = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Unavailable:
    """Stands for a variable that has a value on some paths only."""

    reason: str
    hint: str

    def error(self, name: str, location: Location) -> CompilationError:
        return CompilationError(f"{name} {self.reason}", location, self.hint)


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    if isinstance(value, BlockPointer):
        return [value.base, *value.sizes, *value.strides, *value.offsets]
    return [value]


def with_leaves(value: Any, leaves: Iterator[Any]) -> Any:
    """A value of the same structure that holds the next leaves."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)([with_leaves(item, leaves) for item in value])
    if isinstance(value, BlockPointer):
        base, sizes, strides, offsets = with_leaves((value.base, value.sizes, value.strides, value.offsets), leaves)
        return BlockPointer(base, sizes, strides, offsets, value.block_shape)
    return next(leaves)


def structure_of(value: Any) -> object:
    if isinstance(value, tuple):
        return tuple(map(structure_of, value))
    return value.block_shape if isinstance(value, BlockPointer) else None


def is_same(a: Any, b: Any) -> bool:
    """Whether two leaves are one run-time value, or equal constants."""
    if isinstance(a, tensor) or isinstance(b, tensor):
        return isinstance(a, tensor) and isinstance(b, tensor) and a.handle is b.handle
    return a is b or (type(a) is type(b) and a == b and repr(a) == repr(b))


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, tensor | int | float)


def describe(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    return str(value) if isinstance(value, tensor) else repr(value)


def assignments(statements: Sequence[ast.stmt]) -> dict[str, ast.AST]:
    """For each name that the statements may bind, the last place that does."""
    found: dict[str, ast.AST] = {}
    for statement in statements:
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        for target in filter(None, targets):
            span = target if isinstance(statement, ast.For) else statement
            found.update({node.id: span for node in ast.walk(target) if isinstance(node, ast.Name)})
        if isinstance(statement, ast.If | ast.For | ast.While):
            found.update(assignments(statement.body + statement.orelse))
    return found
