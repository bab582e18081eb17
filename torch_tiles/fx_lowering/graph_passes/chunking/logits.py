"""Finds logits that nothing needs whole, and replaces all that is computed from them by a loop over chunks of rows.

    logits = x @ w.T                    for each chunk of rows:
    loss = f(logits, labels)                logits = x[chunk] @ w.T;  losses[chunk] = f(logits, labels[chunk])
    d = f'(logits, labels) * g              d = f'(logits, labels[chunk])
    dx, dw = d @ w, d.T @ x                 dx[chunk] = d @ w;  dw += d.T @ x[chunk]
                                        dx, dw = dx * g, dw * g

A backward pass is linear in its incoming gradient. Where that is one number `g`, the forward pass makes the gradients
as if it were 1, which costs no more products than before. Otherwise a second loop computes the logits again.
"""

from __future__ import annotations

import logging
from collections.abc import Collection

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.chunking.builder import Builder, descendants, sort_topologically
from torch_tiles.fx_lowering.graph_passes.chunking.linearity import common_factor
from torch_tiles.fx_lowering.graph_passes.chunking.loop import Loop
from torch_tiles.fx_lowering.graph_passes.chunking.spelling import spell_by_rows
from torch_tiles.fx_lowering.graph_passes.chunking.wide import PRODUCTS, NotByRows, Wide
from torch_tiles.fx_lowering.graph_passes.editing import (
    fake,
    hinted_sizes,
    plans_for_gpu,
)
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape

_log = logging.getLogger(__name__)
# Each chunk reads and writes the weight's whole gradient in fp32. With this many rows, its products hide that.
CHUNK_ROWS = {"gpu": 4096, "cpu": 512}
LEAST_LOGITS_BYTES = 32 << 20  # smaller logits stay in a cache, and cost less than a loop's launches
_LEAST_WIDENING = 2  # columns for each input feature; below it, the logits are no larger than a chunk's inputs


def chunk_logits(graph: fx.Graph) -> None:
    hinted = hinted_sizes(graph)
    for node in [node for node in graph.nodes if node.target in PRODUCTS]:
        if node.users and (rows := _chunk_rows(node, hinted)):
            try:
                _replace(node, rows)
            except NotByRows as reason:
                _log.info("the result of %s is held whole: %s", node.name, reason)


def _chunk_rows(product: fx.Node, hinted: SizeValues) -> int | None:
    result, weight = fake(product), fake(product.args[-1])
    (rows, columns), depth = as_shape(result.shape), as_shape(weight.shape)[0]
    if type(columns) is not int or type(depth) is not int or product.kwargs or "recompute" in product.meta:
        return None
    if not result.is_floating_point() or not (result.is_cuda or result.is_cpu):
        return None
    most = CHUNK_ROWS["gpu" if plans_for_gpu(result) else "cpu"]
    is_large = hinted(rows) * columns * result.itemsize >= LEAST_LOGITS_BYTES and columns >= _LEAST_WIDENING * depth
    # With fewer rows than features, the fp32 gradient of the weight would be larger than the logits.
    return most if is_large and hinted(rows) > max(most, depth) else None


def _replace(product: fx.Node, chunk_rows: int) -> None:
    graph = product.graph
    tangents = [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]
    if product in descendants(tangents):
        raise NotByRows("it is a gradient")
    Wide(product, chunk_rows).check_ends(descendants(tangents))
    spell_by_rows(Wide(product, chunk_rows))
    wide, in_backward = Wide(product, chunk_rows), descendants(tangents)
    forward = [node for node in wide.ends if node not in in_backward]
    backward = [node for node in wide.ends if node in in_backward]
    try:
        loops = _one_loop(wide, forward, backward, in_backward)
        if not loops:
            loops = [Loop(wide, ends, Builder(ends[0])) for ends in (forward, backward) if ends]
        for loop in loops:
            loop.finish()
    finally:
        sort_topologically(graph)
        graph.eliminate_dead_code()


def _one_loop(
    wide: Wide, forward: list[fx.Node], backward: list[fx.Node], in_backward: Collection[fx.Node]
) -> list[Loop]:
    # Gradients in fp16 underflow unless they are scaled by `g`, which is what a GradScaler is for.
    if not forward or not backward or fake(wide.product).dtype == torch.float16:
        return []
    if (factor := common_factor(backward, in_backward)) is None:
        return []
    try:
        return [Loop(wide, [*forward, *backward], Builder(wide.product), factor)]
    except NotByRows:  # a row's gradient depends on other rows' results
        return []
