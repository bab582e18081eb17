"""Seconds to a model's first result in a fresh process: from a package, and from `torch.compile` with a warm cache.

Each process has imported torch, started the GPU and loaded the weights before its clock starts. The package's has empty
caches, and never imports transformers. Later calls are timed in both.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Times(NamedTuple):
    first_seconds: float
    later_milliseconds: float
    distance: float  # of the first output from eager's, relative


def _workload(name: str, folder: Path) -> tuple[torch.nn.Module, dict[str, Any]]:
    from benchmarks.model_zoo import MODELS

    os.environ["TORCH_TILES_CACHE_DIR"] = str(folder / "warm")
    torch.manual_seed(0)
    with torch.device(DEVICE):
        workload = MODELS[name]()
    return workload.model.eval(), workload.inputs


def _seconds(function: Callable[[], Any], calls: int = 1) -> float:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def _timed(start: Callable[[], Callable[..., Any]], inputs: dict[str, Any], folder: Path) -> Times:
    started: list[Any] = []
    first = _seconds(lambda: started.extend([model := start(), model(**inputs)]))
    model, outputs = started
    later = statistics.median(_seconds(lambda: model(**inputs), calls=10) for _ in range(7))
    eager = torch.load(folder / "eager.pt").float()
    result = tree_leaves(dict(outputs))[0].float()
    return Times(first, later * 1e3, float((result - eager).norm() / eager.norm()))


@torch.no_grad()
def write_package(name: str, folder: Path, mode: str | None) -> None:
    import torch_tiles as tt

    model, inputs = _workload(name, folder)
    torch.save(model(**inputs)[0], folder / "eager.pt")
    torch.save((model.state_dict(), inputs), folder / "tensors.pt")
    tt.package(torch.export.export(model, (), inputs), folder / "model.tiles", weights=False, mode=mode)


@torch.no_grad()
def warm_the_cache(name: str, folder: Path, mode: str | None) -> None:
    model, inputs = _workload(name, folder)
    torch.compile(model, backend="tiles", mode=mode)(**inputs)


def from_package(name: str, folder: Path, mode: str | None) -> Times:
    os.environ["TORCH_TILES_CACHE_DIR"] = str(folder / "empty")
    weights, inputs = torch.load(folder / "tensors.pt")

    def start() -> Callable[..., Any]:
        import torch_tiles as tt

        return tt.load(folder / "model.tiles", weights)

    return _timed(start, inputs, folder)


def from_warm_cache(name: str, folder: Path, mode: str | None) -> Times:
    model, inputs = _workload(name, folder)
    return _timed(lambda: torch.compile(model, backend="tiles", mode=mode), inputs, folder)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["bert_latency", "vit_infer", "llama_latency"])
    parser.add_argument("--mode", help="such as reduce-overhead")
    args = parser.parse_args()
    print(f"{'model':16}{'from':12}{'first, s':>10}{'later, ms':>11}{'distance':>10}")
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            for prepare in (write_package, warm_the_cache):
                in_fresh_process(prepare, name, Path(folder), args.mode)
            for label, function in (("package", from_package), ("warm cache", from_warm_cache)):
                first, later, distance = in_fresh_process(function, name, Path(folder), args.mode)
                print(f"{name:16}{label:12}{first:10.2f}{later:11.2f}{distance:10.1e}", flush=True)


if __name__ == "__main__":
    main()
