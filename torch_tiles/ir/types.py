"""Types of the tile IR: elements, pointers and tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

MAX_TILE_ELEMENTS = 1 << 20


@dataclass(frozen=True, slots=True, repr=False)
class DType:
    """A number type. `int1` is the boolean: unsigned, and one byte wide in memory."""

    name: str
    kind: Literal["int", "uint", "float", "void"]
    bits: int

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    def is_floating(self) -> bool:
        return self.kind == "float"

    def is_int(self) -> bool:
        return self.kind in ("int", "uint")

    def is_int_signed(self) -> bool:
        return self.kind == "int"

    def is_bool(self) -> bool:
        return self.bits == 1

    def is_fp8(self) -> bool:
        return self.kind == "float" and self.bits == 8

    def is_ptr(self) -> bool:
        return False

    def wrap(self, number: int) -> int:
        """The value of this integer type that has the low bits of `number`."""
        low = -(1 << (self.bits - 1)) if self.kind == "int" else 0
        return (number - low) % (1 << self.bits) + low

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True, repr=False)
class PointerType:
    """The address of an element in global memory."""

    element_ty: DType

    @property
    def bits(self) -> int:
        return 64

    @property
    def itemsize(self) -> int:
        return 8

    def is_ptr(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"pointer<{self.element_ty}>"


ElementType = DType | PointerType
Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True, repr=False)
class TileType:
    """The type of every value. A scalar is a tile of shape ()."""

    element: ElementType
    shape: Shape = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.element}{list(self.shape) if self.shape else ''}"


void = DType("void", "void", 0)
int1 = DType("int1", "uint", 1)
int8 = DType("int8", "int", 8)
int16 = DType("int16", "int", 16)
int32 = DType("int32", "int", 32)
int64 = DType("int64", "int", 64)
uint8 = DType("uint8", "uint", 8)
uint16 = DType("uint16", "uint", 16)
uint32 = DType("uint32", "uint", 32)
uint64 = DType("uint64", "uint", 64)
float8e4nv = DType("fp8e4nv", "float", 8)
float8e4b15 = DType("fp8e4b15", "float", 8)
float8e5 = DType("fp8e5", "float", 8)
float16 = DType("fp16", "float", 16)
bfloat16 = DType("bf16", "float", 16)
float32 = DType("fp32", "float", 32)
float64 = DType("fp64", "float", 64)
