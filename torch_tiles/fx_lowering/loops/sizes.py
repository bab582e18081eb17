"""Sizes: Python integers when static, which keeps compilation fast, and sympy expressions when not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch

Size = Any  # int | sympy.Expr, always expanded so that equal polynomials compare equal
Shape = tuple[Size, ...]

UNKNOWN_SIZE_GUESS = 8192


def as_size(value: Any) -> Size:
    if type(value) is int:
        return value
    return _expanded(value.node.expr if isinstance(value, torch.SymInt) else sympy.sympify(value))


@lru_cache(maxsize=1 << 14)
def _expanded(value: sympy.Expr) -> Size:
    value = value.replace(lambda part: type(part).__name__ in ("FloorDiv", "CleanDiv"), _divided)
    value = sympy.expand(value, deep=True, power_base=False, power_exp=False, log=False)
    return int(value) if value.is_Integer else value


def _divided(quotient: sympy.Expr) -> sympy.Expr:
    """Shape functions leave sizes such as `n**2 // n` as they are."""
    whole = exact_quotient(*map(as_size, quotient.args))
    return quotient if whole is None else sympy.sympify(whole)


def as_shape(values: Iterable[Any]) -> Shape:
    return tuple(map(as_size, values))


def product(sizes: Iterable[Size]) -> Size:
    return as_size(math.prod(sizes))


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def known_nonnegative(size: Size) -> bool:
    return size >= 0 if type(size) is int else bool(sympy.sympify(as_size(size)).is_nonnegative)


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is known to be whole."""
    if type(dividend) is int and type(divisor) is int:
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    return 1 if dividend == divisor else _symbolic_quotient(dividend, divisor)


@lru_cache(maxsize=1 << 14)
def _symbolic_quotient(dividend: Size, divisor: Size) -> Size | None:
    numerator, denominator = sympy.fraction(sympy.cancel(sympy.sympify(dividend) / divisor))
    whole = denominator == 1 and all(term.as_coeff_Mul()[0].is_Integer for term in sympy.Add.make_args(numerator))
    return as_size(numerator) if whole else None


class SizeValues:
    """Turns sizes into numbers: those of one launch, or the hints that fusion weighs its choices by."""

    def __init__(self, values: Mapping[sympy.Symbol, int]) -> None:
        self._values = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        self._known: dict[Size, int] = {}

    def including(self, values: Mapping[sympy.Symbol, int]) -> "SizeValues":
        return SizeValues({**self._values, **values}) if values else self

    def __call__(self, size: Size) -> int:
        if type(size) is int:
            return size
        if size not in self._known:
            guess = sympy.Integer(UNKNOWN_SIZE_GUESS)
            self._known[size] = int(size.xreplace({s: self._values.get(s, guess) for s in size.free_symbols}))
        return self._known[size]
