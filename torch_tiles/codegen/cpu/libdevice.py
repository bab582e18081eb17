"""NVIDIA's libdevice on the host. A symbol such as `__nv_log1pf` or `__nv_float2int_rd` is looked up by its stem.

Missing are the arithmetic and the integer-to-float conversions that round in a chosen direction, the modified Bessel
functions, `rcp64h` and `byte_perm`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.cpu.numbers import HostArithmetic
from torch_tiles.codegen.cpu.real import Real
from torch_tiles.codegen.llvm import F64, I1, I32, I64, constant, intrinsic, shaped_like
from torch_tiles.errors import CompilationError
from torch_tiles.ir import Op
from torch_tiles.ir.types import float32, float64, int32, uint32, uint64

Lowering = Callable[[HostArithmetic, Op, Sequence[ll.Value]], ll.Value]
Formula = Callable[..., Real]  # takes the arithmetic, then the operands

_LIBM = """sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp exp2 exp10 expm1 log log2 log10 log1p
    pow cbrt hypot erf erfc lgamma tgamma fmod remainder nextafter fdim logb j0 j1 y0 y1"""
_INTRINSICS = "fabs floor ceil trunc rint nearbyint round sqrt copysign fma"
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_SYMBOLS: dict[str, Lowering] = {}


class LibdeviceArithmetic(HostArithmetic):
    def extern(self, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        return _SYMBOLS[op.attributes["symbol"].removeprefix("__nv_")](self, op, operands)


def refuse_gpu_only(op: Op) -> None:
    hint = "run the kernel on a GPU, or on CPU tensors inside `with tt.emulate():`"
    if op.opcode == "inline_asm":
        raise CompilationError("inline assembly is PTX, which the CPU cannot run", op.location, hint)
    if op.opcode == "extern":
        symbol = op.attributes["symbol"]
        if not symbol.startswith("__nv_") or symbol.removeprefix("__nv_") not in _SYMBOLS:
            raise CompilationError(f"`{symbol}` has no version for the CPU", op.location, hint)


def _define(stems: str, lowering: Lowering) -> None:
    _SYMBOLS.update(dict.fromkeys(stems.split(), lowering))


def _formula(stems: str, formula: Formula, in_fp64: bool = False) -> None:
    """`in_fp64` is for formulas that would lose digits, or overflow halfway, in fp32."""

    def lowering(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        working = float64 if in_fp64 else op.result.dtype
        pairs = zip(operands, op.operands, strict=True)
        reals = [Real(host.builder, host.cast(number, value.dtype, working)) for number, value in pairs]
        return host.cast(formula(host, *reals).value, working, op.result.dtype)

    _define(stems, lowering)


def _both(name: str) -> str:
    return f"{name} {name}f"


def _library(name: str) -> Formula:
    return lambda host, *reals: host.library(name, *reals)


def _intrinsic(name: str) -> Formula:
    return lambda host, first, *rest: first.intrinsic(name, *rest)


def _length(host: HostArithmetic, *sides: Real) -> Real:
    return functools.reduce(lambda a, b: host.library("hypot", a, b), sides)


def _sin_pi(host: HostArithmetic, x: Real) -> Real:
    whole = x.intrinsic("rint")
    odd = abs(whole - (whole * 0.5).intrinsic("rint") * 2) > 0
    sine = host.library("sin", (x - whole) * math.pi)
    return sine.unless(odd, -sine).unless(sine.compare("==", 0), x * 0)


def _cos_pi(host: HostArithmetic, x: Real) -> Real:
    return _sin_pi(host, 0.5 - abs(x - (x * 0.5).intrinsic("rint") * 2))


def _inverse_erf(host: HostArithmetic, p: Real, q: Real) -> Real:
    """The x >= 0 with erf(x) = p and erfc(x) = q, of which the smaller must be exact."""
    small = p < 0.5
    logarithm = host.library("log", (q * (p + 1))).unless(small, host.library("log1p", -(p * p)))
    # Winitzki's approximation has three digits, and each Newton step on log(erfc) doubles them.
    middle, scaled = logarithm * 0.5 + 2 / (math.pi * 0.147), logarithm / -0.147
    x = (middle.times_plus(middle, scaled).intrinsic("sqrt") - middle).intrinsic("sqrt")
    x = x.unless(p < 1e-3, p * (math.sqrt(math.pi) / 2))
    for _ in range(3):
        tail = host.library("erfc", x)
        excess = (tail - q).unless(small, p - host.library("erf", x))
        slope = host.library("exp", x.times_plus(x, host.library("log", tail))) * (math.sqrt(math.pi) / 2)
        x = host.library("log1p", excess / q).times_plus(slope, x)
    return x.unless(q.compare("==", 0), math.inf)


def _inverse_erfc(host: HostArithmetic, y: Real) -> Real:
    return _inverse_erf(host, abs(1 - y), y.unless(y > 1, 2 - y)).intrinsic("copysign", 1 - y)


def _scaled_erfc(host: HostArithmetic, x: Real) -> Real:
    square = x * x
    grown = host.library("exp", square) * host.library("erfc", x)
    direct = grown.unless(abs(x) < 26, grown.times_plus(x.intrinsic("fma", x, -square), grown))
    series = (0.5 / square).polynomial([1, -1, 3, -15, 105, -945, 10395, -135135]) * (1 / math.sqrt(math.pi)) / x
    return direct.unless(x > 25, series)


for _name in _LIBM.split():
    _formula(_both(_name), _library(_name))
for _name in ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10", "pow"):
    _formula(f"fast_{_name}f", _library(_name))
for _name in _INTRINSICS.split():
    _formula(_both(_name), _intrinsic(_name))
_formula(_both("fmin"), _intrinsic("minnum"))
_formula(_both("fmax"), _intrinsic("maxnum"))
_formula("fmaf_rn fma_rn", _intrinsic("fma"))
_formula("fsqrt_rn dsqrt_rn", _intrinsic("sqrt"))
_formula("fadd_rn dadd_rn", lambda host, a, b: a + b)
_formula("fsub_rn dsub_rn", lambda host, a, b: a - b)
_formula("fmul_rn dmul_rn", lambda host, a, b: a * b)
_formula("fdiv_rn ddiv_rn fast_fdividef", lambda host, a, b: a / b)
_formula("frcp_rn drcp_rn", lambda host, x: 1 / x)
_formula(_both("rsqrt"), lambda host, x: 1 / x.intrinsic("sqrt"))
_formula("frsqrt_rn", lambda host, x: 1 / x.intrinsic("sqrt"), in_fp64=True)
_formula("saturatef", lambda host, x: x.like(0).unless(x > 0, x).unless(x > 1, 1))
_formula(_both("rcbrt"), lambda host, x: 1 / host.library("cbrt", x))
_formula(f"{_both('norm3d')} {_both('norm4d')}", _length, in_fp64=True)
_formula(
    " ".join(map(_both, ("rhypot", "rnorm3d", "rnorm4d"))), lambda host, *sides: 1 / _length(host, *sides), in_fp64=True
)
_formula(_both("powi"), _library("pow"), in_fp64=True)
_formula(_both("sinpi"), _sin_pi, in_fp64=True)
_formula(_both("cospi"), _cos_pi, in_fp64=True)
_formula(_both("erfinv"), lambda host, y: _inverse_erf(host, abs(y), 1 - abs(y)).intrinsic("copysign", y), in_fp64=True)
_formula(_both("erfcinv"), _inverse_erfc, in_fp64=True)
_formula(_both("erfcx"), _scaled_erfc, in_fp64=True)
_formula(_both("normcdfinv"), lambda host, y: _inverse_erfc(host, y * 2) * -math.sqrt(2), in_fp64=True)
_formula(_both("normcdf"), lambda host, x: host.library("erfc", x * -math.sqrt(0.5)) * 0.5, in_fp64=True)


def _by_lane(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
    return host.call_by_lane(op.attributes["symbol"].removeprefix("__nv_"), host.type_of(op.result.dtype), operands)


def _exponent(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
    exponent = host.library("logb", Real(host.builder, operands[0]))
    return host.float_to_integer(exponent.unless(exponent.is_nan(), -math.inf).value, int32)


def _test(stems: str, holds: Callable[[Real], ll.Value]) -> None:
    _define(stems, lambda host, op, x: host.builder.zext(holds(Real(host.builder, x[0])), shaped_like(x[0], I32)))


def _rounded_to_integer(rounding: str, unsigned: bool = False) -> Lowering:
    def lowering(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        # The unsigned conversions are declared with signed results.
        target = (uint32 if op.result.dtype == int32 else uint64) if unsigned else op.result.dtype
        return host.float_to_integer(intrinsic(host.builder, rounding, operands[0]), target)

    return lowering


def _narrowed(direction: str) -> Lowering:
    def lowering(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        builder, exact = host.builder, Real(host.builder, operands[0])
        inward = Real(builder, host.cast(exact.value, float64, float32, "rtz"))
        if direction == "rz":
            return inward.value
        short = exact.compare(">" if direction == "ru" else "<", exact.like(host.cast(inward.value, float32, float64)))
        return inward.from_bits(builder.add(inward.bits(), builder.zext(short, shaped_like(short, I32)))).value

    return lowering


_define(" ".join(map(_both, ("ldexp", "scalbn", "jn", "yn"))), _by_lane)
_define(_both("ilogb"), _exponent)
_test("isnanf isnand", Real.is_nan)
_test("isinff isinfd", lambda x: abs(x).compare("==", math.inf))
_test("finitef isfinited", lambda x: abs(x) < math.inf)
_test("signbitf signbitd", lambda x: x.like(1).intrinsic("copysign", x) < 0)
_define(_both("llrint"), _rounded_to_integer("rint"))
_define(_both("llround"), _rounded_to_integer("round"))
for _suffix, _name in _ROUNDINGS.items():
    for _source in ("float", "double"):
        _define(f"{_source}2int_{_suffix} {_source}2ll_{_suffix}", _rounded_to_integer(_name))
        _define(f"{_source}2uint_{_suffix} {_source}2ull_{_suffix}", _rounded_to_integer(_name, unsigned=True))
for _suffix in ("rz", "rd", "ru"):
    _define(f"double2float_{_suffix}", _narrowed(_suffix))
_define(
    " ".join(f"{source}2{to}_rn" for source in ("int", "uint", "ll", "ull", "double") for to in ("float", "double")),
    lambda host, op, x: host.cast(x[0], op.operands[0].dtype, op.result.dtype),
)
_define(
    "int_as_float float_as_int uint_as_float float_as_uint longlong_as_double double_as_longlong",
    lambda host, op, x: host.bitcast(x[0], op.operands[0].dtype, op.result.dtype),
)


def _integer(opcode: str) -> Lowering:
    return lambda host, op, operands: host.integer_op(opcode, operands, op.operands[0].dtype)


def _count(name: str, *flags: ll.Value) -> Lowering:
    return lambda host, op, x: host.resize(intrinsic(host.builder, name, x[0], *flags), op.operands[0].dtype, 32)


def _first_set(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
    builder, zeros = host.builder, _count("cttz", I1(0))(host, op, operands)
    position = builder.add(zeros, constant(zeros.type, 1))
    return builder.urem(position, constant(zeros.type, op.operands[0].dtype.bits + 1))


def _mean(rounding: int) -> Lowering:
    def lowering(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        builder, (a, b) = host.builder, (host.resize(x, op.operands[0].dtype, 64) for x in operands)
        total = builder.add(builder.add(a, b), constant(a.type, rounding))
        return builder.trunc(builder.lshr(total, constant(a.type, 1)), operands[0].type)

    return lowering


def _product_of_24_bits(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
    eight, dtype = constant(operands[0].type, 8), op.operands[0].dtype
    return host.builder.mul(*(host.integer_op("shr", [host.builder.shl(x, eight), eight], dtype) for x in operands))


def _distance_plus(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
    high, low = (host.integer_op(opcode, operands[:2], op.operands[0].dtype) for opcode in ("max", "min"))
    return host.builder.add(host.builder.sub(high, low), operands[2])


def _word(shift: int) -> Lowering:
    def lowering(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
        bits = Real(host.builder, operands[0]).bits()
        return host.builder.trunc(host.builder.lshr(bits, constant(bits.type, shift)), shaped_like(bits, I32))

    return lowering


def _from_words(host: HostArithmetic, op: Op, operands: Sequence[ll.Value]) -> ll.Value:
    builder, (high, low) = host.builder, (host.builder.zext(x, shaped_like(x, I64)) for x in operands)
    return builder.bitcast(builder.or_(builder.shl(high, constant(high.type, 32)), low), shaped_like(low, F64))


_define("min umin llmin ullmin", _integer("min"))
_define("max umax llmax ullmax", _integer("max"))
_define("abs llabs", _integer("abs"))
_define("mulhi umulhi mul64hi umul64hi", _integer("mulhi"))
_define("clz clzll", _count("ctlz", I1(0)))
_define("popc popcll", _count("ctpop"))
_define("ffs ffsll", _first_set)
_define("brev brevll", lambda host, op, x: intrinsic(host.builder, "bitreverse", x[0]))
_define("hadd uhadd", _mean(0))
_define("rhadd urhadd", _mean(1))
_define("mul24 umul24", _product_of_24_bits)
_define("sad usad", _distance_plus)
_define("double2loint", _word(0))
_define("double2hiint", _word(32))
_define("hiloint2double", _from_words)
