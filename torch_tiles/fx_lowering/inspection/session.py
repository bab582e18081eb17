"""Compiles and calls a function, keeping hold of the graphs that run."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.backend import through_autograd
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.loops.program import Call, Origin, Program, Step
from torch_tiles.fx_lowering.options import parse_settings
from torch_tiles.torch_internals import compilation, wrappers
from torch_tiles.torch_internals.ops import tree_leaves, tree_map

_COMPILE_KEYWORDS = ("mode", "options", "dynamic")


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo ended a graph, and left what it could not trace to Python."""

    reason: str
    source_line: str

    def __str__(self) -> str:
        return f"{self.reason} ({self.source_line})"


class Session:
    """One function with its arguments. `overrides` are options that hold whatever the user chose."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], **overrides: Any
    ) -> None:
        if not callable(function):
            raise TypeError(f"the first argument must be a function or a module, not {type(function).__name__}")
        function, keywords = wrappers.uncompiled(function) or (function, {"dynamic": False})
        self._args, self._kwargs = args, dict(kwargs)
        for name in _COMPILE_KEYWORDS:
            if name in kwargs and not _takes_keyword(function, name):
                keywords[name] = self._kwargs.pop(name)
        settings = parse_settings(keywords.get("mode"), keywords.get("options"))
        options = vars(settings) | overrides
        self._compiled = torch.compile(function, backend=_backend, options=options, dynamic=keywords["dynamic"])
        self.graphs: dict[CompiledGraph, None] = {}  # in the order in which they first ran
        self.graph_breaks: dict[GraphBreak, None] = {}
        self.stand_in: Callable[[CompiledGraph], CompiledGraph] | None = None  # gives what to run for a graph
        self.backward_graphs: dict[CompiledGraph, None] = {}  # of the graphs that ran, whether or not these did
        self.ran_backward = False

    def call(self) -> Any:
        token = _session.set(self)
        try:
            with compilation.unlimited_recompiles():
                return self._compiled(*self._args, **self._kwargs)
        finally:
            _session.reset(token)

    def step(self, seed: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """A call, and the backward pass of its results if the function did not run one. No `.grad` changes for that."""
        self.ran_backward = False
        results = tree_leaves(self.call())
        roots = [each for each in results if isinstance(each, torch.Tensor) and each.grad_fn is not None]
        if roots and not self.ran_backward:
            torch.autograd.grad(roots, _leaves_of(roots), [seed(root.detach()) for root in roots], allow_unused=True)


def _takes_keyword(function: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).bind_partial(
            **{name: None}
        )
    except TypeError:
        return False
    except ValueError:  # a built-in, whose keywords are unknown
        return True
    return True


def _leaves_of(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    pending: list[Any] = [root.grad_fn for root in roots]
    seen = dict.fromkeys(pending)
    while pending:
        earlier = [node for node, _ in pending.pop().next_functions if node is not None and node not in seen]
        seen |= dict.fromkeys(earlier)
        pending += earlier
    return [node.variable for node in seen if hasattr(node, "variable")]


_session: ContextVar[Session] = ContextVar("session")


@dataclass
class _Frame:
    """What was compiled for one of Dynamo's graphs. Dynamo keeps it, so it serves one session after another."""

    graphs: list[CompiledGraph] = field(default_factory=list)
    # Kept here since a backward pass may run on another thread, which has its own context.
    session: Callable[[], Session | None] = lambda: None

    def graph_to_run(self, graph: CompiledGraph) -> CompiledGraph:
        if (session := self.session()) is None:  # a backward pass that the user runs later
            return graph
        session.graphs[graph] = None
        session.ran_backward |= graph.role.kind == "backward"
        return session.stand_in(graph) if session.stand_in else graph


def _backend(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """One function for all sessions, since each new backend would use up one of the user's recompilations."""
    settings, frame = parse_settings(None, options), _Frame()
    graph_break = wrappers.graph_break_after(graph)

    def compiler(aten_graph: fx.GraphModule) -> CompiledGraph:
        frame.graphs.append(compiled := CompiledGraph(aten_graph, settings))
        compiled.watcher = frame.graph_to_run
        return compiled

    with compilation.backward_compiled_eagerly():
        function = through_autograd(graph, example_inputs, compiler, settings)

    def run(*args: Any) -> Any:
        session = _session.get()
        frame.session = weakref.ref(session)
        session.backward_graphs |= {each: None for each in frame.graphs if each.role.kind == "backward"}
        if graph_break:
            session.graph_breaks[GraphBreak(*graph_break)] = None
        return function(*args)

    return run


def watcher(function: Callable[..., None], *arguments: Any) -> Call:
    """A step that calls `function`, with a tensor for each view and a number for each symbol."""
    return Call(function, arguments, {}, None, Origin("watch", "watch", ""), ordered=True)


def watched(graph: CompiledGraph, around: Callable[[Program], Sequence[Sequence[Step]]]) -> CompiledGraph:
    """The graph with more steps. For each of its programs, `around` lists those before each step and at the end."""

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Call) and value.bodies:
            return replace(value, args=tree_map(rebuilt, value.args), kwargs=tree_map(rebuilt, value.kwargs))
        if not isinstance(value, Program):
            return value
        *before, last = around(value)
        steps = [each for added, step in zip(before, value.steps, strict=True) for each in (*added, rebuilt(step))]
        return replace(value, steps=[*steps, *last])

    return graph.running(rebuilt(graph.program))
