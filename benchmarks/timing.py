"""How the benchmarks measure time and count launches."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CALLS_IN_GRAPH = 4
_CPU_ROUNDS, _CPU_TURN_SECONDS = 20, 0.1  # other work on the machine can halve its speed for seconds at a time
_SETTLING_SECONDS = 0.05  # capture hands cached memory back to the driver, and kernels run slower just after that


def device_name() -> str:
    return torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def use_side_stream() -> None:
    """A graph cannot be captured on the default stream, and a backward runs on the stream of its forward."""
    if DEVICE == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())


def side_by_side(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Microseconds for each. On a CPU, the median wall time over short turns, so that all meet the same load."""
    if DEVICE == "cuda":
        return {name: microseconds(call) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_CPU_ROUNDS):
        for name, call in calls.items():
            end = time.perf_counter() + _CPU_TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                samples[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def microseconds(call: Callable[[], Any]) -> float:
    """The median replay of a captured CUDA graph, which leaves out host overhead; wall time on a CPU."""
    if DEVICE == "cpu":
        return side_by_side({"": call})[""]
    graph = captured(call)
    time.sleep(_SETTLING_SECONDS)
    return replay_microseconds(graph)


def captured(call: Callable[[], Any], repeats: int = 1) -> torch.cuda.CUDAGraph:
    """With `repeats`, that many calls are timed as one."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(_CALLS_IN_GRAPH * repeats):
            call()
    return graph


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """For one of the calls that `captured` put in the graph."""
    return replayed_in_turns([graph])[0]


def replayed_in_turns(graphs: list[torch.cuda.CUDAGraph]) -> list[float]:
    """The same for several graphs, which take turns so that all meet the same clocks."""
    samples: list[list[float]] = [[] for _ in graphs]
    for _ in range(15):
        for graph, own in zip(graphs, samples, strict=True):
            begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            begin.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(begin.elapsed_time(end) * 1e3 / _CALLS_IN_GRAPH)
    return list(map(statistics.median, samples))


def count_launches(call: Callable[[], Any]) -> int | None:
    """The kernels, copies and fills that one call puts on the GPU; None on a CPU."""
    if DEVICE == "cpu":
        return None
    from cuda.bindings import driver

    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    status, _, count = driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuGraphGetNodes failed with {status.name}")
    return count
