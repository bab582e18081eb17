"""Time whole Hugging Face models (random weights) under each backend, side by side.

    python -m benchmarks.models [MODEL ...] [--backends eager aot_eager inductor inductor:reduce-overhead tiles]

Each job is a fresh process with empty caches. Jobs make their first calls in parallel, then take turns on the device.
That lengthens first calls, so report those from a run with `--jobs 1`. Step time is wall time, host overhead included.
A backend's own compile time is its first call less aot_eager's, which only traces.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_MODELS = ["gpt2_train", "llama_train", "resnet50_train", "vit_infer", "bert_latency", "llama_latency"]
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_TILES_CACHE_DIR", "CUDA_CACHE_PATH")
_COLUMNS = {
    "step_ms": ("Step, ms", ".2f"),
    "first_call_s": ("First call, s", ".1f"),
    "own_compile_s": ("Own compile, s", ".1f"),
    "warm_call_s": ("Warm first call, s", ".1f"),
    "peak_gib": ("Peak, GiB", ".2f"),
    "reserved_gib": ("Reserved, GiB", ".2f"),
    "growth_mib": ("Growth, MiB", ".0f"),
    "distance": ("Output distance", ".0e"),
    "gradient_distance": ("Gradient distance", ".0e"),
}
Results = dict[tuple[str, str], dict[str, Any]]


class Task(NamedTuple):
    model: str
    backend: str
    kind: str  # "cold", "warm", or "profiled" for a cold first call under cProfile
    cache: str


def work(task: Task, options: argparse.Namespace, parent: Connection) -> None:
    """Reports twice: when its first call is over, and when it has had the device to itself."""
    os.environ.update({variable: os.path.join(task.cache, variable) for variable in _CACHE_VARIABLES})
    try:
        from benchmarks.model_job import Job

        job = Job(task.model, task.backend, options)
        if task.kind == "warm":
            parent.send({"warm_call_s": job.first_call()["first_call_s"]})
        elif task.kind == "profiled":
            parent.send(job.profile_first_call())
        else:
            parent.send({} if task.backend == "eager" else job.first_call())
            parent.recv()
            parent.send((job.first_call() if task.backend == "eager" else {}) | job.steady_state())
    except Exception:
        parent.send({"failure": traceback.format_exc()[-3000:]})


def _receive(pipe: Connection) -> dict[str, Any]:
    try:
        return pipe.recv()
    except EOFError:
        return {"failure": "the process died"}


def run_together(tasks: list[Task], options: argparse.Namespace, results: Results) -> None:
    context = multiprocessing.get_context("spawn")
    workers = []
    for task in tasks:
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(task, options, theirs))
        process.start()
        theirs.close()
        workers.append((task, ours, process))
    reports, crowded_out = [_receive(pipe) for _, pipe, _ in workers], []
    for (task, pipe, process), report in zip(workers, reports, strict=True):
        if task.kind == "cold" and "failure" not in report:
            pipe.send("go")
            report |= _receive(pipe)
        process.join()
        if len(tasks) > 1 and "out of memory" in report.get("failure", ""):
            crowded_out.append(task)
            continue
        notes, failure = report.pop("notes", ""), report.get("failure", "")
        figures = ", ".join(f"{key} {report[key]:{style}}" for key, (_, style) in _COLUMNS.items() if key in report)
        print(f"== {task.model} {task.backend} {task.kind}: {figures}", *filter(None, [notes, failure]), sep="\n")
        sys.stdout.flush()
        results[task.model, task.backend].update(report)
    for task in crowded_out:
        if task.kind != "warm":
            shutil.rmtree(task.cache, ignore_errors=True)
        run_together([task], options, results)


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


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=DEFAULT_MODELS, help=f"{', '.join(DEFAULT_MODELS)}, or any Hugging Face name")
    add("--backends", nargs="+", default=["eager", "aot_eager", "inductor", "tiles"], help="NAME or NAME:MODE")
    add("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) * 3 // 4), help="processes at a time")
    add("--warm", nargs="*", metavar="BACKEND", help="also time a first call with full caches (default: of tiles)")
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
    results: Results = defaultdict(dict, {(m, b): {} for m in options.models for b in options.backends})
    with tempfile.TemporaryDirectory() as folder:

        def tasks_for(backends: list[str], kind: str) -> list[Task]:
            pairs = [(model, backend) for backend in backends for model in options.models]
            return [Task(*pair, kind, tempfile.mkdtemp(dir=folder)) for pair in pairs]

        cold = tasks_for(options.backends, "cold")
        warmed = [] if options.warm is None else options.warm or ["tiles"]
        later = [task._replace(kind="warm") for task in cold if task.backend in warmed]
        later += tasks_for(["tiles"] * options.profile_compile, "profiled")
        for tasks in (cold, later):
            for start in range(0, len(tasks), options.jobs):
                run_together(tasks[start : start + options.jobs], options, results)
    for (model, backend), row in results.items():
        tracing = results.get((model, "aot_eager"), {}).get("first_call_s")
        if tracing and "first_call_s" in row and backend not in ("eager", "aot_eager"):
            row["own_compile_s"] = row["first_call_s"] - tracing
    print("", table(results), "", *comparisons(results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({" ".join(key): row for key, row in results.items()}, indent=1))
    sys.exit(any("failure" in row for row in results.values()))


if __name__ == "__main__":
    main()
