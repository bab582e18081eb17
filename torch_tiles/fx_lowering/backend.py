"""The entry point of `torch.compile(backend="tiles")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.collector import collector_paused
from torch_tiles.fx_lowering.execution.input_guards import with_input_guards
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.execution.saved_graph import SavedGraph
from torch_tiles.fx_lowering.graph_passes.decompositions import decompositions
from torch_tiles.fx_lowering.graph_passes.partition import partition, partition_region
from torch_tiles.fx_lowering.options import Settings, parse_settings
from torch_tiles.fx_lowering.streams import compile_in_pieces, uses_streams
from torch_tiles.runtime import Target
from torch_tiles.runtime.cache import load, store
from torch_tiles.stages import Stages
from torch_tiles.torch_internals import autograd, compilation, hosting, saving
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.caching import GraphCache


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = parse_settings(mode, options)
    if saving.will_be_saved(graph):
        return SavedGraph(graph, example_inputs, settings, through_autograd)
    compiler = partial(CompiledGraph, settings=settings, lazy=True)
    return through_autograd(graph, example_inputs, compiler, settings, _cache_for(graph, settings))


def _cache_for(graph: fx.GraphModule, settings: Settings) -> GraphCache | None:
    if settings.rules is not None:  # no key can see all that a user's Python reads
        return None
    values = op_info.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    gpus = sorted({tensor.device for tensor in tensors if tensor.is_cuda}, key=str)
    cpu = Target.for_device(torch.device("cpu"))
    uses_threads = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
    targets = [cpu if uses_threads else replace(cpu, multiprocessors=0), *map(Target.for_device, gpus)]
    # The code may say only "cuda", which is another GPU in each process of a job.
    key = repr((settings, targets, gpus, gpus and torch.backends.cudnn.version()))
    return GraphCache(key, CompiledGraph.dumps, CompiledGraph.loads, partial(load, "graphs"), partial(store, "graphs"))


def through_autograd(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule], CompiledGraph],
    settings: Settings,
    cache: GraphCache | None = None,
) -> Callable[..., Any]:
    """Trace the forward and backward ATen graphs, and hand each to `compiler`."""
    if uses_streams(graph):
        pieces = compile_in_pieces(
            graph, example_inputs, partial(through_autograd, compiler=compiler, settings=settings)
        )
        return with_input_guards(graph, example_inputs, compilation.written_inputs(graph), pieces)

    def cut(joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> Any:
        if not inputs:  # AOTAutograd passes none with a region's graph
            return partition_region(joint, inputs, **kwargs)
        pipeline.run_graph_passes(
            (*pipeline.user_passes("joint", settings), *pipeline.TRAINING_PASSES), joint.graph, Stages("joint_graph")
        )
        return partition(joint, inputs, **kwargs)

    def compile_part(part: fx.GraphModule) -> CompiledGraph:
        stages = ("joint", "final") if autograd.role_of(part).kind == "inference" else ("final",)
        if passes := [each for stage in stages for each in pipeline.user_passes(stage, settings)]:
            pipeline.run_graph_passes(passes, part.graph, Stages("users_passes"))
        return compiler(part)

    written = compilation.written_inputs(graph)
    # Compiling makes many objects and little garbage, and each collection would walk all of PyTorch's too.
    with collector_paused():
        pipeline.run_graph_passes(pipeline.traced_passes(settings), graph.graph, Stages("traced_graph"))
        graph.recompile()
        standard = decompositions(settings.eager_random).items()
        table = {op: rule for op, rule in standard if not settings.leaves_to_pytorch(op)}
        if rules := settings.rules:
            table = {op: rule for op, rule in table.items() if op not in rules.pointwise} | dict(rules.decompositions)
        wrapped, compiled = autograd.aot_compile(graph, example_inputs, compile_part, table, cut, cache)
    if compiled and isinstance(compiled[0], CompiledGraph) and compiled[0].role.stands_alone:
        wrapped, written = _without_wrappers(compiled[0], wrapped), set()
    return with_input_guards(graph, example_inputs, written, wrapped)


def _without_wrappers(graph: CompiledGraph, wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels ignore gradient mode and autocast. Only PyTorch's own ops need the wrappers, to turn those off."""
    run, calls_pytorch = graph.__call__, graph.calls_pytorch
    is_grad_enabled, is_autocast_enabled = torch.is_grad_enabled, hosting.is_any_autocast_enabled

    def call(*args: Any) -> Any:
        if calls_pytorch and (is_grad_enabled() or is_autocast_enabled()):
            return wrapped(*args)
        return run([*args])

    return call
