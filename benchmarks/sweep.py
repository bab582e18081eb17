"""Look for cliffs: time softmax, layer norm and sums over widths from 16 to 262,144, against the memory floor.

Every input holds 256 MB or more (8 MB on a CPU). Times, floors and error bounds are those of `benchmarks.kernels`.
Processes compile side by side and take turns on the device.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels import errors_of, excess_errors, floor_bytes, measure_bandwidth, step, widened
from benchmarks.timing import DEVICE, microseconds, use_side_stream
from torch_tiles.torch_internals.compilation import backward_compiled_eagerly

WIDTHS = (16, 33, 64, 200, 768, 1001, 2048, 5120, 8191, 16384, 32768, 50257, 65536, 131072, 262144)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
INPUT_BYTES = 256_000_000 if DEVICE == "cuda" else 8_000_000


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


# name: (function, the number of vectors it takes besides x, whether gradients are timed too)
PROGRAMS: dict[str, tuple[Callable[..., Tensor], int, bool]] = {
    "softmax": (lambda x: x.softmax(-1), 0, False),
    "layer_norm": (layer_norm, 2, False),
    "layer_norm_train": (layer_norm, 2, True),
    "row_sum": (lambda x: x.sum(1), 0, False),
    "column_sum": (lambda x: x.sum(0), 0, False),
}
turn: Any = None  # held while a process uses the device


def start_worker(lock: Any) -> None:
    global turn
    turn = lock
    use_side_stream()


def compile_without_running(function: Any, backend: str, inputs: tuple[Tensor, ...]) -> Any:
    """The first call stops short of the device, where Inductor's own tuning must not meet another process."""
    armed = False

    def compiler(graph: Any, example_inputs: Any) -> Any:
        with backward_compiled_eagerly():
            run = torch._dynamo.lookup_backend(backend)(graph, example_inputs)
        return lambda *args: run(*args) if armed else (None,)

    compiled = torch.compile(function, backend=compiler, dynamic=False)
    compiled(*inputs)
    armed = True
    return compiled


def measure(program: str, dtype: str, width: int, backends: list[str]) -> dict[str, Any]:
    function, vectors, trains = PROGRAMS[program]
    rows = -(-INPUT_BYTES // (width * DTYPES[dtype].itemsize))
    shapes = [(rows, width), *[(width,)] * vectors]
    inputs = tuple(torch.empty(shape, dtype=DTYPES[dtype], device=DEVICE, requires_grad=trains) for shape in shapes)
    torch.compiler.reset()
    compiled = {backend: compile_without_running(function, backend, inputs) for backend in backends}
    with turn:
        for x in inputs:
            x.detach().normal_()
        seeds = [torch.rand_like(function(*inputs))]
        exact, eager = step(function, tuple(map(widened, inputs)), [widened(seeds[0])]), step(function, inputs, seeds)
        errors = {backend: errors_of(step(run, inputs, seeds), exact) for backend, run in compiled.items()}
        peers = [errors_of(eager, exact), *(errors[backend] for backend in backends if backend != "tiles")]
        return {
            "bytes": floor_bytes(inputs, eager, seeds),
            "us": {name: microseconds(lambda run=run: step(run, inputs, seeds)) for name, run in compiled.items()},
            "failures": excess_errors(errors["tiles"], peers) if "tiles" in errors else [],
        }


def plot(rows: list[dict[str, Any]], backends: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    programs = list(dict.fromkeys(row["program"] for row in rows))
    figure = Figure(figsize=(3.2 * len(programs), 3.4), layout="constrained")
    for panel, program in zip(figure.subplots(1, len(programs), sharey=True, squeeze=False)[0], programs, strict=True):
        for (color, backend), (dashes, dtype) in itertools.product(
            enumerate(backends), zip(("-", "--"), DTYPES, strict=True)
        ):
            points = [
                (r["width"], 100 * r["share"][backend]) for r in rows if (r["program"], r["dtype"]) == (program, dtype)
            ]
            panel.semilogx(*zip(*points, strict=True), f"C{color}.{dashes}", label=f"{backend}, {dtype}")
        panel.set(title=program, xlabel="width", ylim=(0, 110))
    figure.axes[0].set_ylabel("% of the memory floor's speed")
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", choices=["inductor", "tiles"], default=["inductor", "tiles"])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--jobs", type=int, default=8 if DEVICE == "cuda" else 1)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), help="for sweep.json and .png")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    spawn, rows, failed = multiprocessing.get_context("spawn"), [], False
    use_side_stream()
    device, bytes_per_us = measure_bandwidth()
    with ProcessPoolExecutor(args.jobs, spawn, start_worker, (spawn.Lock(),)) as pool:
        cases = itertools.product(args.programs, DTYPES, args.widths)
        for case, future in [(case, pool.submit(measure, *case, args.backends)) for case in cases]:
            if error := future.exception():
                print(*case, "failed:", *traceback.format_exception(error), flush=True)
                failed = True
                continue
            row = {**dict(zip(("program", "dtype", "width"), case, strict=True)), **future.result()}
            row["share"] = {backend: row["bytes"] / bytes_per_us / us for backend, us in row["us"].items()}
            print(
                *case,
                *(f"{backend} {share:.0%}" for backend, share in row["share"].items()),
                *row["failures"],
                flush=True,
            )
            rows.append(row)
    title = f"{device}, PyTorch {torch.__version__}, floor at {bytes_per_us / 1e3:.0f} GB/s"
    print(title)
    for backend in args.backends:
        print(
            f"{backend}: {statistics.geometric_mean(row['share'][backend] for row in rows):.1%} in the geometric mean"
        )
    (args.output / "sweep.json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
    plot(rows, args.backends, title, args.output / "sweep.png")
    return int(failed or any(row["failures"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
