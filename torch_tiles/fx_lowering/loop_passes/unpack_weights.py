"""Prepares a contraction whose weights are packed several to a byte or a word.

sum over k < 4096 of x[k] * (where(k % 2 == 0, w[k // 2] & 15, w[k // 2] >> 4) - 8)
sum over j < 2048 of x[2j] * ((w[j] & 15) - 8) + x[2j + 1] * ((w[j] >> 4) - 8)

Codes that are packed along the depth become terms of one product, and codes that are packed across columns become
products side by side. Each word is then loaded once, and every shift and mask is a constant.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold_left

from torch_tiles.fx_lowering.fusion.unify import AxisMap, split_at_reshapes
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, nonnegative, postorder
from torch_tiles.fx_lowering.loops.folds import reduce
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened

_MOST_CODES = 16  # of 2 bits, in a 32-bit word


def with_codes_unrolled(nest: Contraction) -> Contraction:
    across = _as_products(_cut(nest, "columns", "depth")) if nest.is_quantised else nest
    return _as_terms(across if across.codes_per_word > 1 else _cut(nest, "depth"))


def _cut(nest: Contraction, *roles: str) -> Contraction:
    """Splits the axes of some roles. A `cat` of the weights may come before their reshapes, or after."""
    for cuts in (_at_pieces, _at_reshapes, _at_pieces):
        rewrite = Rewriter(
            cuts(nest, [axis for role in roles for axis in getattr(nest.roles, role)]), _with_fewest_axes
        )
        nest = replace(nest, axes=rewrite.axes(nest.axes), stores=tuple(s.rewritten(rewrite) for s in nest.stores))
    return nest


def _at_reshapes(nest: Contraction, axes: Sequence[Axis]) -> AxisMap:
    return split_at_reshapes(axes, [expr.index for expr in _weight_exprs(nest) if expr.index is not None])


def _at_pieces(nest: Contraction, axes: Sequence[Axis]) -> AxisMap:
    return {axis: cut for axis in axes if (cut := _cut_at_pieces(nest, axis))}


def _with_fewest_axes(expr: Expr) -> Expr:
    """`64 * piece + place >= 64` as `piece >= 1`, since rounding a quotient down keeps its sign."""
    if expr.op != "nonnegative":
        return expr
    quotients = (expr.detail // abs(step) for step in expr.detail.terms.values() if type(step) is int)
    return nonnegative(min([expr.detail, *filter(Index.is_affine, quotients)], key=lambda index: len(index.axes)))


def _cut_at_pieces(nest: Contraction, axis: Axis) -> Index | None:
    """The axis as (piece, place), if the weights are a `cat` of a few equal pieces along it."""
    tests = [expr.detail for expr in _weight_exprs(nest) if expr.op == "nonnegative" and expr.axes == {axis}]
    are_bounds = all(test.terms in ({axis: 1}, {axis: -1}) and type(test.constant) is int for test in tests)
    if type(axis.size) is not int or not are_bounds:
        return None
    length = math.gcd(axis.size, *(test.constant + (test.terms[axis] < 0) for test in tests))
    is_few = 1 < length < axis.size <= _MOST_CODES * length
    return flattened([Axis(axis.size // length), Axis(length)]) if is_few else None


def _within_words(nest: Contraction, axes: Sequence[Axis]) -> list[Axis]:
    """Those of the axes that choose among the codes of a word, or among pieces. At least one axis stays a loop."""
    tested = {axis for e in _weight_exprs(nest) if e.op == "nonnegative" and len(e.axes) == 1 for axis in e.axes}
    words = nest.weight_loads[0].axes if nest.weight_loads else set(axes)
    found: list[Axis] = []
    for axis in reversed(axes):
        count = math.prod(each.size for each in (axis, *found))
        is_few = type(count) is int and count <= _MOST_CODES and len(found) + 1 < len(axes)
        if is_few and (axis in tested or axis not in words):
            found.insert(0, axis)
    return found


def _at_each_point(axes: Sequence[Axis]) -> list[Rewriter]:
    points = itertools.product(*([Index((), at) for at in range(axis.size)] for axis in axes))
    return [Rewriter(dict(zip(axes, point, strict=True))) for point in points]


def _as_terms(nest: Contraction) -> Contraction:
    if not (unrolled := _within_words(nest, nest.roles.depth)):
        return nest
    rewrites, left = _at_each_point(unrolled), tuple(axis for axis in nest.roles.depth if axis not in unrolled)

    def in_terms(expr: Expr) -> Expr:
        if expr not in nest.products:
            return expr
        return reduce("sum", (fold_left(Expr.__add__, (each(expr.operands[0]) for each in rewrites)),), left)[0]

    result = replace(nest, axes=tuple(axis for axis in nest.axes if axis not in unrolled)).rewritten(in_terms)
    assert isinstance(result, Contraction)
    return result if result.is_regular else nest  # a piece may be a constant, as where the weights are padded


def _as_products(nest: Contraction) -> Contraction:
    if not (unrolled := _within_words(nest, nest.roles.columns)):
        return nest
    stores = tuple(store.rewritten(rewrite) for rewrite in _at_each_point(unrolled) for store in nest.stores)
    result = replace(nest, axes=tuple(axis for axis in nest.axes if axis not in unrolled), stores=stores)
    return result if result.is_regular else nest


def _weight_exprs(nest: Contraction) -> list[Expr]:
    return list(postorder(term.operands[1] for term in nest.terms))
