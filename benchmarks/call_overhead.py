"""Time on the host what it costs to call a compiled graph whose kernels are too small to keep the device busy."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import DEVICE, device_name
from torch_tiles.fx_lowering.backend import compile_graph

BATCHES, CALLS_IN_BATCH, LAYERS = 21, 200, 8


def one_kernel(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return (x + bias).relu()


def layers(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    for _ in range(LAYERS):
        x = torch.nn.functional.linear(x, weight, bias).softmax(-1)
    return x


def only_dynamo(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return lambda *args: args[:1]


def microseconds(function: Callable[..., Any], *args: torch.Tensor) -> float:
    samples = []
    for _ in range(BATCHES):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_IN_BATCH):
            function(*args)
        samples.append((time.perf_counter() - start) * 1e6 / CALLS_IN_BATCH)
    return statistics.median(samples)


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
    print(f"{device_name()}, PyTorch {torch.__version__}\n")
    print(f"| | One kernel, µs | {LAYERS} products and {LAYERS} kernels, µs |\n|---|---|---|")
    for name, keywords in backends.items():
        torch.compiler.reset()
        times = [microseconds(torch.compile(f, **keywords), x, weight, bias) for f in (one_kernel, layers)]
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
