"""Lets what follows a `topk` join the kernel that sorts, by running it over the whole row under a mask.

for e < 64:  ordered[e] = sort(score)[e]
for j < 8:   out[j] = ordered[j] / sum(ordered[j])

for e < 64:  if e < 8: out[e] = ordered[e] / sum(where(e < 8, ordered[e], 0))
"""

from __future__ import annotations

from dataclasses import replace

from torch_tiles.fx_lowering.fusion.unify import unify
from torch_tiles.fx_lowering.loops.expr import Access, Expr, Rewriter, checked, load, nonnegative, where
from torch_tiles.fx_lowering.loops.folds import FOLDS, identity
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Nest, Program, Step
from torch_tiles.fx_lowering.loops.sizes import SizeValues, product


def widen_prefixes(program: Program) -> set[Step]:
    """Returns the nests that sort, and those that can now join them."""
    hinted, joinable = program.hinted(), set[Step]()
    sorters = {
        buffer: step for step in program.steps if isinstance(step, Nest) and step.sorts for buffer in step.writes()
    }
    for number, nest in enumerate(program.steps if sorters else ()):
        for access in nest.loads if isinstance(nest, Nest) else ():
            assert isinstance(nest, Nest)
            if (sorter := sorters.get(access.buffer)) and (widened := _widened(nest, access, sorter, hinted)):
                program.steps[number] = widened
                joinable |= {sorter, widened}
                break
    return joinable


def _widened(nest: Nest, access: Access, sorter: Nest, hinted: SizeValues) -> Nest | None:
    row, written = sorter.folds[0].detail.axes, next(s.index for s in sorter.stores if s.buffer is access.buffer)
    length, step = product(axis.size for axis in row), written.terms.get(row[-1])
    short = next((axis for axis in nest.axes if access.index.terms.get(axis) == step and step), None)
    if short is None or type(length) is not int or type(short.size) is not int or short.size >= length:
        return None
    maskable = all(f.op == "reduce" and f.detail.axes == (short,) and FOLDS[f.detail.kind].neutral for f in nest.folds)
    whole = Axis(length)
    stretch = Rewriter({short: Index.of(whole)})
    sorted_index = stretch.index(access.index)
    if not maskable or access.index.axes != set(nest.axes) or unify(written, sorted_index, hinted) is None:
        return None
    inside = ~nonnegative(Index.of(whole) - short.size)

    def masked(expr: Expr) -> Expr:
        if expr.op == "reduce":
            first, *rest = expr.operands
            idle = identity(str(FOLDS[expr.detail.kind].neutral), first.dtype)
            return Expr("reduce", expr.dtype, (where(inside, first, idle), *rest), expr.detail)
        if expr.op == "checked" and whole in expr.axes:
            return checked(expr.operands[0], expr.operands[1] | ~inside, expr.detail)
        if expr.op == "load" and whole in expr.axes and expr.detail != Access(access.buffer, sorted_index):
            return load(expr.detail.buffer, expr.detail.index, expr.operands[0] & inside)
        return expr

    rewrite = Rewriter(stretch.mapping, masked)
    stores = [store.rewritten(rewrite) for store in nest.stores]
    stores = [replace(store, mask=store.mask & inside) if whole in store.axes else store for store in stores]
    return replace(nest, axes=stretch.axes(nest.axes), stores=tuple(stores))
