"""A compiled ATen graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from types import FunctionType
from typing import Any

from torch import fx

from torch_tiles.fx_lowering.fusion import fuse
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program, buffers_in
from torch_tiles.fx_lowering.lowering import lower_graph
from torch_tiles.fx_lowering.memory import plan_memory
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.schedule import ProfiledSchedule, Schedule
from torch_tiles.fx_lowering.signature import signature
from torch_tiles.fx_lowering.source.host import HostWriter
from torch_tiles.torch_internals import autograd, compilation, hosting


class CompiledGraph:
    """Takes its inputs as one list, which it empties so that each can be freed after its last use."""

    def __init__(self, graph: fx.GraphModule, settings: Settings) -> None:
        self.settings, self.role = settings, autograd.role_of(graph)
        with compilation.outside_tracing():
            self.program = lower_graph(graph, settings)
            fuse(self.program)
            _mark_library_results_aligned(self.program)
            saved = buffers_in([self.program.inputs[place] for place in self.role.saved_inputs])
            self.taken = plan_memory(self.program, list(saved))
            self._bind()

    def _bind(self) -> None:
        steps = self.program.steps
        self.calls_pytorch = any(isinstance(step, Call) for step in steps)
        self.schedules: dict[Nest, Schedule] = {}
        distinct: dict[Hashable, Schedule] = {}
        for nest in (step for step in steps if isinstance(step, Nest)):
            if (key := signature(nest)) not in distinct:
                distinct[key] = Schedule(nest, self.settings)
            self.schedules[nest] = distinct[key]
        for schedule in distinct.values():
            schedule.compile_ahead(self.program.hints)
        writer = HostWriter(self.program, self.schedules, self.taken)
        self.source = writer.write()
        exec(compile(self.source, "<tiles graph>", "exec"), writer.globals)
        self._run = writer.globals["run"]
        compilation.mark_boxed(self)

    @cached_property
    def _run_profiled(self) -> Callable[[list[Any]], Any]:
        """The same code, in which each launch is an event for `torch.profiler`."""
        names = self._run.__globals__
        profiled = {name: ProfiledSchedule(value) for name, value in names.items() if isinstance(value, Schedule)}
        return FunctionType(self._run.__code__, {**names, **profiled})

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run_profiled(inputs) if hosting.is_profiling() else self._run(inputs)


def _mark_library_results_aligned(program: Program) -> None:
    """They come straight from the allocator, so no launch need look at their addresses."""
    for step in program.steps:
        if isinstance(step, Call) and step.is_library:
            for buffer in buffers_in(step.result):
                buffer.aligned = not buffer.aliases
