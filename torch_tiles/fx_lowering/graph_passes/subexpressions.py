"""Computes equal nodes of an ATen graph once."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.lowering.registry import is_view
from torch_tiles.torch_internals import ops as op_info

_PLAIN_TYPES = (fx.Node, int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_SIDES = ("partitioner_tag", "recompute", "ac_graph_id")  # activation checkpointing and the like rely on these


def merge_subexpressions(graph: fx.Graph) -> None:
    exposed = _exposed(graph)
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if _writes(node):
            seen.clear()
        elif node not in exposed and _is_pure(node):
            sides = [node.meta.get(name) for name in _SIDES]
            key = (node.target, _frozen(node.args), _frozen(sorted(node.kwargs.items())), *sides)
            if (earlier := seen.setdefault(key, node)) is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, op_info.OpOverload) and node.target.namespace in ("aten", "prims")


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, op_info.OpOverload) and op_info.schema_of(node.target).is_mutable


def _is_pure(node: fx.Node) -> bool:
    if node.meta.get("unbacked_bindings"):  # later nodes name the sizes that this very node yields
        return False
    if node.target is operator.getitem:
        return True
    return _is_aten(node) and not op_info.has_side_effect(node.target) and "empty" not in str(node.target)


def _exposed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory the caller, or an op that may write to it, gets to see. Each must keep its own."""
    exposed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        shares = node in exposed and (is_view(node.target) or node.target is operator.getitem)
        is_foreign = not _is_aten(node) and node.target is not operator.getitem
        if shares or is_foreign or _writes(node):
            exposed.update(node.all_input_nodes)
    return exposed


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, float | complex):
        return type(value), repr(value)  # 0.0 is not -0.0
    return (type(value), value) if isinstance(value, _PLAIN_TYPES) else object()
