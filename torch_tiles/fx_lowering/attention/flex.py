"""Lowers `flex_attention` and its backward op."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.attention.block_lists import broadcast, listed_blocks
from torch_tiles.fx_lowering.attention.hooks import LOG2_E, Axes, make_hooks
from torch_tiles.fx_lowering.attention.passes import Backward
from torch_tiles.fx_lowering.attention.problem import Blocks, Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.steps import add_backward, add_forward, heads_of, make_problem, zeroed
from torch_tiles.fx_lowering.graph_passes.constants import example
from torch_tiles.fx_lowering.loops.expr import Expr, constant, position
from torch_tiles.fx_lowering.loops.index import strided
from torch_tiles.fx_lowering.loops.program import Store, View
from torch_tiles.fx_lowering.loops.sizes import as_shape, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import KERNEL_RULES, Rule, Unsupported, aten
from torch_tiles.fx_lowering.lowering.subgraphs import Subgraph
from torch_tiles.fx_lowering.lowering.values import Lazy, Scalar, loaded, scalar
from torch_tiles.fx_lowering.ops.indexing import advanced_index
from torch_tiles.kernels.common import MAX_HEAD_SIZE
from torch_tiles.runtime import cdiv
from torch_tiles.torch_internals import flex

_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_UNFUSED_COPIES = {flex.FORWARD: 3, flex.BACKWARD: 6}  # of the scores, that PyTorch's own version holds at once
_SEEN_THROUGH = (aten._to_copy.default, aten.detach.default, aten.alias.default, aten.clone.default)


def fix_block_sizes(graph: fx.Graph) -> None:
    """On Dynamo's graph. Kernels are made for a mask's block size, so a symbolic one becomes a guard."""
    for call in graph.find_nodes(op="call_function", target=flex.FORWARD):
        mask = flex.BlockMask.of(call.args[4])
        for size in (mask.query_block, mask.key_block):
            if isinstance(size, fx.Node):
                int(example(size))


def _or_unfused(op: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        @wraps(rule)
        def warning(cx: Context, q: Lazy, k: Lazy, *rest: Any) -> Any:
            try:
                return rule(cx, q, k, *rest)
            except Unsupported as reason:
                size = cx.program.hinted()(product((*q.shape[:3], k.shape[2]))) * max(4, q.dtype.itemsize)
                warnings.warn(
                    f"{op.name()} runs unfused, because {reason}. It will hold the whole score matrix several times "
                    f"over, about {size * _UNFUSED_COPIES[op] / 2**20:,.0f} MiB in all",
                    stacklevel=1,
                )
                raise

        KERNEL_RULES[op] = warning
        return rule

    return register


class _Call:
    """The arguments that the two ops have in common."""

    def __init__(
        self, cx: Context, q: Lazy, k: Lazy, v: Lazy, mask: Sequence[Any], scale: Scalar, captured: Sequence[Any]
    ) -> None:
        if q.dtype not in _TYPES:
            raise Unsupported(f"the kernels do not take {q.dtype}")
        if not all(type(size) is int and 0 < size <= MAX_HEAD_SIZE for size in (q.shape[3], v.shape[3])):
            raise Unsupported(f"its head sizes, {q.shape[3]} and {v.shape[3]}, are not both from 1 to {MAX_HEAD_SIZE}")
        if k.shape[1] != v.shape[1]:
            raise Unsupported("its keys and values differ in their number of heads")
        if 0 in (*q.shape, *k.shape):
            raise Unsupported("a tensor is empty")
        self.cx, self.tensors, self.mask = cx, (q, k, v), flex.BlockMask.of(mask)
        if type(self.mask.query_block) is not int or type(self.mask.key_block) is not int:
            raise Unsupported("its block size is symbolic")
        self.axes = Axes.of(*q.shape[:3], k.shape[2])
        self.scale = scalar(scale, torch.float32)
        self.scores = self.axes.variable("product") * self.scale
        self.indices = [position(index, torch.int32) for index in self.axes.coordinates]
        self.captured = captured

    def subgraph(self, module: fx.GraphModule, given: Sequence[Expr], captured: Sequence[Any]) -> Subgraph:
        nodes = module.graph.find_nodes(op="placeholder")
        arguments = [Lazy(node.meta["val"], expr) for node, expr in zip(nodes, given, strict=False)]
        arguments += [self.cx.cheap(each) if isinstance(each, Lazy) else each for each in captured]
        return Subgraph(self.cx, module, arguments, self.axes)

    def result(
        self, module: fx.GraphModule, given: Sequence[Expr], captured: Sequence[Any], dtype: torch.dtype
    ) -> Expr:
        subgraph = self.subgraph(module, given, captured)
        return _element(subgraph, subgraph.outputs[0], dtype)

    def problem(self, score_mod: fx.GraphModule, mask_captured: Sequence[Any], **backward: Any) -> Problem:
        score = self.result(score_mod, [self.scores, *self.indices], self.captured, torch.float32)
        mask = self.result(self.mask.mask_mod, self.indices, mask_captured, torch.bool)
        # A full block is spared `mask_mod` alone, so what `score_mod` hides must not move there.
        hooks = make_hooks(self.axes, self.tensors[0].dtype, score, mask, finds_masks=self.mask.is_absent, **backward)
        return make_problem(self.axes, map(self.heads, self.tensors), hooks)

    def heads(self, tensor: Lazy) -> Heads:
        return heads_of(self.cx, tensor, self.axes)

    def blocks(self, problem: Problem, *owns_keys: bool) -> list[Blocks | None]:
        """With no block mask, a `score_mod` that hides scores may still give one."""
        return listed_blocks(self.cx, problem, *owns_keys) if self.mask.is_absent else [*map(self._given, owns_keys)]

    def _given(self, owns_keys: bool) -> Blocks:
        mask, hinted = self.mask, self.cx.program.hinted()
        lists = [each for each in (mask.query_lists if owns_keys else mask.key_lists) if each is not None]
        views = [broadcast(self._as_int32(each, 3 + place % 2)) for place, each in enumerate(lists)]
        own, other = (mask.key_block, mask.query_block) if owns_keys else (mask.query_block, mask.key_block)
        batch, heads, queries, keys = map(hinted, self.axes.shape)
        needed = [batch, heads, cdiv(keys if owns_keys else queries, own)]
        for found in ([*map(hinted, view.shape[:3])] for view in views):
            if 1 < found[0] < batch or 1 < found[1] < heads or found[2] < needed[2]:
                raise Unsupported(f"its block mask has lists for {found} and needs them for {needed}")
        return Blocks(own, other, tuple(zip(views[::2], views[1::2], strict=True)))

    def _as_int32(self, tensor: Lazy, rank: int) -> View:
        view = self.cx.stored(tensor)
        if tensor.dtype != torch.int32:
            view = self.cx.temporary(torch.int32, tensor.shape)
            self.cx.write(view, tensor.expr)
        missing = rank - tensor.rank
        return View(view.buffer, (1,) * missing + view.shape, (0,) * missing + view.strides, view.offset)


def _element(subgraph: Subgraph, node: Any, dtype: torch.dtype) -> Expr:
    if not isinstance(node, fx.Node):
        return constant(node or 0, dtype)
    value = subgraph.value(node)
    if not isinstance(value, Lazy):
        return scalar(value, dtype)
    if value.numel != 1:
        raise Unsupported(f"{node.target} makes a tensor of {list(value.shape)} for each score")
    return value.expr.to(dtype)


@_or_unfused(flex.FORWARD)
def _forward(
    cx: Context, q: Lazy, k: Lazy, v: Lazy, score_mod: fx.GraphModule, mask: Sequence[Any], scale: Scalar,
    options: Mapping[str, Any], captured: Sequence[Any] = (), mask_captured: Sequence[Any] = (),
) -> list[Lazy]:  # fmt: skip
    call = _Call(cx, q, k, v, mask, scale, captured)
    problem = call.problem(score_mod, mask_captured)
    (blocks,) = call.blocks(problem, False)
    out, *rows = map(cx.empty, cx.result)
    wanted = {user.args[1] for user in cx.node.users if user.users}
    statistics = Statistics(*(cx.stored(row) if place in wanted else None for place, row in enumerate(rows, 1)))
    add_forward(cx, problem, blocks, Heads(cx.stored(out)), statistics)
    if flex.has_natural_statistics(options):
        rows = [cx.deferred(row.meta, row.expr * (1 / LOG2_E)) for row in rows]
    return [out, *rows]


@_or_unfused(flex.BACKWARD)
def _backward(
    cx: Context, q: Lazy, k: Lazy, v: Lazy, out: Lazy, log: Lazy, dout: Lazy | None, dlog: Lazy | None,
    score_mod: fx.GraphModule, joint: fx.GraphModule, mask: Sequence[Any], scale: Scalar, options: Mapping[str, Any],
    captured: Sequence[Any] = (), mask_captured: Sequence[Any] = (),
) -> list[Any]:  # fmt: skip
    call, is_natural = _Call(cx, q, k, v, mask, scale, captured), flex.has_natural_statistics(options)
    subgraph = call.subgraph(joint, [call.scores, *call.indices, call.axes.variable("grad")], captured)
    gradient = _element(subgraph, subgraph.outputs[0], torch.float32) * call.scale
    totals, stores = _captured_gradients(cx, subgraph, captured)
    problem = call.problem(score_mod, mask_captured, gradient=gradient, accumulate=stores)
    key_blocks, query_blocks = call.blocks(problem, False, True)
    batch, heads = q.shape[:2]
    # Keys that the whole batch shares get a gradient from each of its members.
    dq, dk, dv = views = [
        cx.stored(cx.empty(meta)) if x.shape[0] == batch else cx.temporary(torch.float32, (batch, *x.shape[1:]))
        for x, meta in zip(call.tensors, cx.result, strict=False)
    ]
    step = Backward(
        problem,
        key_blocks,
        query_blocks,
        call.heads(out),
        call.heads(dout or cx.deferred(out.meta, constant(0, torch.float32))),
        Statistics(_contiguous(cx, log, LOG2_E if is_natural else 1)),
        _contiguous(cx, dlog, 1 if is_natural else LOG2_E) if dlog else None,
        Heads(dq),
        Heads(dk, heads // k.shape[1]),
        Heads(dv, heads // k.shape[1]),
    )
    add_backward(cx, step)
    grads = [_summed_like(cx, view, meta) for view, meta in zip(views, cx.result, strict=False)]
    parts = zip(totals, cx.result[3], strict=True)
    return [*grads, [cx.deferred(meta, loaded(total)) if total else None for total, meta in parts]]


def _contiguous(cx: Context, value: Lazy, factor: float) -> View:
    view = cx.temporary(torch.float32, value.shape)
    if factor == 1 and value.view and value.view.strides == view.strides:
        return value.view
    cx.write(view, value.expr * factor)
    return view


def _summed_like(cx: Context, view: View, meta: torch.Tensor) -> Lazy:
    if view.shape == as_shape(meta.shape):
        return cx.in_memory(meta, view)
    return cx.deferred(meta, cx.reduce("sum", loaded(view), view.shape, [0]))


def _captured_gradients(
    cx: Context, subgraph: Subgraph, captured: Sequence[Any]
) -> tuple[list[View | None], tuple[Store, ...]]:
    """The memory for each gradient that the graph uses, and what each score adds to those."""
    wanted = {part.args[1] for user in cx.node.users if user.args[1] == 3 for part in user.users if part.users}
    if wanted and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("deterministic mode forbids adding up a captured tensor's gradient in no fixed order")
    totals = [zeroed(cx, tensor.shape) if place in wanted else None for place, tensor in enumerate(captured)]
    stores: list[Store] = []
    for node, tensor, total in zip(subgraph.outputs[5:], captured, totals, strict=True):
        if node and total:
            stores += _scatters(subgraph, node, tensor, total, [])
    return totals, tuple(stores)


def _scatters(subgraph: Subgraph, node: fx.Node, tensor: Lazy, total: View, indices: list[Lazy]) -> Iterator[Store]:
    """What one score adds to a captured tensor's gradient, of which `node` is the part at `indices`."""
    arguments: Any = node.args
    if node.target is flex.SCATTER:
        yield from _scatters(subgraph, arguments[2], tensor, total, [*indices, *map(subgraph.value, arguments[1])])
    elif product(total.shape[len(indices) :]) == 1 and not any(each.rank for each in indices):
        value = _element(subgraph, node, torch.float32)
        place = advanced_index(tensor, indices, simplified=True)[1] if indices else []
        index = strided(place, total.strides[: len(place)])
        yield Store(total.buffer, index, value, tuple(subgraph.axes), combine="add")
    elif node.target in _SEEN_THROUGH:
        yield from _scatters(subgraph, arguments[0], tensor, total, indices)
    elif node.target is aten.add.Tensor and not node.kwargs:
        for term in arguments:
            yield from _scatters(subgraph, term, tensor, total, indices)
    else:
        raise Unsupported(f"the gradient of a captured tensor passes through {node.target}; index the tensor first")
