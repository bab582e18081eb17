"""Scalar expressions as a DAG. Equal expressions are one object, so common subexpressions need no pass.

| op | operands | detail |
|---|---|---|
| constant | | the number |
| scalar | | a sympy expression that the host evaluates at each launch |
| index, nonnegative | | an Index: its value, or whether it is zero or more |
| load | mask | Access |
| checked | value, condition | the message of the fault if the condition fails |
| call | any | the DSL function's name |
| reduce, scan | any | Folding |
| variable | | a value that the kernel's writer has already named |

The rest (add, lt, where, cast ...) mean what they do in the kernel language.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torch_tiles.fx_lowering.loops.index import Axis, Gathered, Index

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.loops.program import Buffer

Number = bool | int | float


@dataclass(frozen=True, slots=True)
class Access:
    buffer: Buffer
    index: Index


class Combiner(NamedTuple):
    """An associative function of two tuples, as an expression for each component of the result."""

    results: tuple[Expr, ...]

    @staticmethod
    def earlier(place: int, dtype: torch.dtype) -> Expr:
        return Expr("variable", dtype, (), Variable(f"earlier{place}", frozenset()))

    @staticmethod
    def later(place: int, dtype: torch.dtype) -> Expr:
        return Expr("variable", dtype, (), Variable(f"later{place}", frozenset()))


@dataclass(frozen=True, slots=True)
class Folding:
    kind: str  # a key of folds.FOLDS, or for a scan also "log_sum", "sort" or "custom"
    axes: tuple[Axis, ...]  # outermost first
    component: int = 0  # of the fold's state
    combiner: Combiner | None = None  # of a "custom" scan


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    axes: frozenset[Axis]


_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


class Expr:
    __slots__ = ("__weakref__", "axes", "children", "detail", "dtype", "op", "operands")

    op: str
    dtype: torch.dtype
    operands: tuple[Expr, ...]
    detail: Any
    children: tuple[Expr, ...]  # the operands, and the data that the index gathers
    axes: frozenset[Axis]  # those that the value varies along

    def __new__(cls, op: str, dtype: torch.dtype, operands: tuple[Expr, ...] = (), detail: Any = None) -> Expr:
        # The repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = (op, dtype, operands, repr(detail) if op == "constant" else detail)
        if (self := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.op, self.dtype, self.operands, self.detail, self.children = op, dtype, operands, detail, operands
            self.axes = frozenset().union(*(operand.axes for operand in operands))
            if (index := self.index) is not None:
                self.axes |= index.axes
                self.children += tuple(atom.value for atom in index.atoms() if isinstance(atom, Gathered))
            elif op == "reduce":
                self.axes -= frozenset(detail.axes)
            elif op in ("scan", "variable"):
                self.axes |= frozenset(detail.axes)
            _interned[key] = self
        return self

    @property
    def index(self) -> Index | None:
        return self.detail.index if self.op == "load" else self.detail if isinstance(self.detail, Index) else None

    def lift(self, other: Expr | Number) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.dtype)

    def __add__(self, other: Expr | Number) -> Expr:
        return binary("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return binary("add", self.lift(other), self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return binary("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return binary("sub", self.lift(other), self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return binary("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return binary("mul", self.lift(other), self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        """May be 2 ulp off in fp32; `binary("divide", ...)` rounds correctly."""
        return binary("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return binary("div", self.lift(other), self)

    def __and__(self, other: Expr | Number) -> Expr:
        return binary("and", self, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return binary("or", self, other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return binary("xor", self, other)

    def __neg__(self) -> Expr:
        return Expr("neg", self.dtype, (self,))

    def __abs__(self) -> Expr:
        return Expr("abs", self.dtype, (self,)) if self.dtype.is_signed else self

    def __invert__(self) -> Expr:
        if self.op == "nonnegative":
            return nonnegative(self.detail * -1 - 1)
        if self.op == "constant" and self.dtype == torch.bool:
            return constant(not self.detail, torch.bool)
        return Expr("not", self.dtype, (self,))

    def __lt__(self, other: Expr | Number) -> Expr:
        return compare("lt", self, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return compare("le", self, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return compare("gt", self, other)

    def __ge__(self, other: Expr | Number) -> Expr:
        return compare("ge", self, other)

    def eq(self, other: Expr | Number) -> Expr:
        return compare("eq", self, other)

    def ne(self, other: Expr | Number) -> Expr:
        return compare("ne", self, other)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if self.op == "cast" and self.operands[0].dtype == dtype and _holds(self.dtype, dtype):
            return self.operands[0]
        if self.op == "constant" and not self.dtype.is_floating_point and dtype == compute_dtype(dtype):
            return constant(self.detail, dtype)
        if self.op == "index" and dtype == torch.int32 and self.detail.is_nonnegative() and self.detail.is_below(2**31):
            return position(self.detail, dtype)
        return Expr("cast", dtype, (self,))


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide.itemsize > narrow.itemsize and wide.is_floating_point == narrow.is_floating_point


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Narrow floats are storage types: between ops they are fp32."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def constant(number: Number, dtype: torch.dtype) -> Expr:
    if dtype == torch.bool:
        return Expr("constant", dtype, (), bool(number))
    if dtype.is_floating_point:
        return Expr("constant", dtype, (), float(number))
    low = torch.iinfo(dtype).min
    return Expr("constant", dtype, (), (int(number) - low) % (1 << 8 * dtype.itemsize) + low)


TRUE, FALSE = constant(True, torch.bool), constant(False, torch.bool)
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def binary(op: str, left: Expr, other: Expr | Number) -> Expr:
    right = left.lift(other)
    assert left.dtype == right.dtype, f"{op} of {left.dtype} and {right.dtype}"
    if left.dtype == torch.bool:
        op = _ON_BOOLS.get(op, op)
    for known, rest in ((right, left), (left, right)):
        if known.op != "constant":
            continue
        if known.dtype == torch.bool and op in ("and", "or"):
            return rest if known.detail == (op == "and") else known
        if (op == "mul" and known.detail == 1) or (op == "add" and repr(known.detail) == "0"):
            return rest
    return left if left is right and op in ("and", "or") else Expr(op, left.dtype, (left, right))


def compare(op: str, left: Expr, other: Expr | Number) -> Expr:
    right = left.lift(other)
    assert left.dtype == right.dtype, f"{op} of {left.dtype} and {right.dtype}"
    return Expr(op, torch.bool, (left, right))


def where(condition: Expr, chosen: Expr | Number, other: Expr | Number) -> Expr:
    typed = chosen if isinstance(chosen, Expr) else other
    assert isinstance(typed, Expr)
    chosen, other = typed.lift(chosen), typed.lift(other)
    assert chosen.dtype == other.dtype, f"where of {chosen.dtype} and {other.dtype}"
    if condition.op == "constant" or chosen is other:
        return other if condition is FALSE else chosen
    return Expr("where", chosen.dtype, (condition, chosen, other))


def maximum(left: Expr, right: Expr | Number) -> Expr:
    """Passes on a NaN, as does `minimum`."""
    return binary("max", left, right)


def minimum(left: Expr, right: Expr | Number) -> Expr:
    return binary("min", left, right)


def call(function: str, first: Expr, *rest: Expr | Number, dtype: torch.dtype | None = None) -> Expr:
    return Expr("call", dtype or first.dtype, (first, *map(first.lift, rest)), function)


def fma(a: Expr, b: Expr | Number, c: Expr | Number) -> Expr:
    """Generated kernels contract nothing on their own, since two kernels might then round one product differently."""
    return call("tl.fma", a, b, c) if a.dtype.is_floating_point else a * b + c


def position(index: Index, dtype: torch.dtype) -> Expr:
    """An index as a value."""
    if not index.terms and type(index.constant) is int:
        return constant(index.constant, dtype)
    return Expr("index", dtype, (), index)


def nonnegative(index: Index) -> Expr:
    if index.is_nonnegative():
        return TRUE
    return FALSE if index.is_below(0) else Expr("nonnegative", torch.bool, (), index)


def load(buffer: Buffer, index: Index, mask: Expr = TRUE) -> Expr:
    if mask is FALSE:
        return constant(0, buffer.dtype)
    return Expr("load", buffer.dtype, (mask,), Access(buffer, index))


def checked(value: Expr, condition: Expr, message: str) -> Expr:
    return value if condition is TRUE else Expr("checked", value.dtype, (value, condition), message)


def postorder(roots: Iterable[Expr], skip: Container[Any] = ()) -> Iterator[Expr]:
    """Each expression once, after its children, leaving out those in `skip` and what only they lead to."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, children_done = stack.pop()
        if children_done:
            yield expr
        elif expr not in seen and expr not in skip:
            seen.add(expr)
            stack.append((expr, True))
            stack += [(child, False) for child in reversed(expr.children)]


class Rewriter:
    """Rebuilds expressions with axes replaced, passing each rebuilt node through `visit`."""

    def __init__(self, mapping: Mapping[Axis, Index] | None = None, visit: Callable[[Expr], Expr] | None = None):
        self.mapping, self.visit = mapping or {}, visit
        self.done: dict[Expr, Expr] = {}

    def __call__(self, root: Expr) -> Expr:
        for expr in postorder([root], self.done):
            rebuilt = self._rebuild(expr)
            self.done[expr] = self.visit(rebuilt) if self.visit else rebuilt
        return self.done[root]

    def index(self, index: Index) -> Index:
        return index.rewrite(self.mapping, self)

    def axes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """What became of a loop's axes, when the mapping only renames and splits them."""
        images = (self.mapping[axis].terms if axis in self.mapping else [axis] for axis in axes)
        return tuple(part for parts in images for part in parts if isinstance(part, Axis))

    def _rebuild(self, expr: Expr) -> Expr:
        operands = tuple(self.done[operand] for operand in expr.operands)
        if expr.op in ("reduce", "scan"):
            return Expr(expr.op, expr.dtype, operands, replace(expr.detail, axes=self.axes(expr.detail.axes)))
        if expr.axes.isdisjoint(self.mapping) and all(self.done[child] is child for child in expr.children):
            return expr
        match expr.op:
            case "load":
                return load(expr.detail.buffer, self.index(expr.detail.index), *operands)
            case "index":
                return position(self.index(expr.detail), expr.dtype)
            case "nonnegative":
                return nonnegative(self.index(expr.detail))
            case "where":
                return where(*operands)
            case "and" | "or":
                return binary(expr.op, *operands)
            case "cast":
                return operands[0].to(expr.dtype)
        return Expr(expr.op, expr.dtype, operands, expr.detail)


def guarded(root: Expr, condition: Expr) -> Expr:
    """The same value where `condition` holds; elsewhere it touches no memory and fails no check."""
    if condition is TRUE:
        return root

    def guard(expr: Expr) -> Expr:
        if expr.op == "load":
            return load(expr.detail.buffer, expr.detail.index, expr.operands[0] & condition)
        if expr.op == "checked":
            return checked(expr.operands[0], expr.operands[1] | ~condition, expr.detail)
        return expr

    return Rewriter(visit=guard)(root)
