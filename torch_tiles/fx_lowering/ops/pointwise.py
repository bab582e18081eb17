"""Pointwise ops, each a formula on expressions that are already promoted and broadcast."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.loops.expr import (
    Expr,
    binary,
    call,
    checked,
    compare,
    compute_dtype,
    constant,
    fma,
    maximum,
    minimum,
    where,
)
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import AnyRule, Rule, Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import KERNEL_DTYPES, Lazy, Scalar, converted, operand, rounded, scalar
from torch_tiles.fx_lowering.ops.creation import filler
from torch_tiles.torch_internals.dynamo_ops import FUSED_MULTIPLY_ADD
from torch_tiles.torch_internals.ops import schema_of

_NUMERIC_TYPES = ("Tensor", "number", "Optional[Tensor]", "Optional[number]")


def common_dtype(*values: Lazy | Scalar) -> torch.dtype:
    def stand_in(value: Lazy | Scalar) -> Any:
        if isinstance(value, Lazy):
            return torch.empty([1] * bool(value.rank), dtype=value.dtype, device="meta")
        return (1 if value.is_integer else 1.0) if isinstance(value, sympy.Expr) else value

    return torch.result_type(stand_in(values[0]), stand_in(values[-1]))


def pointwise(*ops: Any, dtype: str | torch.dtype = "result", exact: bool = False) -> Callable[[AnyRule], AnyRule]:
    """Register a formula. Its operands arrive as expressions of the result's dtype, their common one, or a given one.

    An `exact` op jumps at some values, so it must see 16-bit operands rounded as eager has them.
    """

    def decorate(formula: AnyRule) -> AnyRule:
        wants_context = "cx" in inspect.signature(formula).parameters

        def rule(cx: Context, *positional: Any, **keywords: Any) -> Expr:
            arguments = [*positional, *keywords.values()]
            kinds = [str(argument.type) in _NUMERIC_TYPES for argument in schema_of(cx.node.target).arguments]
            numeric = [value for value, is_numeric in zip(arguments, kinds, strict=True) if is_numeric]
            chosen = cx.dtype if dtype == "result" else common_dtype(*numeric) if dtype == "common" else dtype
            assert isinstance(chosen, torch.dtype)
            if chosen not in KERNEL_DTYPES:
                raise Unsupported(f"kernels do not compute in {chosen}")

            def promoted(value: Lazy | Scalar) -> Expr:
                # Eager takes a 0-d CPU tensor as it takes a number, which it does not round to 16 bits.
                is_number = isinstance(value, Lazy) and not value.rank and value.device.type == "cpu"
                expr = operand(value, compute_dtype(chosen) if is_number else chosen, cx.shape)
                return rounded(expr, chosen) if exact else expr

            pairs = zip(arguments, kinds, strict=True)
            values = [promoted(value) if is_numeric and value is not None else value for value, is_numeric in pairs]
            return formula(*values, cx=cx) if wants_context else formula(*values)

        lowers(*ops)(rule)
        return formula

    return decorate


def exp(x: Expr) -> Expr:
    """The GPU's fast exponential rounds x * log2(e) first, which is no worse than the rounding that made x."""
    already_rounded = x.op in ("add", "sub", "mul", "div", "divide") or (x.op == "cast" and _is_narrow(x.operands[0]))
    return call("tl.exp" if already_rounded else "libdevice.exp", x)


def _is_narrow(x: Expr) -> bool:
    return x.dtype.itemsize < 4


def sqrt(x: Expr) -> Expr:
    return call("tl.sqrt_rn" if x.dtype == torch.float32 else "tl.sqrt", x)


def rsqrt(x: Expr) -> Expr:
    return call("tl.rsqrt", x)


def log(x: Expr) -> Expr:
    return call("libdevice.log", x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + call("tl.exp", -x))


def _is_nan(x: Expr) -> Expr:
    return x.ne(x)


def _integer_division(op: str, a: Expr, b: Expr, cx: Context) -> Expr:
    if b.op == "constant" and b.detail != 0:
        return binary(op, a, b)
    safe = where(b.eq(0), 1, b)
    if not cx.target.is_gpu:
        return binary(op, a, checked(safe, b.ne(0), "ZeroDivisionError"))
    # On a GPU, eager sets every bit of the result, or only the low 32 if the dividend has no others.
    ones = ~a.lift(0)
    if a.dtype == torch.int64:
        ones = where((a >= 0) & (a < 2**32), 2**32 - 1, ones)
    return where(b.eq(0), ones, binary(op, a, safe))


@pointwise(aten.div.Tensor, aten.div.Scalar, aten.true_divide, aten.reciprocal)
def _true_divide(a: Expr, b: Expr | None = None, *, cx: Context) -> Expr:
    a, b = (a.lift(1), a) if b is None else (a, b)
    if b.op == "constant" and cx.target.is_gpu and 1e-30 < abs(b.detail) < 1e30:
        return a * (1 / b.detail)  # as eager does there
    return a / b if cx.dtype.itemsize < 4 else binary("divide", a, b)


@pointwise(aten.fmod.Tensor, aten.fmod.Scalar, exact=True)
def _truncated_remainder(a: Expr, b: Expr, *, cx: Context) -> Expr:
    if a.dtype.is_floating_point:
        return call("libdevice.fmod", a, b)
    return _integer_division("rem", a, b, cx)


def _signs_differ(remainder: Expr, b: Expr) -> Expr:
    return remainder.ne(0) & (remainder < 0).ne(b < 0)


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, exact=True)
def _floored_remainder(a: Expr, b: Expr, *, cx: Context) -> Expr:
    remainder = _truncated_remainder(a, b, cx=cx)
    return where(_signs_differ(remainder, b), remainder + b, remainder)


@pointwise(aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_divide(a: Expr, b: Expr, mode: str | None = "floor", *, cx: Context) -> Expr:
    if mode is None:
        return _true_divide(a, b, cx=cx)
    if not a.dtype.is_floating_point:
        quotient = _integer_division("quotient", a, b, cx)
        return where(_signs_differ(a - quotient * b, b), quotient - 1, quotient) if mode == "floor" else quotient
    if cx.dtype.itemsize < 4:
        raise Unsupported("eager rounds a 16-bit quotient differently on each device")
    plain = binary("divide", a, b)
    if mode == "trunc":
        return call("libdevice.trunc", plain)
    # Flooring the rounded quotient would be one too high where it rounds up to a whole number.
    remainder = call("libdevice.fmod", a, b)
    quotient = binary("divide", a - remainder, b)
    quotient = where(_signs_differ(remainder, b), quotient - 1, quotient)
    floored = call("tl.floor", quotient)
    floored = where(quotient - floored > 0.5, floored + 1, floored)
    return where(b.eq(0), plain, where(quotient.eq(0), call("libdevice.copysign", a.lift(0), plain), floored))


@pointwise(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Expr, exponent: Expr) -> Expr:
    known = exponent.detail if exponent.op == "constant" else None
    if known in (0, 1, 2, 3):
        return [base.lift(1), base, base * base, base * base * base][int(known)]
    if base.dtype == torch.bool:
        return base | ~exponent
    if not base.dtype.is_floating_point:
        return call("blocks.integer_power", base, exponent)
    if known in (-1, -2):
        return binary("divide", base.lift(1), base if known == -1 else base * base)
    if known in (0.5, -0.5):
        return sqrt(base) if known > 0 else rsqrt(base)
    return call("libdevice.pow", base, exponent)


@pointwise(aten.round.decimals, exact=True)
def _round_to_decimals(x: Expr, decimals: int) -> Expr:
    scale = x.lift(10 ** abs(decimals))
    if decimals < 0:
        return call("libdevice.rint", binary("divide", x, scale)) * scale
    return binary("divide", call("libdevice.rint", x * scale), scale)


@pointwise(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min, aten.hardtanh)
def _clamp(x: Expr, low: Expr | None, high: Expr | None = None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@lowers(aten.where.self)
def _where(cx: Context, condition: Lazy, chosen: Lazy | Scalar, other: Lazy | Scalar) -> Expr:
    branches = (operand(branch, cx.dtype, cx.shape) for branch in (chosen, other))
    return where(operand(condition, torch.bool, cx.shape), *branches)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(cx: Context, x: Lazy, mask: Lazy, fill: Lazy | Scalar) -> Expr:
    return where(operand(mask, torch.bool, cx.shape), filler(cx, fill), x.broadcast(cx.shape))


@lowers(aten.view.dtype)
def _reinterpret(cx: Context, x: Lazy, dtype: torch.dtype) -> Expr:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype) or cx.demands[cx.node].escapes:
        raise Unsupported("it is a view that strides alone do not describe")
    return Expr("bitcast", dtype, (converted(x.expr, x.dtype),))


@lowers(aten.native_dropout_backward)
def _dropout_backward(cx: Context, grad: Lazy, mask: Lazy, scale: Scalar) -> Expr:
    gain, kept, factor = (operand(value, cx.dtype, cx.shape) for value in (grad, mask, scale))
    return gain * (kept * factor)


_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


# Minimax fits of log2(normal_cdf(-|x|)), lowest power first, by the result's size in bytes. They are 2e-6 and 6e-8 off.
_NORMAL_TAILS = {
    2: (-1, -1.1509817, -0.4597793, -0.051828522, 0.007016468, -0.00045557195),
    4: (
        -1,
        -1.1511103,
        -0.4591554,
        -0.052672833,
        0.0073327813,
        -0.00034876738,
        -9.764012e-5,
        2.0782614e-5,
        -1.298013e-6,
    ),
}


def _gelu_gate(x: Expr, approximate: str, cx: Context) -> Expr:
    if approximate == "tanh":
        return sigmoid(x * fma(x * x, 2 * _GELU_SLOPE * _GELU_CUBIC, 2 * _GELU_SLOPE))  # (1 + tanh(u)) / 2
    if cx.dtype.itemsize not in _NORMAL_TAILS:
        return fma(call("tl.erf", x * math.sqrt(0.5)), 0.5, 0.5)
    # Half the instructions of erf, which would bound the kernel, and no cancellation below zero.
    *rest, highest = _NORMAL_TAILS[cx.dtype.itemsize]
    exponent = x.lift(highest)
    for coefficient in reversed(rest):
        exponent = fma(abs(x), exponent, coefficient)
    tail = call("tl.exp2", exponent)
    return where(x < 0, tail, 1 - tail)


@pointwise(aten.gelu_backward.default)
def _gelu_backward(grad: Expr, x: Expr, approximate: str, *, cx: Context) -> Expr:
    gate = _gelu_gate(x, approximate, cx)
    if approximate == "tanh":
        slope = gate * (1 - gate) * fma(x * x, 6 * _GELU_SLOPE * _GELU_CUBIC, 2 * _GELU_SLOPE)
    else:
        slope = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * fma(x, slope, gate)


@pointwise(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    small = constant(abs(weight.detail) < 0.5, torch.bool) if weight.op == "constant" else abs(weight) < 0.5
    return where(small, fma(weight, end - start, start), fma(weight - 1, end - start, end))


@pointwise(aten.sign, aten.sgn, exact=True)
def _sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(aten.nan_to_num.default, exact=True)
def _made_finite(x: Expr, nan: Scalar, highest: Scalar, lowest: Scalar, *, cx: Context) -> Expr:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(cx.dtype)
    pairs = (nan, 0), (highest, limits.max), (lowest, limits.min)
    for_nan, above, below = (scalar(default if given is None else given, x.dtype) for given, default in pairs)
    return where(_is_nan(x), for_nan, where(x.eq(math.inf), above, where(x.eq(-math.inf), below, x)))


def _is_infinite(seen: Callable[[Expr], Expr], x: Expr) -> Expr:
    return seen(x).eq(math.inf) if x.dtype.is_floating_point else constant(False, torch.bool)


def _sign_bit(x: Expr) -> Expr:
    if not x.dtype.is_floating_point:
        return x < 0
    return Expr("bitcast", torch.int32 if x.dtype == torch.float32 else torch.int64, (x,)) < 0


def _rounding(function: str, x: Expr) -> Expr:
    return call(function, x) if x.dtype.is_floating_point else x


_FORMULAS: dict[Any, Rule] = {
    (aten.add.Tensor, aten.add.Scalar): lambda a, b, alpha: a + b * alpha,
    (aten.sub.Tensor, aten.sub.Scalar): lambda a, b, alpha: a - b * alpha,
    (aten.rsub.Tensor, aten.rsub.Scalar): lambda a, b, alpha: b - a * alpha,
    (aten.mul.Tensor, aten.mul.Scalar): lambda a, b: a * b,
    aten.addcmul: lambda x, a, b, scale: x + scale * a * b,
    FUSED_MULTIPLY_ADD: fma,
    aten.addcdiv: lambda x, a, b, scale: x + scale * binary("divide", a, b),
    aten.angle.default: lambda x: where(_is_nan(x), x, where(x < 0, x.lift(math.pi), 0)),
    aten.neg.default: lambda x: -x,
    aten.abs.default: lambda x: abs(x),
    aten.maximum: maximum,
    aten.minimum: minimum,
    aten.clamp_max: minimum,
    aten.fmax: lambda a, b: where(_is_nan(a), b, where(_is_nan(b), a, maximum(a, b))),
    aten.fmin: lambda a, b: where(_is_nan(a), b, where(_is_nan(b), a, minimum(a, b))),
    aten.bitwise_and: lambda a, b: a & b,
    aten.bitwise_or: lambda a, b: a | b,
    aten.bitwise_xor: lambda a, b: a ^ b,
    aten.bitwise_not: lambda x: ~x,
    (aten.bitwise_left_shift, aten.__lshift__.Tensor, aten.__lshift__.Scalar): lambda a, b: binary("shl", a, b),
    (aten.bitwise_right_shift, aten.__rshift__.Tensor, aten.__rshift__.Scalar): lambda a, b: binary("shr", a, b),
    aten.exp.default: exp,
    aten.sqrt.default: sqrt,
    aten.rsqrt: rsqrt,
    aten.erf.default: lambda x: call("tl.erf", x),
    aten.relu: lambda x: maximum(x, 0),
    aten.leaky_relu: lambda x, slope: where(x > 0, x, x * slope),
    aten.sigmoid: sigmoid,
    aten.sigmoid_backward: lambda grad, y: grad * (1 - y) * y,
    # The fast one is 1e-5 off at most, which is a fiftieth of the rounding to fp16.
    aten.tanh.default: lambda x, cx: call("blocks.fast_tanh" if cx.dtype.itemsize == 2 else "libdevice.tanh", x),
    aten.tanh_backward: lambda grad, y: grad * fma(-y, y, 1),
    aten.silu: lambda x: x * sigmoid(x),
    aten.silu_backward: lambda grad, x: grad * sigmoid(x) * fma(x, 1 - sigmoid(x), 1),
    aten.gelu: lambda x, approximate, cx: x * _gelu_gate(x, approximate, cx),
}
for _ops, _formula in _FORMULAS.items():
    pointwise(*(_ops if isinstance(_ops, tuple) else [_ops]))(_formula)

_LIBDEVICE = "sin cos tan asin acos atan sinh cosh asinh acosh atanh log log2 log10 log1p exp2 expm1 erfc erfinv"
for _name in (*_LIBDEVICE.split(), "lgamma", "atan2", "hypot"):
    pointwise(getattr(aten, _name).default)(partial(call, f"libdevice.{_name}"))
pointwise(aten.copysign.Tensor, aten.copysign.Scalar)(partial(call, "libdevice.copysign"))

for _name, _function in {"floor": "tl.floor", "ceil": "tl.ceil", "trunc": "libdevice.trunc"}.items():
    pointwise(getattr(aten, _name).default, exact=True)(partial(_rounding, _function))
pointwise(aten.round.default, exact=True)(partial(_rounding, "libdevice.rint"))
pointwise(aten.frac.default, exact=True)(lambda x: x - call("libdevice.trunc", x))
pointwise(aten.threshold_backward.default, exact=True)(lambda grad, x, limit: where(x <= limit, 0, grad))

pointwise(aten.hardshrink_backward.default, aten.softshrink_backward.default, exact=True)(
    lambda grad, x, limit: where(abs(x) <= limit, 0, grad)
)

for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _packet = getattr(aten, _name)
    pointwise(_packet.Tensor, _packet.Scalar, dtype="common", exact=True)(partial(compare, _name))
pointwise(aten.isnan.default, dtype="common")(_is_nan)
pointwise(aten.signbit, dtype="common")(_sign_bit)
for _op, _seen in {aten.isinf.default: abs, aten.isposinf: lambda x: x, aten.isneginf: lambda x: -x}.items():
    pointwise(_op, dtype="common", exact=True)(partial(_is_infinite, _seen))
pointwise(aten.heaviside, exact=True)(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))
for _name in ("and", "or", "xor"):
    pointwise(getattr(aten, f"logical_{_name}"), dtype=torch.bool)(partial(binary, _name))
pointwise(aten.logical_not, dtype=torch.bool)(lambda x: ~x)
