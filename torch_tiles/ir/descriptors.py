"""Tensor descriptors: an array in global memory, read and written a block at a time.

A descriptor is no value of its own. Each op that uses one takes its fields as scalar operands, and the attribute
`block` gives the block's shape.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_tiles.ir.nodes import Op, Value

MAX_RANK = 5
ALIGNMENT = 16  # bytes, of the base, of the strides and of a block's rows: what the copy engine asks for
ACCESSES = ("descriptor_load", "descriptor_store", "descriptor_reduce")


class Descriptor(NamedTuple):
    base: Value
    sizes: tuple[Value, ...]  # int32
    strides: tuple[Value, ...]  # int64, in elements, of all dimensions but the last

    @staticmethod
    def of(op: Op) -> Descriptor:
        rank = len(op.attributes["block"])
        return Descriptor(op.operands[0], tuple(op.operands[1 : 1 + rank]), tuple(op.operands[1 + rank : 2 * rank]))

    @property
    def fields(self) -> tuple[Value, ...]:
        return self.base, *self.sizes, *self.strides


def offsets_of(op: Op) -> list[Value]:
    """Where an access's block starts, in int32. They follow the descriptor's fields."""
    rank = len(op.attributes["block"])
    return op.operands[2 * rank : 3 * rank]
