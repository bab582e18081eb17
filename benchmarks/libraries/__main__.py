"""Check unedited Triton libraries against their references, and on a GPU time them beside Triton.

Without a GPU it checks the CPU target and the emulator. A time is that of the GPU kernels which one forward and
backward launch through `kernel[grid]`, replayed in a CUDA graph. A library's own PyTorch calls, some of which wait for
the GPU, are the same under both compilers and are left out. The first call is one forward and backward with compiling
and tuning, in a new process with an empty cache. Several first calls run at once; each timing has the GPU to itself.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import torch_tiles as tt
from benchmarks.libraries import LIBRARIES, load_cases
from benchmarks.libraries.cases import TOLERANCES, Case, errors, make_inputs
from benchmarks.libraries.measuring import DTYPE, Measurement, thin_configs
from benchmarks.libraries.no_gpu import describe_emulated_gpu
from benchmarks.timing import DEVICE, device_name

# Triton's processes start first: each compiles on one core, and takes longest.
COMPILERS = "triton", "tiles"
_CHECKS_AT_ONCE = 4  # a reference in float64 takes up to 10 GB


def check_on_host(name: str, case: Case) -> bool:
    is_right, targets = True, {} if case.has_assembly else {"cpu": contextlib.nullcontext}
    for target, context in (targets | {"emulator": tt.emulate}).items():
        with context():
            found = errors(case, make_inputs(case, case.small, "cpu", DTYPE))
        is_close = all(error <= TOLERANCES[DTYPE] for error in found)
        print(f"{name:27} {target:9} error {max(found):.0e}{'' if is_close else f' FAILED {found}'}", flush=True)
        is_right &= is_close
    return is_right


def measure_all(library: str, names: list[str], most_configs: int, jobs: int) -> dict[str, dict[str, list[Any]]]:
    """What each phase gave, by op and compiler. An op that fails is reported and left out."""
    results: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in names}
    failed = set()

    def advance(name: str, compiler: str, measurement: Measurement) -> None:
        try:
            if name not in failed:
                results[name][compiler].append(measurement.advance())
        except Exception:
            failed.add(name)
            print(f"{name} FAILED under {compiler}: {traceback.format_exc(limit=-4)}", flush=True)

    with tempfile.TemporaryDirectory() as caches:
        measurements = [
            (name, compiler, Measurement(library, name, compiler, most_configs, tempfile.mkdtemp(dir=caches)))
            for compiler in COMPILERS
            for name in names
        ]
        for at_once in (jobs, 1, min(jobs, _CHECKS_AT_ONCE)):
            with ThreadPoolExecutor(at_once) as pool:
                pool.map(advance, *zip(*measurements, strict=True))
    return {name: phases for name, phases in results.items() if name not in failed}


def compare_on_gpu(library: str, names: list[str], most_configs: int, jobs: int) -> list[str]:
    """Prints the comparison, and gives the ops that passed."""
    speeds, first_calls, passed = [], [], []
    for name, phases in measure_all(library, names, most_configs, jobs).items():
        (seconds, tried), kernels, found = phases["tiles"]
        (peer_seconds, peer_tried), peer_kernels, peer_found = phases["triton"]
        speeds.append(sum(us for _, us in peer_kernels) / sum(us for _, us in kernels))
        first_calls.append(seconds / peer_seconds)
        print(
            f"{name:27} {speeds[-1]:.2f}x Triton's speed, first call {first_calls[-1]:.2f} of its time "
            f"({seconds:.1f} s, {peer_seconds:.1f} s), error {max(found):.1e} (Triton {max(peer_found):.1e})"
        )
        for (kernel, us), (_, peer) in zip(kernels, peer_kernels, strict=True):
            print(f"  {kernel:55} {us:6.0f} µs, Triton {peer:6.0f} µs")
        # Some results are sums in bf16, or differences of large terms, whose error is the library's under any compiler.
        if not all(ours <= max(TOLERANCES[DTYPE], 2 * peer) for ours, peer in zip(found, peer_found, strict=True)):
            print(f"  FAILED: the errors are {found}, and Triton's {peer_found}")
        elif tried != peer_tried:
            print(f"  FAILED: only one compiler was offered {sorted(tried ^ peer_tried)}")
        else:
            passed.append(name)
    if speeds:
        print(f"Speed: {statistics.geometric_mean(speeds):.2f}x in the geometric mean, least {min(speeds):.2f}x")
        print(f"First call: {statistics.geometric_mean(first_calls):.2f} of Triton's, most {max(first_calls):.2f}")
    return passed


def main() -> int:
    installs = "\n".join(f"  {name:8} {library.install}" for name, library in LIBRARIES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"To install:\n{installs}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--only", nargs="+", metavar="OP")
    parser.add_argument("--configs", type=int, default=3, help="the most that a kernel's autotuner chooses from")
    # A quarter of the cores is left for the processes and threads that each compiler starts.
    jobs = max(1, len(os.sched_getaffinity(0)) * 3 // 4)
    parser.add_argument("--jobs", type=int, default=jobs, help="first calls that run at once, on a GPU")
    arguments = parser.parse_args()
    describe_emulated_gpu()
    cases = load_cases(arguments.library)
    names = arguments.only or list(cases)
    if unknown := set(names) - set(cases):
        parser.error(f"there is no op {', '.join(unknown)}; the ops are {', '.join(cases)}")
    print(f"{device_name()}, PyTorch {torch.__version__}", flush=True)
    if DEVICE == "cuda":
        passed = compare_on_gpu(arguments.library, names, arguments.configs, arguments.jobs)
    else:
        thin_configs(tt, arguments.configs)
        passed = [name for name in names if check_on_host(name, cases[name])]
    if failed := [name for name in names if name not in passed]:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
