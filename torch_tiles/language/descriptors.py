"""Tensor descriptors: an array that is read and written a block at a time, with no pointers and no masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_tiles.ir import DType, Shape, TileType, constant_of
from torch_tiles.ir.descriptors import ALIGNMENT, MAX_RANK
from torch_tiles.ir.types import MAX_TILE_ELEMENTS, int32, int64
from torch_tiles.language import memory
from torch_tiles.language.block_pointer import per_dimension
from torch_tiles.language.constants import static_ints
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import convert, to_tensor
from torch_tiles.language.shapes import coordinates, expand_dims
from torch_tiles.language.tile import Operand, Static, emit, emit_all, tensor

_INTEGERS = ("int32", "uint32", "int64", "uint64")
_REDUCED_TYPES = {
    "add": ("int32", "uint32", "uint64", "fp16", "bf16", "fp32"),
    **dict.fromkeys(("min", "max"), (*_INTEGERS, "fp16", "bf16")),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
}


def broken_rule(dtype: DType, block_shape: Sequence[int], padding: object) -> tuple[str, str] | None:
    """What is wrong with the parts of a descriptor that are known at compile time, and a hint."""
    if not 1 <= len(block_shape) <= MAX_RANK:
        return f"a descriptor has 1 to {MAX_RANK} dimensions, not {len(block_shape)}", "merge neighbouring dimensions"
    if min(block_shape) < 1 or math.prod(block_shape) > MAX_TILE_ELEMENTS:
        return (
            f"a block has 1 to {MAX_TILE_ELEMENTS} elements, and this one is {list(block_shape)}",
            "use smaller blocks",
        )
    if (row := block_shape[-1] * dtype.itemsize) % ALIGNMENT:
        message = f"a block's last dimension must be a multiple of {ALIGNMENT} bytes, and this one has {row}"
        return message, f"use a multiple of {ALIGNMENT // dtype.itemsize} elements"
    if padding not in ("zero", "nan"):
        return f"the padding cannot be {padding!r}", 'use "zero" or "nan"'
    if padding == "nan" and not dtype.is_standard_floating():
        return f'the padding "nan" needs floats of 16 bits or more, not {dtype}', 'pad with "zero"'
    return None


class tensor_descriptor(NamedTuple):
    """What lies outside `shape` reads as padding, and is not written. Offsets count elements."""

    base: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    block_shape: Shape
    padding: str

    @property
    def dtype(self) -> DType:
        return self.base.dtype.element_ty

    @property
    def block_type(self) -> TileType:
        return TileType(self.dtype, self.block_shape)

    def load(self, offsets: Operand) -> tensor:
        """The block that starts at `offsets`, of which the last must be a multiple of 16 bytes."""
        return emit("descriptor_load", *self._located(offsets), block=self.block_shape, padding=self.padding)

    def store(self, offsets: Operand, value: Operand) -> None:
        """Write a block, cast to the descriptor's type. No offset may be negative."""
        emit_all("descriptor_store", *self._located(offsets), self._block(value), block=self.block_shape)

    def atomic_add(self, offsets: Operand, value: Operand) -> None:
        self._reduce("add", offsets, value)

    def atomic_min(self, offsets: Operand, value: Operand) -> None:
        self._reduce("min", offsets, value)

    def atomic_max(self, offsets: Operand, value: Operand) -> None:
        self._reduce("max", offsets, value)

    def atomic_and(self, offsets: Operand, value: Operand) -> None:
        self._reduce("and", offsets, value)

    def atomic_or(self, offsets: Operand, value: Operand) -> None:
        self._reduce("or", offsets, value)

    def atomic_xor(self, offsets: Operand, value: Operand) -> None:
        self._reduce("xor", offsets, value)

    def gather(self, x_offsets: Operand, y_offset: Operand) -> tensor:
        """One block of a single row for each of `x_offsets`."""
        pointers, inside = self._rows(x_offsets, y_offset)
        return memory.load(pointers, inside, math.nan if self.padding == "nan" else 0)

    def scatter(self, value: Operand, x_offsets: Operand, y_offset: Operand) -> None:
        pointers, inside = self._rows(x_offsets, y_offset)
        memory.store(pointers, value, inside)

    def __repr__(self) -> str:
        return f"a tensor descriptor with blocks of {list(self.block_shape)}"

    def _operands(self) -> list[tensor]:
        return [self.base, *(convert(n, int32) for n in self.shape), *(convert(n, int64) for n in self.strides[:-1])]

    def _located(self, offsets: Operand) -> list[tensor]:
        corner = per_dimension("offsets", offsets, len(self.block_shape), int32)
        column = constant_of(corner[-1].handle)
        if column is not None and column * self.dtype.itemsize % ALIGNMENT:
            message = f"a block must start a multiple of {ALIGNMENT} bytes into its row, not at element {column}"
            raise ArgumentError("offsets", message, "use pointers and a mask")
        return [*self._operands(), *(convert(offset, int32) for offset in corner)]

    def _block(self, value: Operand) -> tensor:
        if (tile := to_tensor(value)).shape != self.block_shape:
            message = f"value has shape {list(tile.shape)}, and the descriptor's blocks have {list(self.block_shape)}"
            raise ArgumentError("value", message, "reshape it, or make the descriptor with that block_shape")
        return convert(tile, self.dtype)

    def _reduce(self, kind: str, offsets: Operand, value: Operand) -> None:
        if self.dtype.name not in _REDUCED_TYPES[kind]:
            message = f"a descriptor's atomic_{kind} is not defined on {self.dtype}"
            raise ArgumentError("value", message, f"use a tensor of {', '.join(_REDUCED_TYPES[kind])}")
        emit_all("descriptor_reduce", *self._located(offsets), self._block(value), block=self.block_shape, kind=kind)

    def _rows(self, x_offsets: Operand, y_offset: Operand) -> tuple[tensor, tensor]:
        if len(self.block_shape) != 2 or self.block_shape[0] != 1 or len(to_tensor(x_offsets).shape) != 1:
            message = f"rows are picked by a vector, from blocks of [1, columns], not {list(self.block_shape)}"
            raise ArgumentError("x_offsets", message, "give the descriptor two dimensions and blocks of one row")
        rows, columns = expand_dims(x_offsets, 1), y_offset + coordinates(self.block_shape[1], 1, 2)
        inside = (rows >= 0) & (rows < self.shape[0]) & (columns >= 0) & (columns < self.shape[1])
        return self.base + convert(rows, int64) * self.strides[0] + columns, inside


def make_tensor_descriptor(
    base: Operand, shape: Operand, strides: Operand, block_shape: Static, padding_option: Static = "zero"
) -> tensor_descriptor:
    """Describe the array at `base`. That and each stride must be a multiple of 16 bytes, but the last stride is 1."""
    base, block_shape = to_tensor(base), static_ints("block_shape", block_shape)
    if base.shape or not base.dtype.is_ptr():
        raise ArgumentError("base", f"base must be one pointer, not {base!r}", "pass a tensor argument")
    dtype = base.dtype.element_ty
    if problem := broken_rule(dtype, block_shape, padding_option):
        raise ArgumentError("padding_option" if "padding" in problem[0] else "block_shape", *problem)
    *known, last = (
        constant_of(to_tensor(each).handle) for each in (strides if isinstance(strides, tuple) else [strides])
    )
    sizes = per_dimension("shape", shape, len(block_shape), int32)
    strides = per_dimension("strides", strides, len(block_shape), int64)
    if last != 1:
        hint = "describe the transposed array, and transpose its blocks"
        raise ArgumentError("strides", "a descriptor's last stride must be 1, and known to be at compile time", hint)
    for stride in known:
        if stride is not None and stride * dtype.itemsize % ALIGNMENT:
            message = f"a descriptor's strides must be multiples of {ALIGNMENT} bytes, not {stride} elements of {dtype}"
            raise ArgumentError("strides", message, "pad the rows, or use pointers and a mask")
    descriptor = tensor_descriptor(base, tuple(convert(n, int32) for n in sizes), strides, block_shape, padding_option)
    emit_all("check_descriptor", *descriptor._operands(), block=block_shape)
    return descriptor


def load_tensor_descriptor(desc: tensor_descriptor, offsets: Operand) -> tensor:
    return desc.load(offsets)


def store_tensor_descriptor(desc: tensor_descriptor, offsets: Operand, value: Operand) -> None:
    desc.store(offsets, value)
