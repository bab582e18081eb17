"""Moves what depends only on weights into a graph of its own, which a package runs once as it loads."""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch import fx

from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.compilation import memory_identity

# A result may be this much larger than its weights, as a padded one is. Widening a quantised weight once would undo
# what it was quantised for, so that stays in the kernel that reads it.
_MOST_GROWTH = 1.125
_NEGLIGIBLE_BYTES = 64 << 10  # a table this small is read from the L2 cache, whatever it was made from


def fold_weights(module: fx.GraphModule, weights: Collection[int]) -> fx.GraphModule | None:
    """A graph from the inputs at the places `weights` to tensors that `module` now takes as its last inputs."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    sources = _sources(graph, {placeholders[place] for place in weights})
    if not (folded := _worth_folding(graph, sources)):
        return None
    once, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (*(placeholders[place] for place in weights), *sources):
        if node not in copies:
            copies[node] = once.node_copy(node, copies.__getitem__)
    once.output(tuple(copies[node] for node in folded))
    once.eliminate_dead_code()
    last = placeholders[-1]
    for node in folded:
        with graph.inserting_after(last):
            last = graph.placeholder(f"folded_{node.name}")
        last.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(last)
    for node in reversed(sources):
        if not node.users and node.op != "placeholder":
            graph.erase_node(node)
    return fx.GraphModule(module, once)


def _sources(graph: fx.Graph, weights: set[fx.Node]) -> dict[fx.Node, frozenset[fx.Node]]:
    """For each node that is the same in every call, the weights that it comes from."""
    sources: dict[fx.Node, frozenset[fx.Node]] = {}
    for node in graph.nodes:
        if node in weights:
            sources[node] = frozenset([node])
        elif _is_pure(node) and all(source in sources for source in node.all_input_nodes):
            sources[node] = frozenset().union(*(sources[source] for source in node.all_input_nodes))
    return sources


def _is_pure(node: fx.Node) -> bool:
    """Of a custom op, nothing says that it gives the same result twice."""
    if node.op == "get_attr" or node.target is operator.getitem:
        return "val" in node.meta
    if getattr(node.target, "namespace", None) not in ("aten", "prims") or op_info.has_side_effect(node.target):
        return False
    values = node.meta.get("val")
    tensors = values if isinstance(values, list | tuple) else [values]
    is_static = all(isinstance(x, torch.Tensor) and all(type(n) is int for n in x.shape) for x in tensors)
    return is_static and not op_info.schema_of(node.target).is_mutable


def _worth_folding(graph: fx.Graph, sources: dict[fx.Node, frozenset[fx.Node]]) -> list[fx.Node]:
    # A caller may change what it is given, so an output is made anew in each call.
    returned = set(map(_memory, graph.output_node().all_input_nodes))
    pending = [node for node in sources if any(user not in sources for user in node.users)]
    seen, chosen = set(pending), set()
    while pending:
        node = pending.pop()
        if sources[node] and _owns_memory(node) and _memory(node) not in returned and _is_small(node, sources[node]):
            chosen.add(node)
        else:
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
    return [node for node in sources if node in chosen]


def _memory(node: fx.Node) -> int | None:
    return memory_identity(node.meta.get("val"))


def _owns_memory(node: fx.Node) -> bool:
    """A view is free where it is used."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view = _memory(node) in map(_memory, maker.all_input_nodes)
    return node.op == "call_function" and _memory(node) is not None and not is_view


def _is_small(node: fx.Node, weights: frozenset[fx.Node]) -> bool:
    allowed = _MOST_GROWTH * sum(weight.meta["val"].nbytes for weight in weights)
    return node.meta["val"].nbytes <= max(allowed, _NEGLIGIBLE_BYTES)
