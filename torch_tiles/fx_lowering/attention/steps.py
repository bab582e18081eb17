"""Adds attention to a program, with the steps that prepare for it. Every spelling ends here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from torch_tiles.fx_lowering.attention.hooks import Axes, Hooks, depends_on_scores
from torch_tiles.fx_lowering.attention.passes import Backward, Forward
from torch_tiles.fx_lowering.attention.problem import Blocks, Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.tiling import FEW_QUERIES
from torch_tiles.fx_lowering.loops.expr import (
    TRUE,
    Expr,
    constant,
    postorder,
)
from torch_tiles.fx_lowering.loops.index import Axis, Index, Quotient, coordinates
from torch_tiles.fx_lowering.loops.program import Nest, View
from torch_tiles.fx_lowering.loops.sizes import Shape
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.values import Lazy
from torch_tiles.kernels.common import dot_precision


def heads_of(cx: Context, tensor: Lazy, axes: Axes, transposed: bool = False) -> Heads:
    """Reads a tensor where it already lies, through any views, and through a copy that only repeats its heads.

    It is [batch, head, position, feature], or has its batch and heads as one dimension, or has neither.
    """
    own = (axes.batch, axes.head, *map(Axis, tensor.shape[:-3:-1] if transposed else tensor.shape[-2:]))
    batch, head, *index = (Index() if axis.size == 1 else Index.of(axis) for axis in own)
    if transposed:
        index.reverse()
    if tensor.rank == 4:
        index[:0] = Index() if tensor.shape[0] == 1 else batch, head // (axes.head.size // tensor.shape[1])
    elif tensor.rank == 3:
        index[:0] = [batch * axes.head.size + head]
    if (found := _in_memory(tensor.at(index), tensor.dtype, own)) is None:
        cx.stored(tensor)
        found = _in_memory(tensor.at(index), tensor.dtype, own)
    assert found is not None
    return found


def _in_memory(value: Expr, dtype: torch.dtype, axes: tuple[Axis, ...]) -> Heads | None:
    value = value.to(dtype)
    if value.op != "load" or value.operands[0] is not TRUE:
        return None
    terms, shared = dict(value.detail.index.terms), 1
    for atom in value.detail.index.terms:
        is_repeat = isinstance(atom, Quotient) and atom.numerator == Index.of(axes[1])
        if is_repeat and type(atom.divisor) is int and axes[1] not in terms:
            terms[axes[1]], shared = terms.pop(atom), atom.divisor
    if not set(terms) <= set(axes):
        return None
    if axes[1] not in terms and type(axes[1].size) is int:
        shared = axes[1].size
    shape, strides = tuple(axis.size for axis in axes), tuple(terms.get(axis, 0) for axis in axes)
    return Heads(View(value.detail.buffer, shape, strides, value.detail.index.constant), shared)


def make_problem(axes: Axes, operands: Iterable[Heads], hooks: Hooks) -> Problem:
    q, k, v = operands
    return Problem(axes, q, k, v, hooks, dot_precision(q.view.buffer.dtype))


def zeroed(cx: Context, shape: Shape) -> View:
    """Memory for the kernels to add a gradient to."""
    view = cx.temporary(torch.float32, shape)
    cx.write(view, constant(0, torch.float32))
    return view


def add_forward(cx: Context, problem: Problem, blocks: Blocks | None, out: Heads, statistics: Statistics) -> None:
    checks: list[View] = []
    if not _checks_in_place(problem):
        checks, problem = _check_indices(cx, problem), _unchecked(problem)
    step = Forward(problem, blocks, out, statistics, tuple(checks))
    cx.program.steps.append(Nest(cx.device, (), (), cx.origins[-1:], given=step))


def add_backward(cx: Context, step: Backward) -> None:
    """The forward pass has checked the indices."""
    step = replace(step, problem=_unchecked(step.problem))
    cx.program.steps.append(Nest(cx.device, (), (), cx.origins[-1:], given=step))


def _checks_in_place(problem: Problem) -> bool:
    """An assertion is a call, and one call makes the assembler run all of a kernel's `wgmma` dots in turn.

    So indices are checked by a step of their own, unless there are so few queries that a launch would cost more.
    """
    queries = problem.axes.query.size
    return type(queries) is int and queries <= FEW_QUERIES


def _is_apart(expr: Expr) -> bool:
    return expr.op == "checked" and not depends_on_scores(expr)


def _unchecked(problem: Problem) -> Problem:
    """A bad index has been made zero, so nothing strays."""
    return replace(problem, hooks=problem.hooks.rewritten(lambda expr: expr.operands[0] if _is_apart(expr) else expr))


def _check_indices(cx: Context, problem: Problem) -> list[View]:
    views = []
    for check in filter(_is_apart, postorder(problem.hooks.roots())):
        shape = tuple(axis.size if axis in check.axes else 1 for axis in problem.axes)
        value = problem.axes.read(check, coordinates(shape)).ne(0)
        views.append(cx.temporary(torch.bool, ()))
        cx.write(views[-1], cx.reduce("max", value, shape, range(4)))
    return views
