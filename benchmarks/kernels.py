"""Time the workloads under each backend, side by side, against the memory floor.

Time is the median replay of a captured CUDA graph, so host overhead is left out (wall time on a CPU).
The floor is the bytes that must move, at the bandwidth of a large elementwise kernel in the same run
(`copy_` is no ceiling: inside a CUDA graph it becomes a memcpy node, 20% slower).
An error is an output's or a gradient's relative L2 distance from eager on float64 inputs. Each of ours must be at most
twice the larger of eager's and Inductor's, or 1e-6. First calls share one process and its caches.
"""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import report
from benchmarks.timing import DEVICE, count_launches, device_name, microseconds, side_by_side, use_side_stream
from benchmarks.workloads import WORKLOADS, Inputs
from torch_tiles.fx_lowering.backend import compile_graph

BACKENDS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda fn: fn,
    "inductor": lambda fn: torch.compile(fn, dynamic=False),
    "inductor-tuned": lambda fn: torch.compile(fn, mode="max-autotune-no-cudagraphs", dynamic=False),
    "tiles": lambda fn: torch.compile(fn, backend=compile_graph, dynamic=False),
    "tiles-dynamic": lambda fn: torch.compile(fn, backend=compile_graph, dynamic=True),
    "tiles-tuned": lambda fn: torch.compile(
        fn, backend=compile_graph, mode="max-autotune-no-cudagraphs", dynamic=False
    ),
}
CPU_SHRINK = 32


def step(fn: Callable[..., Any], inputs: tuple[Tensor, ...], seeds: list[Tensor]) -> list[Tensor]:
    outputs = tree_leaves(fn(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(outputs, leaves, seeds) if leaves else ()
    return [x.detach() for x in (*outputs, *grads)]


def widened(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def floor_bytes(inputs: tuple[Tensor, ...], results: list[Tensor], seeds: list[Tensor]) -> int:
    """Every input and result once; a backward also reads its seeds and one saved tensor per gradient."""

    def distinct(tensors: list[Tensor]) -> int:
        return sum({x.data_ptr(): x.nbytes for x in tensors}.values())

    grads = results[len(seeds) :]
    return distinct([*inputs, *results]) + (distinct([*seeds, *grads]) if grads else 0)


def errors_of(results: list[Tensor], exact: list[Tensor]) -> list[float]:
    return [((a.double() - b).norm() / b.double().norm()).item() for a, b in zip(results, exact, strict=True)]


def excess_errors(ours: list[float], peers: list[list[float]]) -> list[str]:
    bounds = [max(2 * max(errors), 1e-6) for errors in zip(*peers, strict=True)]
    pairs = enumerate(zip(ours, bounds, strict=True))
    return [f"result {i} has error {error:.2e}, above {bound:.2e}" for i, (error, bound) in pairs if not error <= bound]


def measure_bandwidth() -> tuple[str, float]:
    """The device's name, and its bytes per microsecond."""
    source = torch.randn(2**28 if DEVICE == "cuda" else 2**25, device=DEVICE)
    target = source.clone()
    return device_name(), 2 * source.nbytes / microseconds(lambda: torch.neg(source, out=target))


def first_call(call: Callable[[], list[Tensor]], exact: list[Tensor]) -> dict[str, Any]:
    start = time.perf_counter()
    results = call()
    return {
        "first_call_s": time.perf_counter() - start,
        "errors": errors_of(results, exact),
        "launches": count_launches(call),
    }


def measure_workload(name: str, backends: list[str], bytes_per_us: float) -> dict[str, Any]:
    torch.manual_seed(0)
    build, sizes = WORKLOADS[name]
    fn, inputs = build(Inputs(DEVICE, 1 if DEVICE == "cuda" else CPU_SHRINK), *sizes)
    seeds = [torch.rand_like(x, dtype=torch.float32).to(x.dtype) for x in tree_leaves(fn(*inputs))]
    exact = step(fn, tuple(map(widened, inputs)), [widened(x) for x in seeds])
    eager = step(fn, inputs, seeds)
    moved, peer_errors = floor_bytes(inputs, eager, seeds), [errors_of(eager, exact)]
    del eager
    row: dict[str, Any] = {"bytes": moved, "floor_us": moved / bytes_per_us, "backends": {}, "failures": []}
    torch.compiler.reset()
    calls = {backend: partial(step, BACKENDS[backend](fn), inputs, seeds) for backend in backends}
    for backend, call in calls.items():
        try:
            row["backends"][backend] = first_call(call, exact)
        except Exception:
            row["failures"].append(f"{backend}: {traceback.format_exc(limit=-6)}")
    for backend, us in side_by_side({backend: calls[backend] for backend in row["backends"]}).items():
        row["backends"][backend]["us"] = us
    if "inductor" in row["backends"]:
        peer_errors.append(row["backends"]["inductor"]["errors"])
    if "tiles" in row["backends"]:
        row["failures"] += [f"tiles: {text}" for text in excess_errors(row["backends"]["tiles"]["errors"], peer_errors)]
    return row


def check_device() -> None:
    torch.ones(1, device=DEVICE).item()


def start_worker() -> ProcessPoolExecutor:
    """Rows run in a second process, so that a crash or a fault on the GPU costs one row."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=use_side_stream)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["eager", "inductor", "tiles"])
    parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose name holds one of these")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), help="for kernels.md, .json and .png")
    args = parser.parse_args()
    if unknown := [text for text in args.only if not any(text in name for name in WORKLOADS)]:
        parser.error(f"no workload matches {', '.join(unknown)}; the workloads are {', '.join(WORKLOADS)}")
    names = [name for name in WORKLOADS if any(text in name for text in args.only)]
    args.output.mkdir(parents=True, exist_ok=True)

    worker = start_worker()
    device, bytes_per_us = worker.submit(measure_bandwidth).result()
    title = f"{device}, PyTorch {torch.__version__}, floor at {bytes_per_us / 1e3:.0f} GB/s"
    print(title, flush=True)
    rows: dict[str, dict[str, Any]] = {}
    for number, name in enumerate(names, 1):
        try:
            rows[name] = worker.submit(measure_workload, name, args.backends, bytes_per_us).result()
        except Exception:
            rows[name] = {"backends": {}, "failures": [traceback.format_exc()]}
        print(f"[{number}/{len(names)}] {report.progress_line(name, rows[name])}", flush=True)
        (args.output / "kernels.json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
        if rows[name]["failures"]:
            try:
                worker.submit(check_device).result()
            except Exception:
                worker.shutdown()
                worker = start_worker()
    worker.shutdown()

    table = f"{title}\n\n{report.table(rows, args.backends)}\n"
    print(f"\n{table}")
    (args.output / "kernels.md").write_text(table)
    report.plot(rows, args.backends, title, args.output / "kernels.png")
    if failed := [name for name, row in rows.items() if row["failures"]]:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
