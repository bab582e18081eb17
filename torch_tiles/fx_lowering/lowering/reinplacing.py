"""Finds the updates that may change their operand in place.

A functional graph spells `cache[0, rows] = new` as

    layer = select(cache, 0, 0)
    updated = index_put(layer, [rows], new)
    whole = select_scatter(cache, updated, 0, 0)
    copy_(cache, whole)

If nothing else reads the old `cache` afterwards, `index_put` writes into it and the last two steps find nothing to do.
"""

import math
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.loops.sizes import as_shape, as_size, product
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, SIZE_QUERIES, UPDATES, aten, is_view
from torch_tiles.fx_lowering.lowering.values import steps
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.ops import tree_leaves
from torch_tiles.torch_internals.triton_kernels import FUNCTIONAL_LAUNCH

_TAKEN_BY: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


def find_overwrites(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each update, the operands whose memory its results may take over."""
    storage = _Storage(graph)
    return {
        node: [source for source, result in updates if storage.hand_over(node, source, result)]
        for node in graph.nodes
        if (updates := _updates(node))
    }


def _updates(node: fx.Node) -> list[tuple[Any, fx.Node]]:
    """Each operand that the node changes, with the node that holds the changed tensor."""
    if node.target in UPDATES:
        return [(node.args[0], node)]
    if node.target is FUNCTIONAL_LAUNCH:
        launch: Any = node.kwargs
        named = {user.args[1]: user for user in node.users}
        return [(launch["kwargs"][name], named.get(name, node)) for name in launch["tensors_to_clone"]]
    if not op_info.is_functionalized_call(node):
        return []
    bases, items = tree_leaves(node.kwargs["_all_bases"]), {user.args[1]: user for user in node.users}
    first = len(node.meta["val"]) - len(bases)
    return [(base, items.get(first + place, node)) for place, base in enumerate(bases) if base is not None]


def _steps(meta: torch.Tensor) -> list[tuple[Any, Any]]:
    return steps(as_shape(meta.shape), as_shape(meta.stride()))


def _placement(meta: torch.Tensor) -> Any:
    return _steps(meta), as_size(meta.storage_offset())


def is_alias(node: fx.Node) -> bool:
    parent = node.args[0] if node.target is operator.getitem else node
    return isinstance(parent, fx.Node) and is_view(parent.target) and isinstance(node.args[0], fx.Node)


class _Storage:
    def __init__(self, graph: fx.Graph) -> None:
        self.order = {node: place for place, node in enumerate(graph.nodes)}
        self.owner: dict[Any, fx.Node] = {}  # the node whose memory a view shares
        self.readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # of an owner, once for each use, in order
        self.deadline: dict[fx.Node, float] = {}  # when an input's memory receives its final value
        self.pinned: set[fx.Node] = set()
        for node in graph.nodes:
            self.owner[node] = self.owner[node.args[0]] if is_alias(node) else node
            if self.owner[node] is not node or node.target in SIZE_QUERIES:
                continue
            used = [self.owner[leaf] for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, fx.Node)]
            if node.target is aten.copy_.default and used[0] is node.args[0]:
                self.deadline.setdefault(used.pop(0), self.order[node])
            elif op_info.may_keep_arguments(node.target):
                self.pinned.update(used)
            for owner in used:
                self.readers[owner].append(node)

    def hand_over(self, node: fx.Node, source: fx.Node, result: fx.Node) -> bool:
        owner = self.owner[source]
        if owner in self.pinned or not (owner in self.deadline or self._is_fresh(owner)):
            return False
        chain = self._way_back(source, result)
        deadline = self.deadline.get(owner, math.inf)
        if not chain or any(self.order[reader] > deadline for reader in self.readers[chain[-1]][-1:]):
            return False
        allowed = [node, *chain[1:]]
        for reader in reversed(self.readers[owner]):
            if self.order[reader] < self.order[node]:
                break
            if reader in allowed:
                allowed.remove(reader)
            elif self.order[reader] <= deadline:
                return False
        if deadline < math.inf:
            self.deadline[chain[-1]] = deadline
        return True

    def _is_fresh(self, owner: fx.Node) -> bool:
        maker: Any = owner.args[0] if owner.target is operator.getitem else owner
        if maker.target in LOWERINGS or op_info.is_functionalized_call(maker) or maker.target is FUNCTIONAL_LAUNCH:
            return True
        return getattr(maker.target, "namespace", None) == "aten" and not op_info.schema_of(maker.target).is_mutable

    def _way_back(self, source: fx.Node, result: fx.Node) -> list[fx.Node]:
        """The result, then the ops that put it back into ever larger views, up to the whole tensor."""
        owner, chain = self.owner[source], [result]
        while len(chain[-1].users) == 1 and self._puts_back(user := next(iter(chain[-1].users)), source):
            source = user.all_input_nodes[0]
            chain.append(user)
        if not _covers(source.meta["val"], owner.meta["val"]):
            return []
        changed = chain[-1].meta["val"]
        same_layout = not isinstance(changed, torch.Tensor) or _steps(changed) == _steps(source.meta["val"])
        return chain if same_layout else []

    def _puts_back(self, node: fx.Node, view: fx.Node) -> bool:
        if node.target not in _TAKEN_BY or self.owner[node.args[0]] is not self.owner[view]:
            return False
        region = replaced_region(node)
        return region is not None and _placement(region) == _placement(view.meta["val"])


def _covers(view: torch.Tensor, whole: Any) -> bool:
    if not isinstance(whole, torch.Tensor) or {view.layout, whole.layout} != {torch.strided}:
        return False
    same_count = product(as_shape(view.shape)) == product(as_shape(whole.shape))
    return same_count and view.dtype == whole.dtype and all(step != 0 for _, step in _steps(view))


def replaced_region(node: fx.Node) -> torch.Tensor | None:
    """The view of its first operand that a `slice_scatter` or its like replaces, unless that depends on data."""
    return op_info.traced_again(_TAKEN_BY[node.target], (node.args[0], *node.args[2:]), node.kwargs)
