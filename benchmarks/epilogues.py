"""Time matrix products with their epilogues, as the backend chooses to run them and with every product in the library.

    python -m benchmarks.epilogues                  one large product for each epilogue
    python -m benchmarks.epilogues --sweep 100      random shapes and epilogues, to find where the choice is wrong

Times are the median replay of a CUDA graph. A product that stays in the library is not timed twice.
"""

import argparse
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import DEVICE, device_name, microseconds, use_side_stream
from torch_tiles.fx_lowering.backend import compile_graph
from torch_tiles.fx_lowering.inspection.report import explain

aten = torch.ops.aten
_RANK = 16
_ROWS = (256, 600, 1024, 2048, 3000, 4096, 8192, 12608, 16384, 32768)
_WIDTHS = (96, 320, 384, 512, 768, 1000, 1024, 1280, 2048, 2736, 3072, 4096, 5120, 8192, 11008)
_MOST_PRODUCTS = 1 << 38  # multiply-adds: under a millisecond

Sizes = tuple[int, int, int]


class Case(NamedTuple):
    function: Callable[..., Any]
    operands: str  # the dimensions of each: m rows, n columns, a depth of k, and a low rank r
    sizes: Sizes


def saved_gelu(x: Tensor, w: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    z = F.linear(x, w, bias)
    return z, F.gelu(z, approximate="tanh")


def gelu_gradient(dy: Tensor, w: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    dz = aten.gelu_backward(dy @ w, z, approximate="tanh")
    return dz, dz.sum(0)


def swiglu_gradient(dy: Tensor, w: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dh = dy @ w
    return aten.silu_backward(dh * up, gate), dh * F.silu(gate)


CASES = {
    "bias, GELU": Case(lambda x, w, b: F.gelu(F.linear(x, w, b)), "mk nk n", (32768, 3072, 768)),
    "bias, GELU, saved input": Case(saved_gelu, "mk nk n", (32768, 3072, 768)),
    "GELU's and the bias's gradients": Case(gelu_gradient, "mk kn mn", (32768, 3072, 768)),
    "bias, residual": Case(lambda x, w, b, y: y + F.linear(x, w, b), "mk nk n mn", (32768, 768, 3072)),
    "SwiGLU": Case(lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), "mk nk nk", (16384, 4096, 1024)),
    "SwiGLU's gradients": Case(swiglu_gradient, "mk kn mn mn", (16384, 4096, 1024)),
    "LoRA": Case(lambda x, w, a, b: F.linear(x, w) + F.linear(a, b) * 2, "mk nk mr nr", (8192, 4096, 4096)),
}


def speedup(name: str, sizes: Sizes) -> float:
    function, operands, _ = CASES[name]
    lengths = dict(zip("mnkr", (*sizes, _RANK), strict=True))
    args = [torch.randn([lengths[dim] for dim in dims], device=DEVICE).bfloat16() for dims in operands.split()]
    args[1] *= lengths["k"] ** -0.5
    torch.compiler.reset()
    if not any(": generated" in choice for choice in explain(function, *args).products):
        print(f"| {name} | {sizes} | | the library | |", flush=True)
        return 1.0
    library, ours = (
        torch.compile(function, backend=compile_graph, dynamic=False, options={"library_products": keeps})
        for keeps in (True, False)
    )
    before, after = microseconds(lambda: library(*args)), microseconds(lambda: ours(*args))
    print(f"| {name} | {sizes} | {before:.1f} | {after:.1f} | {before / after:.2f} |", flush=True)
    return before / after


def random_sizes(rng: random.Random) -> Sizes:
    while True:
        rows, columns, depth = rng.choice(_ROWS), rng.choice(_WIDTHS), rng.choice(_WIDTHS)
        if rows * columns * depth <= _MOST_PRODUCTS:
            return rows, columns, depth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", type=int, default=0, help="how many random products to time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    drawn = [(rng.choice(list(CASES)), random_sizes(rng)) for _ in range(options.sweep)]
    use_side_stream()
    print(f"{device_name()}\n| Epilogue | Rows, columns, depth | Library, µs | tiles, µs | Speedup |\n|{'---|' * 5}")
    speedups = [speedup(*each) for each in drawn or [(name, case.sizes) for name, case in CASES.items()]]
    print(f"least {min(speedups):.2f}, most {max(speedups):.2f}")


if __name__ == "__main__":
    main()
