"""The maths functions that every target has."""

from __future__ import annotations

from collections.abc import Callable

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType
from torch_tiles.ir.types import bfloat16, float16, float32, float64, int32, int64, uint8, uint32, uint64
from torch_tiles.language.conversion import arithmetic_type, common_type, convert, to_tensor, unify
from torch_tiles.language.tile import Operand, Static, emit, method, tensor

_FLOATS = (float32, float64, float16, bfloat16)


def _checked(name: str, accepted: tuple[DType, ...], *operands: Operand) -> list[tensor]:
    dtype = common_type(*operands)
    if accepted[0].is_floating() and all(isinstance(operand, int) for operand in operands):
        dtype = accepted[0]
    if dtype not in accepted:
        message = f"{name} is not defined on {dtype}; it accepts {', '.join(map(str, accepted))}"
        raise CompilationError(message, hint=f"cast first, as in x.to(tl.{accepted[0].name.replace('fp', 'float')})")
    return unify(dtype, *operands)


def _unary(name: str, accepted: tuple[DType, ...] = (float32, float64)) -> Callable[[Operand], tensor]:
    def function(x: Operand) -> tensor:
        return emit("math", *_checked(name, accepted, x), function=name)

    function.__name__ = function.__qualname__ = name
    return method(function)


exp = _unary("exp")
exp2 = _unary("exp2")
log = _unary("log")
log2 = _unary("log2")
cos = _unary("cos")
sin = _unary("sin")
sqrt = _unary("sqrt")
sqrt_rn = _unary("sqrt_rn", (float32,))
rsqrt = _unary("rsqrt")
erf = _unary("erf")
floor = _unary("floor")
ceil = _unary("ceil")


@method
def abs(x: Operand) -> tensor:
    x = to_tensor(x)
    if x.dtype.is_fp8():
        return emit("bitcast", emit("bitcast", x, to=uint8) & 0x7F, to=x.dtype)
    return x if arithmetic_type(x).is_int_unsigned() else emit("abs", x)


def div_rn(x: Operand, y: Operand) -> tensor:
    """`x / y`, rounded to nearest as IEEE 754 asks."""
    return emit("div", *_checked("div_rn", (float32,), x, y), exact=True)


def fdiv(x: Operand, y: Operand, ieee_rounding: Static = False) -> tensor:
    """Float division, which gives fp32 for 16-bit floats."""
    x, y = (convert(side, float32) if side.dtype.bits < 32 else side for side in _checked("fdiv", _FLOATS, x, y))
    return emit("div", x, y, exact=True) if ieee_rounding else emit("div", x, y)


def fma(x: Operand, y: Operand, z: Operand) -> tensor:
    """`x * y + z`, rounded once."""
    return emit("fma", *_checked("fma", _FLOATS, x, y, z))


def umulhi(x: Operand, y: Operand) -> tensor:
    """The high half of the double-width product, with both operands read as unsigned."""
    x, y = _checked("umulhi", (int32, uint32, int64, uint64), x, y)
    return convert(emit("mulhi", *unify(uint32 if x.dtype.bits == 32 else uint64, x, y)), x.dtype)
