"""The entry point of `torch.compile(backend="tiles")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from torch_tiles.fx_lowering.decompositions import RECOMPUTABLE, decompositions
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, VIEWS
from torch_tiles.fx_lowering.module import CompiledGraph
from torch_tiles.fx_lowering.options import parse_settings
from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals import ops as op_info


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = parse_settings(mode, options)
    return through_autograd(graph, example_inputs, lambda aten_graph: CompiledGraph(aten_graph, settings))


def through_autograd(
    graph: fx.GraphModule, example_inputs: Sequence[Any], compiler: Callable[[fx.GraphModule], CompiledGraph]
) -> Callable[..., Any]:
    """Trace the forward and backward ATen graphs, and hand each to `compiler`."""
    partition = op_info.min_cut_partitioner([*LOWERINGS, *VIEWS], RECOMPUTABLE)
    return compilation.aot_compile(graph, example_inputs, compiler, decompositions(), partition)
