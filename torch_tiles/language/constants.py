"""Values known at compile time. Inside a kernel they are plain Python values."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from typing import Any

from torch_tiles.ir import Shape
from torch_tiles.language.context import ArgumentError


class constexpr:
    """As an annotation, marks a compile-time parameter or local. `constexpr(value)` wraps a global."""

    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = unwrap(value)

    @property
    def value(self) -> Any:
        return self._value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value(*args, **kwargs)

    def __repr__(self) -> str:
        return f"constexpr({self._value!r})"


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, constexpr) else value


def _forward(function: Callable[..., Any], wrap: bool = False, swap: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = function(*map(unwrap, operands[::-1] if swap else operands))
        return constexpr(result) if wrap else result

    return method


# On the host, a wrapped global computes as its value does.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(constexpr, f"__{_name}__", _forward(getattr(operator, f"__{_name}__"), wrap=True))
    setattr(constexpr, f"__r{_name}__", _forward(getattr(operator, f"__{_name}__"), wrap=True, swap=True))
for _name in ("neg", "pos", "invert", "getitem"):
    setattr(constexpr, f"__{_name}__", _forward(getattr(operator, _name), wrap=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "index"):
    setattr(constexpr, f"__{_name}__", _forward(getattr(operator, _name)))
for _convert in (bool, int, float, hash, iter):
    setattr(constexpr, f"__{_convert.__name__}__", _forward(_convert))


class PropagateNan(enum.Enum):
    NONE = 0
    ALL = 0xFFFF


def static_int(parameter: str, value: object) -> int:
    if not isinstance(value, int):
        hint = "annotate the parameters and locals that it comes from with tl.constexpr"
        raise ArgumentError(parameter, f"{parameter} must be a compile-time integer, not {value!r}", hint)
    return int(value)


def static_ints(parameter: str, values: object) -> Shape:
    """Integers given as one, as a sequence, or as `*values` that hold one sequence."""
    if isinstance(values, tuple) and len(values) == 1 and isinstance(values[0], tuple):
        values = values[0]
    return tuple(static_int(parameter, value) for value in (values if isinstance(values, tuple) else (values,)))


def static_axis(parameter: str, value: object, rank: int) -> int:
    """A dimension's number, where negative ones count from the end."""
    axis = static_int(parameter, value)
    if not -rank <= axis < rank:
        hint = f"use a value from {-rank} to {rank - 1}" if rank else "a scalar has no dimensions"
        raise ArgumentError(parameter, f"{parameter} {axis} is out of range for {rank} dimensions", hint)
    return axis % rank
