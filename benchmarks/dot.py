"""`kernels.matmul` and `kernels.attention` beside PyTorch's own, each with its own choice of tiles. Needs a GPU.

    python -m benchmarks.dot [matmul] [epilogue] [attention] [triton] [--only REGEX] [--sustained SECONDS]

Times are those of short bursts, with rests between them. `--sustained` also runs each for that long without a rest,
which takes the card to its power limit. `triton` compiles the same descriptor kernels with both compilers.
"""

import argparse
import builtins
import functools
import importlib
import math
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from benchmarks import descriptor_kernels
from torch_tiles import kernels
from torch_tiles.kernels import matmul_op

_TRITON_MODULES = {"torch_tiles.language": "triton.language", "torch_tiles.runtime": "triton"}
_BURSTS = 5
_FLOPS_IN_BURST = 4e11
_MOST_CALLS = 16
_REST_CYCLES = 6_000_000
_CHECKED_ROWS = 512  # at each end of a product


class Work(NamedTuple):
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    error: float  # the largest difference from float64, as a share of the largest value
    flops: float


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def _error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(((got - want).abs().max() / want.abs().max()).item() for got, want in zip(found, expected, strict=True))


def _ends(matrix: Tensor) -> Tensor:
    return torch.cat([matrix[:_CHECKED_ROWS].double(), matrix[-_CHECKED_ROWS:].double()])


class Matmul(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "NN"  # T for an operand that is stored transposed
    dtype: torch.dtype = torch.bfloat16
    model: str = ""

    def __str__(self) -> str:
        return f"{self.model} {self.m} x {self.n} x {self.k} {self.layout} {str(self.dtype)[6:]}".strip()

    def prepare(self) -> Work:
        m, n, k, layout, dtype, _ = self
        a = _random(k, m, dtype=dtype).T if layout[0] == "T" else _random(m, k, dtype=dtype)
        b = _random(n, k, dtype=dtype).T if layout[1] == "T" else _random(k, n, dtype=dtype)
        one = torch.ones((), device="cuda")

        def of_fp8() -> Tensor:
            """The op itself takes no fp8, but its kernels do."""
            matmul_op.launch(a, b, None, None, y := a.new_empty(m, n, dtype=torch.bfloat16), None, None)
            return y

        calls: tuple[Any, Any] = functools.partial(kernels.matmul, a, b), functools.partial(torch.mm, a, b)
        if dtype.itemsize == 1:
            calls = of_fp8, functools.partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
        return Work(*calls, _error([_ends(calls[0]())], [_ends(a) @ b.double()]), 2 * m * n * k)


class Epilogue(NamedTuple):
    """Beside our own plain product."""

    m: int
    n: int
    k: int
    has_residual: bool

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}, bias and GELU{' and residual' * self.has_residual}"

    def prepare(self) -> Work:
        a, b, bias = _random(self.m, self.k), (_random(self.n, self.k) * self.k**-0.5).T, _random(self.n)
        residual = _random(self.m, self.n) if self.has_residual else None
        fused = functools.partial(kernels.matmul, a, b, bias, "gelu", residual)
        expected = gelu(_ends(a) @ b.double() + bias) + (0 if residual is None else _ends(residual))
        return Work(fused, lambda: kernels.matmul(a, b), _error([_ends(fused())], [expected]), 2 * math.prod(self[:3]))


class Attention(NamedTuple):
    batch: int
    heads: int
    shared_heads: int
    length: int
    size: int
    causal: bool
    backward: bool

    def __str__(self) -> str:
        words = f"{'backward' if self.backward else 'forward'}{' causal' * self.causal}"
        return f"{self.batch} x {self.heads}/{self.shared_heads} x {self.length} x {self.size} {words}"

    def prepare(self) -> Work:
        batch, heads, shared_heads, length, size, causal, backward = self
        q, k, v, dout = (_random(batch, count, length, size) for count in (heads, shared_heads, shared_heads, heads))
        library = functools.partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=heads > shared_heads)

        def run(op: Callable[..., Tensor], *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
            if not backward:
                return lambda: [op(*tensors[:3])]
            leaves = [each.detach().requires_grad_() for each in tensors[:3]]
            return functools.partial(torch.autograd.grad, op(*leaves), leaves, tensors[3], retain_graph=True)

        def first_group(tensor: Tensor) -> Tensor:
            return tensor[:1, : tensor.shape[1] // shared_heads].double()

        ours = run(functools.partial(kernels.attention, causal=causal), q, k, v, dout)
        error = _error(list(map(first_group, ours())), run(library, *map(first_group, (q, k, v, dout)))())
        flops = 4 * batch * heads * length * length * size / (1 + causal) * (2.5 if backward else 1)
        return Work(ours, run(library, q, k, v, dout), error, flops)


class UnderTriton(NamedTuple):
    """One of `descriptor_kernels`. Each compiler is shown at the best of the same few tilings."""

    kernel: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.kernel} {self.m} x {self.n} x {self.k}"

    def launches(self, package: str, a: Tensor, b: Tensor, y: Tensor) -> Iterator[Callable[[], Any]]:
        (name, m, n, k), kernel = self, _kernels_of(package)[self.kernel]
        describe = importlib.import_module(f"{package}.tools.tensor_descriptor").TensorDescriptor.from_tensor
        multiprocessors = torch.cuda.get_device_properties().multi_processor_count
        for rows, columns, num_warps, num_stages in ((128, 256, 8, 3), (128, 128, 4, 4)):
            tiles, options = -(-m // rows) * -(-n // columns), {"num_warps": num_warps, "num_stages": num_stages}
            if name == "persistent":
                launch = kernel[(min(tiles, multiprocessors),)]
                yield functools.partial(launch, a, b, y, m, n, k, rows, columns, num_warps == 4, **options)
            else:
                described = describe(a, [rows, 64]), describe(b, [columns, 64]), describe(y, [rows, columns])
                yield functools.partial(kernel[(tiles,)], *described, m, n, k, rows, columns, **options)

    def prepare(self) -> Work:
        a, b, y = _random(self.m, self.k), _random(self.n, self.k), _random(self.m, self.n)
        flops, fastest = 2 * self.m * self.n * self.k, {}
        for package in ("triton", "torch_tiles"):
            launches = dict(enumerate(self.launches(package, a, b, y)))
            for tiling, launch in launches.items():
                start = time.perf_counter()
                launch()
                _first_launches[package].setdefault((self.kernel, tiling), time.perf_counter() - start)
            times = microseconds(launches, flops)
            fastest[package] = launches[min(times, key=times.__getitem__)]
        y.fill_(math.nan)
        fastest["torch_tiles"]()
        return Work(fastest["torch_tiles"], fastest["triton"], _error([_ends(y)], [_ends(a) @ b.double().T]), flops)


_first_launches: dict[str, dict[Any, float]] = defaultdict(dict)  # in seconds, nearly all of them to compile


@functools.cache
def _kernels_of(package: str) -> dict[str, Any]:
    """For Triton, from a second copy of the module whose imports are sent there."""
    if package == "torch_tiles":
        return vars(descriptor_kernels)

    def redirected(name: str, *rest: Any) -> Any:
        return __import__(_TRITON_MODULES.get(name, name), *rest)

    importlib.import_module("triton").set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    path, module = Path(descriptor_kernels.__file__), descriptor_kernels.__name__
    names: dict[str, Any] = {"__name__": module, "__builtins__": {**vars(builtins), "__import__": redirected}}
    exec(compile(path.read_text(), path, "exec"), names)
    names["Any"] = names["tl"].tensor  # Triton evaluates annotations, and allows only its own names
    return names


def _linear_layers(model: str, tokens: int, *layers: tuple[int, int]) -> Iterator[Matmul]:
    """The forward product of each (inputs, outputs), and those for the gradients of its input and of its weight."""
    for inputs, outputs in layers:
        for sizes in (
            (tokens, outputs, inputs, "NT"),
            (tokens, inputs, outputs, "NN"),
            (outputs, inputs, tokens, "TN"),
        ):
            yield Matmul(*sizes, model=model)


_BASE_LAYERS = ((768, 2304), (768, 768), (768, 3072), (3072, 768))
_ATTENTIONS = (
    (4, 16, 16, 4096, 128, False),
    (4, 16, 16, 4096, 128, True),
    (4, 32, 32, 4096, 64, False),
    (4, 32, 8, 2000, 64, True),
)
SUITES: dict[str, tuple[str, Sequence[Any]]] = {
    "matmul": (
        "cuBLAS",
        [
            *(Matmul(4096, 4096, 4096, layout) for layout in ("NN", "NT", "TN", "TT")),
            Matmul(8192, 8192, 8192, "NT", torch.float16),
            Matmul(2048, 2048, 2048),
            Matmul(1024, 1024, 1024),
            Matmul(16, 8192, 8192, "NT"),
            Matmul(128, 4096, 14336, "NT"),
            Matmul(16384, 256, 4096),
            Matmul(8192, 8192, 256),
            Matmul(3000, 5008, 2000),
            Matmul(4097, 4112, 1040, "NT"),
            Matmul(2001, 2003, 2005),
            *(Matmul(4096, 4096, 4096, layout, torch.float32) for layout in ("NT", "NN")),
            Matmul(4096, 4096, 4096, "NT", torch.float8_e4m3fn),
            *_linear_layers("GPT-2", 16384, *_BASE_LAYERS, (768, 50304)),
            *_linear_layers("ViT", 64 * 197, *_BASE_LAYERS),
            *_linear_layers("Llama", 4096, (2048, 2048), (2048, 512), (2048, 8192), (8192, 2048), (4096, 11008)),
        ],
    ),
    "epilogue": (
        "Plain",
        [Epilogue(16384, n, 768, has_residual) for n in (3072, 768) for has_residual in (False, True)],
    ),
    "attention": ("PyTorch", [Attention(*shape, backward) for backward in (False, True) for shape in _ATTENTIONS]),
    "triton": (
        "Triton",
        [
            UnderTriton(name, *sizes)
            for name in ("tile_a_program", "persistent")
            for sizes in ((4096, 4096, 4096), (16384, 3072, 768))
        ],
    ),
}


def _run(call: Callable[[], Any], repeats: int, rest: int) -> float:
    """The calls queue up behind a rest, which hides the host and lets the GPU cool."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(rest)
    begin.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) * 1e3 / repeats


def microseconds(calls: dict[Any, Callable[[], Any]], flops: float) -> dict[Any, float]:
    """The median of each, after one round to warm up. They take turns, so that all meet the same clock speeds."""
    repeats, samples = min(_MOST_CALLS, math.ceil(_FLOPS_IN_BURST / flops)), defaultdict(list)
    for turn in range(1 + _BURSTS):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            samples[name].append(_run(calls[name], repeats, _REST_CYCLES))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def sustained(call: Callable[[], Any], seconds: float, burst_microseconds: float) -> float:
    """Replays of a CUDA graph, since the host could not keep up with small kernels."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        for _ in range(_MOST_CALLS):
            call()
    return _run(graph.replay, math.ceil(seconds * 1e6 / burst_microseconds / _MOST_CALLS), 0) / _MOST_CALLS


def measure(case: Any, seconds: float) -> list[float]:
    """Prints a row, and gives our speed as a share of the other's: in bursts, then sustained."""
    work = case.prepare()
    calls = {"ours": work.ours, "theirs": work.theirs}
    timings = [microseconds(calls, work.flops)]
    if seconds:
        timings.append({name: sustained(call, seconds, timings[0][name]) for name, call in calls.items()})
    cells = [
        f"{work.flops / t['ours'] / 1e6:.0f} | {work.flops / t['theirs'] / 1e6:.0f} | {t['theirs'] / t['ours']:.2f}"
        for t in timings
    ]
    print(f"| {case} | {' | '.join(cells)} | {work.error:.1e} |", flush=True)
    return [t["theirs"] / t["ours"] for t in timings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--only", default="", help="run the cases whose names match")
    parser.add_argument("--sustained", type=float, default=0, metavar="SECONDS")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {', '.join(unknown)}")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:  # empty caches, so that first launches compile
        os.environ["TORCH_TILES_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder
        for name in options.suites or SUITES:
            peer, cases = SUITES[name][0], [case for case in SUITES[name][1] if re.search(options.only, str(case))]
            titles = [name, *["tiles", peer, "Ratio"] * (2 if options.sustained else 1), "Error"]
            print(f"\n| TFLOP/s: {' | '.join(titles)} |\n|{'---|' * len(titles)}")
            ratios = [measure(case, options.sustained) for case in cases]
            for kind, each in zip(("In bursts", "Sustained"), zip(*ratios, strict=True), strict=False):
                print(
                    f"\n{kind}: {statistics.geometric_mean(each):.2f}x in the geometric mean, {min(each):.2f}x at least"
                )
    for package, seconds in _first_launches.items():
        print(f"A descriptor kernel's first launch takes {statistics.median(seconds.values()):.2f} s under {package}")


if __name__ == "__main__":
    main()
