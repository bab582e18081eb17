"""Operators on tiles, and the functions that choose between values."""

from __future__ import annotations

from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType
from torch_tiles.ir.types import bfloat16, float16, float32, int1, int32, int64, uint8
from torch_tiles.language.constants import PropagateNan
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import arithmetic_type, broadcast_all, common_type, convert, to_tensor, unify
from torch_tiles.language.tile import Operand, Static, emit, method, tensor

_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_PLAIN = {"+": "add", "-": "sub", "*": "mul"}
_BITWISE = {"&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "shr"}
_ABSENT = {"**": "multiply, or call libdevice.pow", "@": "call tl.dot"}


def _is_pointer(value: Operand) -> bool:
    return isinstance(value, tensor) and value.dtype.is_ptr()


@method
def apply_operator(x: Operand, y: Operand, symbol: str) -> Any:
    if symbol in ("==", "!=") and (x is None or y is None):
        return symbol == "!="
    if symbol in _ABSENT:
        raise CompilationError(f"tiles have no {symbol} operator", hint=_ABSENT[symbol])
    if _is_pointer(x) or _is_pointer(y):
        return _pointer_operator(x, y, symbol)
    if symbol in _COMPARISONS:
        return emit(_COMPARISONS[symbol], *unify(_comparison_type(x, y, symbol), x, y))
    dtype = arithmetic_type(x, y)
    if symbol in _PLAIN:
        return emit(_PLAIN[symbol], *unify(dtype, x, y))
    if symbol in _BITWISE:
        return _bitwise(x, y, symbol, dtype)
    return _divide(x, y, symbol, dtype)


def _comparison_type(x: Operand, y: Operand, symbol: str) -> DType:
    """A literal that the tile's type cannot hold is compared as in Triton."""
    tile, number = (x, y) if isinstance(x, tensor) else (y, x)
    if isinstance(number, int | float) and not (dtype := arithmetic_type(tile)).holds(number):
        if dtype in (float16, bfloat16):
            return float32
        if dtype.is_int() and symbol in ("==", "!="):  # so that int32 bits can equal 0xFF800000
            return arithmetic_type(tile, to_tensor(number))
    return arithmetic_type(x, y)


def _bitwise(x: Operand, y: Operand, symbol: str, dtype: DType) -> tensor:
    if not dtype.is_int():
        hint = "put comparisons in parentheses, or take a float's bits with .to(tl.int32, bitcast=True)"
        types = " and ".join(str(common_type(side)) for side in (x, y))
        raise CompilationError(f"invalid operands of type {types}: {symbol} needs integers or booleans", hint=hint)
    if symbol == ">>" and isinstance(x, tensor) and x.dtype.kind != dtype.kind and not x.dtype.is_bool():
        dtype = DType(f"{x.dtype.kind}{dtype.bits}")  # the count's type must not decide whether the sign is kept
    return emit(_BITWISE[symbol], *unify(dtype, x, y))


def _divide(x: Operand, y: Operand, symbol: str, dtype: DType) -> tensor:
    if symbol == "/" or dtype.is_floating():
        if symbol == "//":
            raise CompilationError(f"// needs integers, not {dtype}", hint="write tl.floor(x / y)")
        dtype = dtype if dtype.is_floating() and dtype.bits == 64 else float32
    elif not dtype.is_int_signed() and any(isinstance(v, tensor) and v.dtype.is_int_signed() for v in (x, y)):
        message = f"Cannot use {symbol} on {common_type(x)} and {common_type(y)} because they have different signedness"
        raise CompilationError(message, hint="cast one side with .to()")
    return emit("rem" if symbol == "%" else "div", *unify(dtype, x, y))


def _pointer_operator(x: Operand, y: Operand, symbol: str) -> tensor:
    if symbol in _COMPARISONS:
        return emit(_COMPARISONS[symbol], *unify(int64, x, y))
    if symbol == "+" and not _is_pointer(x):
        x, y = y, x
    if symbol == "-" and isinstance(y, int):
        symbol, y = "+", -y
    x, count = to_tensor(x), to_tensor(y)
    if symbol not in ("+", "-") or not count.dtype.is_int():
        hint = "a pointer moves by adding or subtracting integers; read its value with tl.load"
        raise CompilationError(f"{x.dtype} {symbol} {count.dtype} is not defined", hint=hint)
    if count.dtype.bits < 32:
        count = convert(count, int32)
    if symbol == "-":
        count = negate(count if count.dtype.is_int_signed() else convert(count, int64))
    return emit("offset", *broadcast_all(x, count))


def add(x: Operand, y: Operand, sanitize_overflow: Static = True) -> tensor:
    """`x + y`. Integers wrap, whatever `sanitize_overflow` says."""
    return apply_operator(x, y, "+")


def sub(x: Operand, y: Operand, sanitize_overflow: Static = True) -> tensor:
    return apply_operator(x, y, "-")


def mul(x: Operand, y: Operand, sanitize_overflow: Static = True) -> tensor:
    return apply_operator(x, y, "*")


@method
def negate(x: tensor) -> tensor:
    if x.dtype.is_fp8():
        return emit("bitcast", emit("bitcast", x, to=uint8) ^ 0x80, to=x.dtype)
    return emit("neg", convert(x, arithmetic_type(x)))


@method
def invert(x: tensor) -> tensor:
    if not x.dtype.is_int():
        raise CompilationError(f"~ needs integers or booleans, not {x.dtype}", hint="compare first, as in ~(x > 0)")
    return emit("xor", *unify(x.dtype, x, -1))


@method
def logical_and(x: Operand, y: Operand) -> tensor:
    return emit("and", *unify(int1, x, y))


@method
def logical_or(x: Operand, y: Operand) -> tensor:
    return emit("or", *unify(int1, x, y))


def where(condition: Operand, x: Operand, y: Operand) -> tensor:
    """Elements of `x` where the condition holds and of `y` elsewhere. Both are always evaluated."""
    dtype = common_type(x, y)
    return emit("select", *broadcast_all(convert(condition, int1), convert(x, dtype), convert(y, dtype)))


def _extremum(opcode: str, x: Operand, y: Operand, propagate_nan: Static) -> tensor:
    if not isinstance(propagate_nan, PropagateNan):
        hint = "use tl.PropagateNan.ALL or tl.PropagateNan.NONE"
        raise ArgumentError("propagate_nan", f"propagate_nan cannot be {propagate_nan!r}", hint)
    dtype = arithmetic_type(x, y)
    # As in Triton. In fp16, the floor in tl.maximum(x, 1e-12) would round to zero.
    widens = dtype == bfloat16 or (dtype == float16 and (isinstance(x, float) or isinstance(y, float)))
    operands = unify(float32 if widens else dtype, x, y)
    if propagate_nan is PropagateNan.ALL and dtype.is_floating():
        return emit(opcode, *operands, propagate_nan=True)
    return emit(opcode, *operands)


def minimum(x: Operand, y: Operand, propagate_nan: Static = PropagateNan.NONE) -> tensor:
    """The smaller of each pair. A NaN is ignored unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extremum("min", x, y, propagate_nan)


def maximum(x: Operand, y: Operand, propagate_nan: Static = PropagateNan.NONE) -> tensor:
    """The larger of each pair. A NaN is ignored unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extremum("max", x, y, propagate_nan)


def clamp(x: Operand, min: Operand, max: Operand, propagate_nan: Static = PropagateNan.NONE) -> tensor:
    """`x` limited to the range from `min` to `max`."""
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


@method
def cdiv(x: Operand, div: Operand) -> Any:
    """`x / div` rounded up, for `x >= 0` and `div > 0`."""
    return (x + (div - 1)) // div
