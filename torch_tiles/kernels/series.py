"""Special functions whose number of terms depends on their arguments. A block loops until its last lane is done."""

from typing import Any

import torch_tiles.language as tl
from torch_tiles.language.extra import libdevice
from torch_tiles.runtime import jit


@jit
def _any(flags: Any) -> Any:
    return tl.max(tl.ravel(flags.to(tl.int32)), 0) > 0


@jit
def recurrence(first: Any, degree: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """P(degree), where P(0) = 1, P(1) = first, and (e k + 1) P(k + 1) = (a k + b) P(k) - (c k + d) P(k - 1)."""
    latest, left = tl.broadcast(first, degree)
    before, k = tl.zeros_like(latest) + 1, tl.full([], 1, first.dtype)
    while _any((left > 1) & (latest == latest)):
        following = ((a * k + b) * latest - (c * k + d) * before) / (e * k + 1)
        before, latest = latest, tl.where(left > 1, following, latest)
        left, k = left - 1, k + 1
    return tl.where(degree > 0, latest, (degree == 0).to(first.dtype))


@jit
def power_sum(power: Any, start: Any, terms: Any) -> Any:
    """The sum of (start + k) ** -power for k below `terms`, smallest term first if start is positive."""
    left, _ = tl.broadcast(terms, power + start)
    total = tl.zeros_like(left)
    while _any(left > 0):
        left -= 1
        total += tl.where(left >= 0, libdevice.pow(start + left, -power), 0)
    return total


@jit
def gamma_series(a: Any, x: Any) -> Any:
    """The lower incomplete gamma function over x^a exp(-x), for x below a + 1."""
    a, x = tl.broadcast(a, x)
    term = 1 / a
    total = term
    while _any(term > total * 1e-13):
        a += 1
        term *= x / a
        total += term
    return total


@jit
def gamma_fraction(a: Any, x: Any) -> Any:
    """The upper incomplete gamma function over x^a exp(-x), for x from a + 1 on: Legendre's continued fraction."""
    base, k = x + 1 - a, tl.full([], 0, x.dtype)
    ratio = 1 / base
    change, total = ratio, ratio
    while _any(tl.abs(change) > total * 1e-10):
        k, base = k + 1, base + 2
        ratio = 1 / (base + k * (a - k) * ratio)
        change *= base * ratio - 1
        total += change
    return total
