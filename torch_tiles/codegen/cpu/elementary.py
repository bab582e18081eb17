"""The fp32 functions that hot loops call, inline: a call to a library would spill every vector register.

Each is within about one unit in the last place, subnormals, infinities and NaN included. The coefficients are
minimax fits of the expressions beside them, rounded to fp32 one at a time from the lowest.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from torch_tiles.codegen.cpu.real import Real
from torch_tiles.codegen.llvm import constant

_EXP = (1, 1, 0.49999994, 0.16666521, 0.041668277, 0.008368687, 0.0013819826)  # e^r for |r| <= ln(2) / 2
_EXP2 = (1, 0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461)  # 2^r for |r| <= 1/2
# (ln(1 + f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729, -0.0762317)
# erf(x) / x - 1 in powers of x^2, for x <= 1
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
# log2(erfc(1 + t)) for 0 <= t <= 3
_ERFC = (-2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.013946013, -0.0023766845, 0.00019546544)
_TANH = (-0.33333284, 0.13331485, -0.05374299, 0.02064901, -0.005715355)  # (tanh(x) / x - 1) / x^2 for x <= 5/8

# Adding this rounds to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23
# The first part is short enough to multiply by any exponent exactly.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _at_most(x: Real, limit: float) -> Real:
    return x.unless(x > limit, limit)  # keeps NaN


def _scaled(fraction: Real, rounded: Real) -> Real:
    """fraction * 2^n for n in the low bits of `rounded`, in two halves so that results may be subnormal."""
    builder, bits = fraction.builder, rounded.bits()
    half = builder.ashr(bits, constant(bits.type, 1))
    for part in (half, builder.sub(bits, half)):
        power = builder.add(builder.shl(part, constant(bits.type, 23)), constant(bits.type, 127 << 23))
        fraction *= fraction.from_bits(power)
    return fraction


def _scaled_to_normal(fraction: Real, rounded: Real) -> Real:
    """Likewise but cheaper, for results that are known to be normal numbers."""
    builder, bits = fraction.builder, rounded.bits()
    return fraction.from_bits(builder.add(fraction.bits(), builder.shl(bits, constant(bits.type, 23))))


def _exp(x: Real, scale: Callable[[Real, Real], Real]) -> Real:
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return scale(n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x)).polynomial(_EXP), rounded)


def _exp2(x: Real, scale: Callable[[Real, Real], Real]) -> Real:
    rounded = x + _ROUNDER
    return scale((x - (rounded - _ROUNDER)).polynomial(_EXP2), rounded)


def exp(x: Real) -> Real:
    # Masked softmaxes are full of -inf, and a product that underflows takes some processors a hundred cycles.
    vanishes = x < -104
    return _exp(_at_most(x, 89).unless(vanishes, 0), _scaled).unless(vanishes, 0)


def exp2(x: Real) -> Real:
    vanishes = x < -150
    return _exp2(_at_most(x, 129).unless(vanishes, 0), _scaled).unless(vanishes, 0)


def _logarithm(x: Real, combine: Callable[[Real, Real, Real], Real]) -> Real:
    """With x = 2^n * (1 + f), `combine` takes n, f and ln(1 + f) - f."""
    builder, subnormal = x.builder, x < 2.0**-126
    bits = x.unless(subnormal, x * 2.0**23).bits()
    exponent = builder.ashr(builder.sub(bits, x.like(math.sqrt(0.5)).bits()), constant(bits.type, 23))
    f = x.from_bits(builder.sub(bits, builder.shl(exponent, constant(bits.type, 23)))) - 1
    n = x.like(builder.sitofp(exponent, x.value.type)) - x.like(0).unless(subnormal, 23)
    result = combine(n, f, f * f * f.polynomial(_LOG))
    return x.unless(x < math.inf, result).unless(x < 0, math.nan).unless(x.compare("==", 0), -math.inf)


def log(x: Real) -> Real:
    return _logarithm(x, lambda n, f, rest: n.times_plus(_LN2_HIGH, n.times_plus(_LN2_LOW, rest) + f))


def log2(x: Real) -> Real:
    # The leading 1 of log2(e) is added apart, and so costs no rounding.
    return _logarithm(x, lambda n, f, rest: f.times_plus(1 / math.log(2) - 1, rest * (1 / math.log(2))) + f + n)


def erf(x: Real) -> Real:
    size = _at_most(abs(x), 4)
    near_zero = size.times_plus((size * size).polynomial(_ERF), size)
    far = 1 - _exp2((size - 1).polynomial(_ERFC), _scaled_to_normal)
    return near_zero.unless(size > 1, far).intrinsic("copysign", x)


def tanh(x: Real) -> Real:
    size = _at_most(abs(x), 10)
    square = size * size
    near_zero = size.times_plus(square * square.polynomial(_TANH), size)
    far = 1 - 2 / (_exp(size + size, _scaled_to_normal) + 1)
    return near_zero.unless(size > 0.625, far).intrinsic("copysign", x)


FUNCTIONS: dict[str, Callable[[Real], Real]] = {f.__name__: f for f in (exp, exp2, log, log2, erf, tanh)}
