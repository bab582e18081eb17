"""A profile as one HTML page: the times as a chart, the fused graphs drawn, and each kernel's code."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jinja2

from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.inspection.rows import Row, size_text
from torch_tiles.fx_lowering.loops.program import Buffer, Step

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.inspection.profile import Profile


@dataclass(frozen=True)
class _Drawing:
    """A graph's steps in the order in which they run, with an arc from each to those that read its results."""

    kind: str
    nodes: list[tuple[str, Row]]
    arcs: list[tuple[int, int]]


def render(profile: Profile) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["size"] = size_text
    report = profile.report
    rows = {step: row for row in report.rows for step in row.steps}
    kinds: dict[str, float] = defaultdict(float)
    for timing in profile.timings:
        kinds[timing.kind] += timing.ms
    timing_of = {timing.row: timing for timing in profile.timings if timing.row}
    ranked_rows = sorted(dict.fromkeys([*timing_of, *report.rows]), key=lambda row: row.kernel is None)
    return environment.get_template("page.html").render(
        profile=profile,
        kinds=[*sorted(kinds.items()), ("idle", profile.idle_ms)],
        timing_of=timing_of,
        longest_ms=max((timing.ms / len(row.steps) for row, timing in timing_of.items()), default=1),
        ranked_rows=ranked_rows,
        anchors={row: f"row{place}" for place, row in enumerate(report.rows)},
        drawings=[_drawing(graph, report.names, rows) for graph in report.graphs],
    )


def _drawing(graph: CompiledGraph, names: dict[Step, str], rows: dict[Step, Row]) -> _Drawing:
    steps = [step for step in graph.program.all_steps() if step in rows]
    writers: dict[Buffer, int] = {}
    arcs: dict[tuple[int, int], None] = {}
    for place, step in enumerate(steps):
        for buffer in step.reads():
            # A kernel that works in place reads its operand under its result's name.
            source = buffer if buffer in writers else graph.program.reused.get(buffer, buffer)
            if source in writers:
                arcs[writers[source], place] = None
        writers |= dict.fromkeys(step.writes(), place)
    return _Drawing(graph.role.kind, [(names[step], rows[step]) for step in steps], list(arcs))
