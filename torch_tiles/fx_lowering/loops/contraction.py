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
from torch_tiles.fx_lowering.loops.index import Gathered, Index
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
        """The loads on the weights' side that vary along the depth: the largest first, and codes before scales."""
        exprs, depth = postorder(term.operands[1] for term in self.terms), set(self.roles.depth)
        loads = [expr for expr in exprs if expr.op == "load" and expr.axes & depth]

        def is_minor(load: Expr) -> bool:
            gathers = (atom.value.axes for atom in load.detail.index.atoms() if isinstance(atom, Gathered))
            return load.axes.isdisjoint(self.roles.columns) or any(axes & depth for axes in gathers)

        return sorted(loads, key=lambda load: (is_minor(load), -len(load.axes), not _is_code(load)))

    @property
    def is_quantised(self) -> bool:
        return any(map(_is_code, self.weight_loads))

    @cached_property
    def words(self) -> list[Expr]:
        """The loads of the weights themselves, and not of their scales, offsets or tables."""
        first = self.weight_loads[:1]
        return [each for each in self.weight_loads if (each.axes, each.dtype) == (first[0].axes, first[0].dtype)]

    @property
    def codes_per_word(self) -> int:
        """Once they are unrolled."""
        return max(1, len(self.terms) // len(self.words)) if self.words else 1

    @property
    def is_by_column(self) -> bool:
        """Whether the weights of neighbouring columns lie side by side, and not those along the depth."""
        steps = (pair for load in self.weight_loads[:1] for pair in load.detail.index.terms.items())
        return any(step == 1 and Index.of(atom).axes == {self.roles.columns[-1]} for atom, step in steps)


def _is_code(load: Expr) -> bool:
    return load.dtype.itemsize == 1 or not load.dtype.is_floating_point


def terms_of(product: Expr) -> list[Expr]:
    """The multiplications that a product adds up: one, or several once an axis of its depth is unrolled."""
    terms, rest = [], product.operands[0]
    while rest.op == "add":
        rest, last = rest.operands
        terms.append(last)
    return [rest, *reversed(terms)]
