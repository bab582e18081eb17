"""Sizes that note what is asked of them, so that a choice made for one size can be reused for others.

    sizes = WatchedSizes({n: 200})
    programs = cdiv(sizes(n), 64) if sizes(n) > 100 else 1

leaves `programs` with the code `(n + 64 - 1) // 64`, and `sizes.conditions` with `n > 100`. Any use that code cannot
follow, such as printing one, adds the condition that it has exactly this value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues
from torch_tiles.torch_internals.compilation import python_code


class WatchedSizes(SizeValues):
    def __init__(self, values: Mapping[sympy.Symbol, int]) -> None:
        super().__init__(values)
        self.conditions: list[str] = []

    def __call__(self, size: Size) -> Any:
        return size if type(size) is int else _Watched(super().__call__(size), python_code(size), self.conditions)


def code_of(number: Any) -> str:
    return f"({number.code})" if isinstance(number, _Watched) else repr(number)


def _value_of(number: Any) -> Any:
    return number.value if isinstance(number, _Watched) else number


def _arithmetic(function: Callable[[Any, Any], Any], symbol: str, is_reflected: bool = False) -> Any:
    def method(self: _Watched, other: Any) -> _Watched:
        left, right = (other, self) if is_reflected else (self, other)
        code = f"{code_of(left)} {symbol} {code_of(right)}"
        return _Watched(function(_value_of(left), _value_of(right)), code, self.conditions)

    return method


def _comparison(function: Callable[[Any, Any], bool], symbol: str) -> Any:
    def method(self: _Watched, other: Any) -> bool:
        holds = function(self.value, _value_of(other))
        self.conditions.append(f"{'' if holds else 'not '}{code_of(self)} {symbol} {code_of(other)}")
        return holds

    return method


class _Watched:
    def __init__(self, value: Any, code: str, conditions: list[str]) -> None:
        self.value, self.code, self.conditions = value, code, conditions

    __add__, __radd__ = _arithmetic(operator.add, "+"), _arithmetic(operator.add, "+", True)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-"), _arithmetic(operator.sub, "-", True)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*"), _arithmetic(operator.mul, "*", True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//"), _arithmetic(operator.floordiv, "//", True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/"), _arithmetic(operator.truediv, "/", True)
    __mod__, __rmod__ = _arithmetic(operator.mod, "%"), _arithmetic(operator.mod, "%", True)
    __and__, __rand__ = _arithmetic(operator.and_, "&"), _arithmetic(operator.and_, "&", True)
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")

    def __neg__(self) -> _Watched:
        return 0 - self

    def __abs__(self) -> _Watched:
        return _Watched(abs(self.value), f"abs({self.code})", self.conditions)

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self) -> _Watched:
        return _Watched(self.value.bit_length(), f"({self.code}).bit_length()", self.conditions)

    def __rlshift__(self, other: int) -> int:
        return other << self._fixed()

    def _fixed(self) -> Any:
        self.conditions.append(f"({self.code}) == {self.value!r}")
        return self.value

    __index__ = _fixed

    def __int__(self) -> int:
        return int(self._fixed())

    def __float__(self) -> float:
        return float(self._fixed())

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __repr__(self) -> str:
        return repr(self._fixed())
