"""Time the backend on graphs of 1,000 and 10,000 nodes, to show that time and memory grow linearly.

Each graph is traced first, which is PyTorch's work and is not timed. It is then compiled from an empty cache in a
process of its own, run once, and compared with eager.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.options import Settings

WIDTH = 48


def chain(x: Tensor, weight: Tensor, nodes: int) -> list[Tensor]:
    """Pointwise ops, each on the last one's result."""
    for _ in range(nodes // 4):
        x = (x * 0.5 + weight).abs() - 1
    return [x]


def reshapes(x: Tensor, weight: Tensor, nodes: int) -> list[Tensor]:
    """A chain whose indices would grow without end."""
    for _ in range(nodes // 5):
        x = x.view(-1, 36).t().reshape(WIDTH, WIDTH) * -1
    return [x]


def layers(x: Tensor, weight: Tensor, nodes: int) -> list[Tensor]:
    """Reductions between matrix products."""
    for _ in range(nodes // 8):
        x = 0.5 * x + (F.layer_norm(x, (WIDTH,)) @ weight).softmax(-1)
        x = x + weight
    return [x]


def fan(x: Tensor, weight: Tensor, nodes: int) -> list[Tensor]:
    """Independent outputs that all read the same inputs."""
    return [(x[step % WIDTH] * weight).relu().sum(-1) for step in range(nodes // 4)]


SHAPES: dict[str, Callable[..., list[Tensor]]] = {f.__name__: f for f in (chain, reshapes, layers, fan)}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(shape: str, nodes: int) -> tuple[int, float, float]:
    """The graph's nodes, the seconds of processor time that compiling took, and the megabytes that it added."""
    torch.manual_seed(0)
    inputs = [torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_TILES_CACHE_DIR"] = cache
        CompiledGraph(make_fx(torch.cos, tracing_mode="fake")(inputs[0]), Settings())  # pays for start-up
        graph = make_fx(lambda x, weight: SHAPES[shape](x, weight, nodes), tracing_mode="fake")(*inputs)
        memory, start = peak_megabytes(), time.process_time()
        compiled = CompiledGraph(graph, Settings())
        seconds, memory = time.process_time() - start, peak_megabytes() - memory
        torch.testing.assert_close(list(compiled(list(inputs))), SHAPES[shape](*inputs, nodes), rtol=1e-3, atol=1e-3)
    return len(graph.graph.nodes), seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--nodes", nargs="+", type=int, default=[1_000, 10_000])
    options = parser.parse_args()
    print("| Graph | Nodes | Seconds | ms a node | Added MB |\n| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as worker:
        for shape in options.shapes:
            for wanted in options.nodes:
                nodes, seconds, memory = worker.submit(measure, shape, wanted).result()
                print(
                    f"| {shape} | {nodes:,} | {seconds:.1f} | {1e3 * seconds / nodes:.2f} | {memory:.0f} |", flush=True
                )


if __name__ == "__main__":
    main()
