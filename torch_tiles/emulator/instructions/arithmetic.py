"""Floating-point arithmetic. Approximate instructions give the correctly rounded result, which is within bounds."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from torch_tiles.emulator.floats import FORMATS, Format, canonical, direct_exactly, fma32, fma64, odd_sum
from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array
from torch_tiles.emulator.table import Form, Function, function_of, pure

MODES = ("rn", "rz", "rm", "rp")
MODE, F16, BF16 = ".{rn,rz,rm,rp}", "{f16,f16x2}", "{bf16,bf16x2}"
ANY_MODE = "{,.rn,.rz,.rm,.rp}"

NEAREST: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
EXACT_IN_FLOAT32 = ("add", "sub", "mul", "div", "rcp", "sqrt", "abs", "neg")
# Each has the sign of a result's error.
EXCESS: dict[str, Callable[..., Fraction]] = {
    "add": lambda result, a, b: result - (a + b),
    "sub": lambda result, a, b: result - (a - b),
    "mul": lambda result, a, b: result - a * b,
    "fma": lambda result, a, b, c: result - (a * b + c),
    "div": lambda result, a, b: result - a / b,
    "rcp": lambda result, a: result - 1 / a,
    "sqrt": lambda result, a: result * result - a,
}


def format_of(type_name: str) -> Format:
    return FORMATS[type_name.removesuffix("x2")]


def per_element(type_name: str, function: Function) -> Function:
    """Apply a function to both halves of a packed type. It gets the operands' elements interleaved."""
    if not type_name.endswith("x2"):
        return function
    half = TYPES[type_name.removesuffix("x2")]

    def run(*operands: Array) -> Array:
        size = max(operand.size for operand in operands)
        result = function(*((each if each.size == size else each.repeat(size)).view(half) for each in operands))
        return result.view(UNSIGNED[2 * result.itemsize])

    return run


def finish(form: Form, target: Format, values: Array, mode: str, flushes: bool) -> Array:
    """Clamp and round float64 results as the form's modifiers ask."""
    if "sat" in form:
        values = np.where(values > 0, np.minimum(values, 1.0), 0.0)
    if "relu" in form:
        values = np.where(values <= 0, 0.0, values)
    if "satfinite" in form:
        values = np.clip(values, -target.largest, target.largest)
    if flushes:
        values = target.flush(target.round(values, mode, subnormals=False))
    return target.encode(values, mode)


def in_float64(form: Form, compute: Function) -> Function:
    target, mode, flushes = format_of(form.types[-1]), form.pick(MODES, "rn"), "ftz" in form

    def run(*operands: Array) -> Array:
        values = [target.decode(operand) for operand in operands]
        return finish(form, target, compute(*(map(target.flush, values) if flushes else values)), mode, flushes)

    return per_element(form.types[-1], run)


def _float64(opcode: str, mode: str) -> Function:
    nearest: Function = fma64 if opcode == "fma" else NEAREST[opcode]
    if mode == "rn":
        return nearest

    def run(*operands: Array) -> Array:
        result = nearest(*operands)
        if mode == "rm" and opcode in ("add", "sub", "fma"):  # Terms that cancel give -0.
            result = -nearest(-operands[0], *operands[1:-1], -operands[-1])
        return direct_exactly(result, operands, EXCESS[opcode], mode)

    return run


def _arithmetic(form: Form) -> Function:
    opcode, mode = form.opcode.replace("mad", "fma"), form.pick(MODES, "rn")
    if form.types == ("f64",):
        return _float64(opcode, mode)
    if form.types == ("f32",) and form.modifiers <= {"rn", "approx", "full"}:
        if opcode == "fma":
            return fma32
        if opcode in EXACT_IN_FLOAT32:
            operation = NEAREST[opcode]
            return lambda *operands: canonical(operation(*operands))
    # A product is exact in float64, and a quotient or root is too close to be rounded wrongly. Sums are not.
    sums: dict[str, Function] = {
        "add": lambda a, b: odd_sum(a, b, mode),
        "sub": lambda a, b: odd_sum(a, -b, mode),
        "fma": lambda a, b, c: odd_sum(a * b, c, mode),
    }
    return in_float64(form, (NEAREST | sums)[opcode])


for _pattern, _signature in {
    f"{{add,sub,mul}}{ANY_MODE}{{,.ftz}}{{,.sat}}.f32 {{add,sub,mul}}{ANY_MODE}.f64": "T = T T",
    f"{{add,sub,mul}}{{,.rn}}{{,.ftz}}{{,.sat}}.{F16} {{add,sub,mul}}{{,.rn}}.{BF16}": "T = T T",
    f"{{fma,mad}}{MODE}{{,.ftz}}{{,.sat}}.f32 {{fma,mad}}{MODE}.f64": "T = T T T",
    f"fma.rn{{,.ftz}}{{,.sat,.relu}}.{F16} fma.rn{{,.relu}}.{BF16}": "T = T T T",
    f"div{MODE}{{,.ftz}}.f32 div{MODE}.f64 div.full{{,.ftz}}.f32": "T = T T",
    f"{{rcp,sqrt}}{MODE}{{,.ftz}}.f32 {{rcp,sqrt}}{MODE}.f64": "T = T",
    f"{{abs,neg}}{{,.ftz}}.{{f32,f16,f16x2}} {{abs,neg}}.f64 {{abs,neg}}.{BF16}": "T = T",
    "{rcp,sqrt,rsqrt,ex2,lg2,sin,cos}.approx{,.ftz}.f32 rsqrt.approx.f64": "T = T",
    f"ex2.approx.{F16} ex2.approx.ftz.{BF16} tanh.approx.{{f32,f16,f16x2,bf16,bf16x2}}": "T = T",
}.items():
    pure(_pattern, _signature)(_arithmetic)


@pure(f"{{add,sub}}{ANY_MODE}{{,.sat}}.f32.{{f16,bf16}}", "D = T D")
@pure(f"fma{MODE}{{,.sat}}.f32.{{f16,bf16}}", "D = T T D")
def _mixed_precision(form: Form) -> Function:
    """From sm_100. All operands but the last are widened, which is exact."""
    narrow, in_float32 = FORMATS[form.types[-1]], function_of(form.name.removesuffix(f".{form.types[-1]}"))

    def run(*operands: Array) -> Array:
        return in_float32(*(narrow.decode(each).astype(np.float32) for each in operands[:-1]), operands[-1])

    return run


@pure("div.approx{,.ftz}.f32", "T = T T")
def _fast_divide(form: Form) -> Function:
    # It multiplies by a reciprocal, which is flushed to zero for the largest divisors.
    return in_float64(form, lambda a, b: a / np.where(np.abs(b) > 2.0**126, b * np.inf, b))


@pure("{rcp,rsqrt}.approx.ftz.f64", "T = T")
def _upper_word_only(form: Form) -> Function:
    def upper(values: Array) -> Array:
        return FORMATS["f64"].flush((values.view(np.int64) & -(2**32)).view(np.float64))

    return lambda a: upper(canonical(NEAREST[form.opcode](upper(a))))


@pure(f"{{min,max}}{{,.ftz}}{{,.NaN}}.{{f32,f16,f16x2}} {{min,max}}{{,.NaN}}.{BF16} {{min,max}}.f64", "T = T T")
def _extreme(form: Form) -> Function:
    is_max = form.opcode == "max"
    choose = (np.minimum, np.maximum)[is_max] if "NaN" in form else (np.fmin, np.fmax)[is_max]
    merge_signs = np.bitwise_and if is_max else np.bitwise_or

    def compute(a: Array, b: Array) -> Array:
        bits = UNSIGNED[a.itemsize]
        result = choose(a, b)
        if np.count_nonzero(equal := a == b):  # -0 is less than +0.
            result = np.where(equal, merge_signs(a.view(bits), b.view(bits)).view(a.dtype), result)
        if "NaN" not in form and np.count_nonzero(nans := result != result):  # C's fmax lets a signalling NaN through.
            result = np.where(nans, np.where(a != a, b, a), result)
        return result

    if form.types == ("f32",) and "ftz" not in form:
        return lambda a, b: canonical(compute(a, b))
    return in_float64(form, compute)


@pure("copysign.{f32,f64}", "T = T T")
def _copy_sign(form: Form) -> Function:
    return lambda sign, magnitude: np.copysign(magnitude, sign)
