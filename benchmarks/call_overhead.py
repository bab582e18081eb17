"""Time on the host what it costs to call a compiled graph whose kernels are too small to keep the device busy."""

import statistics
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from benchmarks.timing import DEVICE, device_name
from torch_tiles.fx_lowering.backend import compile_graph

BATCHES, CALLS_IN_BATCH, LAYERS = 101, 100, 8


def one_kernel(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return (x + bias).relu()


def layers(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    for _ in range(LAYERS):
        x = torch.nn.functional.linear(x, weight, bias).softmax(-1)
    return x


def only_dynamo(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return lambda *args: args[:1]


def own_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its cache on the code object, where one backend's calls would search past another's entry."""
    return FunctionType(function.__code__.replace(), function.__globals__)


def microseconds(functions: dict[str, Callable[..., Any]], *args: torch.Tensor) -> dict[str, float]:
    """The median batch of each. They take turns, since a shared host's speed can halve for seconds at a time."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(BATCHES):
        for name, function in functions.items():
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS_IN_BATCH):
                function(*args)
            samples[name].append((time.perf_counter() - start) * 1e6 / CALLS_IN_BATCH)
    return {name: statistics.median(times) for name, times in samples.items()}


@torch.no_grad()
def main() -> None:
    backends: dict[str, dict[str, Any]] = {
        "eager": {"disable": True},
        "Dynamo alone": {"backend": only_dynamo},
        "tiles": {"backend": compile_graph},
    }
    if DEVICE == "cuda":
        backends["inductor"] = {}
        backends["tiles, reduce-overhead"] = {"backend": compile_graph, "mode": "reduce-overhead"}
        backends["inductor, reduce-overhead"] = {"mode": "reduce-overhead"}
    x, weight, bias = (torch.randn(shape, device=DEVICE).bfloat16() for shape in ((8, 64), (64, 64), (64,)))
    weight, bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    columns = []
    for function in (one_kernel, layers):
        compiled = {name: torch.compile(own_copy(function), **keywords) for name, keywords in backends.items()}
        columns.append(microseconds(compiled, x, weight, bias))
    print(f"{device_name()}, PyTorch {torch.__version__}\n")
    print(f"| | One kernel, µs | {LAYERS} products and {LAYERS} kernels, µs |\n|---|---|---|")
    for name in backends:
        print(f"| {name} | {columns[0][name]:.1f} | {columns[1][name]:.1f} |")


if __name__ == "__main__":
    main()
