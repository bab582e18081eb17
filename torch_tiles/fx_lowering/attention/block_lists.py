"""Finds the blocks that a mask hides or leaves whole, for attention that came with no `BlockMask`."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from functools import reduce

import torch

from torch_tiles.fx_lowering.attention.hooks import Axes, depends_on_scores
from torch_tiles.fx_lowering.attention.problem import Blocks, Problem
from torch_tiles.fx_lowering.attention.tiling import FEW_QUERIES
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Folding, guarded, nonnegative, postorder, where
from torch_tiles.fx_lowering.loops.index import Gathered, Index, axes_of, coordinates
from torch_tiles.fx_lowering.loops.program import View
from torch_tiles.fx_lowering.loops.sizes import Size, as_size
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.values import loaded, place, reindexed
from torch_tiles.torch_internals import ops as op_info

_BLOCK = 128  # of the lists made here: the largest tile
_FEWEST_BLOCKS = 4  # of keys; with fewer, the launches that make the lists cost more than the lists save
_DROWNED = 0.45  # of the type's range; scores that made up for this gap would overflow
_FEWEST_READERS = 4  # of each element of the mask, since making the lists evaluates it once more


def listed_blocks(cx: Context, problem: Problem, *owns_keys: bool) -> list[Blocks | None]:
    """For programs that own queries, or keys, or one after the other. None where lists would not pay."""
    key = (problem.axes, problem.hooks.mask, problem.hooks.score, problem.dtype, owns_keys)
    if key not in cx.derived:
        mask = _mask_worth_listing(cx, problem)
        lister = None if mask is TRUE else _Lister(cx, problem.axes, mask)
        cx.derived[key] = [lister and lister.blocks(each) for each in owns_keys]
    return cx.derived[key]


def _mask_worth_listing(cx: Context, problem: Problem) -> Expr:
    axes, hooks, hinted = problem.axes, problem.hooks, cx.program.hinted()
    if hinted(axes.query.size) <= FEW_QUERIES or hinted(axes.key.size) < _FEWEST_BLOCKS * _BLOCK:
        return TRUE

    def is_cheap(expr: Expr) -> bool:
        readers = math.prod(hinted(axis.size) for axis in axes if axis not in expr.axes)
        is_loaded = any(part.op == "load" and {axes.query, axes.key} <= part.axes for part in postorder([expr]))
        return readers >= _FEWEST_READERS or not is_loaded

    mask = hooks.mask if hooks.mask is not None else TRUE
    if not is_cheap(mask):
        return TRUE
    bias = _bias_in(hooks.score) if hooks.score is not None else None
    # One that differs from head to head is a real bias, and drowns nothing.
    if bias is not None and axes.key in bias.axes and axes.head not in bias.axes and is_cheap(bias):
        mask &= _stands_out(cx, axes, where(mask, bias, -math.inf), problem.dtype)
    return mask


class _Lister:
    """Makes the lists of a block mask from a mask's expression, with ordinary nests."""

    def __init__(self, cx: Context, axes: Axes, mask: Expr) -> None:
        self.cx, self.lengths = cx, axes.shape[2:]
        self.outer = tuple(axis.size if axis in mask.axes else 1 for axis in axes[:2])
        self.counts = tuple(as_size(op_info.floor_divide(length + _BLOCK - 1, _BLOCK)) for length in self.lengths)
        sides = [
            (count, _BLOCK) if axis in mask.axes else (1, 1) for axis, count in zip(axes[2:], self.counts, strict=True)
        ]
        self.shape = (*self.outer, *sides[0], *sides[1])
        batch, head, *digits = coordinates(self.shape)
        query, key = digits[0] * _BLOCK + digits[1], digits[2] * _BLOCK + digits[3]
        inside = nonnegative(query * -1 + self.lengths[0] - 1) & nonnegative(key * -1 + self.lengths[1] - 1)
        visible = guarded(axes.read(mask, (batch, head, query, key)), inside) & inside
        self.area = sides[0][1] * sides[1][1]
        self.kept = (*self.outer, sides[0][0], 1, sides[1][0], 1)
        self.visible = cx.reduce("sum", visible.to(torch.int32), self.shape, (3, 5))

    def blocks(self, owns_keys: bool) -> Blocks:
        shape = (*self.outer, *(self.counts[::-1] if owns_keys else self.counts))
        batch, head, own, other = coordinates(shape)
        index = (batch, head, other if owns_keys else own, Index(), own if owns_keys else other, Index())
        visible = reindexed(self.visible, self.kept, index)
        kinds = ((visible > 0) & (visible < self.area), visible.eq(self.area))
        return Blocks(_BLOCK, _BLOCK, tuple(self._listed(chosen, shape) for chosen in kinds))

    def _listed(self, chosen: Expr, shape: tuple[Size, ...]) -> tuple[View, View]:
        cx, index = self.cx, coordinates(shape)
        totals, indices = cx.temporary(torch.int32, shape), cx.temporary(torch.int32, shape)
        running = chosen.to(torch.int32)
        if shape[3] != 1:
            running = Expr("scan", torch.int32, (running,), Folding("sum", axes_of(shape)[3:]))
        cx.write(totals, running)
        slot = Index.of(Gathered(where(chosen, loaded(totals) - 1, 0), shape[3]))
        cx.scatter(indices, [*index[:3], slot], place(index[3]), shape, mask=chosen)
        counts = View(totals.buffer, shape[:3], totals.strides[:3], as_size(shape[3] - 1))
        return broadcast(counts), broadcast(indices)


def _bias_in(score: Expr) -> Expr | None:
    """What is added to a score, or put in its place, whatever the product is."""
    if not depends_on_scores(score):
        return score
    if score.op == "where" and not depends_on_scores(condition := score.operands[0]):
        chosen, other = (_bias_in(operand) for operand in score.operands[1:])
        return where(condition, score.lift(0) if chosen is None else chosen, 0 if other is None else other)
    terms = score.operands if score.op == "add" else score.operands[2:] if score.detail == "tl.fma" else ()
    found = [bias for bias in map(_bias_in, terms) if bias is not None]
    return reduce(operator.add, found) if found else None


def _stands_out(cx: Context, axes: Axes, bias: Expr, dtype: torch.dtype) -> Expr:
    """Whether a key can get any weight. A mask of `finfo.min` leaves it none, unless the whole row has that mask."""
    shape = tuple(axis.size if axis in bias.axes else 1 for axis in axes)
    highest = cx.reduce("max", axes.read(bias, coordinates(shape)), shape, [3])
    highest = reindexed(highest, (*shape[:3], 1), axes.coordinates)
    return bias - highest > torch.finfo(dtype).min * _DROWNED


def broadcast(view: View) -> View:
    """With a stride of zero for a batch or a head that all share."""
    strides = (0 if dim < 2 and view.shape[dim] == 1 else stride for dim, stride in enumerate(view.strides))
    return replace(view, strides=tuple(strides))
