"""Graph surgery for the loop: nodes are added wherever is handy, and put in order at the end."""

from __future__ import annotations

import functools
import heapq
import operator
from collections.abc import Collection, Iterable
from typing import Any

import sympy
import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.chunking.wide import NotByRows
from torch_tiles.fx_lowering.graph_passes.editing import Editor, aten, fake
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_size


class Builder(Editor):
    def sizes(self, shape: Shape) -> list[Any]:
        return list(map(self.size_from_inputs, shape))

    def size_from_inputs(self, size: Size) -> int | fx.Node:
        """Not from a tensor of that size, which may be one that the loop replaces."""
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if isinstance(size, sympy.Add | sympy.Mul):
            combine = functools.partial(self, operator.add if isinstance(size, sympy.Add) else operator.mul)
            return functools.reduce(combine, map(self.size_from_inputs, size.args))
        for node in self.graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and as_size(value) == size:
                return node
            if isinstance(value, torch.Tensor) and size in (shape := list(map(as_size, value.shape))):
                return self(aten.sym_size.int, node, shape.index(size))
        raise NotByRows(f"no input gives the size {size}")

    def reshaped(self, node: fx.Node, sizes: list[Any]) -> fx.Node:
        return self(aten.view.default, self.contiguous(node), sizes)

    def contiguous(self, node: fx.Node) -> fx.Node:
        return (
            node
            if fake(node).is_contiguous()
            else self(aten.clone.default, node, memory_format=torch.contiguous_format)
        )


def descendants(sources: Iterable[fx.Node], stop: Collection[fx.Node | None] = ()) -> set[fx.Node]:
    """With the sources themselves, and without what only the nodes in `stop` lead to."""
    pending = list(sources)
    found = set(pending)
    while pending:
        users = [user for user in pending.pop().users if user not in found and user not in stop]
        found.update(users)
        pending += users
    return found


def sort_topologically(graph: fx.Graph) -> None:
    """A node moves only to wait for its inputs."""
    output = graph.output_node()
    waiting = {node: len(node.all_input_nodes) for node in graph.nodes}
    place = {node: number for number, node in enumerate(graph.nodes)}
    ready = [(place[node], node) for node, count in waiting.items() if not count]
    while ready:
        _, node = heapq.heappop(ready)
        if node is not output:
            output.prepend(node)
        for user in node.users:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (place[user], user))
