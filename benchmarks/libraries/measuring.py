"""One op under one compiler on a GPU, in a process of its own."""

import gc
import importlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch

import torch_tiles as tt
from benchmarks.libraries import load_cases
from benchmarks.libraries.cases import copies, errors, make_inputs, step
from benchmarks.timing import captured, replay_microseconds, use_side_stream

DTYPE = torch.bfloat16
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])
_phases: list[Iterator[Any]] = []  # in a measuring process, its one measurement


class Measurement:
    """Each call of `advance` runs the next phase of `measure`, so that the caller decides which run side by side."""

    def __init__(self, *arguments: Any) -> None:
        self.process = ProcessPoolExecutor(1, _PROCESSES, _begin, arguments)

    def advance(self) -> Any:
        return self.process.submit(_advance).result()


def _begin(*arguments: Any) -> None:
    _phases.append(measure(*arguments))


def _advance() -> Any:
    return next(_phases[0])


def thin_configs(triton: Any, most: int) -> set[str]:
    """Leave each autotuned kernel a few of the configurations that its library allows, evenly spaced.

    The result fills with those that are then tried.
    """
    tried: set[str] = set()

    def thinned(name: str, prune: Any, configs: list[Any], /, *arguments: Any, **keywords: Any) -> list[Any]:
        allowed = prune(configs, *arguments, **keywords) if prune else configs
        middles = {(2 * part + 1) * len(allowed) // (2 * most) for part in range(most)}
        kept = [config for place, config in enumerate(allowed) if place in middles]
        tried.update(f"{name} {each.kwargs}, {each.num_warps} warps, {each.num_stages} stages" for each in kept)
        return kept

    for tuner in [each for each in gc.get_objects() if issubclass(type(each), triton.runtime.Autotuner)]:
        tuner.early_config_prune = partial(thinned, tuner.base_fn.__name__, tuner.early_config_prune)
    return tried


def recorded_launches(triton: Any, run: Callable[[], Any]) -> list[tuple[str, Callable[[], Any]]]:
    """Each launch that `run` makes, by name, ready to be made again."""
    launches, kernel_class = [], triton.JITFunction
    method = "launch" if triton is tt else "run"
    original = getattr(kernel_class, method)

    def record(kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        launches.append((kernel.__name__, partial(original, kernel, *arguments, **keywords)))
        return launches[-1][1]()

    with mock.patch.multiple(kernel_class, **{method: record}, __getitem__=triton.KernelInterface.__getitem__):
        run()
    return launches


def measure(library: str, name: str, compiler: str, most_configs: int, cache: str) -> Iterator[Any]:
    """Yields the first call's seconds and the configurations tried; each kernel's microseconds; each result's error."""
    os.environ.update(TORCH_TILES_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    case = load_cases(library, compiler)[name]
    triton = tt if compiler == "tiles" else importlib.import_module("triton")
    tried = thin_configs(triton, most_configs)
    use_side_stream()
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()  # starts CUDA and autograd's thread
    inputs = make_inputs(case, case.large, "cuda", DTYPE)
    start = time.perf_counter()
    step(case.function, copies(inputs))
    torch.cuda.synchronize()
    first_call = time.perf_counter() - start
    launches = recorded_launches(triton, partial(step, case.function, copies(inputs)))
    graphs = [(kernel, captured(launch)) for kernel, launch in launches]
    yield first_call, tried
    yield [(kernel, replay_microseconds(graph)) for kernel, graph in graphs]
    found = errors(case, make_inputs(case, case.medium, "cuda", DTYPE) if case.medium else inputs)
    torch.cuda.empty_cache()  # references take gigabytes, which the next process needs
    yield found
