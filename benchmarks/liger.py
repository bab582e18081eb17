"""Check Liger's kernels against PyTorch with only their imports changed, and on a GPU time them beside Triton.

Needs `pip install --no-deps liger-kernel==0.8.7`. Without a GPU it checks the CPU target and the emulator.
A time is that of the GPU kernels which one forward and backward launch through `kernel[grid]`, replayed in a CUDA
graph. Liger's own PyTorch calls, some of which wait for the GPU, are the same under both compilers and are left out.
"""

import argparse
import contextlib
import statistics
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

import torch_tiles as tt
from benchmarks.liger_cases import CASES, TOLERANCES, Case, copies, make_inputs, step, worst_error
from benchmarks.liger_loader import Liger
from benchmarks.timing import DEVICE, device_name, microseconds, use_side_stream
from torch_tiles.runtime import JITFunction


def check_on_host(case: Case, liger: Liger) -> str:
    errors = {}
    for target, context in (("cpu", contextlib.nullcontext), ("emulator", tt.emulate)):
        with context():
            errors[target] = worst_error(case, liger, *make_inputs(case, case.small, "cpu", torch.float32))
    if not all(error <= TOLERANCES[torch.float32] for error in errors.values()):
        raise AssertionError(f"errors are too large: {errors}")
    return ", ".join(f"{target} error {error:.0e}" for target, error in errors.items())


def recorded_launches(kernel_class: Any, run: Callable[[], Any]) -> list[tuple[str, Callable[[], Any]]]:
    """Each launch that `run` makes, by name, ready to be made again."""
    launches, subscript = [], kernel_class.__getitem__

    def record(kernel: Any, grid: Any, /, *arguments: Any, **keywords: Any) -> Any:
        launches.append((kernel.__name__, partial(subscript(kernel, grid), *arguments, **keywords)))
        return launches[-1][1]()

    with mock.patch.object(kernel_class, "__getitem__", lambda kernel, grid: partial(record, kernel, grid)):
        run()
    return launches


def time_on_gpu(case: Case, ours: Liger, theirs: Liger) -> tuple[str, float]:
    """A report, and our speed as a multiple of Triton's."""
    import triton

    inputs, seeds = make_inputs(case, case.large, "cuda", torch.bfloat16)
    errors, times = [], []
    for liger, kernel_class in ((ours, JITFunction), (theirs, triton.JITFunction)):
        errors.append(worst_error(case, liger, inputs, seeds))
        run = partial(step, case.liger_function(liger), copies(inputs), copies(seeds))
        times.append([(name, microseconds(launch)) for name, launch in recorded_launches(kernel_class, run)])
    # Some of Liger's sums are atomic adds in bf16, whose error under any compiler grows with the size.
    if not errors[0] <= max(TOLERANCES[torch.bfloat16], 2 * errors[1]):
        raise AssertionError(f"the error is {errors[0]:.1e}, and Triton's {errors[1]:.1e}")
    speed = sum(us for _, us in times[1]) / sum(us for _, us in times[0])
    lines = [f"{speed:.2f}x Triton's speed, error {errors[0]:.0e} (Triton {errors[1]:.0e})"]
    lines += [f"  {name:45} {us:6.0f} µs, Triton {peer:6.0f} µs" for (name, us), (_, peer) in zip(*times, strict=True)]
    return "\n".join(lines), speed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().only
    ours, theirs, speeds, failed = Liger("torch_tiles"), Liger("triton"), [], []
    use_side_stream()
    print(f"{device_name()}, PyTorch {torch.__version__}", flush=True)
    for name in names:
        try:
            if DEVICE == "cuda":
                text, speed = time_on_gpu(CASES[name], ours, theirs)
                speeds.append(speed)
            else:
                text = check_on_host(CASES[name], ours)
        except Exception:
            text = f"FAILED {traceback.format_exc(limit=-4)}"
            failed.append(name)
        print(f"{name:14} {text}", flush=True)
    if speeds:
        print(f"Geometric mean of {len(speeds)}: {statistics.geometric_mean(speeds):.3f}x Triton's speed")
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
