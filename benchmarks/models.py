"""Time whole Hugging Face models (random weights), or the pieces in blocks.py, under each backend, side by side.

    python -m benchmarks.models [MODEL ...] [--backends eager aot_eager inductor inductor:reduce-overhead tiles]

Each job is a fresh process with empty caches. Jobs make their first calls in parallel, then take turns on the device.
That lengthens first calls, so report those from a run with `--jobs 1`. Step time is wall time, host overhead included.
A backend's own compile time is its first call less aot_eager's, which only traces. The backend "fp32" is eager in
full precision, and the reference for distances. A model that drops values at random gets none without `--no-dropout`.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict, deque
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

DEFAULT_MODELS = ["gpt2_train", "llama_train", "resnet50_train", "vit_infer", "bert_latency", "llama_latency"]
_TURNS = 9  # short and interleaved, since a shared host's speed can halve for seconds at a time
_UNCOMPILED = ("fp32", "eager")
_UNFUSED = (*_UNCOMPILED, "aot_eager")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_TILES_CACHE_DIR", "CUDA_CACHE_PATH")
_COLUMNS = {
    "step_ms": ("Step, ms", ".2f"),
    "tflops": ("TFLOP/s", ".0f"),
    "floor_share": ("Of the floor", ".0%"),
    "first_call_s": ("First call, s", ".1f"),
    "own_compile_s": ("Own compile, s", ".1f"),
    "warm_call_s": ("Warm first call, s", ".1f"),
    "warm_share": ("Warm / aot_eager", ".2f"),
    "peak_gib": ("Peak, GiB", ".2f"),
    "reserved_gib": ("Reserved, GiB", ".2f"),
    "growth_mib": ("Growth, MiB", ".0f"),
    "distance": ("Output distance", ".1e"),
    "gradient_distance": ("Gradient distance", ".1e"),
}
Results = dict[tuple[str, str], dict[str, Any]]


class Task(NamedTuple):
    model: str
    backend: str
    kind: str  # "cold", "warm", or "profiled" for a cold first call under cProfile
    cache: Path
    alone: bool = False  # it ran out of memory among the others


def work(task: Task, options: argparse.Namespace, parent: Connection) -> None:
    """Reports after its first call. A job that is timed then takes its turns, and reports again."""
    os.environ.update({variable: str(task.cache / variable) for variable in _CACHE_VARIABLES})
    try:
        from benchmarks.model_job import Job

        job = Job(task.model, task.backend, options)
        with open(task.cache.parent / "lock", "w") as lock:
            if job.work.train and task.backend in _UNFUSED:  # these need the most memory
                fcntl.flock(lock, fcntl.LOCK_EX)
            report = job.profile_first_call() if task.kind == "profiled" else job.first_call()
            if is_timed(task, options):
                job.settle()
        parent.send({"warm_call_s": report["first_call_s"]} if task.kind == "warm" else report)
        if is_timed(task, options):
            for _ in range(_TURNS):
                parent.recv()
                job.take_turn()
                parent.send({})
            parent.recv()
            parent.send(job.steady_state())
    except Exception:
        parent.send({"failure": traceback.format_exc()[-3000:]})


def is_timed(task: Task, options: argparse.Namespace) -> bool:
    return task.kind == "cold" and task.backend not in ("fp32", "aot_eager") and not options.first_call_only


class Runner:
    def __init__(self, tasks: list[Task], options: argparse.Namespace, results: Results) -> None:
        self.queue, self.options, self.results = deque(tasks), options, results
        self.starting: dict[Any, Task] = {}
        self.waiting: list[tuple[Connection, Task]] = []
        self.crowded_out: list[Task] = []

    def run(self) -> None:
        while self.queue or self.starting or self.waiting or self.crowded_out:
            if not self.starting:
                self._take_turns()
                if self.crowded_out and not self.queue:
                    self._start(self.crowded_out.pop())
            while self.queue and len(self.starting) < self.options.jobs:
                self._start(self.queue.popleft())
            for pipe in wait(self.starting) if self.starting else ():
                task = self.starting.pop(pipe)
                if self._hear(pipe, task):
                    if is_timed(task, self.options):
                        self.waiting.append((pipe, task))
                    if task.kind == "cold" and task.backend in self.options.warm:
                        self.queue.appendleft(task._replace(kind="warm"))

    def _start(self, task: Task) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(task, self.options, theirs)).start()
        theirs.close()
        self.starting[ours] = task

    def _take_turns(self) -> None:
        """One model's backends follow each other, so that they meet the same load. A job that fails drops out."""
        self.waiting.sort(key=lambda each: each[1].model)
        for _ in range(_TURNS + 1):
            self.waiting = [(pipe, task) for pipe, task in self.waiting if self._give_turn(pipe, task)]
        self.waiting.clear()

    def _give_turn(self, pipe: Connection, task: Task) -> bool:
        pipe.send("go")
        return self._hear(pipe, task)

    def _hear(self, pipe: Any, task: Task) -> bool:
        try:
            report = pipe.recv()
        except EOFError:
            report = {"failure": "the process died"}
        if not report:
            return True
        failure, notes = report.get("failure", ""), report.pop("notes", "")
        if "out of memory" in failure and not task.alone:
            cache = task.cache if task.kind == "warm" else Path(tempfile.mkdtemp(dir=task.cache.parent))
            self.crowded_out.append(task._replace(cache=cache, alone=True))
            return False
        figures = ", ".join(f"{key} {report[key]:{style}}" for key, (_, style) in _COLUMNS.items() if key in report)
        print(f"== {task.model} {task.backend}: {figures}", *filter(None, [notes, failure]), sep="\n", flush=True)
        self.results[task.model, task.backend].update(report)
        return not failure


def add_derived(results: Results) -> None:
    """First calls against aot_eager's, and relative L2 distances from the fp32 run, or else from eager."""
    samples = {key: row.pop("samples", {}) for key, row in results.items()}
    for (model, backend), row in results.items():
        tracing = results.get((model, "aot_eager"), {}).get("first_call_s")
        if tracing and "first_call_s" in row and backend not in _UNFUSED:
            row["own_compile_s"] = row["first_call_s"] - tracing
        if tracing and "warm_call_s" in row:
            row["warm_share"] = row["warm_call_s"] / tracing
        ours, reference = samples[model, backend], samples.get((model, "fp32")) or samples.get((model, "eager"), {})
        for key in ours.keys() & reference.keys() if ours is not reference else ():
            row[key] = float(np.linalg.norm(ours[key] - reference[key]) / np.linalg.norm(reference[key]))


def table(results: Results) -> str:
    keys = [key for key in _COLUMNS if any(key in row for row in results.values())]
    lines = [["Model", "Backend", *(_COLUMNS[key][0] for key in keys)], ["---"] * (2 + len(keys))]
    for (model, backend), row in results.items():
        cells = [format(row[key], _COLUMNS[key][1]) if key in row else "" for key in keys]
        lines.append([model, f"{backend} (failed)" if "failure" in row else backend, *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def comparisons(results: Results) -> list[str]:
    """Each mode of tiles against Inductor in the same mode. For step time, eager stands in where it is faster."""
    lines = []
    for backend in dict.fromkeys(backend for _, backend in results if backend.startswith("tiles")):
        peer = backend.replace("tiles", "inductor", 1)
        for key in ("step_ms", "own_compile_s", "peak_gib"):
            ratios = []
            for model in dict.fromkeys(model for model, _ in results):
                ours, theirs, eager = (results.get((model, name), {}).get(key) for name in (backend, peer, "eager"))
                if ours and theirs and min(ours, theirs) > 0:
                    ratios.append(ours / (min(theirs, eager) if eager and key == "step_ms" else theirs))
            if ratios:
                mean = f"{statistics.geometric_mean(ratios):.2f} in the geometric mean of {len(ratios)}"
                lines.append(f"{_COLUMNS[key][0]}: {backend} / {peer} is {mean}, and at worst {max(ratios):.2f}")
    return lines


def against_eager(results: Results) -> list[str]:
    """The worst ratios to eager. Distances are errors only where the backend "fp32" ran too."""
    lines = []
    for backend in dict.fromkeys(backend for _, backend in results if backend.startswith("tiles")):
        for key in ("distance", "gradient_distance", "peak_gib"):
            ratios = {
                model: row[key] / eager
                for (model, name), row in results.items()
                if name == backend and key in row and (eager := results.get((model, "eager"), {}).get(key))
            }
            if ratios:
                worst = max(ratios, key=ratios.__getitem__)
                where = f"on {worst}, the worst of {len(ratios)}"
                lines.append(f"{_COLUMNS[key][0]}: {backend} / eager is {ratios[worst]:.2f} {where}")
    return lines


def floor_shares(results: Results) -> list[str]:
    shares = defaultdict[str, list[float]](list)
    for (_, backend), row in results.items():
        if "floor_share" in row:
            shares[backend].append(row["floor_share"])
    return [
        f"Of the floor: {backend} is at {statistics.geometric_mean(each):.0%} in the geometric mean of {len(each)}"
        for backend, each in shares.items()
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        default=DEFAULT_MODELS,
        help=f"{', '.join(DEFAULT_MODELS)}, a block, or any Hugging Face name",
    )
    add("--backends", nargs="+", default=["eager", "aot_eager", "inductor", "tiles"], help="NAME or NAME:MODE")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="first calls at a time")
    add("--warm", nargs="*", default=["tiles"], metavar="BACKEND", help="also time their first call with full caches")
    add("--no-dropout", action="store_true", help="so that training can be compared with the reference")
    add("--first-call-only", action="store_true", help="time no steps")
    add("--profile", type=int, nargs="?", const=25, metavar="N", help="list each job's N longest kernels")
    add("--profile-compile", action="store_true", help="run one more first call of tiles, under cProfile")
    add("--soak", type=int, default=0, metavar="STEPS", help="report how much memory grows over this many steps")
    add("--json", type=Path, help="also write the figures here")
    add("--batch", type=int, default=8, help="for a model given by name")
    add("--length", type=int, default=512, help="for a model given by name")
    add("--train", action="store_true", help="for a model given by name")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    pairs = [(model, backend) for model in options.models for backend in options.backends]
    results: Results = defaultdict(dict, {pair: {} for pair in pairs})
    with tempfile.TemporaryDirectory() as folder:
        # aot_eager stays beside tiles, since their first calls are compared and so need the same load on the machine.
        longest_first = sorted(pairs, key=lambda pair: (not pair[1].startswith("inductor"), pair[1] in _UNCOMPILED))
        kinds = [(*pair, "cold") for pair in longest_first]
        kinds += [(model, "tiles", "profiled") for model in options.models if options.profile_compile]
        Runner([Task(*each, Path(tempfile.mkdtemp(dir=folder))) for each in kinds], options, results).run()
        for process in multiprocessing.active_children():
            process.join()
    add_derived(results)
    print("", table(results), "", *comparisons(results), *against_eager(results), *floor_shares(results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({" ".join(key): row for key, row in results.items()}, indent=1))
    sys.exit(any("failure" in row for row in results.values()))


if __name__ == "__main__":
    main()
