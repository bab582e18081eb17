"""A nest that computes matrix products, which are `reduce("sum", inputs * weights)` like any other sum.

for m < 2, n < 1024, k < 4096:
    out[m, n] = silu(sum over k of x[m, k] * gate[n, k]) * (sum over k of x[m, k] * up[n, k])

The inputs are the operand with fewer rows, and come first. What computes the operands is the prologue, and what
uses the sums the epilogue. Any reduction inside an operand, such as a norm's, has axes of its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, postorder
from torch_tiles.fx_lowering.loops.folds import Axes
from torch_tiles.fx_lowering.loops.program import Nest


class Roles(NamedTuple):
    """A contraction's axes, by what varies along them."""

    batch: Axes  # both operands
    rows: Axes  # the inputs
    columns: Axes  # the weights
    depth: Axes  # both, and the sums run over them
    inner: Axes  # of the reductions inside an operand


@dataclass(eq=False)
class Contraction(Nest):
    dtype: torch.dtype = torch.float32  # of the operands, which are widened for the sum

    @cached_property
    def products(self) -> list[Expr]:
        inside = set(postorder(operand for fold in self.folds for operand in fold.operands))
        return [fold for fold in self.folds if fold not in inside]

    @cached_property
    def terms(self) -> list[Expr]:
        return [term for product in self.products for term in terms_of(product)]

    @cached_property
    def epilogue(self) -> list[Expr]:
        """What the stores need besides the products."""
        return list(postorder((root for store in self.stores for root in store.roots()), set(self.products)))

    @cached_property
    def roles(self) -> Roles:
        depth, folded = self.products[0].detail.axes, {axis for fold in self.folds for axis in fold.detail.axes}
        kept = [axis for axis in self.axes if axis not in folded]
        inputs, weights = (operand.axes for operand in self.terms[0].operands)
        return Roles(
            batch=tuple(axis for axis in kept if axis in inputs & weights),
            rows=tuple(axis for axis in kept if axis in inputs - weights),
            columns=tuple(axis for axis in kept if axis in weights - inputs),
            depth=depth,
            inner=tuple(axis for axis in self.axes if axis in folded and axis not in depth),
        )

    @property
    def is_regular(self) -> bool:
        """Whether every axis has one role, the same in all the products, and there is more than one column."""
        batch, rows, columns, depth, _ = roles = self.roles
        wanted = [{*batch, *rows, *depth}, {*batch, *columns, *depth}]
        return (
            bool(columns)
            and sum(map(len, roles)) == len(self.axes)
            and all(product.detail.axes == depth for product in self.products)
            and all([operand.axes for operand in term.operands] == wanted for term in self.terms)
        )

    @cached_property
    def weight_loads(self) -> list[Expr]:
        """The loads on the weights' side that vary along the depth, the largest first."""
        exprs, depth = postorder(term.operands[1] for term in self.terms), set(self.roles.depth)
        loads = [expr for expr in exprs if expr.op == "load" and expr.axes & depth]
        return sorted(loads, key=lambda load: -len(load.axes))

    @property
    def is_by_column(self) -> bool:
        """Whether the weights of neighbouring columns lie side by side, and not those along the depth."""
        return any(load.detail.index.terms.get(self.roles.columns[-1]) == 1 for load in self.weight_loads[:1])


def terms_of(product: Expr) -> list[Expr]:
    """The multiplications that a product adds up: one, or several once an axis of its depth is unrolled."""
    terms, rest = [], product.operands[0]
    while rest.op == "add":
        rest, last = rest.operands
        terms.append(last)
    return [rest, *reversed(terms)]
