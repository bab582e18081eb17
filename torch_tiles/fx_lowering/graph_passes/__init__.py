"""Rewrites of FX graphs that put library calls on their fast paths, in the order in which they run."""

from __future__ import annotations

from torch import fx

from torch_tiles.fx_lowering.graph_passes.attention import simplify_attention
from torch_tiles.fx_lowering.graph_passes.biases import move_biases
from torch_tiles.fx_lowering.graph_passes.convolutions import lay_out_convolutions
from torch_tiles.fx_lowering.graph_passes.norms import spell_out_norms
from torch_tiles.fx_lowering.graph_passes.padding import pad_products
from torch_tiles.fx_lowering.graph_passes.subexpressions import merge_subexpressions


def improve_traced(module: fx.GraphModule) -> None:
    """Dynamo's graph, in which attention is still one call."""
    if simplify_attention(module.graph):
        module.recompile()


def improve_whole(module: fx.GraphModule) -> None:
    """An ATen graph before it is cut into forward and backward, so that the cut may keep what these passes make."""
    lay_out_convolutions(module.graph)
    pad_products(module.graph)
    merge_subexpressions(module.graph)


def improve_joint(module: fx.GraphModule) -> None:
    """The same, if it has a backward half."""
    spell_out_norms(module.graph)
    improve_whole(module)


def improve_part(module: fx.GraphModule) -> None:
    """An ATen graph that is about to be lowered."""
    move_biases(module.graph)
