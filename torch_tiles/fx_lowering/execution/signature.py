"""Finds nests that differ only in which buffers they use, as in the layers of a model, before any is planned."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Buffer, Nest


def signature(nest: Nest) -> Hashable:
    """Equal for two nests when either's kernels, given the other's `buffers` and `scalars`, compute the other."""
    numbers: dict[Any, int] = {}
    for things in (nest.exprs, nest.buffers):
        numbers.update((thing, number) for number, thing in enumerate(things))

    def plain(value: Any) -> Any:
        kind = type(value)
        if kind is Expr or kind is Buffer:
            return kind, numbers[value]
        if kind is Axis:
            return kind, numbers.setdefault(value, len(numbers)), value.size
        if kind is Index:
            return kind, plain(tuple(value.terms.items())), value.constant
        if kind is tuple:
            return tuple(map(plain, value))
        if dataclasses.is_dataclass(value):
            return kind, *(plain(getattr(value, field.name)) for field in dataclasses.fields(value))
        return kind, repr(value) if kind is float else value  # 0.0 is not -0.0, and 1 is not True

    return (
        nest.device,
        nest.name,
        tuple(dict.fromkeys(origin.source_line for origin in nest.origins)),
        plain(nest.axes),
        tuple((b.dtype, b.shape, b.strides, b.owned, b.aligned, bool(b.aliases)) for b in nest.buffers),
        tuple((expr.op, expr.dtype, plain(expr.operands), plain(expr.detail)) for expr in nest.exprs),
        plain(nest.stores),
        nest.horizontal and tuple(len(member.stores) for member in nest.horizontal.members),
    )
