"""Copies the body of each `nested_compile_region` into the graph that calls it.

The region is still traced once, and its copies share their kernels. But they fuse with their neighbours, and memory
and the backward pass are planned as if there were no regions.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import INHERITED, aten
from torch_tiles.fx_lowering.loops.sizes import as_shape
from torch_tiles.fx_lowering.lowering.values import steps
from torch_tiles.torch_internals import compilation, higher_order
from torch_tiles.torch_internals.ops import tree_leaves


def inline_regions(graph: fx.Graph) -> None:
    pending = list(reversed(graph.nodes))
    while pending:
        node = pending.pop()
        if (region := higher_order.called_region(node)) and not _makes_sizes_from_data(region.body):
            pending += reversed(_Inliner(node, region).run())


def _makes_sizes_from_data(body: fx.GraphModule) -> bool:
    """Each call has symbols of its own for such sizes, which a copy of the body would not define."""
    graphs = (module.graph for module in body.modules() if isinstance(module, fx.GraphModule))
    return any(node.meta.get("unbacked_bindings") for graph in graphs for node in graph.nodes)


def _fake(node: fx.Node) -> Any:
    return higher_order.body_at(node) or node.meta.get("val")


class _Inliner:
    def __init__(self, call: fx.Node, region: higher_order.Region) -> None:
        self.call, self.graph, self.body = call, call.graph, region.body
        self.operands = tree_leaves(call.args[region.first_operand :])
        self.mode = compilation.fake_mode_of([node.meta.get("val") for node in self.graph.nodes])
        self.added: list[fx.Node] = []

    def run(self) -> list[fx.Node]:
        inputs = self.body.graph.find_nodes(op="placeholder")
        with self.graph.inserting_before(self.call), compilation.computing_fakes(self.mode):
            copies = {node: self._as_traced(given, node) for node, given in zip(inputs, self.operands, strict=True)}
            for node in self.body.graph.nodes:
                if node.op not in ("placeholder", "output"):
                    copies[node] = self._copy(node, copies)
            self._replace_call(fx.node.map_arg(self.body.graph.output_node().args[0], copies.__getitem__))
        return self.added

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._finished(self.graph.call_function(target, args, kwargs))

    def _finished(self, node: fx.Node) -> fx.Node:
        """Each copy gets fake tensors of its own, since later passes tell by them what shares memory."""
        inherited = {key: self.call.meta[key] for key in INHERITED if key in self.call.meta}
        node.meta.update(inherited, stack_trace=node.meta.get("stack_trace") or inherited.get("stack_trace"))
        if node.op == "call_function" and not higher_order.name_of(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), _fake)
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        self.added.append(node)
        return node

    def _as_traced(self, operand: Any, placeholder: fx.Node) -> Any:
        """The body's views were traced for certain strides, which a gradient need not have."""
        traced, given = placeholder.meta.get("val"), isinstance(operand, fx.Node) and _fake(operand)
        if not isinstance(traced, torch.Tensor) or not isinstance(given, torch.Tensor) or given.layout != torch.strided:
            return operand
        wanted, found = (steps(as_shape(x.shape), as_shape(x.stride())) for x in (traced, given))
        if wanted == found or any(stride == 0 for _, stride in wanted):
            return operand
        order = list(traced.dim_order())
        ordered = self._add(aten.permute.default, operand, order)
        dense = self._add(aten.clone.default, ordered, memory_format=torch.contiguous_format)
        return self._add(aten.permute.default, dense, [order.index(dim) for dim in range(len(order))])

    def _copy(self, node: fx.Node, copies: dict[fx.Node, Any]) -> fx.Node:
        copy = self.graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            copy.target = f"{copy.name}_of_{self.call.name}"
            setattr(self.graph.owning_module, copy.target, operator.attrgetter(str(node.target))(self.body))
        return self._finished(copy)

    def _replace_call(self, results: Any) -> None:
        for user in list(self.call.users):
            if user.target is operator.getitem and isinstance(results, list | tuple):
                _replace(user, results[user.args[1]])  # type: ignore[index]
        sources = self.call.all_input_nodes
        _replace(self.call, results)
        for source in sources:
            if source.op == "get_attr" and not source.users:
                self.graph.erase_node(source)


def _replace(node: fx.Node, value: Any) -> None:
    """As `replace_all_uses_with`, but the value may also be a number or None."""
    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda each: value if each is node else each)
    node.graph.erase_node(node)
