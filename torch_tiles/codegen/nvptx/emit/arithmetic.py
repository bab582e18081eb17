"""Elementwise ops as a GPU does them: approximate maths, two 16-bit values at a time, and bounds on integers."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.analysis import intervals
from torch_tiles.codegen.analysis.intervals import Interval
from torch_tiles.codegen.arithmetic import Arithmetic
from torch_tiles.codegen.llvm import F16, F32, I1, I16, I32, I64, constant, intrinsic
from torch_tiles.codegen.nvptx import libdevice
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.packing import Part, Register, from_bits, pack, scalar, unpack
from torch_tiles.codegen.nvptx.emit.ptx import FALSE, TRUE, known
from torch_tiles.devices import Architecture
from torch_tiles.errors import CompilationError, Location
from torch_tiles.ir import DType, Op
from torch_tiles.ir.ops import COMPARISONS
from torch_tiles.ir.types import bfloat16, float8e4nv, float8e5, float16, float32, int1, int32

_PAIR_NAMES = {float16: "f16x2", bfloat16: "bf16x2", float8e4nv: "e4m3x2", float8e5: "e5m2x2"}
_APPROXIMATE = {"exp2": "ex2.approx.ftz.f32", "sqrt": "sqrt.approx.ftz.f32", "rsqrt": "rsqrt.approx.ftz.f32"}
_NEAR = {32: 1 << 29, 64: 1 << 61}  # by width: sums and differences of numbers below this cannot wrap
# Minimax fits, lowest power first. Below the split erf(x) = x + x P(x^2); above it erf(x) = 1 - 2^(x Q(x)).
_ERF_SPLIT = 0.9375
_ERF_P = (0.12837915, -0.3761248, 0.112816185, -0.02675861, 0.00498077, -0.00059256016)
_ERF_Q = (-1.6283151, -0.9162502, -0.1533991, 0.03439511, -0.0053088437, 0.0004789899, -1.753304e-05)


class GpuArithmetic(Arithmetic):
    pointer_type = ptx.GLOBAL_POINTER

    def __init__(self, builder: ll.IRBuilder, arch: Architecture) -> None:
        super().__init__(builder)
        self.arch = arch
        self.library_calls: dict[str, libdevice.Call] = {}
        self._location: Location | None = None
        self._intervals: dict[ll.Value, Interval] = {}
        self._roots: dict[ll.Value, tuple[ll.Value, int]] = {}  # small indices, as another value plus a constant
        self._shared: dict[tuple[Hashable, ...], ll.Value] = {}

    def lower_registers(self, op: Op, operands: Sequence[Register]) -> Register:
        self._location = op.location
        if op.opcode == "hint":
            return operands[0]
        if op.opcode == "select" and (condition := known(operands[0])) is not None:
            return operands[1 if condition else 2]
        if op.opcode == "cast" and op.operands[0].dtype == bfloat16:
            rounding = op.attributes.get("rounding") or "rtne"
            return self.cast(self._widen_bf16(operands[0]), float32, op.result.dtype, rounding)
        return self.lower(op, [scalar(self.builder, operand) for operand in operands])

    def _widen_bf16(self, register: Register) -> ll.Value:
        if not isinstance(register, Part):
            return self.widen_16(register, bfloat16)
        builder, word = self.builder, register.word
        return builder.bitcast(builder.and_(word, I32(-65536)) if register.place else builder.shl(word, I32(16)), F32)

    def widen_anew(self, part: Part, zero: ll.Value) -> ll.Value:
        """A 16-bit float as fp32, by way of a zero that keeps the assembler from reusing an earlier result."""
        if part.type == F16:
            return self.widen_16(scalar(self.builder, part._replace(word=self.builder.xor(part.word, zero))), float16)
        return ptx.compute(self.builder, "prmt.b32", F32, part.word, zero, I32(0x3244 if part.place else 0x1044))

    # Two elements in one instruction.

    def works_in_pairs(self, op: Op) -> bool:
        if op.opcode in ("add", "sub", "mul", "fma"):
            dtype = op.result.dtype
            return dtype == float16 or (dtype == bfloat16 and self.arch.has_bf16_arithmetic)
        if op.opcode != "cast" or op.attributes.get("rounding") == "rtz":
            return False
        source, target = op.operands[0].dtype, op.result.dtype
        return self._converts_pairs(target) or (source.is_fp8() and self._converts_pairs(source))

    def _converts_pairs(self, dtype: DType) -> bool:
        return dtype in _PAIR_NAMES and (dtype.bits == 16 or self.arch.has_fp8_conversions)

    def lower_pair(self, op: Op, low: Sequence[Register], high: Sequence[Register]) -> list[Register]:
        builder, source, target = self.builder, op.operands[0].dtype, op.result.dtype
        if op.opcode != "cast":
            words = [pack(builder, pair)[0] for pair in zip(low, high, strict=True)]
            word = ptx.compute(builder, f"{op.opcode}.rn.{_PAIR_NAMES[target]}", I32, *words)
            return unpack(builder, [word], self.type_of(target), 2)
        pair = [low[0], high[0]]
        if source.is_fp8() and self._converts_pairs(source):
            word = ptx.compute(builder, f"cvt.rn.f16x2.{_PAIR_NAMES[source]}", I32, *pack(builder, pair))
            pair, source = unpack(builder, [word], F16, 2), float16
        if source == target:
            return pair
        if not self._converts_pairs(target):
            return [self.cast(scalar(builder, each), source, target) for each in pair]
        first, second = (self.cast(scalar(builder, each), source, float32) for each in pair)
        name = f"cvt.rn{'.satfinite' if target.is_fp8() else ''}.{_PAIR_NAMES[target]}.f32"
        word = ptx.compute(builder, name, I16 if target.is_fp8() else I32, second, first)
        return unpack(builder, [word], self.type_of(target), 2)

    # Integers and predicates.

    def bound(self, value: ll.Value, low: int, high: int) -> ll.Value:
        """Note that a signed integer lies between two numbers."""
        if not isinstance(value, ll.Constant):
            self._intervals[value] = low, high
        return value

    def interval(self, value: ll.Value) -> Interval:
        if (number := known(value)) is not None:
            return number, number
        return self._intervals.get(value) or intervals.everything(value.type.width)

    def integer_op(self, opcode: str, operands: Sequence[ll.Value], dtype: DType) -> ll.Value:
        if dtype == int1 and opcode in ("and", "or"):
            for settled, other in (operands, operands[::-1]):
                if (truth := known(settled)) is not None:
                    return other if bool(truth) == (opcode == "and") else settled
        if not dtype.is_int_signed() or len(operands) != 2:
            return super().integer_op(opcode, operands, dtype)
        a, b = map(self.interval, operands)
        if opcode in COMPARISONS:
            outcome = intervals.decide(opcode, a, b)
            return self._compare(opcode, operands[0], operands[1], dtype) if outcome is None else I1(int(outcome))
        if opcode == "add" and b == (0, 0):
            return operands[0]
        if opcode == "and" and (known(operands[1]) or 0) < 0:
            operands = [self._with_offset_last(operands[0]), operands[1]]
        low, high = intervals.combine(opcode, a, b, dtype.bits)
        if low == high:
            return self.constant(low, dtype)
        result = self.bound(super().integer_op(opcode, operands, dtype), low, high)
        if opcode in ("add", "sub") and max(-low, high) < _NEAR.get(dtype.bits, 0):
            self._note_root(result, opcode, *operands)
        return result

    def _with_offset_last(self, value: ll.Value) -> ll.Value:
        """`start + (lane + 8)` as `(start + lane) + 8`. LLVM then sees which registers agree once bits are cleared."""
        if isinstance(value, ll.Instruction) and value.opname == "add":
            for start, coordinate in (value.operands, value.operands[::-1]):
                if not isinstance(coordinate, ll.Constant) and coordinate in self._roots:
                    lane, offset = self._roots[coordinate]
                    return self.builder.add(self._once("add", start, lane), value.type(offset))
        return value

    def _note_root(self, result: ll.Value, opcode: str, a: ll.Value, b: ll.Value) -> None:
        if opcode == "add" and (isinstance(a, ll.Constant) or (b in self._roots and a not in self._roots)):
            a, b = b, a
        if isinstance(a, ll.Constant):
            return
        root, offset = self._roots.get(a, (a, 0))
        if (number := known(b)) is not None:
            self._roots[result] = root, offset + (number if opcode == "add" else -number)
        elif offset:
            self._roots[result] = self._once(opcode, root, b), offset

    def _shared_by_registers(self, key: tuple[Hashable, ...], make: Callable[[], ll.Value]) -> ll.Value:
        if (key := (*key, self.builder.block)) not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _once(self, opcode: str, a: ll.Value, b: ll.Value) -> ll.Value:
        """An op on signed integers that many registers share."""
        dtype, plain = DType(f"int{a.type.width}"), super().integer_op
        bounds = intervals.combine(opcode, self.interval(a), self.interval(b), dtype.bits)
        return self._shared_by_registers((opcode, a, b), lambda: self.bound(plain(opcode, [a, b], dtype), *bounds))

    def _narrowed(self, value: ll.Value) -> ll.Value:
        """As assembly, or LLVM would make the comparisons wide again."""
        saturate = functools.partial(ptx.compute, self.builder, "cvt.sat.s32.s64", I32, value)
        return self._shared_by_registers(("narrow", value), saturate)

    def _widened(self, value: ll.Value) -> ll.Value:
        wide = self._shared_by_registers(("widen", value), lambda: self.builder.sext(value, I64))
        return self.bound(wide, *self.interval(value))

    def _compare(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        """`root + 5 < n` as `5 < n - root` in 32 bits, so that all of a thread's masks need one register."""
        if not isinstance(a, ll.Constant) and a in self._roots:
            root, offset = self._roots[a]
            if max(map(abs, self.interval(root))) < _NEAR[dtype.bits] and abs(offset) < _NEAR[32]:
                near = _NEAR[dtype.bits]
                room = self._once("sub", self._once("min", self._once("max", b, b.type(-near)), b.type(near)), root)
                room = room if dtype == int32 else self._narrowed(room)
                return super().integer_op(opcode, [I32(offset), room], int32)
        return super().integer_op(opcode, [a, b], dtype)

    def resize(self, value: ll.Value, source: DType, bits: int) -> ll.Value:
        resized = super().resize(value, source, bits)
        if source.is_int_signed() and intervals.fits(interval := self.interval(value), bits):
            self.bound(resized, *interval)
            if source == int32 and bits == 64 and not isinstance(value, ll.Constant) and value in self._roots:
                root, offset = self._roots[value]
                if max(map(abs, self.interval(root))) < _NEAR[32]:
                    self._roots[resized] = self._widened(root), offset
        return resized

    def index(self, opcode: str, a: ll.Value, b: ll.Value | int) -> ll.Value:
        """An op on int32."""
        return self.integer_op(opcode, [a, I32(b) if isinstance(b, int) else b], int32)

    def all_of(self, *predicates: ll.Value) -> ll.Value:
        return functools.reduce(lambda a, b: self.integer_op("and", [a, b], int1), predicates, TRUE)

    def any_of(self, *predicates: ll.Value) -> ll.Value:
        return functools.reduce(lambda a, b: self.integer_op("or", [a, b], int1), predicates, FALSE)

    def negate(self, predicate: ll.Value) -> ll.Value:
        truth = known(predicate)
        return self.builder.not_(predicate) if truth is None else I1(int(not truth))

    def choose(self, condition: ll.Value, chosen: ll.Value, other: ll.Value) -> ll.Value:
        truth = known(condition)
        return self.builder.select(condition, chosen, other) if truth is None else chosen if truth else other

    def divide_integers(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        """A GPU never traps on a division. LLVM must not see one by zero, which it would take for dead code."""
        builder, signed = self.builder, dtype.is_int_signed()
        if known(b) not in (None, 0, -1):
            return getattr(builder, ("s" if signed else "u") + opcode)(a, b)
        bits = max(dtype.bits, 32)
        wide = [self.resize(operand, dtype, bits) for operand in (a, b)]
        quotient = ptx.compute(builder, f"div.{'s' if signed else 'u'}{bits}", wide[0].type, *wide)
        quotient = builder.trunc(quotient, a.type)
        return quotient if opcode == "div" else builder.sub(a, builder.mul(quotient, b))

    # Floats.

    def math(self, function: str, value: ll.Value, dtype: DType) -> ll.Value:
        if dtype == float32 and function == "erf":
            return _erf(self.builder, value)
        if dtype == float32 and function == "exp":
            function, value = "exp2", self.builder.fmul(value, constant(F32, math.log2(math.e)))
        if dtype == float32 and function in _APPROXIMATE:
            return ptx.compute(self.builder, _APPROXIMATE[function], F32, value)
        if function in ("sqrt", "sqrt_rn"):
            return ptx.compute(self.builder, f"sqrt.rn.f{dtype.bits}", value.type, value)
        if function in ("floor", "ceil"):
            return super().math(function, value, dtype)
        return self._library_call(f"__nv_{function}{'f' if dtype == float32 else ''}", value.type, [value])

    def extern(self, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        if op.attributes["symbol"] == "__nv_fast_tanhf":  # one instruction, which older versions of libdevice lack
            return ptx.compute(self.builder, "tanh.approx.f32", F32, *operands)
        return self._library_call(op.attributes["symbol"], self.type_of(op.result.element), operands)

    def _library_call(self, symbol: str, result: ll.Type, operands: Sequence[ll.Value]) -> ll.Value:
        call = libdevice.Call(f"{result} ({', '.join(str(operand.type) for operand in operands)})", self._location)
        if not re.fullmatch(r"__nv_\w+", symbol, re.ASCII):
            raise CompilationError(f"libdevice has no function {symbol!r}", self._location)
        if self.library_calls.setdefault(symbol, call).signature != call.signature:
            raise CompilationError(f"{symbol} is called with two signatures", self._location)
        return llvm.call(self.builder, symbol, result, *operands)

    def divide_floats(self, a: ll.Value, b: ll.Value, dtype: DType, exact: bool) -> ll.Value:
        if dtype != float32 or exact:
            return self.builder.fdiv(a, b)
        if isinstance(a, ll.Constant) and a.constant == 1:
            return ptx.compute(self.builder, "rcp.approx.ftz.f32", F32, b)  # one instruction where div.full takes six
        return ptx.compute(self.builder, "div.full.f32", F32, a, b)

    def float_remainder(self, a: ll.Value, b: ll.Value, dtype: DType) -> ll.Value:
        return self._library_call("__nv_fmodf" if dtype == float32 else "__nv_fmod", a.type, [a, b])

    def float_extremum(self, opcode: str, a: ll.Value, b: ll.Value, dtype: DType, propagate_nan: bool) -> ll.Value:
        if dtype == float32:
            return ptx.compute(self.builder, f"{opcode}{'.NaN' if propagate_nan else ''}.f32", F32, a, b)
        result = ptx.compute(self.builder, f"{opcode}.f64", a.type, a, b)
        if not propagate_nan:
            return result
        return self.builder.select(self.builder.fcmp_unordered("uno", a, b), constant(a.type, math.nan), result)

    def float_to_integer(self, value: ll.Value, target: DType) -> ll.Value:
        """`cvt` saturates by itself, but gives zero for NaN only from fp32 to 32 bits or fewer."""
        builder, source = self.builder, 32 if value.type == F32 else 64
        name = f"cvt.rzi.{'s' if target.is_int_signed() else 'u'}{target.bits}.f{source}"
        result = ptx.compute(builder, name, ll.IntType(max(target.bits, 16)), value)
        if 64 in (source, target.bits):
            result = builder.select(builder.fcmp_unordered("uno", value, value), result.type(0), result)
        return from_bits(builder, result, self.type_of(target))


def _polynomial(builder: ll.IRBuilder, coefficients: Sequence[float], x: ll.Value) -> ll.Value:
    total = constant(F32, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = intrinsic(builder, "fma", total, x, constant(F32, coefficient))
    return total


def _erf(builder: ll.IRBuilder, x: ll.Value) -> ll.Value:
    """In fp32, to 2 ulp. libdevice selects each coefficient by the argument's size. Evaluating both polynomials is
    shorter, and runs on the multiply-add units, of which a GPU has twice as many as of those that select."""
    size = intrinsic(builder, "fabs", x)
    near = intrinsic(builder, "fma", _polynomial(builder, _ERF_P, builder.fmul(x, x)), x, x)
    tail = ptx.compute(builder, "ex2.approx.ftz.f32", F32, builder.fmul(_polynomial(builder, _ERF_Q, size), size))
    far = intrinsic(builder, "copysign", builder.fsub(constant(F32, 1), tail), x)
    return builder.select(builder.fcmp_ordered(">=", size, constant(F32, _ERF_SPLIT)), far, near)
