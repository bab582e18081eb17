"""Orthogonal polynomials: written out for a small constant degree, and a loop for any other."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, binary, call, where
from torch_tiles.fx_lowering.lowering.registry import aten
from torch_tiles.fx_lowering.ops.pointwise import pointwise

_HIGHEST_WRITTEN_OUT = 32
_HIGHEST_HERMITE = {torch.float32: 128, torch.float64: 512}  # eager gives NaN beyond

# For each family, P(1) and then (a, b, c, d, e) of (e k + 1) P(k + 1) = (a k + b) P(k) - (c k + d) P(k - 1).
_Family = Callable[[Expr], tuple[Any, ...]]
_FAMILIES: dict[str, _Family] = {
    "chebyshev_polynomial_t": lambda x: (x, 0, x + x, 0, 1, 0),
    "chebyshev_polynomial_u": lambda x: (x + x, 0, x + x, 0, 1, 0),
    "chebyshev_polynomial_v": lambda x: (x + x - 1, 0, x + x, 0, 1, 0),
    "chebyshev_polynomial_w": lambda x: (x + x + 1, 0, x + x, 0, 1, 0),
    "hermite_polynomial_h": lambda x: (x + x, 0, x + x, 2, 0, 0),
    "hermite_polynomial_he": lambda x: (x, 0, x, 1, 0, 0),
    "laguerre_polynomial_l": lambda x: (1 - x, 2, 1 - x, 1, 0, 1),
    "legendre_polynomial_p": lambda x: (x, x + x, x, 1, 0, 1),
}


def _written_out(degree: int, first: Expr, a: Any, b: Expr, c: int, d: int, e: int) -> Expr:
    values = [first.lift(1), first]
    for k in range(1, degree):
        gain = b if a == 0 else b + a * k
        values.append((gain * values[-1] - values[-2] * (c * k + d)) * (1 / (e * k + 1)))
    return values[degree]


def _chebyshev_wave(x: Expr, first: Expr, degree: Expr) -> Expr:
    """Between -1 and 1 the recurrence is solved by a cosine and a sine, and at the ends by a line."""
    angle = call("libdevice.acos", x)
    sines = binary("divide", call("libdevice.sin", degree * angle), call("libdevice.sin", angle))
    line = (1 + degree * (first * x - 1)) * where(call("libdevice.fmod", degree, 2).eq(0), 1, x)
    return where(abs(x).eq(1), line, call("libdevice.cos", degree * angle) + (first - x) * sines)


def _evaluate(name: str, shifted: bool, x: Expr, degree: Expr) -> Expr:
    x = x + x - 1 if shifted else x
    first, *coefficients = _FAMILIES[name](x)
    if degree.op == "constant" and 0 <= degree.detail <= _HIGHEST_WRITTEN_OUT:
        return _written_out(int(degree.detail), first, *coefficients)
    degree = call("libdevice.trunc", degree)
    if "chebyshev" in name:
        direct, value = (degree > _HIGHEST_WRITTEN_OUT) & (abs(x) <= 1), _chebyshev_wave(x, first, degree)
    else:
        direct, value = degree > (_HIGHEST_HERMITE[x.dtype] if "hermite" in name else 2.0**63), x.lift(math.nan)
    steps = where(direct | ~(abs(degree) < 2.0**63), -1, degree).to(torch.int64)
    return where(direct, value, call("series.recurrence", first, steps, *coefficients))


for _name in _FAMILIES:
    for _prefix in ("", "shifted_") if "chebyshev" in _name else ("",):
        pointwise(getattr(aten, f"special_{_prefix}{_name}"))(partial(_evaluate, _name, bool(_prefix)))
