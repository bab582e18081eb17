"""Spells out a norm whose result an activation or a product needs for its gradient.

As one op, the norm could not be computed again in the backward pass, so its result would be saved beside its input.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import Editor, aten, fake
from torch_tiles.fx_lowering.loops.sizes import as_shape

_NEEDS_NO_OPERAND = (aten.add.Tensor, aten.sub.Tensor, aten.clone.default, aten.neg.default)


def spell_out_norms(graph: fx.Graph) -> None:
    for target, spell in ((aten.native_layer_norm.default, _layer_norm), (aten.native_group_norm.default, _group_norm)):
        for node in graph.find_nodes(op="call_function", target=target):
            if _feeds_a_gradient(node):
                results = spell(edit := Editor(node), *node.args)
                for user in list(node.users):
                    user.replace_all_uses_with(
                        edit(aten._to_copy.default, results[user.args[1]], dtype=fake(user).dtype)
                    )
                    graph.erase_node(user)
                graph.erase_node(node)


def _feeds_a_gradient(norm: fx.Node) -> bool:
    result = fake(norm)[0]
    if any(user.target is not operator.getitem for user in norm.users) or 0 in as_shape(result.shape):
        return False
    readers = [reader for user in norm.users if user.args[1] == 0 for reader in user.users]
    return any(
        torch.Tag.pointwise in getattr(reader.target, "tags", ()) and reader.target not in _NEEDS_NO_OPERAND
        for reader in readers
    )


def _layer_norm(edit: Editor, x: Any, sizes: Sequence[Any], weight: Any, bias: Any, eps: Any) -> list[fx.Node]:
    normalized, *statistics = _normalized(edit, _widened(edit, x), list(range(-len(sizes), 0)), eps)
    return [_affine(edit, normalized, weight, bias), *statistics]


def _group_norm(edit: Editor, x: Any, weight: Any, bias: Any, *rest: Any) -> list[fx.Node]:
    *_, groups, eps = rest
    batch, channels, *places = (edit.size(x, dim) for dim in range(fake(x).dim()))
    grouped = edit(aten.view.default, _widened(edit, x), [batch, groups, -1, *places])
    normalized, *statistics = _normalized(edit, grouped, list(range(2, 3 + len(places))), eps)
    scale, shift = (each and edit(aten.view.default, each, [-1, *[1] * len(places)]) for each in (weight, bias))
    result = _affine(edit, edit(aten.view.default, normalized, [batch, channels, *places]), scale, shift)
    return [result, *(edit(aten.view.default, each, [-1, groups]) for each in statistics)]


def _widened(edit: Editor, x: fx.Node) -> fx.Node:
    dtype = torch.promote_types(fake(x).dtype, torch.float32)
    return edit(aten._to_copy.default, edit.laid_out_like(x, fake(edit.node)[0]), dtype=dtype)


def _normalized(edit: Editor, x: fx.Node, dims: list[int], eps: Any) -> list[fx.Node]:
    """The result, the mean and the inverse standard deviation."""
    moments = edit(aten.var_mean.correction, x, dims, correction=0, keepdim=True)
    variance, mean = (edit(operator.getitem, moments, place) for place in range(2))
    inverse_std = edit(aten.rsqrt.default, edit(aten.add.Tensor, variance, eps))
    return [edit(aten.mul.Tensor, edit(aten.sub.Tensor, x, mean), inverse_std), mean, inverse_std]


def _affine(edit: Editor, x: fx.Node, weight: Any, bias: Any) -> fx.Node:
    x = x if weight is None else edit(aten.mul.Tensor, x, weight)
    return x if bias is None else edit(aten.add.Tensor, x, bias)
