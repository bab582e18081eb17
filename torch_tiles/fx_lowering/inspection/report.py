"""`tt.explain`: what the backend makes of a function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.inspection.rows import Kernel, Row, size_text
from torch_tiles.fx_lowering.inspection.session import GraphBreak, Session
from torch_tiles.fx_lowering.loops.program import Call, Step
from torch_tiles.fx_lowering.loops.sizes import SizeValues

_LONGEST_LINE = 60  # of the user's source in a table; kernels quote their lines whole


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
    products: list[str] = field(default_factory=list)  # for each matrix product, who computes it and why
    host_sources: list[str] = field(default_factory=list)  # the Python that launches each graph
    uncaptured: list[str] = field(default_factory=list)  # why mode="reduce-overhead" runs a graph without CUDA graphs
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    graphs: list[CompiledGraph] = field(default_factory=list, repr=False)
    names: dict[Step, str] = field(default_factory=dict, repr=False)
    _kernel_of: dict[Step, Kernel] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(graphs: Iterable[CompiledGraph], graph_breaks: Iterable[GraphBreak] = ()) -> Report:
        report, namesakes = Report(graph_breaks=list(graph_breaks)), Counter[str]()
        for graph in graphs:
            report._add(graph, namesakes)
        return report

    def _add(self, graph: CompiledGraph, namesakes: Counter[str]) -> None:
        program = graph.program
        self.graphs.append(graph)
        hints = {symbol: hint for each in program.with_bodies() for symbol, hint in each.hints.items()}
        for nest, schedule in graph.schedules.items():
            namesakes[nest.name] += 1
            # Two underscores, which no op's name has, keep this apart from the name of any other fusion.
            self.names[nest] = nest.name + (f"__{namesakes[nest.name]}" if namesakes[nest.name] > 1 else "")
            self._kernel_of[nest] = Kernel(self.names[nest], schedule, SizeValues(hints), program.target(nest.device))
            self.kernels.append(self._kernel_of[nest])
        for call in (step for step in program.all_steps() if isinstance(step, Call)):
            self.names[call] = call.op_name
            if call.reason is not None:
                self.fallbacks.append(Fallback(call.op_name, call.reason, call.origin.source_line))
            elif call.is_library:
                self.library_calls.append(call.op_name)
        self.products += program.products.values()
        self.refusals += program.refusals
        self.host_sources.append(graph.source)
        if any(buffer.device.type == "cuda" for step in program.steps for buffer in step.writes()):
            self.uncaptured += [f"{graph.role.kind} graph: {why}" for why in [graph.why_not_captured] if why]
            self.uncaptured += [
                f"{graph.role.kind} graph, captured around a call: {why}" for why in graph.captured_around
            ]

    @cached_property
    def rows(self) -> list[Row]:
        """One for each kernel or call on tensors, or for all that have the same code, lines and shapes."""
        rows: dict[Hashable, Row] = {}
        for graph in self.graphs:
            for program, step in ((each, step) for each in graph.program.with_bodies() for step in each.steps):
                if not step.writes() or (isinstance(step, Call) and step.bodies):
                    continue
                row = Row.of(step, self.names[step], self._kernel_of.get(step), program)
                code = step.op_name if isinstance(step, Call) else id(graph.schedules[step])
                rows.setdefault((code, row.source_lines, row.shapes), row).steps.append(step)
        return list(rows.values())

    @property
    def summary(self) -> str:
        lists: list[Any] = [self.graphs, self.kernels, self.library_calls, self.fallbacks, self.graph_breaks]
        return "graphs: {}, kernels: {}, library calls: {}, fallbacks: {}, graph breaks: {}".format(*map(len, lists))

    def __str__(self) -> str:
        rows = sorted(self.rows, key=lambda row: ("kernel", "library", "fallback").index(row.kind))
        cells = [
            [
                row.name,
                str(len(row.steps)),
                shortened(row.source_line),
                row.shapes,
                size_text(row.nbytes),
                row.plan or row.kind,
            ]
            for row in rows
        ]
        sections = [self.summary, table(["Name", "Count", "Source line", "Shapes", "Bytes", "Plan"], cells)]
        lists: dict[str, list[Any]] = {
            "Run by PyTorch": self.fallbacks,
            "Graph breaks": self.graph_breaks,
            "Matrix products": self.products,
            "Not fused": self.refusals,
            "No CUDA graph": self.uncaptured,
        }
        for title, items in lists.items():
            if items:
                sections.append("\n  ".join([f"{title}:", *dict.fromkeys(map(str, items))]))
        return "\n\n".join([*sections, *(row.kernel.functions for row in rows if row.kernel)])


def shortened(source_line: str) -> str:
    return source_line if len(source_line) <= _LONGEST_LINE else source_line[: _LONGEST_LINE - 1] + "…"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile and call `function`, and report on its graphs, those of the backward pass included.

    It keeps the settings of a function that is already compiled. The keywords `mode`, `options` and `dynamic` are
    those of `torch.compile`, unless the function takes them itself.
    """
    session = Session(function, args, kwargs)
    session.call()
    return Report.of(session.graphs | session.backward_graphs, session.graph_breaks)
