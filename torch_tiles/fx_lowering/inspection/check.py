"""`tt.check`: each kernel's results beside those of the ops that it replaces, in eager and in float64."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.inspection.reference import copy_of, evaluate, is_dense, needed_for
from torch_tiles.fx_lowering.inspection.report import Report, table
from torch_tiles.fx_lowering.inspection.session import Session, watched, watcher
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Origin, Program, Step, View
from torch_tiles.fx_lowering.lowering.graph import origin_of

# Rounding in another order can double eager's error, and a GPU's fast exponential adds a few units in the last place.
_ORDER_FACTOR, _FAST_MATHS_ULP = 2, 16


@dataclass(frozen=True)
class KernelCheck:
    """A kernel's worst result. An error is a relative L2 distance; for integers, the share of elements that differ."""

    name: str
    op: str
    source_line: str
    error: float
    eager_error: float
    suspect: bool  # the error is more than rounding explains
    fed_by: tuple[str, ...] = ()  # kernels whose results no op has, and which are checked through this one


@dataclass(frozen=True)
class FirstNan:
    step: str
    op: str
    source_line: str
    index: tuple[int, ...]
    cause: str

    def __str__(self) -> str:
        return f"{self.step}, at {list(self.index)} of {self.op} ({self.source_line}): {self.cause}"


@dataclass
class Check:
    kernels: list[KernelCheck] = field(default_factory=list)  # suspects first, and then by error
    first_nan: FirstNan | None = None

    @property
    def suspects(self) -> list[KernelCheck]:
        return [kernel for kernel in self.kernels if kernel.suspect]

    def __str__(self) -> str:
        rows = [
            [
                " after ".join([each.name, *each.fed_by]),
                f"{each.error:.1e}" + (" SUSPECT" if each.suspect else ""),
                f"{each.eager_error:.1e}",
                each.op,
                each.source_line,
            ]
            for each in self.kernels
        ]
        summary = f"kernels: {len(self.kernels)}, suspect: {len(self.suspects)}, first NaN: {self.first_nan or 'none'}"
        return f"{summary}\n\n{table(['Kernel', 'Error', 'Eager', 'Op', 'Source line'], rows)}"


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Check:
    """Run one step of `function`, and rank its kernels by their error against float64."""
    session = Session(function, args, kwargs, eager_random=True)  # so that the references see the same numbers
    findings = _Findings()
    session.stand_in = lambda graph: watched(graph, lambda program: _ProgramCheck(program, findings).watchers())
    session.step(_random_like)
    return findings.named(Report.of(session.graphs).names)


def _random_like(result: Tensor) -> Tensor:
    """From a generator of its own. A gradient of ones would hide faults: under softmax it gives zeros."""
    generator = torch.Generator(result.device).manual_seed(0)
    return torch.randn(result.shape, generator=generator, device=result.device).to(result.dtype)


@dataclass(frozen=True)
class _Result:
    origin: Origin
    error: float
    eager_error: float
    suspect: bool

    @property
    def rank(self) -> tuple[bool, float]:
        return self.suspect, self.error


@dataclass
class _Findings:
    results: dict[Step, list[_Result]] = field(default_factory=lambda: defaultdict(list))
    fed_by: dict[Step, list[Step]] = field(default_factory=dict)
    nan: tuple[Step, Origin, tuple[int, ...], str] | None = None

    def named(self, names: dict[Step, str]) -> Check:
        worst = {step: max(results, key=lambda result: result.rank) for step, results in self.results.items()}
        report = Check()
        for step, each in sorted(worst.items(), key=lambda pair: pair[1].rank, reverse=True):
            fed_by = tuple(names[earlier] for earlier in self.fed_by[step])
            origin, errors = each.origin, (each.error, each.eager_error)
            report.kernels.append(
                KernelCheck(names[step], origin.op, origin.source_line, *errors, each.suspect, fed_by)
            )
        if self.nan:
            step, origin, index, cause = self.nan
            report.first_nan = FirstNan(names[step], origin.op, origin.source_line, index, cause)
        return report


class _ProgramCheck:
    """Copies each value as the compiled graph finishes it, so that every kernel is judged on the inputs that it had."""

    def __init__(self, program: Program, findings: _Findings) -> None:
        self.program, self.steps, self.findings = program, program.steps, findings
        self.finished = _finished_nodes(program)
        self.inputs = [node for node, _ in program.nodes.values() if node.op == "placeholder"]
        self.values: dict[fx.Node, Any] = {}
        self.needed: list[list[fx.Node]] = []
        known = set(self.inputs)
        for nodes in self.finished:
            self.needed.append(needed_for(list(nodes), known))
            known.update(nodes)
        self.last_use = {node: place for place, nodes in enumerate(self.needed) for node in nodes}
        findings.fed_by |= _unchecked_feeders(self.steps, self.finished)

    def watchers(self) -> list[list[Step]]:
        inputs = [View.of(each) if isinstance(each, Buffer) else each for each in self.program.inputs]
        after = [watcher(self._after, place, *nodes.values()) for place, nodes in enumerate(self.finished)]
        return [[each] for each in (watcher(self._start, *inputs), *after)]

    def _start(self, *inputs: Any) -> None:
        changed = {*self.program.reused.values(), *(buffer for step in self.steps for buffer in step.writes())}
        given = zip(self.inputs, self.program.inputs, inputs, strict=True)
        self.values = {node: copy_of(value) if buffer in changed else value for node, buffer, value in given}

    def _after(self, place: int, *tensors: Tensor) -> None:
        step, ours = self.steps[place], dict(zip(self.finished[place], tensors, strict=True))
        needed, eager = self.needed[place], {}
        if ours and not isinstance(step, Call):
            eager, exact = (evaluate(needed, self.values, in_float64) for in_float64 in (False, True))
            self.findings.results[step] += [_compare(node, ours[node], eager[node], exact[node]) for node in ours]
        if self.findings.nan is None and (spoilt := [node for node in ours if _has_nan(ours[node])]):
            node, cause = self._cause_of_nan(spoilt[0], needed, eager or ours)
            index = tuple((eager | ours)[node].isnan().nonzero()[0].tolist())
            self.findings.nan = step, _origin(node), index, cause
        self.values |= {node: copy_of(tensor) for node, tensor in ours.items() if node in self.last_use}
        self.values = {node: value for node, value in self.values.items() if self.last_use.get(node, 0) > place}

    def _cause_of_nan(self, result: fx.Node, needed: list[fx.Node], eager: dict[fx.Node, Any]) -> tuple[fx.Node, str]:
        if not _has_nan(eager[result]):
            return result, "eager gives none"
        if any(_has_nan(self.values.get(node)) for node in needed):
            return result, "it came in with an input"
        return next(node for node in needed if _has_nan(eager.get(node))), "eager gives it too"


def _finished_nodes(program: Program) -> list[dict[fx.Node, View]]:
    """For each step, the nodes whose values lie whole in memory once it has run.

    Updates in place give one buffer the values of several nodes in turn, and a value may take several steps.
    """
    nodes: dict[tuple[Buffer, str], tuple[fx.Node, View]] = {}
    for node, view in program.nodes.values():
        if view and view.buffer.plain and not node.meta.get("only_for_kernels"):
            nodes.setdefault((view.buffer, _origin(node).node), (node, view))
    finished: list[dict[fx.Node, View]] = []
    later: set[fx.Node] = set()
    for step in reversed(program.steps):
        finished.append({})
        for buffer in dict.fromkeys(step.writes()):
            held = dict(nodes[key] for origin in step.origins if (key := (buffer, origin.node)) in nodes)
            if held and (last := max(held)) not in later:
                finished[-1][last] = held[last]
            later.update(held)
    return finished[::-1]


def _unchecked_feeders(steps: Sequence[Step], finished: Sequence[dict[fx.Node, View]]) -> dict[Step, list[Step]]:
    feeders: dict[Step, list[Step]] = {}
    writers: dict[Buffer, list[Step]] = {}
    for step, nodes in zip(steps, finished, strict=True):
        touched = (*step.reads(), *step.writes())
        feeders[step] = list(dict.fromkeys(earlier for buffer in touched for earlier in writers.get(buffer, ())))
        unchecked = [] if nodes or isinstance(step, Call) else [step, *feeders[step]]
        writers |= dict.fromkeys(step.writes(), unchecked)
    return feeders


def _origin(node: fx.Node) -> Origin:
    """One of an op's several results has the op's origin."""
    return origin_of(node.all_input_nodes[0] if node.target is operator.getitem else node)


def _has_nan(value: Any) -> bool:
    return is_dense(value) and value.is_floating_point() and bool(value.isnan().any())


def _compare(node: fx.Node, ours: Tensor, eager: Tensor, exact: Tensor) -> _Result:
    error, eager_error = _error(ours, exact), _error(eager, exact)
    computed_in = torch.float64 if ours.dtype == torch.float64 else torch.float32
    slack = _FAST_MATHS_ULP * torch.finfo(computed_in).eps if ours.is_floating_point() else 0
    return _Result(_origin(node), error, eager_error, error > _ORDER_FACTOR * eager_error + slack)


def _error(value: Tensor, exact: Tensor) -> float:
    if not value.is_floating_point():
        return (value != exact).sum().item() / max(value.numel(), 1)
    value, finite = value.double(), exact.isfinite()
    if not (torch.where(finite, value.isfinite(), (value == exact) | (value.isnan() & exact.isnan()))).all():
        return math.inf
    distance, size = (value - exact)[finite].norm().item(), exact[finite].norm().item()
    return distance / size if size else distance
