"""Time matrix products with their epilogues, as the backend chooses to run them and with every product in the library.

    python -m benchmarks.epilogues                  one large product for each epilogue
    python -m benchmarks.epilogues --sweep 100      random shapes, each alone and with a random epilogue

Processes compile side by side and take turns on the GPU. There the two versions take turns too, as replays of CUDA
graphs. A product that stays in the library is not timed. It fails if any is over 3% slower than the library.
"""

import argparse
import math
import multiprocessing
import os
import random
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import DEVICE, captured, device_name, replayed_in_turns, use_side_stream
from torch_tiles.fx_lowering.backend import compile_graph
from torch_tiles.fx_lowering.inspection.report import explain

aten = torch.ops.aten
_RANK, _HEAD, _EXPERTS = 16, 64, 4
_ROWS = (256, 600, 1024, 2048, 3000, 4096, 8192, 12608, 16384, 32768)
_WIDTHS = (96, 320, 384, 512, 768, 1000, 1024, 1280, 2048, 2736, 3072, 4096, 5120, 8192, 11008)
_MOST_PRODUCTS = 1 << 38  # multiply-adds: under a millisecond
_MOST_ELEMENTS = 1 << 27  # of a result, so that all the processes fit the GPU
_FEWEST_PRODUCTS, _REPEATS = 1 << 31, 10  # with fewer, one replay would mostly time the host's launch of the graph
_SLOWEST = 1.03
_turn: Any = None  # held while a process times

Sizes = tuple[int, int, int]


class Case(NamedTuple):
    function: Callable[..., Any]
    operands: str  # the dimensions of each: m rows, n columns, a depth of k, a low rank r, a head h, and e experts
    sizes: Sizes
    multiple: int = 1  # of the columns
    dtype: torch.dtype = torch.bfloat16


def saved_gelu(x: Tensor, w: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    z = F.linear(x, w, bias)
    return z, F.gelu(z, approximate="tanh")


def gelu_gradient(dy: Tensor, w: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    dz = aten.gelu_backward(dy @ w, z, approximate="tanh")
    return dz, dz.sum(0)


def swiglu_gradient(dy: Tensor, w: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dh = dy @ w
    return aten.silu_backward(dh * up, gate), dh * F.silu(gate)


def rope(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = F.linear(x, w).unflatten(-1, (-1, _HEAD))
    first, second = q.chunk(2, -1)
    return q * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def alternating_gate(x: Tensor, w: Tensor) -> Tensor:
    both = x @ w
    return F.silu(both[..., ::2]) * both[..., 1::2]


def in_fp8(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    y = F.gelu(F.linear(x, w)).float()
    return (y * 16).clamp(-448, 448).to(torch.float8_e4m3fn), y.abs().amax()


def with_log_sum_exp(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(x, w)
    return logits, logits.float().logsumexp(-1)


def bias_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, bias))


CASES = {
    "none": Case(F.linear, "mk nk", (32768, 3072, 768)),
    "bias, GELU": Case(bias_gelu, "mk nk n", (32768, 3072, 768)),
    "bias, GELU, residual": Case(lambda x, w, b, y: y + bias_gelu(x, w, b), "mk nk n mn", (32768, 3072, 768)),
    "bias, GELU in TF32": Case(bias_gelu, "mk nk n", (16384, 3072, 768), dtype=torch.float32),
    "bias, GELU, dropout": Case(lambda x, w, b: F.dropout(bias_gelu(x, w, b), 0.1), "mk nk n", (32768, 3072, 768)),
    "bias, GELU, saved input": Case(saved_gelu, "mk nk n", (32768, 3072, 768)),
    "GELU's and the bias's gradients": Case(gelu_gradient, "mk kn mn", (32768, 3072, 768)),
    "bias, residual": Case(lambda x, w, b, y: y + F.linear(x, w, b), "mk nk n mn", (32768, 768, 3072)),
    "SwiGLU": Case(lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), "mk nk nk", (16384, 4096, 1024)),
    "SwiGLU's gradients": Case(swiglu_gradient, "mk kn mn mn", (16384, 4096, 1024)),
    "LoRA": Case(lambda x, w, a, b: F.linear(x, w) + F.linear(a, b) * 2, "mk nk mr nr", (8192, 4096, 4096)),
    "RoPE": Case(rope, "mk nk mh mh", (16384, 2048, 2048), _HEAD),
    "experts with alternating gates": Case(alternating_gate, "emk ekn", (4096, 4096, 1024)),
    "GELU to fp8, with its maximum": Case(in_fp8, "mk nk", (16384, 4096, 1024)),
    "logits and their logsumexp": Case(with_log_sum_exp, "mk nk", (4096, 32000, 2048)),
}


def arguments(name: str, sizes: Sizes) -> list[Tensor]:
    case, lengths = CASES[name], dict(zip("mnkrhe", (*sizes, _RANK, _HEAD, _EXPERTS), strict=True))
    shapes = [[lengths[dim] for dim in dims] for dims in case.operands.split()]
    args = [torch.randn(shape, device=DEVICE, dtype=case.dtype) for shape in shapes]
    args[1] *= lengths["k"] ** -0.5
    return args


def _start_worker(lock: Any) -> None:
    global _turn
    _turn = lock
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    use_side_stream()


def both_times(name: str, sizes: Sizes) -> list[float] | None:
    """Microseconds with the library's products and with the backend's choice, unless those are the same."""
    function, args = CASES[name].function, arguments(name, sizes)
    torch.compiler.reset()
    if not any(": generated" in choice for choice in explain(function, *args).products):
        return None
    compile_with = partial(torch.compile, function, backend=compile_graph, dynamic=False)
    versions = [compile_with(options={"library_products": keeps}) for keeps in (True, False)]
    repeats = _REPEATS if math.prod(sizes) < _FEWEST_PRODUCTS else 1
    graphs = [captured(partial(version, *args), repeats) for version in versions]
    with _turn:
        return [time / repeats for time in replayed_in_turns(graphs)]


def random_cases(count: int, seed: int) -> list[tuple[str, Sizes]]:
    rng, cases = random.Random(seed), dict[Sizes, str]()
    while len(cases) < count:
        name, rows, columns, depth = (rng.choice(each) for each in (list(CASES)[1:], _ROWS, _WIDTHS, _WIDTHS))
        elements = rows * columns * (_EXPERTS if "e" in CASES[name].operands else 1)
        if elements <= _MOST_ELEMENTS and elements * depth <= _MOST_PRODUCTS and columns % CASES[name].multiple == 0:
            cases[rows, columns, depth] = name
    return [(each, sizes) for sizes, name in cases.items() for each in (name, "none")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", type=int, default=0, help="how many random shapes to time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    options = parser.parse_args()
    cases = random_cases(options.sweep, options.seed) or [(name, case.sizes) for name, case in CASES.items()]
    print(f"{device_name()}\n| Epilogue | Rows, columns, depth | Library, µs | tiles, µs | Speedup |\n|{'---|' * 5}")
    spawn, speedups = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(options.jobs, spawn, _start_worker, (spawn.Lock(),)) as pool:
        for (name, sizes), times in zip(cases, pool.map(both_times, *zip(*cases, strict=True)), strict=True):
            if times:
                speedups.append(times[0] / times[1])
                print(f"| {name} | {sizes} | {times[0]:.1f} | {times[1]:.1f} | {speedups[-1]:.2f} |", flush=True)
    print(f"The library keeps {len(cases) - len(speedups)} of {len(cases)}.")
    if speedups:
        print(f"The rest gain {min(speedups):.2f} at the least, and {statistics.median(speedups):.2f} in the median.")
    sys.exit(any(speedup * _SLOWEST < 1 for speedup in speedups))


if __name__ == "__main__":
    main()
