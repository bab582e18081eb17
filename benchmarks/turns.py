"""Compares backends on many programs at once: processes compile side by side, and take turns on the device.

Times, floors and error bounds are those of `benchmarks.kernels`.
"""

import contextlib
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.kernels import errors_of, excess_errors, floor_bytes, measure_bandwidth, step, widened
from benchmarks.timing import side_by_side, use_side_stream
from torch_tiles.torch_internals.compilation import backward_compiled_eagerly

Row = dict[str, Any]
_turn: Any = None  # held while a process uses the device


class _Compiled(Exception):
    pass


def _start_worker(lock: Any) -> None:
    global _turn
    _turn = lock
    use_side_stream()


def _compile_without_running(function: Any, backend: str, inputs: tuple[Tensor, ...]) -> Any:
    """The first call stops short of the device, where Inductor's own tuning must not meet another process."""
    armed = False

    def compiler(graph: Any, example_inputs: Any) -> Any:
        with backward_compiled_eagerly():
            run = torch._dynamo.lookup_backend(backend)(graph, example_inputs)

        def guarded(*args: Any) -> Any:
            if not armed:
                raise _Compiled
            return run(*args)

        return guarded

    compiled = torch.compile(function, backend=compiler, dynamic=False)
    with contextlib.suppress(_Compiled):
        compiled(*inputs)
    armed = True
    return compiled


def compare(function: Any, inputs: tuple[Tensor, ...], backends: list[str], bound: int = 2) -> Row:
    """The inputs come empty. Integers are filled with numbers below `bound`."""
    torch.compiler.reset()
    compiled = {
        name: function if name == "eager" else _compile_without_running(function, name, inputs) for name in backends
    }
    with _turn:
        for x in inputs:
            x.detach().normal_() if x.is_floating_point() else x.random_(2 if x.dtype == torch.bool else bound)
        seeds = [torch.rand_like(x, dtype=torch.float32).to(x.dtype) for x in tree_leaves(function(*inputs))]
        exact = step(function, tuple(map(widened, inputs)), list(map(widened, seeds)))
        eager = step(function, inputs, seeds)
        errors = {backend: errors_of(step(run, inputs, seeds), exact) for backend, run in compiled.items()}
        peers = [errors_of(eager, exact), *(errors[backend] for backend in backends if backend != "tiles")]
        return {
            "bytes": floor_bytes(inputs, eager, seeds),
            "us": side_by_side({name: partial(step, run, inputs, seeds) for name, run in compiled.items()}),
            "failures": excess_errors(errors["tiles"], peers) if "tiles" in errors else [],
        }


def run_all(
    measure: Callable[..., Row], cases: Iterable[tuple[Any, ...]], backends: list[str], jobs: int
) -> tuple[str, dict[tuple[Any, ...], Row], bool]:
    """A title, the row of each case that ran, and whether any failed. `measure` takes a case and the backends."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    spawn, rows, failed = multiprocessing.get_context("spawn"), {}, False
    use_side_stream()
    device, bytes_per_us = measure_bandwidth()
    with ProcessPoolExecutor(jobs, spawn, _start_worker, (spawn.Lock(),)) as pool:
        for case, future in [(case, pool.submit(measure, *case, backends)) for case in cases]:
            if error := future.exception():
                print(*case, "failed:", *traceback.format_exception(error), flush=True)
                failed = True
                continue
            row = rows[case] = future.result()
            row["share"] = {backend: row["bytes"] / bytes_per_us / us for backend, us in row["us"].items()}
            print(*case, *(f"{name} {share:.0%}" for name, share in row["share"].items()), *row["failures"], flush=True)
    title = f"{device}, PyTorch {torch.__version__}, floor at {bytes_per_us / 1e3:.0f} GB/s"
    print(title)
    for backend in backends:
        mean = statistics.geometric_mean(row["share"][backend] for row in rows.values())
        print(f"{backend}: {mean:.1%} in the geometric mean")
    return title, rows, failed or any(row["failures"] for row in rows.values())
