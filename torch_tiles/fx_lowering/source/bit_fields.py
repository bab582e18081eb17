"""Finds which bits of a stored word an integer is, however the program takes them out.

    w >> 4 & 15                                   bits 4 to 7 of w
    where(w // 16 > 7, w // 16 - 16, w // 16)     the same bits, signed

Shifts and masks are followed by rule. Any other arithmetic on up to eight bits is tried on all their values.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tiles.fx_lowering.loops.expr import Expr, postorder

_MOST_TRIED_BITS = 8

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
    "cast": np.asarray,
}


class Field(NamedTuple):
    """An integer that is some bits of another, plus a constant."""

    word: Expr
    shift: int
    bits: int
    signed: bool
    offset: int = 0

    @property
    def low(self) -> int:
        return self.offset - (self.signed << self.bits - 1)

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    def fits(self, dtype: torch.dtype) -> bool:
        return torch.iinfo(dtype).min <= self.low and self.high <= torch.iinfo(dtype).max

    def values(self, words: np.ndarray) -> np.ndarray:
        half = self.signed << self.bits - 1
        return ((words >> self.shift) & ((1 << self.bits) - 1) ^ half) + self.low


def is_integer(expr: Expr) -> bool:
    return not expr.dtype.is_floating_point and expr.dtype != torch.bool


def field_of(expr: Expr) -> Field:
    field = _by_rule(expr)
    return field if field.word.op == "load" else _by_trial(expr) or field


def _evaluated(root: Expr, given: Mapping[Expr, np.ndarray]) -> np.ndarray | None:
    values = dict(given)
    for expr in postorder([root], given):
        if expr.dtype.is_floating_point or (expr.op != "constant" and expr.op not in _ON_INTEGERS):
            return None
        operands = [values[operand] for operand in expr.operands]
        if expr.op in ("quotient", "rem") and not operands[1].all():
            return None
        if expr.op in ("shl", "shr") and not np.isin(operands[1], range(8 * expr.dtype.itemsize)).all():
            return None  # which the hardware defines, and not NumPy
        result = _ON_INTEGERS[expr.op](*operands) if operands else expr.detail
        values[expr] = np.atleast_1d(result).astype(str(expr.dtype).removeprefix("torch."))
    return values[root]


def _number(expr: Expr) -> int | None:
    """The value of an integer that is made of constants, such as the shift `4 * k` once k is unrolled."""
    value = None if expr.axes else _evaluated(expr, {})
    return None if value is None else int(value[0])


def _by_rule(expr: Expr) -> Field:
    width = 8 * expr.dtype.itemsize
    whole = Field(expr, 0, width, expr.dtype.is_signed)
    if expr.op not in ("cast", "and", "shr", "add", "sub") or not is_integer(source := expr.operands[0]):
        return whole
    inner, number = _by_rule(source), _number(expr.operands[-1])
    if expr.op == "cast":
        if inner.fits(expr.dtype):
            return inner
        return inner._replace(bits=width, signed=whole.signed) if inner.bits >= width and not inner.offset else whole
    if number is None:
        return whole
    if expr.op in ("add", "sub"):
        moved = inner._replace(offset=inner.offset + (number if expr.op == "add" else -number))
        return moved if moved.fits(expr.dtype) else whole
    if expr.op == "and":
        if number <= 0 or number & (number + 1):
            return whole
        bits = number.bit_length()
        if inner.offset or (inner.signed and inner.bits < bits):
            return Field(source, 0, bits, False)
        return inner._replace(bits=min(bits, inner.bits), signed=False)
    if source.op == "shl" and (up := _number(source.operands[1])) is not None and 0 <= up <= number < width:
        return Field(source.operands[0], number - up, width - number, whole.signed)  # how a sign is extended
    if inner.offset or not 0 <= number < inner.bits:
        return whole
    return inner._replace(shift=inner.shift + number, bits=inner.bits - number)


def _by_trial(expr: Expr) -> Field | None:
    """If the integer is a function of one narrow field, and equal to a part of that field for all its values."""
    fields = ((each, _by_rule(each)) for each in postorder([expr]) if is_integer(each) and each.axes == expr.axes)
    source, narrow = next(((each, field) for each, field in fields if field.bits <= _MOST_TRIED_BITS), (None, None))
    if source is None or narrow is None:
        return None
    words = np.arange(1 << narrow.bits)
    given = narrow._replace(shift=0).values(words).astype(str(source.dtype).removeprefix("torch."))
    if (wanted := _evaluated(expr, {source: given})) is None:
        return None
    for (start, end), signed in itertools.product(itertools.combinations(range(narrow.bits + 1), 2), (False, True)):
        part = Field(narrow.word, start, end - start, signed, int(wanted[0]))
        if abs(part.offset) <= len(words) and (part.values(words) == wanted).all():
            return part._replace(shift=narrow.shift + start)
    return None
