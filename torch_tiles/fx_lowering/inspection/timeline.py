"""Reads from PyTorch's profiler how long the device worked for each marked range, and for each op outside them."""

from __future__ import annotations

import bisect
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

MARK = "torch_tiles step "
Event = dict[str, Any]


def busy_microseconds(run: Callable[[], None], on_gpu: bool) -> dict[str, float]:
    """Keyed by the name of a range that starts with `MARK`, or else of the outermost op or the GPU's kernel."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        run()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        return busy_in(json.loads(path.read_bytes())["traceEvents"], on_gpu)


def busy_in(events: list[Event], on_gpu: bool) -> dict[str, float]:
    """From events in Chrome's trace format."""
    events = sorted((each for each in events if each.get("ph") == "X"), key=lambda each: (each["ts"], -each["dur"]))
    ranges = _outermost([each for each in events if _is_work(each)])
    if on_gpu:
        return _gpu_time(events, ranges)
    busy: dict[str, float] = defaultdict(float)
    for each in ranges:
        busy[each["name"]] += each["dur"]
    return busy


def _is_work(event: Event) -> bool:
    on_host = event.get("cat") in ("cpu_op", "user_annotation")
    return on_host and event["name"].startswith((MARK, "aten::"))


def _outermost(events: list[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in events:
        if not kept or event["ts"] >= _end(kept[-1]):
            kept.append(event)
    return kept


def _end(event: Event) -> float:
    return event["ts"] + event["dur"]


def _gpu_time(events: list[Event], ranges: list[Event]) -> dict[str, float]:
    calls = (each for each in events if each.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched_at = {each["args"]["correlation"]: each["ts"] for each in calls}
    starts = [each["ts"] for each in ranges]
    busy: dict[str, float] = defaultdict(float)
    counted_until = 0.0  # kernels overlap under dependent launch, and no moment may count twice
    for work in (each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")):
        launch = launched_at.get(work["args"]["correlation"], 0)
        place = bisect.bisect(starts, launch) - 1
        owner = ranges[place] if place >= 0 and launch <= _end(ranges[place]) else work
        busy[owner["name"]] += max(_end(work) - max(work["ts"], counted_until), 0)
        counted_until = max(counted_until, _end(work))
    return busy
