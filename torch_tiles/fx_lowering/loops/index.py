"""Indices: linear forms over axes, whose coefficients are sizes.

The one non-linear term is a quotient. A remainder is written `a - 4 * (a // 4)`, so the two halves of a
reshape, `4 * (a // 4) + a % 4`, cancel to `a` with no rule for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from torch_tiles.fx_lowering.loops.sizes import Size, as_size, contiguous_strides, exact_quotient, known_nonnegative

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.loops.expr import Expr


@dataclass(frozen=True, eq=False, slots=True)
class Axis:
    """A loop counter from 0 to size - 1."""

    size: Size
    place: int = 0  # for the axis of a tensor's dimension, which one, counting from 1 at the right


@dataclass(frozen=True, slots=True)
class Quotient:
    """The numerator is never negative where it matters, so truncating division computes this."""

    numerator: Index
    divisor: Size


@dataclass(frozen=True, slots=True)
class Gathered:
    """An integer computed from data, and known to lie in 0 to size - 1."""

    value: Expr
    size: Size


Atom = Axis | Quotient | Gathered


class Index:
    __slots__ = ("_hash", "axes", "constant", "terms")

    def __init__(self, terms: Iterable[tuple[Atom, Size]] = (), constant: Size = 0) -> None:
        summed: dict[Atom, Size] = {}
        for atom, coefficient in terms:
            summed[atom] = as_size(summed.get(atom, 0) + coefficient)
        self.terms = {atom: coefficient for atom, coefficient in summed.items() if coefficient != 0}
        self.constant = as_size(constant)
        self.axes: frozenset[Axis] = frozenset().union(*map(_axes_in, self.terms))
        self._hash = hash((frozenset(self.terms.items()), self.constant))

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index([(atom, 1)])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms and self.constant == other.constant

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms.items(), self.constant + other)
        return Index([*self.terms.items(), *other.terms.items()], self.constant + other.constant)

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, factor: Size) -> Index:
        return Index([(atom, c * factor) for atom, c in self.terms.items()], self.constant * factor)

    def __mod__(self, divisor: Size) -> Index:
        return self - self // divisor * divisor

    def __floordiv__(self, divisor: Size) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._divide(divisor)
        if not rest.is_nonnegative():
            return Index.of(Quotient(self, divisor))
        if rest.is_below(divisor):
            return whole
        for coefficient in rest.terms.values():
            # (4 * a + b) // 8 is a // 2 if b is below 4.
            both_static = type(coefficient) is int and type(divisor) is int
            common = math.gcd(coefficient, divisor) if both_static else coefficient
            if common != 1 and (remaining := exact_quotient(divisor, common)) is not None:
                high, low = rest._divide(common)
                if low.is_nonnegative() and low.is_below(common):
                    return whole + high // remaining
        if isinstance(inner := rest.as_atom(), Quotient):
            return whole + inner.numerator // as_size(inner.divisor * divisor)
        return whole + Index.of(Quotient(rest, divisor))

    def _divide(self, divisor: Size) -> tuple[Index, Index]:
        """(whole, rest) such that self is whole * divisor + rest."""
        quotients = {atom: exact_quotient(c, divisor) for atom, c in self.terms.items()}
        both_static = type(self.constant) is int and type(divisor) is int
        carried = self.constant // divisor if both_static else exact_quotient(self.constant, divisor) or 0
        whole = Index([(atom, q) for atom, q in quotients.items() if q is not None], carried)
        rest = [(atom, c) for atom, c in self.terms.items() if quotients[atom] is None]
        return whole, Index(rest, self.constant - carried * divisor)

    def as_atom(self) -> Atom | None:
        return next(iter(self.terms)) if self.constant == 0 and list(self.terms.values()) == [1] else None

    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    def highest(self) -> Size | None:
        """An upper bound, if one is known."""
        total = self.constant
        for atom, coefficient in self.terms.items():
            if known_nonnegative(coefficient):
                if (top := _highest(atom)) is None:
                    return None
                total += coefficient * top
            elif not known_nonnegative(-coefficient):
                return None
        return as_size(total)

    def is_below(self, limit: Size) -> bool:
        top = self.highest()
        return top is not None and known_nonnegative(limit - 1 - top)

    def is_nonnegative(self) -> bool:
        return (self * -1).is_below(1)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside quotients too."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient):
                yield from atom.numerator.atoms()

    def rewrite(self, mapping: Mapping[Axis, Index], rewritten: Callable[[Expr], Expr]) -> Index:
        """Replace axes by `mapping`, and the data that the index gathers by `rewritten`."""
        terms: list[tuple[Atom, Size]] = []
        constant = self.constant
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Quotient):
                image = atom.numerator.rewrite(mapping, rewritten) // atom.divisor
            elif isinstance(atom, Gathered):
                image = Index.of(Gathered(rewritten(atom.value), atom.size))
            else:
                image = mapping.get(atom) or Index.of(atom)
            terms += [(part, c * coefficient) for part, c in image.terms.items()]
            constant += image.constant * coefficient
        return Index(terms, constant)


def _axes_in(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset([atom])
    return atom.numerator.axes if isinstance(atom, Quotient) else atom.value.axes


def _highest(atom: Atom) -> Size | None:
    if not isinstance(atom, Quotient):
        return atom.size - 1
    top = atom.numerator.highest()
    if top is None:
        return None
    if type(top) is int and type(atom.divisor) is int:
        return top // atom.divisor
    count = exact_quotient(as_size(top + 1), atom.divisor)
    return top if count is None else count - 1


@cache
def _axis_at(place: int, size: Size) -> Axis:
    return Axis(size, place)


def axes_of(shape: Sequence[Size]) -> tuple[Axis, ...]:
    """The axes that a tensor's expression is written over. They count from the right, so broadcasting is free."""
    return tuple(_axis_at(len(shape) - dim, size) for dim, size in enumerate(shape))


def coordinates(shape: Sequence[Size]) -> list[Index]:
    """An index for each dimension. The axis of a dimension of size one appears in no expression."""
    return [Index() if axis.size == 1 else Index.of(axis) for axis in axes_of(shape)]


def strided(position: Sequence[Index], strides: Sequence[Size], offset: Size = 0) -> Index:
    pairs = list(zip(position, strides, strict=True))
    terms = [(atom, c * stride) for index, stride in pairs for atom, c in index.terms.items()]
    return Index(terms, offset + sum(index.constant * stride for index, stride in pairs))


def flattened(axes: Sequence[Axis]) -> Index:
    """The row-major position in a loop over `axes`."""
    return Index(zip(axes, contiguous_strides([axis.size for axis in axes]), strict=True))


def unflattened(flat: Index, shape: Sequence[Size]) -> list[Index]:
    """The coordinates in `shape` of a row-major position."""
    position, outer = [], Index()
    for size, stride in zip(shape, contiguous_strides(shape), strict=True):
        if size == 1:
            position.append(Index())
            continue
        quotient = flat // stride
        position.append(quotient - outer * size)
        outer = quotient
    return position
