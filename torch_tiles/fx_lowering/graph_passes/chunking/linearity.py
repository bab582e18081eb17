"""Shows that gradients are proportional to one number. A hook or a custom function may make them anything else."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import aten, fake
from torch_tiles.fx_lowering.lowering.registry import is_view

ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_LINEAR_IN_FIRST = (aten.neg, aten.clone, aten.sum, aten.mean, aten.div, aten._to_copy)


def common_factor(gradients: Collection[fx.Node], in_backward: Collection[fx.Node]) -> fx.Node | None:
    """The last 0-d tensor through which everything of the backward pass reaches `gradients`, if it does so linearly."""
    frontier = set(gradients)
    while frontier:
        node = max(frontier)
        if frontier == {node} and node not in gradients and fake(node).dim() == 0:
            return node
        if not _is_linear(node, in_backward):
            return None
        frontier = frontier - {node} | {each for each in node.all_input_nodes if each in in_backward}
    return None


def _is_linear(node: fx.Node, in_backward: Collection[fx.Node]) -> bool:
    op: Any = getattr(node.target, "overloadpacket", None)
    if op is None or node.target.namespace != "aten" or not fake(node).is_floating_point():  # type: ignore[union-attr]
        return op in ZEROS
    varies = [isinstance(arg, fx.Node) and arg in in_backward for arg in node.args]
    proportional = [each or _is_zero(arg) for each, arg in zip(varies, node.args, strict=True)]
    only_first = varies[0] and sum(varies) == 1
    if op in ZEROS:
        return True
    if op in (aten.mul, aten.mm):
        return sum(varies) == 1
    if op in (aten.add, aten.sub):
        return all(proportional)
    if op is aten.where:
        return not varies[0] and all(proportional[1:])
    if op is aten.scatter_add:
        return proportional[0] and not varies[2] and proportional[3]
    if op in (aten.masked_fill, aten.constant_pad_nd):
        return only_first and all(proportional[2:])
    if node.kwargs.get("rounding_mode") or node.target is aten.view.dtype:
        return False
    is_derivative = op.__name__.endswith(("_backward", "_backward_data"))
    return only_first and (is_derivative or op in _LINEAR_IN_FIRST or is_view(node.target))


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return value == 0
    op = getattr(value.target, "overloadpacket", None)
    return op in ZEROS or (op is aten.scalar_tensor and _is_zero(value.args[0]))
