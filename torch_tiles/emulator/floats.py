"""Floating-point formats, and arithmetic that rounds once.

Narrow formats compute in float64. An inexact float64 result is rounded to odd, so that its last bit records that
something was lost and the rounding to the narrow format is the only one that shows.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}


@dataclass(frozen=True)
class Format:
    name: str
    precision: int  # Significant bits, the hidden one included.
    min_exponent: int
    largest: float

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    def decode(self, stored: Array) -> Array:
        if self.name == "bf16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        elif self.name == "tf32":
            stored = (stored & 0xFFFFE000).view(np.float32)
        elif self.name in ("e4m3", "e5m2"):
            return self._byte_values[stored]
        return stored.astype(np.float64, copy=False)

    def encode(self, values: Array, mode: str = "rn") -> Array:
        """Round float64 values to this format. NaN becomes the GPU's own, which has all bits but the sign set."""
        if self.name == "f64":
            return values
        if self.name in ("f32", "f16"):
            return canonical((values if mode == "rn" else self.round(values, mode)).astype(TYPES[self.name]))
        values = self.round(values, mode)
        if self.name in ("e4m3", "e5m2"):
            codes = np.searchsorted(self._byte_values[:128], np.abs(values)) | np.signbit(values) << 7
            return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)
        bits = canonical(values.astype(np.float32)).view(np.uint32)
        return (bits >> 16).astype(np.uint16) if self.name == "bf16" else bits & 0xFFFFE000

    def round(self, values: Array, mode: str, subnormals: bool = True) -> Array:
        exponents = np.frexp(values)[1]
        quantum = (np.maximum(exponents, self.min_exponent + 1) if subnormals else exponents) - self.precision
        rounded = np.ldexp(ROUNDINGS[mode](np.ldexp(values, -quantum)), quantum)
        if (overflows := np.abs(rounded) > self.largest).any():
            stops = np.isfinite(values) & {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
            rounded = np.where(overflows, np.copysign(np.where(stops, self.largest, np.inf), values), rounded)
        return rounded

    def flush(self, values: Array) -> Array:
        return np.where(np.abs(values) < self.smallest_normal, np.copysign(0.0, values), values)

    @functools.cached_property
    def _byte_values(self) -> Array:
        exponents, fractions = np.divmod(np.arange(128), 2 ** (self.precision - 1))
        significands = fractions + (exponents > 0) * 2 ** (self.precision - 1)
        values = np.ldexp(significands.astype(float), np.maximum(exponents, 1) + self.min_exponent - self.precision)
        special = np.where((fractions == 0) & (self.name == "e5m2"), np.inf, np.nan)
        values = np.where(values > self.largest, special, values)
        return np.concatenate([values, -values])


FORMATS = {
    each.name: each
    for each in (
        Format("f64", 53, -1022, float(np.finfo(np.float64).max)),
        Format("f32", 24, -126, (2 - 2**-23) * 2.0**127),
        Format("tf32", 11, -126, (2 - 2**-10) * 2.0**127),
        Format("f16", 11, -14, 65504.0),
        Format("bf16", 8, -126, (2 - 2**-7) * 2.0**127),
        Format("e4m3", 4, -6, 448.0),
        Format("e5m2", 3, -14, 57344.0),
    )
}


def canonical(fresh: Array) -> Array:
    """Give every NaN of a newly made array the GPU's bits."""
    if np.count_nonzero(nans := fresh != fresh):
        fresh.view(UNSIGNED[fresh.itemsize])[nans] = 2 ** (8 * fresh.itemsize - 1) - 1
    return fresh


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """A rounded sum, and exactly what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def to_odd(rounded: Array, lost: Array) -> Array:
    bits = rounded.view(np.int64)
    inexact = np.abs(lost) > 0
    return ((bits - (inexact & (np.signbit(lost) != np.signbit(rounded)))) | inexact).view(np.float64)


def odd_sum(a: Array, b: Array, mode: str = "rn") -> Array:
    # Terms that cancel give -0 when rounding down, and +0 otherwise.
    return -odd_sum(-a, -b) if mode == "rm" else to_odd(*two_sum(a, b))


def fma32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    result = total.astype(np.float32)
    # Rounding twice goes wrong only where the first lands on a tie of the second, and subnormals have other ties.
    ties = total.view(np.int64) & 0x1FFFFFFF == 0x10000000
    if np.count_nonzero(ties | ((np.abs(result) <= 2.0**-126) & (total != 0))):
        result = odd_sum(product, c.astype(np.float64)).astype(np.float32)
    return canonical(result)


def _halves(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def fma64(a: Array, b: Array, c: Array) -> Array:
    """Dekker's exact product, then a sum of three terms with the two small ones rounded to odd."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    product_lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_lost = two_sum(product, c)
    result = total + odd_sum(total_lost, product_lost)
    if (unsafe := ~(np.isfinite(result) & (np.abs(product) > 2.0**-900))).any():
        finite = np.isfinite(a) & np.isfinite(b)
        result = np.where(unsafe, np.where(finite & ~np.isfinite(c), c, total), result)
        for lane in np.flatnonzero(unsafe & finite & np.isfinite(c) & (a != 0) & (b != 0)):
            result[lane] = _nearest(Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane]))
    return result


def _nearest(exact: Fraction) -> float:
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def direct(nearest: Array, excess: Array, mode: str) -> Array:
    """Turn a float64 rounded to nearest into one rounded in `mode`, given the sign of its error."""
    wrong = np.sign(excess) * {"rn": 0, "rm": 1, "rp": -1}.get(mode, np.sign(nearest)) > 0
    return np.where(wrong, np.nextafter(nearest, np.where(excess > 0, -np.inf, np.inf)), nearest)


def direct_exactly(nearest: Array, operands: tuple[Array, ...], excess: Callable[..., Fraction], mode: str) -> Array:
    """As `direct`, finding the error by `excess(result, *operands)` in rational numbers."""
    signs, columns = np.zeros(nearest.size), np.array(np.broadcast_arrays(nearest, *operands))
    for lane in np.flatnonzero(np.isfinite(columns[1:]).all(axis=0) & ~np.isnan(nearest)):
        result, *values = columns[:, lane].tolist()
        with contextlib.suppress(ZeroDivisionError):  # That infinity is exact, unlike an overflow's.
            error = excess(Fraction(result if math.isfinite(result) else 0), *map(Fraction, values))
            signs[lane] = result if math.isinf(result) else (error > 0) - (error < 0)
    return direct(nearest, signs, mode)
