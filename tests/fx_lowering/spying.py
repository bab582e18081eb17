"""Lets a test see the graphs that the backend compiles."""

import torch

from torch_tiles.fx_lowering.backend import through_autograd
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.options import Settings


def spied(function, dynamic=None, **settings):
    """The compiled function, and a list that fills with its graphs."""
    graphs = []

    def compiler(graph):
        graphs.append(CompiledGraph(graph, Settings(**settings)))
        return graphs[-1]

    def backend(graph, inputs):
        return through_autograd(graph, inputs, compiler, Settings(**settings))

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), graphs
