"""A compiled ATen graph."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from types import FunctionType
from typing import Any

from torch import fx

from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.collector import collector_paused
from torch_tiles.fx_lowering.execution import pickling
from torch_tiles.fx_lowering.execution.cuda_graphs.planning import with_cuda_graphs
from torch_tiles.fx_lowering.execution.cuda_graphs.static_tensors import StaticTensors, describe
from torch_tiles.fx_lowering.execution.group_runs import with_native_runs
from torch_tiles.fx_lowering.execution.host import HostCode, write_host, write_layout_guards
from torch_tiles.fx_lowering.execution.launches import print_launches
from torch_tiles.fx_lowering.execution.layout_guards import make_writable, refuse_dual_tensors
from torch_tiles.fx_lowering.execution.schedule import FirstKernels, ProfiledSchedule, Schedule, signature
from torch_tiles.fx_lowering.execution.trials import fastest_steps
from torch_tiles.fx_lowering.loop_passes.absent_gradients import without_gradients
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.reproduce import InternalError, blamed_on
from torch_tiles.runtime import cache
from torch_tiles.stages import Stages
from torch_tiles.torch_internals import autograd, compilation, hosting


class CompiledGraph:
    """Takes its inputs as one list, which it empties so that each can be freed after its last use.

    A `lazy` one leaves work to its first call. Its kernels compile while PyTorch builds its guards, and a backward
    graph is optimised only for the gradients that arrive.
    """

    _graph: fx.GraphModule | None = None  # for a script that reproduces a fault
    _digest: str | None = None  # of its entry in the cache
    watcher: Callable[[CompiledGraph], CompiledGraph] | None = None  # hears of each call, and gives the graph to run

    def __init__(self, graph: fx.GraphModule, settings: Settings, lazy: bool = False) -> None:
        self._graph = graph
        try:
            with blamed_on("compiling a graph"):
                self._compile(graph, settings, lazy)
        except InternalError as error:
            error.add_script(graph, settings)
            raise

    def _compile(self, graph: fx.GraphModule, settings: Settings, lazy: bool) -> None:
        role = autograd.role_of(graph)
        stages = Stages(f"{role.kind}_graph")
        lowered = pipeline.lower_program(graph, role, settings, stages, fastest_steps if settings.autotune else None)
        program = (
            None if lazy and len(role.gradients) > 1 and not stages.folder else pipeline.optimized(lowered, stages)
        )
        self._start(program, role, settings, lowered if role.gradients else None)
        if role.kind != "backward" and not lazy:
            _ = self.run
        stages.show("kernels", self._kernel_sources, "py")
        stages.show("host", lambda: self.source, "py")

    def _kernel_sources(self) -> str:
        planned = [(own, self.program.target(nest.device)) for nest, own in self.schedules.items()]
        return print_launches(each for own, target in planned for each in own.launches(target, self.program.hinted()))

    def dumps(self) -> bytes:
        data = pickling.dumps(vars(self).get("program"), self.role, self.settings, self._lowered)
        self._digest = hashlib.sha256(data).hexdigest()
        return data

    @classmethod
    def loads(cls, data: bytes) -> CompiledGraph:
        graph = cls.__new__(cls)
        graph._start(*pickling.loads(data))
        graph._digest = hashlib.sha256(data).hexdigest()
        return graph

    def _start(self, program: Program | None, role: autograd.Role, settings: Settings, lowered: Program | None) -> None:
        self.role, self.settings, self._lowered = role, settings, lowered
        if program is not None:
            self.program = program
        self.variants: dict[tuple[int, ...], CompiledGraph] = {}  # by the gradients that are absent
        compilation.mark_boxed(self)
        if role.kind != "backward":  # which may never be called
            _ = self._first_kernels

    @cached_property
    def program(self) -> Program:
        return self._without_gradients(()).program

    @property
    def calls_pytorch(self) -> bool:
        return self.settings.cuda_graphs or any(isinstance(step, Call) for step in self.program.steps)

    @cached_property
    def schedules(self) -> dict[Nest, Schedule]:
        """Nests that differ only in their buffers share one."""
        distinct: dict[Hashable, Schedule] = {}
        schedules = {}
        with compilation.outside_tracing(), collector_paused():
            for nest in (step for step in self.program.all_steps() if isinstance(step, Nest)):
                if (key := signature(nest)) not in distinct:
                    distinct[key] = Schedule(nest, self.settings)
                schedules[nest] = distinct[key]
        return schedules

    @cached_property
    def _first_kernels(self) -> FirstKernels:
        distinct = {id(schedule): schedule for schedule in self.schedules.values()}
        with compilation.outside_tracing(), collector_paused():
            return FirstKernels(distinct.values(), self.program.hints, f"the {self.role.kind} graph's kernels")

    @cached_property
    def _host(self) -> HostCode:
        return write_host(self.program, self.schedules)

    @cached_property
    def _guard_layouts(self) -> Callable[[list[Any]], Any]:
        return write_layout_guards(self.program).run

    @cached_property
    def _overwritten_inputs(self) -> list[int]:
        givers = set(self.program.reused.values())
        return [place for place in self.role.donated if self.program.inputs[place] in givers]

    @property
    def source(self) -> str:
        return self._host.source

    @cached_property
    def why_not_captured(self) -> str | None:
        return self._static_tensors.why_not_captured()

    @property
    def captured_around(self) -> list[str]:
        """The calls that run between its CUDA graphs, each with the reason."""
        return [] if self.why_not_captured else [describe(*each) for each in self._static_tensors.outside.items()]

    @cached_property
    def _static_tensors(self) -> StaticTensors:
        return StaticTensors(self.program, self.role)

    @cached_property
    def run(self) -> Callable[[list[Any]], Any]:
        with compilation.outside_tracing(), collector_paused():
            self._first_kernels.finish()
        if not self.settings.cuda_graphs:
            return with_native_runs(self.program, self.schedules, self._host.run)
        return with_cuda_graphs(self._static_tensors, self._host.run, lambda part: write_host(part, self.schedules).run)

    @cached_property
    def _run_profiled(self) -> Callable[[list[Any]], Any]:
        """The same code, in which each launch is an event for `torch.profiler`."""
        if not isinstance(run := self.run if self.settings.cuda_graphs else self._host.run, FunctionType):
            return run
        names = run.__globals__
        profiled = {name: ProfiledSchedule(value) for name, value in names.items() if isinstance(value, Schedule)}
        return FunctionType(run.__code__, {**names, **profiled})

    def _without_gradients(self, absent: tuple[int, ...]) -> CompiledGraph:
        """This backward graph, for calls in which the inputs at `absent` are None."""
        assert self._lowered is not None
        if self._digest and (data := cache.load("graphs", (self._digest, absent))):
            return self.loads(data)
        variant = object.__new__(type(self))
        variant.watcher = self.watcher
        with blamed_on("compiling a backward graph"), collector_paused():
            pruned = without_gradients(self._lowered, self.role.gradients, absent) if absent else self._lowered
            variant._start(pipeline.optimized(pruned, Stages("backward_graph")), self.role, self.settings, None)
            if self._digest:
                cache.store("graphs", (self._digest, absent), variant.dumps())
        return variant

    def running(self, program: Program) -> CompiledGraph:
        """The same kernels, launched one by one from a program that has further calls among them."""
        copy = object.__new__(type(self))
        copy.schedules = self.schedules
        copy._start(program, self.role, replace(self.settings, cuda_graphs=False), None)
        return copy

    def __call__(self, inputs: list[Any]) -> Any:
        if hosting.is_in_dual_level():
            refuse_dual_tensors(inputs)
        try:
            if self._lowered and (absent := tuple(i for i in self.role.gradients if inputs[i] is None)):
                if absent not in self.variants:
                    self.variants[absent] = self._without_gradients(absent)
                return self.variants[absent](inputs)
            if self.watcher and (stand_in := self.watcher(self)) is not self:
                return stand_in(inputs)
            run = self._run_profiled if hosting.is_profiling() else self.run
            if self.role.kind != "backward":
                return run(inputs)
            with hosting.without_autocast():  # nothing guards how a backward graph is called
                self._guard_layouts(inputs)
                for place in self._overwritten_inputs:
                    make_writable(inputs, place)
                return run(inputs)
        except InternalError as error:  # some kernels are compiled on first need
            error.add_script(self._graph, self.settings)
            raise
