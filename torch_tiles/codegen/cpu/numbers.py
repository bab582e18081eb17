"""Arithmetic as the host does it best.

16-bit floats are held as their bits: without native support LLVM would move them through library calls.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.arithmetic import Arithmetic
from torch_tiles.codegen.cpu import elementary, half
from torch_tiles.codegen.cpu.host import Host, address_of
from torch_tiles.codegen.cpu.real import Real
from torch_tiles.codegen.llvm import F16, F32, F64, I16, I32, I64, constant, shaped_like
from torch_tiles.ir import DType, ElementType
from torch_tiles.ir.types import bfloat16, float16, float32, float64, int64

# The suffix of SLEEF's accurate version, where it is not "_u10".
_SLEEF_SUFFIXES = {"hypot": "_u05"}
# SLEEF gives up on these for large arguments, where libm does not.
_NOT_FROM_SLEEF = ("sinh", "cosh", "asinh", "acosh", "lgamma", "tgamma", "log1p", "erfc")


class HostArithmetic(Arithmetic):
    def __init__(self, builder: ll.IRBuilder, host: Host) -> None:
        super().__init__(builder)
        self.host = host

    def type_of(self, element: ElementType, lanes: int | None = None) -> ll.Type:
        return llvm.vector_of(I16, lanes) if element in (float16, bfloat16) else super().type_of(element, lanes)

    def stored_type(self, element: ElementType) -> ll.Type:
        return llvm.I8 if element.bits == 1 else self.type_of(element)

    @staticmethod
    def argument_type(element: ElementType) -> ll.Type:
        """How Python passes a parameter."""
        return (F64 if element.is_floating() else I64) if isinstance(element, DType) else llvm.POINTER

    def from_argument(self, argument: ll.Value, element: ElementType) -> ll.Value:
        if not isinstance(element, DType):
            return argument
        return self.cast(argument, float64 if element.is_floating() else int64, element)

    def constant(self, number: int | float, dtype: DType, lanes: int | None = None) -> ll.Value:
        if dtype in (float16, bfloat16):
            return self.narrow_16(super().constant(number, float32, lanes), dtype)
        return super().constant(number, dtype, lanes)

    def widen_16(self, value: ll.Value, source: DType) -> ll.Value:
        builder, word = self.builder, shaped_like(value, I32)
        if source == float16 and not self.host.converts_fp16:
            return half.widen(builder, value)
        if source == float16:
            return builder.fpext(builder.bitcast(value, shaped_like(value, F16)), shaped_like(value, F32))
        return builder.bitcast(builder.shl(builder.zext(value, word), constant(word, 16)), shaped_like(value, F32))

    def narrow_16(self, value: ll.Value, target: DType) -> ll.Value:
        builder, word = self.builder, shaped_like(value, I32)
        if target == float16 and not self.host.converts_fp16:
            return half.narrow(builder, value)
        if target == float16:
            return builder.bitcast(builder.fptrunc(value, shaped_like(value, F16)), shaped_like(value, I16))
        bits = builder.bitcast(value, word)
        odd = builder.and_(builder.lshr(bits, constant(word, 16)), constant(word, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, constant(word, 0x7FFF)), odd), constant(word, 16))
        rounded = builder.select(Real(builder, value).is_nan(), constant(word, 0x7FC0), rounded)
        return builder.trunc(rounded, shaped_like(value, I16))

    def float_extremum(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType, propagate_nan: bool) -> ll.Value:
        if not propagate_nan:
            return super().float_extremum(opcode, a, b, dtype, propagate_nan)
        # LLVM's `maximum` also orders the zeros, at twice the cost.
        x, y = Real(self.builder, a), Real(self.builder, b)
        plain = y.unless(x < y if opcode == "min" else x > y, x).bits()  # one instruction, which passes on y's NaN
        return x.from_bits(self.builder.or_(plain, self.builder.sext(x.is_nan(), plain.type))).value

    def divide_integers(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        """Vectors have no integer division, but fp64's is exact enough for 32 bits."""
        if dtype.bits > 32 or llvm.lanes_of(a) is None or isinstance(b, ll.Constant):
            return super().divide_integers(opcode, a, b, dtype)
        builder, one = self.builder, constant(b.type, 1)
        b = builder.select(builder.icmp_unsigned("==", b, constant(b.type, 0)), one, b)
        ratio = Real(builder, builder.fdiv(self.cast(a, dtype, float64), self.cast(b, dtype, float64)))
        if dtype.is_int_signed():  # the least integer over -1 wraps
            past = 2.0 ** (dtype.bits - 1)
            quotient = builder.fptosi(ratio.unless(ratio.compare("==", past), -past).value, a.type)
        else:
            quotient = builder.fptoui(ratio.value, a.type)
        return quotient if opcode == "div" else builder.sub(a, builder.mul(quotient, b))

    def float_to_integer(self, value: ll.Value, target: DType) -> ll.Value:
        """LLVM's saturating conversion goes lane by lane."""
        builder, x, signed = self.builder, Real(self.builder, value), target.is_int_signed()
        least, past = (-(2 ** (target.bits - 1)), 2 ** (target.bits - 1)) if signed else (0, 2**target.bits)
        too_large = x.compare(">=", float(past))
        inside = x.unless(x < float(least), float(least)).unless(builder.or_(too_large, x.is_nan()), 0)
        result = (builder.fptosi if signed else builder.fptoui)(inside.value, shaped_like(value, self.type_of(target)))
        return builder.select(too_large, constant(result.type, past - 1), result)

    def math(self, function: str, value: ll.Value, dtype: DType) -> ll.Value:
        if function in ("sqrt", "sqrt_rn", "rsqrt", "floor", "ceil"):
            return super().math(function, value, dtype)
        return self.library(function, Real(self.builder, value)).value

    def float_remainder(self, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        return self.library("fmod", Real(self.builder, a), Real(self.builder, b)).value

    def library(self, name: str, *arguments: Real) -> Real:
        """A function of C's libm by its fp64 name: inline, else SLEEF's vector version, else lane by lane."""
        first, values = arguments[0], [argument.value for argument in arguments]
        element = llvm.element_of(first.value.type)
        if element == F32 and name in elementary.FUNCTIONS:
            return elementary.FUNCTIONS[name](first)
        lanes = self.host.lanes if element == F32 else self.host.lanes // 2
        symbol = f"Sleef_{name}{'f' if element == F32 else 'd'}{lanes}{_SLEEF_SUFFIXES.get(name, '_u10')}"
        if name not in _NOT_FROM_SLEEF and address_of(symbol):
            return first.like(self._call_by_register(symbol, lanes, values))
        return first.like(self.call_by_lane(name + "f" * (element == F32), element, values))

    def _call_by_register(self, symbol: str, lanes: int, values: Sequence[ll.Value]) -> ll.Value:
        """Scalars take the vector function too, so that a result does not depend on its place in a tile."""
        builder, count = self.builder, llvm.lanes_of(values[0])
        register = ll.VectorType(llvm.element_of(values[0].type), lanes)
        if count is None:
            result = llvm.call(builder, symbol, register, *(llvm.splat(builder, value, lanes) for value in values))
            return builder.extract_element(result, I32(0))
        result = values[0]
        for start in range(0, count, lanes):
            own = [min(start + lane, count - 1) for lane in range(lanes)]
            part = llvm.call(builder, symbol, register, *(llvm.shuffle(builder, value, own) for value in values))
            spread = llvm.shuffle(builder, part, [lane % lanes for lane in range(count)])
            result = llvm.shuffle(builder, result, [lane + count * (lane in own) for lane in range(count)], spread)
        return result
