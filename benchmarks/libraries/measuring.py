"""One op under one compiler on a GPU, in a process of its own."""

import gc
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import torch_tiles as tt
from benchmarks.libraries import load_cases
from benchmarks.libraries.cases import copies, make_inputs, step, worst_error
from benchmarks.timing import microseconds, use_side_stream

DTYPE = torch.bfloat16


class Measurement(NamedTuple):
    error: float
    first_call: float  # seconds
    kernels: list[tuple[str, float]]  # microseconds


def thin_configs(triton: Any, most: int) -> None:
    """Leave each autotuned kernel a few of the configurations that its library allows, evenly spaced."""

    def thinned(prune: Callable[..., Any] | None, configs: list[Any], *arguments: Any, **keywords: Any) -> list[Any]:
        allowed = prune(configs, *arguments, **keywords) if prune else configs
        middles = {(2 * part + 1) * len(allowed) // (2 * most) for part in range(most)}
        return [config for place, config in enumerate(allowed) if place in middles]

    for tuner in [each for each in gc.get_objects() if issubclass(type(each), triton.runtime.Autotuner)]:
        tuner.early_config_prune = partial(thinned, tuner.early_config_prune)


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


def measure(library: str, name: str, compiler: str, most_configs: int) -> Measurement:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCH_TILES_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        case = load_cases(library, compiler)[name]
        triton = tt if compiler == "tiles" else importlib.import_module("triton")
        thin_configs(triton, most_configs)
        use_side_stream()
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()  # starts CUDA and autograd's thread
        start = time.perf_counter()
        inputs, seeds = make_inputs(case, case.large, "cuda", DTYPE)
        step(case.function, copies(inputs), copies(seeds))
        torch.cuda.synchronize()
        first_call = time.perf_counter() - start
        launches = recorded_launches(triton, partial(step, case.function, copies(inputs), copies(seeds)))
        kernels = [(kernel, microseconds(launch)) for kernel, launch in launches]
        checked = make_inputs(case, case.medium, "cuda", DTYPE) if case.medium else (inputs, seeds)
        return Measurement(worst_error(case, *checked), first_call, kernels)
