"""Lowers the ops that `rewriting` makes of hand-spelt attention."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.attention.block_lists import listed_blocks
from torch_tiles.fx_lowering.attention.hooks import Axes, depends_on_scores, make_hooks
from torch_tiles.fx_lowering.attention.matching import PRODUCTS, SUMS
from torch_tiles.fx_lowering.attention.passes import Backward
from torch_tiles.fx_lowering.attention.problem import Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.rewriting import attention, attention_backward
from torch_tiles.fx_lowering.attention.steps import add_backward, add_forward, heads_of, make_problem, zeroed
from torch_tiles.fx_lowering.loops.expr import Expr, load, postorder
from torch_tiles.fx_lowering.loops.index import Index, coordinates, strided, unflattened
from torch_tiles.fx_lowering.loops.program import Store, View
from torch_tiles.fx_lowering.loops.sizes import Size, as_shape, as_size, contiguous_strides, exact_quotient, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import KERNEL_RULES, VIEWS, aten
from torch_tiles.fx_lowering.lowering.subgraphs import Subgraph
from torch_tiles.fx_lowering.lowering.values import Lazy, loaded


class _Body:
    def __init__(self, cx: Context, module: fx.GraphModule, roles: Mapping[str, Any], inputs: tuple[Any, ...]) -> None:
        self.cx, self.roles, self.nodes = cx, roles, {node.name: node for node in module.graph.nodes}
        operands = {name: (inputs[place], turned) for name, (place, turned) in roles["operands"].items()}
        *outer, rows, columns = as_shape(self.node("product").meta["val"].shape)
        queries, keys = (columns, rows) if roles["flipped"] else (rows, columns)
        batch = self._batch(product(outer))
        self.axes = Axes.of(batch, exact_quotient(product(outer), batch), queries, keys)
        self.operands = {name: heads_of(cx, x, self.axes, turned) for name, (x, turned) in operands.items()}
        given = [
            cx.cheap(x) if isinstance(x, Lazy) and _is_read_by_a_hook(node) else x
            for node, x in zip(module.graph.nodes, inputs, strict=False)
        ]
        self.subgraph = Subgraph(cx, module, given, self.axes)
        known = {
            "product": self.axes.variable("product"),
            "dscores": self.axes.variable("grad"),
            "softmax": self.axes.variable("softmax"),
        }
        for name in known.keys() & roles["tiles"].keys():
            self.subgraph.values[self.node(name)] = Lazy(self.node(name).meta["val"], known[name])
        member, head, query, key = self.axes.coordinates
        within = key * columns + query if roles["flipped"] else query * columns + key
        self.flat = (member * self.axes.head.size + head) * as_size(rows * columns) + within  # in the product

    def node(self, name: str) -> fx.Node:
        return self.nodes[self.roles["tiles"][name][0]]

    def _batch(self, matrices: Size) -> Size:
        """Products merge the batch with the heads, but the softmax mostly sees them apart."""
        shape, order = as_shape(self.node("softmax").meta["val"].shape), self.roles["tiles"]["softmax"][1]
        outermost = shape[order[0]]
        return outermost if len(shape) > 3 and exact_quotient(matrices, outermost) is not None else 1

    def element(self, name: str) -> Expr:
        value, order = self.subgraph.value(self.node(name)), self.roles["tiles"][name][1]
        index = dict(zip(order, unflattened(self.flat, [value.shape[dim] for dim in order]), strict=True))
        return value.at([index[dim] for dim in range(value.rank)])

    def problem(self, **backward: Any) -> Problem:
        q, k, v = (self.operands[name] for name in "qkv")
        weight = self.element("weights")
        # Weights are filled with zeros after a softmax to be rid of the NaN of rows that see no key.
        is_refilled = any(part.op == "where" and depends_on_scores(part) for part in postorder([weight]))
        hidden_row = 0.0 if is_refilled or self.node("softmax").target is aten._safe_softmax.default else math.nan
        hooks = make_hooks(
            self.axes, q.view.buffer.dtype, self.element("scores"), weight=weight, hidden_row=hidden_row, **backward
        )
        return make_problem(self.axes, (q, k, v), hooks)

    def result(self, meta: Tensor | None, transposed: bool, length: Size, size: int) -> tuple[Heads, Lazy | None]:
        """Memory that suits the kernels, and the same as the graph's tensor."""
        cx, shape = self.cx, (*self.axes.shape[:2], length, size)
        if meta is None:
            return Heads(cx.temporary(self.operands["q"].view.buffer.dtype, shape)), None
        outer = as_shape(meta.shape[:-2])
        plain = cx.temporary(meta.dtype, (*outer, length, size))
        heads = Heads(View(plain.buffer, shape, contiguous_strides(shape)))
        if not transposed:
            return heads, cx.in_memory(meta, plain)
        *rest, feature, position = coordinates(as_shape(meta.shape))
        element = load(plain.buffer, strided([*rest, position, feature], plain.strides))
        return heads, cx.deferred(meta, element.to(torch.float32))

    def bias_gradient(self, node: fx.Node, meta: Tensor) -> tuple[Store, Lazy]:
        is_sum = node.target in SUMS
        value = self.subgraph.value(node.all_input_nodes[0] if is_sum else node)
        summed = value.dims(node.args[1] if node.args[1:] else None) if is_sum else []
        total = zeroed(self.cx, as_shape(meta.shape))
        index = unflattened(self.flat, value.shape)
        kept = [1 if dim in summed else size for dim, size in enumerate(value.shape)]
        place = [Index() if dim in summed else each for dim, each in enumerate(index)]
        address = strided(place, contiguous_strides(kept))
        store = Store(total.buffer, address, value.at(index), tuple(self.axes), combine="add")
        return store, self.cx.deferred(meta, loaded(total))


def _is_read_by_a_hook(node: fx.Node) -> bool:
    return any(_is_read_by_a_hook(user) if user.target in VIEWS else user.target not in PRODUCTS for user in node.users)


def _forward(cx: Context, module: fx.GraphModule, roles: Mapping[str, Any], *inputs: Any) -> list[Lazy | None]:
    body = _Body(cx, module, roles, inputs)
    problem, statistics = body.problem(), cx.empty(cx.result[1])
    heads, out = body.result(cx.result[0], roles["results"]["out"], body.axes.query.size, problem.v.size)
    is_wanted = any(user.args[1] == 1 and user.users for user in cx.node.users)
    (blocks,) = listed_blocks(cx, problem, False)
    kept = Statistics.stacked(cx.stored(statistics), body.axes) if is_wanted else Statistics()
    add_forward(cx, problem, blocks, heads, kept)
    return [out, statistics]


def _backward(
    cx: Context, module: fx.GraphModule, roles: Mapping[str, Any], out: Lazy, statistics: Lazy, *inputs: Any
) -> list[Lazy | None]:
    body, named = _Body(cx, module, roles, inputs), roles["results"]
    ends = zip(body.subgraph.outputs[len(named) : -1], cx.result[len(named) :], strict=True)
    biases = [body.bias_gradient(node, meta) for node, meta in ends]
    gradient = body.element("dproduct") if "dproduct" in roles["tiles"] else None
    problem = body.problem(gradient=gradient, accumulate=tuple(store for store, _ in biases))
    metas = dict(zip(named, cx.result, strict=False))
    key_blocks, query_blocks = listed_blocks(cx, problem, False, True)
    results = {
        name: body.result(metas.get(name), named.get(name, False), *like.view.shape[2:])
        for name, like in (("dq", problem.q), ("dk", problem.k), ("dv", problem.v))
    }
    step = Backward(
        problem,
        key_blocks,
        query_blocks,
        heads_of(cx, out, body.axes, roles["out"]),
        body.operands["dout"],
        Statistics.stacked(cx.stored(statistics), body.axes),
        None,
        *(heads for heads, _ in results.values()),
    )
    add_backward(cx, step)
    return [*(results[name][1] for name in named), *(value for _, value in biases)]


KERNEL_RULES.update({attention: _forward, attention_backward: _backward})
