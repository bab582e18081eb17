"""What happens to each score, as expressions, and as little of it as can be left in the kernels' inner loops.

    where(keep[key], 30 * tanh(product * 0.125 / 30), -inf)

becomes the mask `keep[key]`, the score `tanh(product * 0.00417)`, and a gain of 30 that joins the exponential's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from torch_tiles.fx_lowering.loops.expr import (
    FALSE,
    TRUE,
    Expr,
    Rewriter,
    Variable,
    call,
    constant,
    fma,
    postorder,
)
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Store
from torch_tiles.fx_lowering.loops.sizes import Size
from torch_tiles.fx_lowering.lowering.registry import Unsupported

LOG2_E = math.log2(math.e)


class Axes(NamedTuple):
    batch: Axis
    head: Axis
    query: Axis
    key: Axis

    @staticmethod
    @cache
    def of(*sizes: Size) -> Axes:
        """Apart from those of any tensor, and the same for all layers of these sizes."""
        return Axes(*map(Axis, sizes))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(axis.size for axis in self)

    @property
    def coordinates(self) -> list[Index]:
        return [Index() if axis.size == 1 else Index.of(axis) for axis in self]

    def read(self, expr: Expr, index: Sequence[Index]) -> Expr:
        return Rewriter(dict(zip(self, index, strict=True)))(expr)

    def variable(self, name: str) -> Expr:
        """A tile that the kernel passes in: "product", "softmax", or "grad" for the gradient of the softmax's input."""
        return Expr("variable", torch.float32, (), Variable(name, frozenset(self)))


@dataclass(frozen=True)
class Hooks:
    """See `kernels.flex.Hooks`. None stands for a function that changes nothing."""

    gain: float
    bounded: bool = True
    score: Expr | None = None
    mask: Expr | None = None
    weight: Expr | None = None
    gradient: Expr | None = None
    gradient_gain: float = 1.0
    accumulate: tuple[Store, ...] = ()
    hidden_row: float = 0.0

    def functions(self) -> dict[str, Expr]:
        found = {name: getattr(self, name) for name in ("score", "mask", "weight", "gradient")}
        return {name: expr for name, expr in found.items() if expr is not None}

    def roots(self) -> list[Expr]:
        return [*self.functions().values(), *(root for store in self.accumulate for root in store.roots())]

    def rewritten(self, visit: Callable[[Expr], Expr]) -> Hooks:
        rewrite = Rewriter(visit=visit)
        changed = {name: rewrite(expr) for name, expr in self.functions().items()}
        return replace(self, **changed, accumulate=tuple(store.rewritten(rewrite) for store in self.accumulate))  # type: ignore[arg-type]


def make_hooks(
    axes: Axes,
    dtype: torch.dtype,
    score: Expr,
    mask: Expr = TRUE,
    weight: Expr | None = None,
    gradient: Expr | None = None,
    accumulate: tuple[Store, ...] = (),
    hidden_row: float = 0.0,
    finds_masks: bool = True,
) -> Hooks:
    """`score` is the softmax's input. With `finds_masks`, what sets it to -inf joins the mask."""
    simplify = Rewriter(visit=lambda expr: _simplified(expr, dtype))
    conditions: dict[Expr, Expr] = {}
    score = simplify(_unmasked(score, conditions) if finds_masks else score)
    for condition, when_visible in conditions.items():
        mask &= condition if when_visible is TRUE else ~condition
    rest, gain = _split_factor(score)
    bounded = (
        dtype.itemsize == 2 and 0 < gain < math.inf and (rest.op == "variable" or rest.detail == "blocks.fast_tanh")
    )
    if not bounded:
        rest, gain = score, 1.0

    def where_visible(expr: Expr) -> Expr:
        return simplify(Rewriter(visit=lambda part: conditions.get(part, part))(expr))

    if weight is not None:  # it is linear in the softmax's result, so a one in that place leaves the factor
        one = constant(1, torch.float32)
        weight = Rewriter(visit=lambda part: one if part.op == "variable" else _folded(part))(simplify(weight))
    gradient, gradient_gain = (None, 1.0) if gradient is None else _split_factor(where_visible(gradient))
    if gradient is not None and not _is_linear(gradient, axes.variable("grad")):
        raise Unsupported("the scores' gradient is not linear in that of the softmax's input")
    return Hooks(
        gain * LOG2_E,
        bounded,
        None if rest is axes.variable("product") else rest,
        None if mask is TRUE else mask,
        None if weight is None or weight is constant(1, torch.float32) else weight,
        None if gradient is axes.variable("grad") else gradient,
        gradient_gain,
        tuple(replace(store, value=where_visible(store.value)) for store in accumulate),
        hidden_row,
    )


def depends_on_scores(expr: Expr) -> bool:
    return any(part.op == "variable" for part in postorder([expr]))


def _is_linear(root: Expr, variable: Expr) -> bool:
    """Autograd's formulas are, but a user's own may clip."""
    free: set[Expr] = set()
    linear: set[Expr] = set()
    for expr in postorder([root]):
        parts = expr.operands
        if expr is not variable and free.issuperset(expr.children):
            free.add(expr)
        scales = len(parts) > 1 and any(a in linear and b in free for a, b in (parts[:2], parts[1::-1]))
        match expr.op if expr.op != "call" else expr.detail:
            case "add" | "sub" | "neg" | "cast":
                holds = linear.issuperset(parts)
            case "mul" | "tl.fma":
                holds = scales and linear.issuperset(parts[2:])
            case "div" | "divide":
                holds = parts[0] in linear and parts[1] in free
            case "where":
                holds = parts[0] in free and linear.issuperset(parts[1:])
            case _:
                holds = expr is variable
        if holds or _number(expr) == 0:
            linear.add(expr)
    return root in linear


def _number(expr: Expr) -> float | None:
    """A constant's value. Rounding to a narrower type leaves infinity and zero as they are."""
    if expr.op == "cast" and expr.dtype.is_floating_point and (value := _number(expr.operands[0])) in (0, -math.inf):
        return value
    return expr.detail if expr.op == "constant" else None


def _unmasked(score: Expr, conditions: dict[Expr, Expr]) -> Expr:
    """The score where it is not set to -inf. `conditions` gets what each test comes to there."""
    match score.op, score.operands:
        case "where", (condition, chosen, other) if not depends_on_scores(condition):
            for hidden, kept, when_visible in ((other, chosen, TRUE), (chosen, other, FALSE)):
                if _number(hidden) == -math.inf and conditions.setdefault(condition, when_visible) is when_visible:
                    return _unmasked(kept, conditions)
        case "add", operands:
            left, right = (_unmasked(operand, conditions) for operand in operands)
            return left if _number(right) == 0 else right if _number(left) == 0 else left + right
        case "mul" | "div" | "divide", (value, factor) if 0 < (_number(factor) or 0) < math.inf:
            return Expr(score.op, score.dtype, (_unmasked(value, conditions), factor))
        case "cast", (value,) if value.dtype.is_floating_point:
            return _unmasked(value, conditions).to(score.dtype)
    return score


def _unrounded(expr: Expr, dtype: torch.dtype) -> Expr:
    is_rounding = expr.op == "cast" and (narrow := expr.operands[0]).op == "cast" and narrow.dtype == dtype
    return narrow.operands[0].to(expr.dtype) if is_rounding and dtype.itemsize == 2 else expr


def _without_rounding(expr: Expr, dtype: torch.dtype) -> Expr:
    """Tracing gives the scores the queries' type, and rounds what meets them to it. In the kernels they are fp32."""
    if expr.index is not None or not depends_on_scores(expr):
        return expr
    operands = tuple(_unrounded(operand, dtype) for operand in expr.operands)
    return _unrounded(Expr(expr.op, expr.dtype, operands, expr.detail), dtype)


def _folded(expr: Expr) -> Expr:
    return expr.operands[0] * expr.operands[1] if expr.op == "mul" else expr


def _split_factor(expr: Expr) -> tuple[Expr, float]:
    is_scaled = expr.op == "mul" and expr.operands[1].op == "constant"
    return (expr.operands[0], expr.operands[1].detail) if is_scaled else (expr, 1.0)


def _simplified(expr: Expr, dtype: torch.dtype) -> Expr:
    """Constant factors move outwards and meet. Since exact ties never matter here, products and sums become FMAs."""
    expr = _without_rounding(expr, dtype)
    if expr.dtype != torch.float32 or not depends_on_scores(expr):
        return expr
    match expr.op, expr.operands:
        case "div" | "divide", (value, divisor) if _number(divisor):
            return _simplified(value * (1 / divisor.detail), dtype)
        case "mul", operands:
            parts = [(part.lift(1), part.detail) if part.op == "constant" else _split_factor(part) for part in operands]
            (left, first), (right, second) = parts
            return left * right * (first * second)
        case "add", (left, right) if "mul" in (left.op, right.op):
            term, addend = (left, right) if left.op == "mul" else (right, left)
            return fma(term.operands[0], term.operands[1], addend)
        case "sub", (left, right) if "mul" in (left.op, right.op):
            negated = Expr("mul", right.dtype, (-right.operands[0], right.operands[1])) if right.op == "mul" else -right
            return _simplified(left + negated, dtype)
        case "call", (value,) if expr.detail == "libdevice.tanh" and dtype.itemsize == 2:
            return call("blocks.fast_tanh", value)
    return expr
