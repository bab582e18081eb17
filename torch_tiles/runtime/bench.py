"""Timing functions that launch kernels, and choosing the fastest."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from torch_tiles.runtime import cache
from torch_tiles.runtime.progress import with_progress
from torch_tiles.runtime.target import Target

T = TypeVar("T")
_log = logging.getLogger(__name__)
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
_FLUSH_BYTES = 256 << 20  # larger than any L2, and slow enough to clear that the host gets ahead of the GPU
_SHORTEST_LAUNCH_MS = 0.002  # bounds a graph's size when the function launches nothing
_GRAPH_REPLAYS = 10  # each is already a mean of many calls


def _host_times(run: Callable[[], Any], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _gpu_times(run: Callable[[], Any], count: int) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for begin, end in events:
        flush.zero_()
        begin.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [begin.elapsed_time(end) for begin, end in events]


def _summary(quantiles: Sequence[float] | None, return_mode: str) -> Callable[[list[float]], Any]:
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode is {return_mode!r}; it must be one of {', '.join(_SUMMARIES)}")
    if quantiles is None:
        return _SUMMARIES[return_mode]
    return lambda times: np.quantile(times, quantiles).squeeze().tolist()


def _without_gradients(fn: Callable[[], Any], tensors: Iterable[torch.Tensor] | None) -> Callable[[], None]:
    leaves = list(tensors or ())

    def run() -> None:
        for leaf in leaves:
            leaf.grad = None
        fn()

    return run


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    device: torch.device | str | None = None,
) -> Any:
    """The milliseconds that `fn` takes, over about `rep` ms of calls after about `warmup` ms.

    On a GPU (the default where there is one) this is the GPU's own time, with L2 cleared before each call; on the CPU
    it is wall time. It returns the `quantiles` if given, else the min, max, mean or median, or "all" times.
    """
    summary, run = _summary(quantiles, return_mode), _without_gradients(fn, grad_to_none)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def times(count: float) -> list[float]:
        if device.type != "cuda":
            return _host_times(run, max(1, int(count)))
        with torch.cuda.device(device):
            return _gpu_times(run, max(1, int(count)))

    times(1)  # compiles
    (estimate,) = _host_times(lambda: times(1), 1)
    times(warmup / estimate)
    return summary(times(rep / estimate))


def do_bench_cudagraph(
    fn: Callable[[], Any],
    rep: float = 20,
    grad_to_none: Iterable[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """As `do_bench`, from replays of a CUDA graph that holds about `rep` ms of calls: no host time, and a warm L2."""
    summary, run = _summary(quantiles, return_mode), _without_gradients(fn, grad_to_none)
    if not torch.cuda.is_available():
        raise RuntimeError("do_bench_cudagraph needs a GPU; do_bench also runs on a CPU")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls = max(1, int(rep / max(do_bench(run, warmup=0, rep=0), _SHORTEST_LAUNCH_MS)))
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(calls):
                run()
        return summary([milliseconds / calls for milliseconds in _gpu_times(graph.replay, _GRAPH_REPLAYS)])


def fastest(
    name: str,
    key: object,
    device: torch.device,
    candidates: Sequence[T],
    compiles: Callable[[T], object],
    milliseconds: Callable[[T], float],
) -> T | None:
    """The choice is kept on disk. None if no candidate compiles, or during a capture, when nothing can be timed."""
    is_gpu = device.type == "cuda"
    key = key, torch.cuda.get_device_name(device) if is_gpu else Target.for_device(device)
    if (winner := cache.load("autotune", key)) is None:
        if is_gpu and torch.cuda.is_current_stream_capturing():
            return None
        # Compiling all of them first lets them assemble side by side.
        places = [i for i in with_progress(range(len(candidates)), f"compiling {name}") if compiles(candidates[i])]
        times = {i: milliseconds(candidates[i]) for i in with_progress(places, f"tuning {name}")}
        if not times:
            return None
        _log.info("%s: milliseconds of each candidate: %s", name, times)
        cache.store("autotune", key, winner := min(times, key=times.__getitem__))
    return candidates[winner]
