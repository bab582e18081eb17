"""`tt.profile`: where a step's time goes."""

from __future__ import annotations

import contextlib
import html
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from torch_tiles.fx_lowering.inspection import timeline
from torch_tiles.fx_lowering.inspection.floor import floor_microseconds
from torch_tiles.fx_lowering.inspection.report import Report, shortened, table
from torch_tiles.fx_lowering.inspection.rows import Row
from torch_tiles.fx_lowering.inspection.session import Session, watched, watcher
from torch_tiles.fx_lowering.loops.program import Program, Step
from torch_tiles.torch_internals import hosting

_WARM_STEPS = 6  # a backward graph replays as a CUDA graph from its fifth call
_ROUNDS = 5
_ROUND_SECONDS = 0.05  # of steps back to back, so that the wait for the last one is a small part


@dataclass(frozen=True)
class Timing:
    """All that one kernel, call or op outside the graphs takes in one step."""

    name: str
    kind: str  # as a row's, or "eager" outside the graphs
    ms: float
    share: float  # of the step
    floor_share: float | None = None  # the least time that its bytes and products allow, over its time
    row: Row | None = None


@dataclass(frozen=True)
class Profile:
    title: str
    device: str
    step_ms: float
    timings: list[Timing]  # the longest first
    report: Report

    @property
    def busy_ms(self) -> float:
        return sum(timing.ms for timing in self.timings)

    @property
    def idle_ms(self) -> float:
        """The rest of the step, in which the device waits for Python."""
        return max(self.step_ms - self.busy_ms, 0)

    def __str__(self) -> str:
        rows = [
            [
                each.name,
                str(len(each.row.steps)) if each.row else "",
                f"{each.ms:.3f}",
                f"{each.share:.1%}",
                "" if each.floor_share is None else f"{each.floor_share:.0%}",
                shortened(each.row.source_line) if each.row else "outside the compiled graphs",
            ]
            for each in self.timings
        ]
        rows.append(["idle", "", f"{self.idle_ms:.3f}", f"{self.idle_ms / self.step_ms:.1%}", "", ""])
        header = ["Name", "Count", "ms", "Of the step", "Of the floor", "Source line"]
        return f"{self.title} on {self.device}: {self.step_ms:.3f} ms a step\n\n{table(header, rows)}"

    def html(self) -> str:
        from torch_tiles.fx_lowering.inspection.page import render

        return render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's styles from the notebook's."""
        return f'<iframe srcdoc="{html.escape(self.html())}" style="width: 100%; height: 720px; border: 0"></iframe>'


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time steps of `function`, backward pass included, and rank what they run."""
    session = Session(function, args, kwargs)
    step = partial(session.step, seed=lambda result: result)  # a gradient that costs no kernel
    for _ in range(_WARM_STEPS):
        session.graphs.clear()  # a model that changes its own state may be compiled again
        step()
    report = Report.of(session.graphs, session.graph_breaks)
    gpu = next((row.device for row in report.rows if row.device.type == "cuda"), None)

    def steps(count: int) -> None:
        for _ in range(count):
            step()
        if gpu:
            torch.cuda.synchronize(gpu)

    def seconds_a_step(count: int) -> float:
        start = time.perf_counter()
        steps(count)
        return (time.perf_counter() - start) / count

    steps(0)
    count = max(round(_ROUND_SECONDS / seconds_a_step(1)), 1)
    marked, step_seconds, rounds = _Marks(report), [], []
    for _ in range(_ROUNDS):  # in turns, so that both meet the same load on the machine
        session.stand_in = None
        step_seconds.append(seconds_a_step(count))
        session.stand_in = marked.graph_for
        rounds.append(timeline.busy_microseconds(partial(steps, 1), gpu is not None))
    step_ms = 1e3 * statistics.median(step_seconds)
    device = torch.cuda.get_device_name(gpu) if gpu else f"a CPU with {torch.get_num_threads()} threads"
    title = getattr(function, "__name__", type(function).__name__)
    return Profile(title, device, step_ms, _timings(report, rounds, marked.runs, step_ms), report)


class _Marks:
    """Runs graphs with each step in a range for the profiler, named after the step's row."""

    def __init__(self, report: Report) -> None:
        self._places = {step: place for place, row in enumerate(report.rows) for step in row.steps}
        self._range = contextlib.ExitStack()
        self.graph_for = cache(partial(watched, around=self._marks))
        self.runs: Counter[int] = Counter()  # of each row's steps, since a graph may run many times in one step

    def _marks(self, program: Program) -> list[list[Step]]:
        marks: list[list[Step]] = [[]]
        for step in program.steps:
            if step in self._places:
                marks[-1].append(watcher(self._open, self._places[step]))
            marks.append([watcher(self._range.close)] if step in self._places else [])
        return marks

    def _open(self, place: int) -> None:
        self.runs[place] += 1
        self._range.enter_context(hosting.profiler_event(f"{timeline.MARK}{place}"))


def _timings(report: Report, rounds: list[dict[str, float]], runs: Counter[int], step_ms: float) -> list[Timing]:
    timings = []
    for key in {key for busy in rounds for key in busy}:
        if not (ms := statistics.median(busy.get(key, 0) for busy in rounds) / 1e3):
            continue
        if not key.startswith(timeline.MARK):
            timings.append(Timing(key, "eager", ms, ms / step_ms))
            continue
        row = report.rows[place := int(key.removeprefix(timeline.MARK))]
        floor_ms = floor_microseconds(row.device, row.nbytes, row.flops, row.dtype) / 1e3 * runs[place] / len(rounds)
        timings.append(Timing(row.name, row.kind, ms, ms / step_ms, floor_ms / ms, row))
    return sorted(timings, key=lambda timing: timing.ms, reverse=True)
