"""Spells ops that reduce all the logits at once as a step along each row, and a small one over the rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.chunking.wide import NLL_BACKWARD, NLL_FORWARD, TOTALS, Wide
from torch_tiles.fx_lowering.graph_passes.editing import Editor, aten, fake

_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes


def spell_by_rows(wide: Wide) -> None:
    for node in wide.ends:
        if node.target in NLL_FORWARD:
            _nll_loss(node, *node.args)
        elif node.target in TOTALS:
            edit, source = Editor(node), node.all_input_nodes[0]
            rows = edit(TOTALS[node.target], source, [wide.column_of(source)], dtype=_sum_dtype(node))
            edit.finish(edit(aten._to_copy.default, edit(node.target, rows), dtype=fake(node).dtype))
    for node in wide.nodes:
        if node.target in NLL_BACKWARD:
            _nll_loss_backward(node, *node.args)


def _sum_dtype(node: fx.Node) -> torch.dtype:
    dtype = fake(node).dtype
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _labels(edit: Editor, scores: fx.Node, labels: fx.Node, weight: Any, ignore_index: Any) -> tuple[fx.Node, ...]:
    """Which labels are ignored, an index of each that is in range if it is, and each one's weight."""
    ignored = edit(aten.eq.Scalar, labels, ignore_index)
    places, dtype = (
        edit(aten.masked_fill.Scalar, edit(aten._to_copy.default, labels, dtype=torch.int64), ignored, 0),
        _sum_dtype(scores),
    )
    weights = edit(aten.ones_like.default, places) if weight is None else edit(aten.index.Tensor, weight, [places])
    weights = edit(aten.masked_fill.Scalar, edit(aten._to_copy.default, weights, dtype=dtype), ignored, 0)
    return ignored, edit(aten.unsqueeze.default, places, 1), weights


def _nll_loss(node: fx.Node, scores: Any, labels: Any, weight: Any, reduction: Any, ignore_index: Any) -> None:
    edit = Editor(node)
    ignored, places, weights = _labels(edit, scores, labels, weight, ignore_index)
    picked = edit(aten.squeeze.dim, edit(aten.gather.default, scores, 1, places), 1)
    loss = edit(aten.masked_fill.Scalar, edit(aten.mul.Tensor, edit(aten.neg.default, picked), weights), ignored, 0)
    total_weight = edit(aten.sum.default, weights)
    if reduction != _NO_REDUCTION:
        loss = edit(aten.sum.default, loss)
    if reduction == _MEAN:
        loss = edit(aten.div.Tensor, loss, total_weight)
    results = [edit(aten._to_copy.default, each, dtype=fake(scores).dtype) for each in (loss, total_weight)]
    for user in list(node.users):
        Editor(user).finish(results[user.args[1]])  # type: ignore[index]
    node.graph.erase_node(node)


def _nll_loss_backward(
    node: fx.Node,
    grad: Any,
    scores: Any,
    labels: Any,
    weight: Any,
    reduction: Any,
    ignore_index: Any,
    total_weight: Any,
) -> None:
    edit = Editor(node)
    ignored, places, weights = _labels(edit, scores, labels, weight, ignore_index)
    amounts = edit(aten.mul.Tensor, edit(aten.neg.default, weights), grad)
    if reduction == _MEAN:
        amounts = edit(aten.div.Tensor, amounts, total_weight)
    amounts = edit(aten._to_copy.default, edit(aten.masked_fill.Scalar, amounts, ignored, 0), dtype=fake(node).dtype)
    zeros = edit(aten.zeros_like.default, scores)
    edit.finish(edit(aten.scatter_add.default, zeros, 1, places, edit(aten.unsqueeze.default, amounts, 1)))
