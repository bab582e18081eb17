"""Check unedited Triton libraries against their references, and on a GPU time them beside Triton.

Without a GPU it checks the CPU target and the emulator. A time is that of the GPU kernels which one forward and
backward launch through `kernel[grid]`, replayed in a CUDA graph. A library's own PyTorch calls, some of which wait for
the GPU, are the same under both compilers and are left out. Each op and compiler has a new process and empty caches.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import torch_tiles as tt
from benchmarks.libraries import LIBRARIES, load_cases
from benchmarks.libraries.cases import TOLERANCES, Case, make_inputs, worst_error
from benchmarks.libraries.measuring import DTYPE, measure, thin_configs
from benchmarks.libraries.no_gpu import describe_emulated_gpu
from benchmarks.timing import DEVICE, device_name


def check_on_host(case: Case) -> str:
    errors, targets = {}, {} if case.has_assembly else {"cpu": contextlib.nullcontext}
    for target, context in (targets | {"emulator": tt.emulate}).items():
        with context():
            errors[target] = worst_error(case, *make_inputs(case, case.small, "cpu", DTYPE))
    if not all(error <= TOLERANCES[DTYPE] for error in errors.values()):
        raise AssertionError(f"errors are too large: {errors}")
    return ", ".join(f"{target} error {error:.0e}" for target, error in errors.items())


def compare_on_gpu(library: str, name: str, most_configs: int) -> tuple[str, float]:
    """A report, and our speed as a multiple of Triton's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ours, theirs = pool.map(partial(measure, library, name, most_configs=most_configs), ("tiles", "triton"))
    # Some sums are atomic adds in bf16, whose error under any compiler grows with the size.
    if not ours.error <= max(TOLERANCES[DTYPE], 2 * theirs.error):
        raise AssertionError(f"the error is {ours.error:.1e}, and Triton's {theirs.error:.1e}")
    speed = sum(us for _, us in theirs.kernels) / sum(us for _, us in ours.kernels)
    lines = [
        f"{speed:.2f}x Triton's speed, error {ours.error:.0e} (Triton {theirs.error:.0e}), "
        f"first call {ours.first_call:.1f} s (Triton {theirs.first_call:.1f} s)"
    ]
    for (kernel, us), (_, peer) in zip(ours.kernels, theirs.kernels, strict=True):
        lines.append(f"  {kernel:55} {us:6.0f} µs, Triton {peer:6.0f} µs")
    return "\n".join(lines), speed


def main() -> int:
    installs = "\n".join(f"  {name:8} {library.install}" for name, library in LIBRARIES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"To install:\n{installs}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--only", nargs="+", metavar="OP")
    parser.add_argument("--configs", type=int, default=3, help="the most that a kernel's autotuner chooses from")
    arguments = parser.parse_args()
    describe_emulated_gpu()
    cases, speeds, failed = load_cases(arguments.library), [], []
    if unknown := set(arguments.only or ()) - set(cases):
        parser.error(f"there is no op {', '.join(unknown)}; the ops are {', '.join(cases)}")
    thin_configs(tt, arguments.configs)
    print(f"{device_name()}, PyTorch {torch.__version__}", flush=True)
    for name in arguments.only or cases:
        try:
            if DEVICE == "cuda":
                text, speed = compare_on_gpu(arguments.library, name, arguments.configs)
                speeds.append(speed)
            else:
                text = check_on_host(cases[name])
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
