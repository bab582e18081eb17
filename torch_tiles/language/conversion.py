"""Literals to tiles, casts, broadcasting and type promotion."""

from __future__ import annotations

import math
from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType, PointerType, Shape, TileType, constant_of
from torch_tiles.ir.types import (
    AMD_FLOATS,
    bfloat16,
    float8e4b15,
    float16,
    float32,
    float64,
    int1,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from torch_tiles.language.context import ArgumentError, builder, check_choice
from torch_tiles.language.tile import Operand, Static, emit, method, tensor

_FLOAT32_NORMALS = (2.0**-126, (2 - 2.0**-23) * 2.0**127)
E4B15_LARGEST_AS_FLOAT16_BITS = 0x3F00  # 1.75


def literal_type(number: object) -> DType:
    """The type that a Python number has when no tile gives it one."""
    if isinstance(number, bool):
        return int1
    if isinstance(number, int):
        for dtype in (int32, uint32, int64, uint64):
            if dtype.holds(number):
                return dtype
        raise CompilationError(f"{number} does not fit in 64 bits", hint="write it as a float")
    if isinstance(number, float):
        special = number == 0 or not math.isfinite(number)
        return float32 if special or _FLOAT32_NORMALS[0] <= abs(number) <= _FLOAT32_NORMALS[1] else float64
    hint = "guard this with `if ... is not None`" if number is None else "pass a number, or a tile from tl.load"
    raise CompilationError(f"expected a tile or a number, not {number!r}", hint=hint)


def to_tensor(value: Operand) -> tensor:
    return value if isinstance(value, tensor) else tensor(builder().constant(value, literal_type(value)))


def convert(value: Operand, dtype: Any, rounding: str | None = None) -> tensor:
    """The value as `dtype`. A Python number goes straight there, through no other type."""
    if not isinstance(value, tensor):
        return _constant(value, dtype)
    source = value.dtype
    if source is dtype or source == dtype:
        return value
    if source.is_ptr() or dtype.is_ptr():
        return _convert_pointer(value, dtype)
    if source.is_int() and dtype.is_int() and (number := constant_of(value.handle)) is not None:
        return stretch(_constant(number, dtype), value.shape)  # so that index facts still see a constant
    if source == float8e4b15:
        return convert(_decode_e4b15(value), dtype, rounding)
    if dtype == float8e4b15:
        return _encode_e4b15(convert(value if source == float64 else convert(value, float32), float16, "rtz"))
    if (source.is_fp8() and not dtype.is_standard_floating()) or (dtype.is_fp8() and source.is_int()):
        value = emit("cast", value, to=float32)
    return emit("cast", value, to=dtype, rounding="rtz") if rounding == "rtz" else emit("cast", value, to=dtype)


def _constant(number: Any, dtype: Any) -> tensor:
    if not isinstance(number, int | float) or dtype.is_ptr():
        return convert(to_tensor(number), dtype)
    if dtype.is_fp8():
        return convert(_constant(number, float32), dtype)
    if dtype.is_bool():
        number = number != 0
    elif isinstance(number, float) and dtype.is_int():
        number = 0 if math.isnan(number) else min(max(number, dtype.get_int_min_value()), dtype.get_int_max_value())
    return tensor(builder().constant(number, dtype))


def _convert_pointer(value: tensor, dtype: Any) -> tensor:
    if value.dtype.is_floating() or dtype.is_floating():
        raise CompilationError(f"{value.dtype} cannot be cast to {dtype}", hint="read through a pointer with tl.load")
    if dtype.is_ptr():
        return emit("bitcast", value if value.dtype.bits == 64 else convert(value, int64), to=dtype)
    return convert(emit("bitcast", value, to=int64), dtype)


def _decode_e4b15(value: tensor) -> tensor:
    # The bias is fp16's, so the exponent and mantissa only move.
    code = convert(emit("bitcast", value, to=uint8), uint16)
    return emit("bitcast", ((code & 0x80) << 8) | ((code & 0x7F) << 7), to=float16)


def _encode_e4b15(value: tensor) -> tensor:
    bits = emit("bitcast", value, to=uint16)
    magnitude = emit("min", *unify(uint16, bits & 0x7FFF, E4B15_LARGEST_AS_FLOAT16_BITS))
    code = ((magnitude + 0x40) >> 7) | ((bits >> 8) & 0x80)
    return emit("bitcast", convert(code, uint8), to=float8e4b15)


def check_dtype(parameter: str, dtype: object) -> None:
    if not isinstance(dtype, DType | PointerType) or not dtype.bits:
        hint = "use a type such as tl.float32, x.dtype or pointer.dtype.element_ty"
        raise ArgumentError(parameter, f"{dtype!r} is no element type of the language", hint)
    if (element := dtype.element_ty if isinstance(dtype, PointerType) else dtype) in AMD_FLOATS:
        message = f"{element} is AMD's format, which is not supported in this architecture"
        raise ArgumentError(parameter, message, "use tl.float8e4nv or tl.float8e5")


@method
def cast(input: Operand, dtype: Static, fp_downcast_rounding: Static = None, bitcast: Static = False) -> tensor:
    """Convert to `dtype`, or with `bitcast` read the same bits as it. Floats narrow by "rtne" or "rtz"."""
    dtype = dtype.element if isinstance(dtype, TileType) else dtype  # as in x.to(y.type)
    check_dtype("dtype", dtype)
    check_choice("fp_downcast_rounding", fp_downcast_rounding, (None, "rtne", "rtz"))
    if bitcast:
        input = to_tensor(input)
        if input.dtype.bits != dtype.bits:
            message = f"cannot bitcast {input.dtype} ({input.dtype.bits} bits) to {dtype} ({dtype.bits} bits)"
            raise ArgumentError("dtype", message, "cast to a type of the same width first")
        return input if input.dtype == dtype else emit("bitcast", input, to=dtype)
    if fp_downcast_rounding:
        input = input if isinstance(input, tensor) else convert(input, float64)
        narrows = input.dtype.is_floating() and dtype.is_floating() and dtype.bits < input.dtype.bits
        if not narrows and input.dtype != dtype:
            message = f"a cast from {input.dtype} to {dtype} does not narrow a float, so it has no rounding mode"
            raise ArgumentError("fp_downcast_rounding", message, "leave fp_downcast_rounding out")
    return convert(input, dtype, fp_downcast_rounding)


def broadcasts_to(source: Shape, target: Shape) -> bool:
    return len(source) <= len(target) and all(a in (1, b) for a, b in zip(source[::-1], target[::-1], strict=False))


def common_shape(*tiles: tensor) -> Shape:
    shape: Shape = ()
    for tile in tiles:
        if not shape:
            shape = tile.shape
        elif tile.shape and tile.shape != shape:
            rank = max(len(shape), len(tile.shape))
            a, b = ((1,) * (rank - len(sizes)) + sizes for sizes in (shape, tile.shape))
            merged = tuple(map(max, a, b))
            if not (broadcasts_to(a, merged) and broadcasts_to(b, merged)):
                hint = "give each its own dimension, as in rows[:, None] and cols[None, :]"
                raise CompilationError(f"shapes {list(shape)} and {list(tile.shape)} do not broadcast", hint=hint)
            shape = merged
    return shape


def stretch(tile: tensor, shape: Shape) -> tensor:
    """Broadcast to a shape that is known to fit."""
    while 0 < len(tile.shape) < len(shape):
        tile = emit("expand_dims", tile, axis=0)
    return tile if tile.shape == shape else emit("broadcast", tile, shape=shape)


def broadcast_all(*tiles: tensor) -> list[tensor]:
    shape = common_shape(*tiles)
    return [tile if tile.shape == shape else stretch(tile, shape) for tile in tiles]


def unify(dtype: Any, *operands: Operand) -> list[tensor]:
    """The operands with one type and one shape."""
    return broadcast_all(*[convert(operand, dtype) for operand in operands])


def _promote_types(a: Any, b: Any) -> Any:
    if a is b or a == b:
        return a
    if a.is_ptr() or b.is_ptr():
        raise CompilationError(f"{a} and {b} have no common type", hint="read through a pointer with tl.load")
    for dtype in (float64, float32, float16):
        if dtype in (a, b):
            return dtype
    if bfloat16 in (a, b):
        return float32
    if a.is_fp8() or b.is_fp8():
        return float16
    return max(a, b, key=lambda dtype: (dtype.bits, dtype.is_int_unsigned()))


def _promote_literal(dtype: Any, number: object) -> Any:
    """A literal takes the tile's type, unless that type cannot express it."""
    if dtype.is_floating() and isinstance(number, int | float):
        return dtype
    own = literal_type(number)
    if not isinstance(number, int) or dtype.is_ptr() or dtype.is_bool():
        return _promote_types(dtype, own)
    if dtype.holds(number):
        return dtype
    for wider in (int32, int64):
        if wider.bits > dtype.bits and wider.holds(number):
            return wider
    if number < 0:
        raise CompilationError(f"{number} is out of range for {dtype}", hint="cast the tile to tl.int64")
    return uint64


def common_type(*operands: Operand) -> Any:
    """The type in which an operation on these operands computes."""
    dtype = None
    for operand in operands:
        if isinstance(operand, tensor):
            dtype = operand.dtype if dtype is None else _promote_types(dtype, operand.dtype)
    for operand in operands:
        if not isinstance(operand, tensor):
            dtype = literal_type(operand) if dtype is None else _promote_literal(dtype, operand)
    return dtype


def arithmetic_type(*operands: Operand) -> Any:
    """As `common_type`, but fp8 is only storage and computes as fp16."""
    dtype = common_type(*operands)
    if dtype.is_ptr():
        raise CompilationError(f"expected numbers, not {dtype}", hint="read through a pointer with tl.load")
    return float16 if dtype.is_fp8() else dtype
