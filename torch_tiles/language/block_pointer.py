"""Block pointers: a window on a strided array, which turns into plain pointers and a mask at each access."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch_tiles.ir import Shape, constant_of
from torch_tiles.ir.types import int32, int64
from torch_tiles.language.constants import static_axis, static_ints
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import convert, stretch, to_tensor
from torch_tiles.language.shapes import coordinates
from torch_tiles.language.tile import Operand, Static, tensor


@dataclass(frozen=True, eq=False, repr=False)
class BlockPointer:
    base: tensor
    sizes: tuple[tensor, ...]
    strides: tuple[tensor, ...]
    offsets: tuple[tensor, ...]
    block_shape: Shape

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Operand) -> BlockPointer:
        return advance(self, offsets)

    def expand(self, boundary_check: Static) -> tuple[tensor, tensor | None]:
        """The window's pointers, and which of them lie inside the array along the checked dimensions."""
        rank = len(self.block_shape)
        dims = () if boundary_check is None else static_ints("boundary_check", boundary_check)
        checked = {static_axis("boundary_check", dim, rank) for dim in dims}
        pointers, mask = self.base, None
        for dim, size in enumerate(self.block_shape):
            places = convert(self.offsets[dim] + coordinates(size, dim, rank), int64)
            pointers += places * self.strides[dim]
            if dim in checked:
                inside = (places >= 0) & (places < self.sizes[dim])
                mask = inside if mask is None else mask & inside
        return stretch(pointers, self.block_shape), mask

    def __repr__(self) -> str:
        return f"a block pointer to {self.base.dtype.element_ty}{list(self.block_shape)}"


def per_dimension(parameter: str, values: Operand, rank: int, dtype: Static) -> tuple[tensor, ...]:
    scalars = [to_tensor(value) for value in (values if isinstance(values, tuple) else (values,))]
    if len(scalars) != rank or any(scalar.shape or not scalar.dtype.is_int() for scalar in scalars):
        message = f"{parameter} must be {rank} integer scalars, not ({', '.join(map(str, scalars))})"
        raise ArgumentError(parameter, message, "give one for each dimension of block_shape")
    return tuple(scalar if scalar.dtype == int64 else convert(scalar, dtype) for scalar in scalars)


def make_block_ptr(
    base: Operand, shape: Operand, strides: Operand, offsets: Operand, block_shape: Static, order: Static
) -> BlockPointer:
    """A window of `block_shape` at `offsets` in the array at `base`. The layout comes from the strides alone."""
    base, block_shape = to_tensor(base), static_ints("block_shape", block_shape)
    rank = len(block_shape)
    if base.shape or not base.dtype.is_ptr():
        raise ArgumentError("base", f"base must be one pointer, not {base!r}", "pass a tensor argument")
    if sorted(static_ints("order", order)) != list(range(rank)):
        raise ArgumentError("order", f"{order} is no order of {rank} dimensions", f"list each of 0 to {rank - 1} once")
    return BlockPointer(
        base,
        per_dimension("shape", shape, rank, int64),
        per_dimension("strides", strides, rank, int64),
        per_dimension("offsets", offsets, rank, int32),
        block_shape,
    )


def advance(base: BlockPointer, offsets: Operand) -> BlockPointer:
    """A new block pointer, moved by `offsets` elements."""
    if not isinstance(base, BlockPointer):
        raise ArgumentError("base", f"advance needs a block pointer, not {base!r}", "move plain pointers with +")
    steps = per_dimension("offsets", offsets, len(base.block_shape), int32)
    moved = (
        offset if constant_of(step.handle) == 0 else offset + convert(step, offset.dtype)
        for offset, step in zip(base.offsets, steps, strict=True)
    )
    return replace(base, offsets=tuple(moved))
