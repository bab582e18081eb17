"""Checks a symbolic index on the host, where tracing has let it through without a guard."""

from typing import Any

from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import Editor, fake
from torch_tiles.fx_lowering.lowering.registry import aten
from torch_tiles.torch_internals.hosting import check_index
from torch_tiles.torch_internals.ops import is_always_true

_DIM_AT = {aten.select.int: 1, aten.select_scatter.default: 2}  # the index follows it


def check_selected_indices(graph: fx.Graph) -> None:
    for target, place in _DIM_AT.items():
        for node in graph.find_nodes(op="call_function", target=target):
            args: Any = node.args
            tensor, dim, index = args[0], args[place], args[place + 1]
            if fake(tensor).is_nested:
                continue
            size, at = fake(tensor).shape[dim], index if isinstance(index, int) else fake(index)
            if not (is_always_true(at < size) and is_always_true(-size <= at)):
                arguments = index, Editor(node).size(tensor, dim), dim
                with graph.inserting_before(node):
                    graph.call_function(check_index, arguments)
