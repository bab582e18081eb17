"""Elementwise ops of the tile IR as LLVM instructions, on scalars and vectors alike.

    %c: int32 = shl(%a, %b)     ->   %fits = icmp ult %b, 32;  %c = select %fits, (shl %a, %b), 0
    %z: bf16 = add(%x, %y)      ->   narrow(fadd(widen(%x), widen(%y)))

No input gives poison or a trap. A target subclasses `Arithmetic` and overrides the methods of the last section.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.llvm import BF16, F16, F32, F64, I8, I16, I32, constant, intrinsic, shaped_like
from torch_tiles.ir import DType, ElementType, Op
from torch_tiles.ir.types import bfloat16, float8e4b15, float8e4nv, float8e5, float16, float32, float64

_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_PLAIN_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor", "neg": "neg"}
_PLAIN_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "neg": "fneg"}
# Mantissa bits, exponent bias and largest finite value.
_FP8_FORMATS = {float8e4nv: (3, 7, 448.0), float8e5: (2, 15, 57344.0)}


def _bits_of(number: float) -> int:
    return int(struct.unpack("I", struct.pack("f", number))[0])


class Arithmetic:
    pointer_type: ll.Type = llvm.POINTER

    def __init__(self, builder: ll.IRBuilder) -> None:
        self.builder = builder

    def type_of(self, element: ElementType, lanes: int | None = None) -> ll.Type:
        return llvm.vector_of(llvm.number_type(element) if isinstance(element, DType) else self.pointer_type, lanes)

    def constant(self, number: int | float, dtype: DType, lanes: int | None = None) -> ll.Value:
        if dtype.is_fp8():
            return self.cast(self.constant(number, float32, lanes), float32, dtype)
        return constant(self.type_of(dtype, lanes), number)

    def lower(self, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        """The result of `constant`, or of any elementwise op but `inline_asm`. The operands have equal lanes."""
        match op.opcode:
            case "constant":
                return self.constant(op.attributes["value"], op.attributes["dtype"])
            case "hint":
                return operands[0]
            case "select":
                return self.builder.select(*operands)
            case "cast":
                rounding = op.attributes.get("rounding") or "rtne"
                return self.cast(operands[0], op.operands[0].dtype, op.result.dtype, rounding)
            case "bitcast":
                return self.bitcast(operands[0], op.operands[0].element, op.result.element)
            case "offset":
                return self.offset(operands[0], operands[1], op.result.dtype, op.operands[1].dtype)
            case "math":
                return self.math(op.attributes["function"], operands[0], op.result.dtype)
            case "extern":
                return self.extern(op, operands)
        dtype = op.operands[0].dtype
        if dtype.is_int():
            return self.integer_op(op.opcode, operands, dtype)
        if dtype.bits > 16 or self.computes_in_16_bits(op.opcode, dtype):
            return self._float_op(op, operands, dtype)
        result = self._float_op(op, [self.widen(operand, dtype) for operand in operands], float32)
        return result if op.opcode in _RELATIONS else self.narrow(result, dtype)

    def integer_op(self, opcode: str, operands: Sequence[ll.Value], dtype: DType) -> ll.Value:
        builder, signed, a, b = self.builder, dtype.is_int_signed(), operands[0], operands[-1]
        if opcode in _PLAIN_INTEGER:
            return getattr(builder, _PLAIN_INTEGER[opcode])(*operands)
        if opcode in _RELATIONS:
            return (builder.icmp_signed if signed else builder.icmp_unsigned)(_RELATIONS[opcode], a, b)
        match opcode:
            case "div" | "rem":
                return self.divide_integers(opcode, a, b, dtype)
            case "min" | "max":
                return intrinsic(builder, ("s" if signed else "u") + opcode, a, b)
            case "abs":
                return intrinsic(builder, "abs", a, llvm.I1(0)) if signed else a
            case "shr" if signed:
                return builder.ashr(a, intrinsic(builder, "umin", b, constant(b.type, dtype.bits - 1)))
            case "shl" | "shr":
                fits = builder.icmp_unsigned("<", b, constant(b.type, dtype.bits))
                shifted = builder.shl(a, b) if opcode == "shl" else builder.lshr(a, b)
                return builder.select(fits, shifted, constant(a.type, 0))
            case "mulhi":
                wide = shaped_like(a, ll.IntType(2 * dtype.bits))
                extend = builder.sext if signed else builder.zext
                product = builder.mul(extend(a, wide), extend(b, wide))
                return builder.trunc(builder.lshr(product, constant(wide, dtype.bits)), a.type)
        raise NotImplementedError(f"{opcode} is no elementwise op on integers")

    def _float_op(self, op: Op, operands: Sequence[ll.Value], dtype: DType) -> ll.Value:
        builder, a, b = self.builder, operands[0], operands[-1]
        if op.opcode in _PLAIN_FLOAT:
            return getattr(builder, _PLAIN_FLOAT[op.opcode])(*operands)
        if op.opcode in _RELATIONS:
            return (builder.fcmp_unordered if op.opcode == "ne" else builder.fcmp_ordered)(_RELATIONS[op.opcode], a, b)
        match op.opcode:
            case "div":
                return self.divide_floats(a, b, dtype, bool(op.attributes.get("exact")))
            case "rem":
                return self.float_remainder(a, b, dtype)
            case "min" | "max":
                return self.float_extremum(op.opcode, a, b, dtype, bool(op.attributes.get("propagate_nan")))
            case "abs":
                return intrinsic(builder, "fabs", a)
            case "fma":
                return intrinsic(builder, "fma", *operands)
        raise NotImplementedError(f"{op.opcode} is no elementwise op on floats")

    def offset(self, pointer: ll.Value, count: ll.Value, pointee: DType, count_type: DType) -> ll.Value:
        index = self.resize(count, count_type, 64)
        return self.builder.gep(pointer, [index], source_etype=llvm.memory_type(pointee))

    def to_memory(self, value: ll.Value, dtype: DType) -> ll.Value:
        """The value as `llvm.memory_type` holds it."""
        return self.builder.zext(value, shaped_like(value, I8)) if dtype.is_bool() else value

    def from_memory(self, value: ll.Value, dtype: DType) -> ll.Value:
        return self.builder.icmp_unsigned("!=", value, constant(value.type, 0)) if dtype.is_bool() else value

    # Conversions.

    def bitcast(self, value: ll.Value, source: ElementType, target: ElementType) -> ll.Value:
        result = self.type_of(target, llvm.lanes_of(value))
        if source.is_ptr() == target.is_ptr():
            return self.builder.bitcast(value, result)
        return self.builder.ptrtoint(value, result) if source.is_ptr() else self.builder.inttoptr(value, result)

    def resize(self, value: ll.Value, source: DType, bits: int) -> ll.Value:
        """An integer at another width."""
        builder = self.builder
        change = builder.trunc if bits < source.bits else builder.sext if source.is_int_signed() else builder.zext
        return change(value, shaped_like(value, ll.IntType(bits)))

    def cast(self, value: ll.Value, source: DType, target: DType, rounding: str = "rtne") -> ll.Value:
        """Like PyTorch, this goes through fp32 to and from every narrower float."""
        builder = self.builder
        if source == target:
            return value
        if source.is_floating() and source.bits < 32:
            return self.cast(self.widen(value, source), float32, target, rounding)
        if target.is_bool():
            differs = builder.icmp_unsigned if source.is_int() else builder.fcmp_unordered
            return differs("!=", value, constant(value.type, 0))
        if target.is_int():
            return self.resize(value, source, target.bits) if source.is_int() else self.float_to_integer(value, target)
        if target.bits < 32:
            return self.narrow(self.cast(value, source, float32, rounding), target, rounding)
        result = self.type_of(target, llvm.lanes_of(value))
        if source.is_int():
            return builder.sitofp(value, result) if source.is_int_signed() else builder.uitofp(value, result)
        if target == float64:
            return builder.fpext(value, result)
        nearest = builder.fptrunc(value, result)
        if rounding == "rtne":
            return nearest
        return self._toward_zero(nearest, builder.fpext(nearest, shaped_like(value, F64)), value, 32)

    def widen(self, value: ll.Value, source: DType) -> ll.Value:
        """A 16-bit or 8-bit float as fp32."""
        if source.is_fp8():
            return self.widen_16(self.fp8_to_half(value, source), float16)
        return self.widen_16(value, source)

    def narrow(self, value: ll.Value, target: DType, rounding: str = "rtne") -> ll.Value:
        """An fp32 value as a 16-bit or 8-bit float."""
        if target == float8e4b15:
            return self._half_to_fp8e4b15(self.narrow(value, float16, "rtz"))
        nearest = self.narrow_to_fp8(value, target) if target.is_fp8() else self.narrow_16(value, target)
        if rounding == "rtne":
            return nearest
        return self._toward_zero(nearest, self.widen(nearest, target), value, target.bits)

    def _toward_zero(self, nearest: ll.Value, widened: ll.Value, exact: ll.Value, bits: int) -> ll.Value:
        builder, integer = self.builder, shaped_like(nearest, ll.IntType(bits))
        grew = builder.fcmp_ordered(">", intrinsic(builder, "fabs", widened), intrinsic(builder, "fabs", exact))
        return builder.bitcast(
            builder.sub(builder.bitcast(nearest, integer), builder.zext(grew, integer)), nearest.type
        )

    def _half_to_fp8e4b15(self, value: ll.Value) -> ll.Value:
        builder, short = self.builder, shaped_like(value, I16)
        bits = builder.bitcast(value, short)
        magnitude = intrinsic(builder, "umin", builder.and_(bits, constant(short, 0x7FFF)), constant(short, 0x3F00))
        rounded = builder.lshr(builder.add(magnitude, constant(short, 0x40)), constant(short, 7))
        sign = builder.and_(builder.lshr(bits, constant(short, 8)), constant(short, 0x80))
        return builder.trunc(builder.or_(rounded, sign), shaped_like(value, I8))

    # What differs by target.

    def math(self, function: str, value: ll.Value, dtype: DType) -> ll.Value:
        """One of MATH_FUNCTIONS on fp32 or fp64. These defaults are the ones that every target has."""
        if function == "rsqrt":
            return self.builder.fdiv(constant(value.type, 1), intrinsic(self.builder, "sqrt", value))
        return intrinsic(
            self.builder, {"sqrt": "sqrt", "sqrt_rn": "sqrt", "floor": "floor", "ceil": "ceil"}[function], value
        )

    def extern(self, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        """By default a call of the symbol, lane by lane."""
        return self.call_by_lane(op.attributes["symbol"], self.type_of(op.result.element), operands)

    def call_by_lane(self, symbol: str, result: ll.Type, operands: Sequence[ll.Value]) -> ll.Value:
        builder, lanes = self.builder, llvm.lanes_of(operands[0]) if operands else None
        if lanes is None:
            return llvm.call(builder, symbol, result, *operands)
        results = ll.Constant(ll.VectorType(result, lanes), None)
        for lane in range(lanes):
            scalars = [builder.extract_element(operand, I32(lane)) for operand in operands]
            results = builder.insert_element(results, llvm.call(builder, symbol, result, *scalars), I32(lane))
        return results

    def computes_in_16_bits(self, opcode: str, dtype: DType) -> bool:
        """Whether the op runs on fp16 or bf16 as it is. If not, it runs on fp32 and its result is rounded."""
        return False

    def divide_floats(self, a: ll.Value, b: ll.Value, dtype: DType, exact: bool) -> ll.Value:
        return self.builder.fdiv(a, b)

    def float_remainder(self, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        """C's fmod. NVPTX's frem is inexact, so that target must override this."""
        return self.builder.frem(a, b)

    def float_extremum(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType, propagate_nan: bool) -> ll.Value:
        return intrinsic(self.builder, opcode + ("imum" if propagate_nan else "num"), a, b)

    def divide_integers(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        """`div` or `rem`. Dividing by zero, or the least integer by -1, divides by one instead."""
        builder = self.builder
        undefined = builder.icmp_unsigned("==", b, constant(b.type, 0))
        if dtype.is_int_signed():
            least = builder.icmp_signed("==", a, constant(a.type, 1 << (dtype.bits - 1)))
            overflows = builder.and_(least, builder.icmp_signed("==", b, constant(b.type, -1)))
            undefined = builder.or_(undefined, overflows)
        divisor = builder.select(undefined, constant(b.type, 1), b)
        return getattr(builder, ("s" if dtype.is_int_signed() else "u") + opcode)(a, divisor)

    def float_to_integer(self, value: ll.Value, target: DType) -> ll.Value:
        """Truncates and saturates fp32 or fp64. NaN gives zero."""
        result = self.type_of(target, llvm.lanes_of(value))
        name = f"llvm.fpto{'s' if target.is_int_signed() else 'u'}i.sat"
        return llvm.call(
            self.builder, f"{name}.{llvm.type_suffix(result)}.{llvm.type_suffix(value.type)}", result, value
        )

    def widen_16(self, value: ll.Value, source: DType) -> ll.Value:
        return self.builder.fpext(value, shaped_like(value, F32))

    def narrow_16(self, value: ll.Value, target: DType) -> ll.Value:
        """From fp32, to the nearest even."""
        return self.builder.fptrunc(value, shaped_like(value, BF16 if target == bfloat16 else F16))

    def fp8_to_half(self, value: ll.Value, source: DType) -> ll.Value:
        builder, short, half = self.builder, shaped_like(value, I16), shaped_like(value, F16)
        if source == float8e5:
            return builder.bitcast(builder.shl(builder.zext(value, short), constant(short, 8)), half)
        # The sign extends into the top exponent bit, which the mask clears.
        bits = builder.and_(builder.shl(builder.sext(value, short), constant(short, 7)), constant(short, 0xBF80))
        with_bias_15 = builder.bitcast(bits, half)
        if source == float8e4b15:
            return with_bias_15
        scaled = builder.fmul(self.widen_16(with_bias_15, float16), constant(shaped_like(value, F32), 256))
        is_nan = builder.icmp_unsigned("==", builder.or_(value, constant(value.type, 0x80)), constant(value.type, 0xFF))
        return self.narrow_16(builder.select(is_nan, constant(scaled.type, float("nan")), scaled), float16)

    def narrow_to_fp8(self, value: ll.Value, target: DType) -> ll.Value:
        """From fp32 to fp8e4nv or fp8e5, to the nearest even and saturating."""
        builder, word = self.builder, shaped_like(value, I32)
        mantissa, bias, largest = _FP8_FORMATS[target]
        dropped, bits = 23 - mantissa, builder.bitcast(value, word)
        magnitude = builder.and_(bits, constant(word, 0x7FFFFFFF))
        magnitude = intrinsic(builder, "umin", magnitude, constant(word, _bits_of(largest)))
        odd = builder.and_(builder.lshr(magnitude, constant(word, dropped)), constant(word, 1))
        rebiased = builder.add(magnitude, constant(word, (1 << (dropped - 1)) - 1 - ((127 - bias) << 23)))
        normal = builder.lshr(builder.add(rebiased, odd), constant(word, dropped))
        # Adding a float whose last place is the least subnormal rounds to a multiple of that.
        pivot = 2.0 ** (24 - bias - mantissa)
        shifted = builder.fadd(builder.bitcast(magnitude, value.type), constant(value.type, pivot))
        subnormal = builder.sub(builder.bitcast(shifted, word), constant(word, _bits_of(pivot)))
        is_subnormal = builder.icmp_unsigned("<", magnitude, constant(word, _bits_of(2.0 ** (1 - bias))))
        code = builder.select(is_subnormal, subnormal, normal)
        code = builder.or_(code, builder.and_(builder.lshr(bits, constant(word, 24)), constant(word, 0x80)))
        code = builder.select(builder.fcmp_unordered("!=", value, value), constant(word, 0x7F), code)
        return builder.trunc(code, shaped_like(value, I8))
