"""Types of the tile IR: elements, pointers and tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import ClassVar, Literal, Self

MAX_TILE_ELEMENTS = 1 << 20


Kind = Literal["int", "uint", "float", "void"]

_NUMBER_TYPES: dict[str, tuple[Kind, int]] = {
    "void": ("void", 0),
    "int1": ("uint", 1),
    **{f"int{bits}": ("int", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": ("uint", bits) for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": ("float", bits) for bits in (16, 32, 64)},
    **dict.fromkeys(("fp8e4nv", "fp8e4b15", "fp8e5", "fp8e4b8", "fp8e5b16"), ("float", 8)),
    "bf16": ("float", 16),
}
# The stored mantissa bits and the exponent's bias.
_FLOAT_FORMATS = {
    "fp8e4nv": (3, 7),
    "fp8e4b15": (3, 15),
    "fp8e5": (2, 15),
    "fp8e4b8": (3, 8),
    "fp8e5b16": (2, 16),
    "fp16": (10, 15),
    "bf16": (7, 127),
    "fp32": (23, 127),
    "fp64": (52, 1023),
}


def _is_named(name: str) -> Callable[[object], bool]:
    return lambda self: isinstance(self, DType) and self.name == name


class _Element:
    """The questions that a kernel may ask of any tile's `dtype`, under Triton's names."""

    __slots__ = ()

    is_void, is_int1 = _is_named("void"), _is_named("int1")
    is_int8, is_int16, is_int32, is_int64 = (_is_named(f"int{bits}") for bits in (8, 16, 32, 64))
    is_uint8, is_uint16, is_uint32, is_uint64 = (_is_named(f"uint{bits}") for bits in (8, 16, 32, 64))
    is_fp16, is_bf16, is_fp32, is_fp64 = map(_is_named, ("fp16", "bf16", "fp32", "fp64"))
    is_fp8e4nv, is_fp8e4b15, is_fp8e5 = map(_is_named, ("fp8e4nv", "fp8e4b15", "fp8e5"))
    is_fp8e4b8, is_fp8e5b16 = map(_is_named, ("fp8e4b8", "fp8e5b16"))

    @property
    def scalar(self) -> Self:
        return self

    def is_floating(self) -> bool:
        return isinstance(self, DType) and self.kind == "float"

    def is_standard_floating(self) -> bool:
        return self.is_floating() and not self.is_fp8()

    def is_fp8(self) -> bool:
        return isinstance(self, DType) and self.kind == "float" and self.bits == 8

    def is_int(self) -> bool:
        return isinstance(self, DType) and self.kind in ("int", "uint")

    def is_int_signed(self) -> bool:
        return isinstance(self, DType) and self.kind == "int"

    def is_int_unsigned(self) -> bool:
        return isinstance(self, DType) and self.kind == "uint"

    def is_bool(self) -> bool:
        return isinstance(self, DType) and self.bits == 1

    def is_ptr(self) -> bool:
        return isinstance(self, PointerType)

    def is_block(self) -> bool:
        return False

    def with_element_ty(self, element_ty: ElementType) -> ElementType:
        return element_ty


@dataclass(frozen=True, slots=True, repr=False)
class DType(_Element):
    """A number type. `int1` is the boolean: unsigned, and one byte wide in memory."""

    name: str
    kind: Kind = field(init=False, compare=False)
    bits: int = field(init=False, compare=False)

    SINT_TYPES: ClassVar = [name for name, (kind, _) in _NUMBER_TYPES.items() if kind == "int"]
    UINT_TYPES: ClassVar = [name for name, (kind, _) in _NUMBER_TYPES.items() if kind == "uint"]
    FP_TYPES: ClassVar = list(_FLOAT_FORMATS)
    STANDARD_FP_TYPES: ClassVar = [name for name in _FLOAT_FORMATS if not name.startswith("fp8")]

    @staticmethod
    def is_dtype(name: str) -> bool:
        return name in _NUMBER_TYPES

    def __post_init__(self) -> None:
        if self.name not in _NUMBER_TYPES:
            raise ValueError(f"{self.name!r} is no dtype; the names are {', '.join(_NUMBER_TYPES)}")
        kind, bits = _NUMBER_TYPES[self.name]
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "bits", bits)

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    @property
    def primitive_bitwidth(self) -> int:
        return self.bits

    int_bitwidth = primitive_bitwidth

    @property
    def fp_mantissa_width(self) -> int:
        return _FLOAT_FORMATS[self.name][0]

    @property
    def exponent_bias(self) -> int:
        return _FLOAT_FORMATS[self.name][1]

    def get_int_min_value(self) -> int:
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    def get_int_max_value(self) -> int:
        return self.get_int_min_value() + (1 << self.bits) - 1

    def wrap(self, number: int) -> int:
        """The value of this integer type that has the low bits of `number`."""
        low = self.get_int_min_value()
        return (number - low) % (1 << self.bits) + low

    def holds(self, number: int | float) -> bool:
        """Whether this integer or standard float type has exactly that value."""
        if self.is_int():
            return isinstance(number, int) and self.wrap(number) == number
        if not math.isfinite(number):
            return True
        exponent = max(math.frexp(number)[1] - 1, 1 - self.exponent_bias)
        return exponent <= self.exponent_bias and number % 2.0 ** (exponent - self.fp_mantissa_width) == 0

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True, repr=False)
class PointerType(_Element):
    """The address of an element in global memory."""

    element_ty: DType
    address_space: InitVar[int] = 1  # Triton's number for global memory
    const: InitVar[bool] = False

    def __post_init__(self, address_space: int, const: bool) -> None:
        if address_space != 1:
            raise ValueError(f"pointers are into global memory, address space 1, not {address_space}")

    @property
    def bits(self) -> int:
        return 64

    @property
    def itemsize(self) -> int:
        return 8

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

    @property
    def element_ty(self) -> ElementType:
        return self.element

    scalar = element_ty

    @property
    def nbytes(self) -> int:
        return self.numel * self.element.itemsize

    def get_block_shapes(self) -> Shape:
        return self.shape

    def with_element_ty(self, element_ty: ElementType) -> TileType:
        return TileType(element_ty, self.shape)

    def is_block(self) -> bool:
        return bool(self.shape)

    def is_ptr(self) -> bool:
        return not self.shape and self.element.is_ptr()

    def __repr__(self) -> str:
        return f"{self.element}{list(self.shape) if self.shape else ''}"


void = DType("void")
int1 = DType("int1")
int8 = DType("int8")
int16 = DType("int16")
int32 = DType("int32")
int64 = DType("int64")
uint8 = DType("uint8")
uint16 = DType("uint16")
uint32 = DType("uint32")
uint64 = DType("uint64")
float8e4nv = DType("fp8e4nv")
float8e4b15 = DType("fp8e4b15")
float8e5 = DType("fp8e5")
# Libraries name AMD's formats beside the others. No value can have one.
AMD_FLOATS = float8e4b8, float8e5b16 = DType("fp8e4b8"), DType("fp8e5b16")
float16 = DType("fp16")
bfloat16 = DType("bf16")
float32 = DType("fp32")
float64 = DType("fp64")

DTYPES_BY_NAME = {dtype.name: dtype for dtype in globals().values() if isinstance(dtype, DType)}
