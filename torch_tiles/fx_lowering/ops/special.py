"""Special functions: libdevice's where both targets have one, and series for the rest."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, binary, call, fma, maximum, minimum, where
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, operand, rounded
from torch_tiles.fx_lowering.ops.pointwise import log, pointwise, rsqrt, sqrt

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_EULER = 0.5772156649015329
_GAMMA_SHIFT = 10  # from here on, Stirling's series is as good as float64
_HIGHEST_POLYGAMMA = 8
_LARGE_SHAPE = 500  # from here on, the incomplete gamma function needs no loop
_AIRY_AT_ZERO, _AIRY_SLOPE_AT_ZERO = 3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3)

for _name, _function in {"erfcx": "erfcx", "ndtri": "normcdfinv"}.items():
    pointwise(getattr(aten, f"special_{_name}").default)(partial(call, f"libdevice.{_function}"))
for _name in ("j0", "j1", "y0", "y1"):
    pointwise(getattr(aten, f"special_bessel_{_name}").default)(partial(call, f"libdevice.{_name}"))
pointwise(aten.gcd.default)(partial(call, "blocks.common_divisor"))


def _ratio(a: Expr | float, b: Expr) -> Expr:
    return binary("divide", b.lift(a), b)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


@pointwise(aten.lcm.default)
def _common_multiple(a: Expr, b: Expr) -> Expr:
    divisor = call("blocks.common_divisor", a, b)
    wide = torch.promote_types(a.dtype, torch.int32)  # as C does, which shows in the sign of a product that wraps
    return abs(binary("quotient", a, where(divisor.eq(0), 1, divisor)).to(wide) * b.to(wide))


@pointwise(aten.special_spherical_bessel_j0.default)
def _spherical_bessel(x: Expr) -> Expr:
    return where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, _ratio(call("libdevice.sin", x), x)))


@pointwise(aten.nextafter.default)
def _next_after(a: Expr, b: Expr, *, cx: Context) -> Expr:
    if cx.dtype != a.dtype:
        raise Unsupported("a 16-bit float's neighbour is not fp32's")
    return call("libdevice.nextafter", a, b)


@lowers(aten.ldexp.Tensor)
def _times_power_of_two(cx: Context, x: Lazy, power: Lazy) -> Expr:
    value = operand(x, cx.dtype, cx.shape)
    if power.dtype.is_floating_point:
        return value * call("libdevice.exp2", operand(power, cx.dtype, cx.shape))
    exponent = minimum(maximum(operand(power, torch.int64, cx.shape), -(1 << 14)), 1 << 14)
    return call("libdevice.ldexp", value, exponent.to(torch.int32))


@lowers(aten.frexp.Tensor)
def _mantissa_and_exponent(cx: Context, x: Lazy) -> list[Expr]:
    value = rounded(x.expr, x.dtype)
    ordinary = value.ne(0) & (abs(value) < math.inf)
    exponent = where(ordinary, call("libdevice.ilogb", value, dtype=torch.int32) + 1, 0)
    return [call("libdevice.ldexp", value, -exponent), exponent]


def _modified_bessel(order: int, scaled: bool, x: Expr) -> Expr:
    """I0 or I1, perhaps times exp(-|x|): the power series near zero, and the asymptotic one beyond."""
    border, terms, far_terms = (9, 19, 11) if x.dtype == torch.float32 else (20, 38, 26)
    size = abs(x)
    near = x.lift(1)
    for k in range(terms, 0, -1):
        near = fma(near, x * x * (0.25 / (k * (k + order))), 1)
    near = near * size * 0.5 if order else near
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, far_terms)]
    far = _polynomial(1 / size, [math.prod(factors[:k]) for k in range(far_terms)]) * rsqrt(size * math.tau)
    if scaled:
        near *= call("libdevice.exp", -size)
    else:
        far *= call("libdevice.exp", size)
    result = where(size <= border, near, far)
    return call("libdevice.copysign", result, x) if order else result


pointwise(aten.i0.default, aten.special_modified_bessel_i0.default)(partial(_modified_bessel, 0, False))
pointwise(aten.special_i1.default, aten.special_modified_bessel_i1.default)(partial(_modified_bessel, 1, False))
pointwise(aten.special_i0e.default)(partial(_modified_bessel, 0, True))
pointwise(aten.special_i1e.default)(partial(_modified_bessel, 1, True))


def _modified_bessel_k(order: int, scaled: bool, x: Expr) -> Expr:
    """K0 or K1, perhaps times exp(x): the series near zero, and beyond it an integral by the trapezoid rule."""
    terms, spacing, points = (9, 0.5, 10) if x.dtype == torch.float32 else (14, 0.3, 21)
    digammas = [sum(1 / j for j in range(1, k + 1)) - _EULER for k in range(terms + 1)]
    weights = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]
    shifts = [weight * (digammas[k] + digammas[k + order]) / 2 for k, weight in enumerate(weights)]
    quarter = x * x * 0.25
    near = _polynomial(quarter, shifts) - log(x * 0.5) * _polynomial(quarter, weights)
    near = _ratio(1, x) - near * x * 0.5 if order else near
    # exp(x) K(x) is the integral of exp(-u^2) (1 + u^2 / x)^order / sqrt(2 x + u^2) over all u.
    far = x.lift(0)
    for u in (spacing * point for point in reversed(range(points))):
        term = rsqrt(2 * x + u * u) * (fma(1 / x, u * u, 1) if order else 1)
        far = fma(term, math.exp(-u * u) * spacing * (2 if u else 1), far)
    near, far = (near * call("libdevice.exp", x), far) if scaled else (near, far * call("libdevice.exp", -x))
    return where(x.eq(0), math.inf, where(x <= 2, near, far))


for _order in (0, 1):
    for _prefix in ("", "scaled_"):
        _op = getattr(aten, f"special_{_prefix}modified_bessel_k{_order}").default
        pointwise(_op)(partial(_modified_bessel_k, _order, bool(_prefix)))


def _whole_power(x: Expr, power: int) -> Expr:
    return math.prod([x] * power, start=x.lift(1))


def _polygamma_of_positive(order: int, x: Expr) -> Expr:
    """Steps up by the recurrence to where the asymptotic series converges."""
    far = x + _GAMMA_SHIFT
    inverse = _ratio(1, far)
    weights = [b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    total = inverse * fma(inverse, _polynomial(inverse * inverse, weights), math.factorial(order) / 2)
    total = (total + math.factorial(order - 1)) * _whole_power(inverse, order) if order else total - log(far)
    for step in reversed(range(_GAMMA_SHIFT)):
        total = fma(_whole_power(_ratio(1, x + step if step else x), order + 1), math.factorial(order), total)
    return total if order % 2 else -total


def _cotangent_derivative(order: int) -> list[float]:
    """The derivative of cot(t) of this order, as a polynomial in cot(t)."""
    coefficients = [0.0, 1.0]
    for _ in range(order):
        slopes = [power * coefficient for power, coefficient in enumerate(coefficients)][1:]
        coefficients = [-(a + b) for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    return coefficients


@pointwise(aten.polygamma.default, exact=True)
def _polygamma(order: int, x: Expr) -> Expr:
    if type(order) is not int or not 0 <= order <= _HIGHEST_POLYGAMMA:
        raise Unsupported("its order is too high for the series")
    positive = _polygamma_of_positive(order, where(x < 0, 1 - x, x))
    if order == 1:  # as in eager, the rounding of pi keeps the poles finite
        sine = call("libdevice.sin", x * math.pi)
        return where(x < 0, _ratio(math.pi**2, sine * sine) - positive, positive)
    fraction = x - call("libdevice.rint", x)
    cotangent = _ratio(call("libdevice.cospi", fraction), call("libdevice.sinpi", fraction))
    reflection = _polynomial(cotangent, _cotangent_derivative(order)) * math.pi ** (order + 1)
    pole = math.nan if order == 0 else math.inf if order % 2 else -math.inf
    return where(x < 0, where(fraction.eq(0), pole, (-positive if order % 2 else positive) - reflection), positive)


pointwise(aten.digamma.default, exact=True)(partial(_polygamma, 0))


@pointwise(aten.special_zeta, exact=True)
def _hurwitz_zeta(s: Expr, q: Expr) -> Expr:
    """The first terms one by one, and the rest by Euler and Maclaurin's formula."""
    pole = s.eq(1) | ((s > 1) & (q <= 0) & q.eq(call("tl.floor", q)))
    defined = (s > 1) & ((q > 0) | s.eq(call("tl.floor", s))) & ~pole
    terms = where(defined, call("tl.ceil", maximum(-q, 0)) + _GAMMA_SHIFT, 0)
    inverse = _ratio(1, q + terms)
    correction = s.lift(0)
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        growth = (s + (2 * k - 1)) * inverse * (s + 2 * k) * inverse
        correction = fma(correction, growth, number / math.factorial(2 * k))
    last = call("libdevice.pow", q + terms, 1 - s)
    tail = where(last.eq(0), 0, last * (_ratio(1, s - 1) + inverse * fma(correction, s * inverse, 0.5)))
    return where(pole, math.inf, where(defined, call("series.power_sum", s, q, terms) + tail, math.nan))


def _widened(x: Expr) -> Expr:
    """For a series that cancels too much to be summed in the type of its result."""
    if x.dtype == torch.float64:
        raise Unsupported("its series is not accurate enough for float64")
    return x.to(torch.float64)


def _incomplete_gamma(upper: bool, a: Expr, x: Expr) -> Expr:
    a, x = _widened(a), _widened(x)
    ordinary = (a > 0) & (x > 0) & (a + x < math.inf)
    looped, below = ordinary & (a < _LARGE_SHAPE), x < a + 1
    # Lanes that a loop is not for get arguments that end it at once.
    series = call("series.gamma_series", where(looped, a, 1), where(looped & below, x, 0))
    fraction = call("series.gamma_fraction", where(looped & ~below, a, 1), where(looped & ~below, x, 2))
    part = where(below, series, fraction) * call("libdevice.exp", a * log(x) - x - call("libdevice.lgamma", a))
    # The first two terms of Temme's uniform expansion.
    gap, sign = (x - a) / a, 1 if upper else -1
    eta = call("libdevice.copysign", sqrt(2 * (gap - call("libdevice.log1p", gap))), gap)
    bend = where(abs(gap) < 1e-3, fma(eta, 1 / 12, -1 / 3), 1 / gap - 1 / eta) - (1 / 540) / a
    z = eta * sqrt(a * 0.5) * sign
    uniform = call("libdevice.erfc", z) * 0.5 + call("libdevice.exp", -z * z) * rsqrt(a * math.tau) * bend * sign
    result = where(looped, where(below if upper else ~below, 1 - part, part), uniform)
    # As in eager, some limits hold even if the other argument is NaN.
    nothing, everything = x.eq(0) | a.eq(math.inf), (a.eq(0) & (x > 0)) | x.eq(math.inf)
    known = (nothing | everything) & ~((a < 0) | (x < 0) | a.eq(x))
    return where(ordinary, result, where(known, (nothing if upper else everything).to(x.dtype), math.nan))


pointwise(aten.igamma.default, exact=True)(partial(_incomplete_gamma, False))
pointwise(aten.igammac.default, exact=True)(partial(_incomplete_gamma, True))


@pointwise(aten.special_airy_ai.default)
def _airy(x: Expr) -> Expr:
    """The power series near zero, and on each side beyond it an asymptotic one."""
    x = _widened(x)
    even, odd = (
        [math.prod(1 / (3 * j * (3 * j + side)) for j in range(1, k + 1)) for k in range(24)] for side in (-1, 1)
    )
    near = _polynomial(x * x * x, even) * _AIRY_AT_ZERO + x * _polynomial(x * x * x, odd) * _AIRY_SLOPE_AT_ZERO
    factors = [math.prod(-(6 * j - 5) * (6 * j - 1) / (72 * j) for j in range(1, k + 1)) for k in range(14)]
    phase = abs(x) * sqrt(abs(x)) * (2 / 3)
    decay = call("libdevice.exp", -phase) * _polynomial(1 / phase, factors) * 0.5
    cosines, sines = (_polynomial(-1 / (phase * phase), factors[start::2]) for start in (0, 1))
    angle = phase - math.pi / 4
    wave = call("libdevice.cos", angle) * cosines - call("libdevice.sin", angle) * sines / phase
    far = where(x > 0, decay, wave) * rsqrt(sqrt(abs(x)) * math.pi)
    return where(x.eq(math.inf), math.nan, where(abs(x) < 5.5, near, far))
