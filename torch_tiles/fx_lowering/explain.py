"""`tt.explain`: what the backend makes of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.backend import through_autograd
from torch_tiles.fx_lowering.execution.launches import PRELUDE, Launch, print_launches
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.execution.schedule import Schedule
from torch_tiles.fx_lowering.loops.program import Call
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.options import parse_settings
from torch_tiles.runtime import CompiledKernel, Target
from torch_tiles.torch_internals import compilation


class Kernel:
    """One fused group of ops. A reduction that is split over programs has a second launch, which finishes it."""

    def __init__(self, schedule: Schedule, sizes: SizeValues) -> None:
        self.name = schedule.nest.name
        self._schedule, self._sizes, self._target = schedule, sizes, Target.for_device(schedule.nest.device)

    @property
    def source(self) -> str:
        """A module in the tile language, as planned for the device that the function ran on."""
        return self.source_for(None)

    def source_for(self, target: str | None) -> str:
        """As planned for "cpu", "sm_90" and the like."""
        return print_launches(self._launches(target))

    def compile(self, target: str | None = None) -> list[CompiledKernel]:
        return [launch.compile(self._parse(target)) for launch in self._launches(target)]

    def ptx(self, target: str = "sm_90") -> str:
        return "\n".join(kernel.ptx for kernel in self.compile(target))

    def _parse(self, target: str | None) -> Target:
        return self._target if target is None else Target.parse(target)

    def _launches(self, target: str | None) -> list[Launch]:
        return self._schedule.launches(self._parse(target), self._sizes)


@dataclass(frozen=True)
class Fallback:
    """An op that PyTorch runs."""

    op: str
    reason: str
    source_line: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason}" + (f" ({self.source_line})" if self.source_line else "")


@dataclass
class Report:
    kernels: list[Kernel] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)  # matrix products, convolutions and attention
    fallbacks: list[Fallback] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # why kernels that share data were not fused
    host_sources: list[str] = field(default_factory=list)  # the Python that launches each graph
    uncaptured: list[str] = field(default_factory=list)  # why mode="reduce-overhead" runs a graph without CUDA graphs

    @staticmethod
    def of(graphs: Iterable[CompiledGraph]) -> Report:
        report = Report()
        for graph in graphs:
            report._add(graph)
        return report

    def __str__(self) -> str:
        counts = (len(self.host_sources), len(self.kernels), len(self.library_calls), len(self.fallbacks))
        sections = ["graphs: {}, kernels: {}, library calls: {}, fallbacks: {}".format(*counts)]
        lists: dict[str, list[Any]] = {
            "Run by PyTorch": self.fallbacks,
            "Not fused": self.refusals,
            "No CUDA graph": self.uncaptured,
        }
        for title, items in lists.items():
            if items:
                sections.append("\n  ".join([f"{title}:", *dict.fromkeys(map(str, items))]))
        sources = dict.fromkeys(kernel.source.removeprefix(PRELUDE).strip() for kernel in self.kernels)
        return "\n\n".join([*sections, *sources])

    def _add(self, graph: CompiledGraph) -> None:
        self.kernels += [Kernel(schedule, graph.program.hinted()) for schedule in graph.schedules.values()]
        for call in (step for step in graph.program.steps if isinstance(step, Call)):
            if call.reason is not None:
                self.fallbacks.append(Fallback(call.op_name, call.reason, call.origin.source_line))
            elif call.is_library:
                self.library_calls.append(call.op_name)
        self.refusals += graph.program.refusals
        self.host_sources.append(graph.source)
        if any(buffer.device.type == "cuda" for step in graph.program.steps for buffer in step.writes()):
            self.uncaptured += [f"{graph.role.kind} graph: {why}" for why in [graph.why_not_captured] if why]


_graphs_run: ContextVar[dict[CompiledGraph, None]] = ContextVar("graphs_run")


def _recording_backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Graphs report themselves when they run, since Dynamo compiles a function that is explained twice only once."""
    settings, compiled = parse_settings(None, options), []

    def compiler(aten_graph: fx.GraphModule) -> CompiledGraph:
        compiled.append(CompiledGraph(aten_graph, settings))
        return compiled[-1]

    with compilation.backward_compiled_eagerly():
        function = through_autograd(graph, example_inputs, compiler, settings)

    def run(*args: Any) -> Any:
        _graphs_run.get().update(dict.fromkeys(compiled))
        return function(*args)

    return run


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile and call `function`, and report on its graphs, those of the backward pass included."""
    graphs: dict[CompiledGraph, None] = {}
    token = _graphs_run.set(graphs)
    try:
        with compilation.unlimited_recompiles():
            torch.compile(function, backend=_recording_backend, dynamic=False)(*args, **kwargs)
    finally:
        _graphs_run.reset(token)
    return Report.of(graphs)
