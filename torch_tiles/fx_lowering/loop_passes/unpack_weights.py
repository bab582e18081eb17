"""Prepares a contraction whose weights are packed several to a byte or a word.

sum over k < 4096 of x[k] * (where(k % 2 == 0, w[k // 2] & 15, w[k // 2] >> 4) - 8)
sum over j < 2048 of x[2j] * ((w[j] & 15) - 8) + x[2j + 1] * ((w[j] >> 4) - 8)

Each word is then loaded once, and every shift and mask is a constant.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import reduce as fold_left

from torch_tiles.fx_lowering.fusion.unify import AxisMap, split_at_reshapes
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, postorder
from torch_tiles.fx_lowering.loops.folds import reduce
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened

_MOST_TERMS = 16  # the 2-bit codes of a 32-bit word


def with_codes_unrolled(nest: Contraction) -> Contraction:
    indices = [expr.index for expr in _weight_exprs(nest) if expr.index is not None]
    nest = _split(nest, split_at_reshapes(nest.roles.depth, indices))
    nest = _split(nest, {axis: cut for axis in nest.roles.depth if (cut := _cut_at_pieces(nest, axis))})
    exprs, depth = _weight_exprs(nest), nest.roles.depth
    tested = {axis for expr in exprs if expr.op == "nonnegative" and len(expr.axes) == 1 for axis in expr.axes}
    words = nest.weight_loads[0].axes if nest.weight_loads else set(depth)
    unrolled: list[Axis] = []
    for axis in reversed(depth):
        count = math.prod(each.size for each in (axis, *unrolled))
        is_few = type(count) is int and count <= _MOST_TERMS and len(unrolled) + 1 < len(depth)
        if is_few and (axis in tested or axis not in words):
            unrolled.insert(0, axis)
    if not unrolled:
        return nest
    points = itertools.product(*([Index((), at) for at in range(axis.size)] for axis in unrolled))
    rewrites = [Rewriter(dict(zip(unrolled, point, strict=True))) for point in points]
    left = tuple(axis for axis in depth if axis not in unrolled)

    def in_terms(expr: Expr) -> Expr:
        if expr not in nest.products:
            return expr
        return reduce("sum", (fold_left(Expr.__add__, (each(expr.operands[0]) for each in rewrites)),), left)[0]

    result = replace(nest, axes=tuple(axis for axis in nest.axes if axis not in unrolled)).rewritten(in_terms)
    assert isinstance(result, Contraction)
    return result if result.is_regular else nest  # a piece may be a constant, as where the weights are padded


def _weight_exprs(nest: Contraction) -> list[Expr]:
    return list(postorder(term.operands[1] for term in nest.terms))


def _split(nest: Contraction, mapping: AxisMap) -> Contraction:
    rewrite = Rewriter(mapping)
    return replace(nest, axes=rewrite.axes(nest.axes), stores=tuple(store.rewritten(rewrite) for store in nest.stores))


def _cut_at_pieces(nest: Contraction, axis: Axis) -> Index | None:
    """The axis as (piece, place), if the weights are a `cat` of a few equal pieces along it."""
    tests = [expr.detail for expr in _weight_exprs(nest) if expr.op == "nonnegative" and expr.axes == {axis}]
    if type(axis.size) is not int or any(
        t.terms.get(axis) not in (1, -1) or type(t.constant) is not int for t in tests
    ):
        return None
    length = math.gcd(axis.size, *(test.constant + (test.terms[axis] < 0) for test in tests))
    is_few = 1 < length < axis.size <= _MOST_TERMS * length
    return flattened([Axis(axis.size // length), Axis(length)]) if is_few else None
