"""LLVM floats with Python's operators, so that formulas read as formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir as ll

from torch_tiles.codegen import llvm


@dataclass(frozen=True, eq=False, slots=True)
class Real:
    """A scalar or a vector of fp32 or fp64. Comparisons give LLVM's i1, and are false for NaN."""

    builder: ll.IRBuilder
    value: ll.Value

    def like(self, other: Real | float | ll.Value) -> Real:
        if isinstance(other, Real):
            return other
        return Real(self.builder, other if isinstance(other, ll.Value) else llvm.constant(self.value.type, other))

    def __add__(self, other: Real | float) -> Real:
        return self.like(self.builder.fadd(self.value, self.like(other).value))

    def __sub__(self, other: Real | float) -> Real:
        return self.like(self.builder.fsub(self.value, self.like(other).value))

    def __mul__(self, other: Real | float) -> Real:
        return self.like(self.builder.fmul(self.value, self.like(other).value))

    def __truediv__(self, other: Real | float) -> Real:
        return self.like(self.builder.fdiv(self.value, self.like(other).value))

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def __neg__(self) -> Real:
        return self.like(self.builder.fneg(self.value))

    def __abs__(self) -> Real:
        return self.intrinsic("fabs")

    def __lt__(self, other: Real | float) -> ll.Value:
        return self.compare("<", other)

    def __gt__(self, other: Real | float) -> ll.Value:
        return self.compare(">", other)

    def compare(self, relation: str, other: Real | float) -> ll.Value:
        return self.builder.fcmp_ordered(relation, self.value, self.like(other).value)

    def is_nan(self) -> ll.Value:
        return self.builder.fcmp_unordered("uno", self.value, self.value)

    def intrinsic(self, name: str, *others: Real | float) -> Real:
        return self.like(llvm.intrinsic(self.builder, name, self.value, *(self.like(other).value for other in others)))

    def times_plus(self, factor: Real | float, addend: Real | float) -> Real:
        return self.intrinsic("fmuladd", factor, addend)

    def unless(self, condition: ll.Value, other: Real | float) -> Real:
        """`other` where the condition holds."""
        return self.like(self.builder.select(condition, self.like(other).value, self.value))

    def polynomial(self, coefficients: Sequence[float]) -> Real:
        """The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total.times_plus(self, coefficient)
        return total

    def bits(self) -> ll.Value:
        width = 32 if llvm.element_of(self.value.type) == llvm.F32 else 64
        return self.builder.bitcast(self.value, llvm.shaped_like(self.value, ll.IntType(width)))

    def from_bits(self, bits: ll.Value) -> Real:
        return self.like(self.builder.bitcast(bits, self.value.type))
