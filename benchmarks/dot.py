"""Matmul and attention: the same kernel source under torch_tiles and Triton, beside PyTorch's own.

    python -m benchmarks.dot [--only REGEX]

Both compilers get the same few tilings for each case, and each is shown at its best. Needs a GPU and Triton.
"""

import argparse
import builtins
import functools
import itertools
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.errors import OutOfResources

from torch_tiles.errors import ResourceError
from torch_tiles.kernels import attention_op, attention_tiles, matmul_op, matmul_tiles

COMPILERS = ("tiles", "triton")
_TRITON_MODULES = {"torch_tiles.language": "triton.language", "torch_tiles.runtime": "triton"}
_BURSTS = 5
_FLOPS_IN_BURST = 4e11
_MOST_CALLS = 16
_REST_CYCLES = 6_000_000


@functools.cache
def kernel_of(compiler: str, module: ModuleType, name: str) -> Any:
    """For Triton, from a second copy of the module whose imports are sent there."""
    if compiler == "tiles":
        return getattr(module, name)

    def redirected(name: str, *rest: Any) -> Any:
        return __import__(_TRITON_MODULES.get(name, name), *rest)

    names: dict[str, Any] = {"__name__": module.__name__, "__builtins__": {**vars(builtins), "__import__": redirected}}
    path = Path(str(module.__file__))
    exec(compile(path.read_text(), path, "exec"), names)
    names["Any"] = names["tl"].tensor  # Triton evaluates annotations, and allows only its own names
    return names[name]


class Launch(NamedTuple):
    module: ModuleType
    name: str
    tiling: tuple[int, ...]
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: dict[str, int]

    def __call__(self, compiler: str) -> None:
        kernel_of(compiler, self.module, self.name)[self.grid](*self.arguments, **self.keywords)

    def fits(self, compiler: str) -> bool:
        try:
            self(compiler)
        except (ResourceError, OutOfResources):
            return False
        return True


class Work(NamedTuple):
    steps: list[list[Launch]]  # for each kernel, its tilings
    results: list[Tensor]
    library: Callable[[], Any]
    expected: Callable[[], list[Tensor]]  # the leading rows of the results, in float64
    flops: float


def _random(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


class Matmul(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "NN"  # T for an operand that is stored transposed
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"matmul {self.m} x {self.n} x {self.k} {self.layout} {str(self.dtype).removeprefix('torch.')}"

    def tilings(self) -> list[matmul_op.Tiling]:
        chosen = matmul_op.choose_tiling(self.m, self.n, self.dtype, torch.device("cuda"))
        return [chosen, chosen._replace(num_stages=3)]

    def prepare(self) -> Work:
        m, n, k, layout, dtype = self
        a = _random(k, m, dtype=dtype).T if layout[0] == "T" else _random(m, k, dtype=dtype)
        b = _random(n, k, dtype=dtype).T if layout[1] == "T" else _random(k, n, dtype=dtype)
        y = a.new_empty(m, n, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype)
        launches = [
            Launch(matmul_tiles, "matmul_forward", each, *matmul_op.launch_arguments(a, b, None, y, None, None, each))
            for each in dict.fromkeys(self.tilings())
        ]
        one = torch.ones((), device="cuda")

        def library() -> Tensor:
            return torch._scaled_mm(a, b, one, one, out_dtype=y.dtype) if dtype.itemsize == 1 else a @ b

        return Work([launches], [y], library, lambda: [a.double() @ b.double()], 2 * m * n * k)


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
        return f"attention {self.batch} x {self.heads}/{self.shared_heads} x {self.length} x {self.size} {words}"

    def tilings(self, kernel: str, q: Tensor) -> list[attention_op.Tiling]:
        middle = attention_op.Tiling(*((64, 128) if kernel.endswith("keys") else (128, 64)), 8, 3)
        return [attention_op.choose_tiling(kernel, q), attention_op.Tiling(64, 64, 4, 2), middle]

    def prepare(self) -> Work:
        batch, heads, shared_heads, length, size, causal, backward = self
        counts = (heads, shared_heads, shared_heads, heads)
        q, k, v, dout = (_random(batch, count, length, size, dtype=torch.bfloat16) for count in counts)
        log = q.new_empty(q.shape[:-1], dtype=torch.float32)
        out, dq, dk, dv, offset = map(torch.empty_like, (q, q, k, v, log))

        def step(kernel: str, *tensors: Tensor) -> list[Launch]:
            settle = functools.partial(attention_op.launch_arguments, kernel, (q, k, v, *tensors), causal, size**-0.5)
            return [Launch(attention_tiles, kernel, t, *settle(t)) for t in dict.fromkeys(self.tilings(kernel, q))]

        def reference(*inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
            leaves = [each.detach().requires_grad_(backward) for each in inputs]
            return scaled_dot_product_attention(*leaves, is_causal=causal, enable_gqa=heads > shared_heads), leaves

        def expected() -> list[Tensor]:
            group = heads // shared_heads
            result, leaves = reference(q[:1, :group].double(), k[:1, :1].double(), v[:1, :1].double())
            return list(torch.autograd.grad(result, leaves, dout[:1, :group].double())) if backward else [result]

        forward = step("attention_forward", out, log)
        flops = 4 * batch * heads * length * length * size / (1 + causal)
        if not backward:
            return Work([forward], [out], lambda: reference(q, k, v), expected, flops)
        forward[0]("tiles")
        recorded = functools.cache(lambda: reference(q, k, v))
        steps = [
            step("attention_backward_queries", out, log, dout, offset, dq),
            step("attention_backward_keys", log, dout, offset, dk, dv),
        ]

        def library() -> Any:
            return torch.autograd.grad(*recorded(), dout, retain_graph=True)

        return Work(steps, [dq, dk, dv], library, expected, 2.5 * flops)


CASES: list[Matmul | Attention] = [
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
    *(
        Attention(*shape, causal, backward)
        for backward in (False, True)
        for *shape, causal in (
            (4, 16, 16, 4096, 128, False),
            (4, 16, 16, 4096, 128, True),
            (4, 32, 32, 4096, 64, False),
            (4, 32, 8, 2000, 64, True),
        )
    ),
]


def _burst(call: Callable[[], Any], repeats: int) -> float:
    """The calls queue up behind a rest, which hides the host and keeps the GPU from slowing down to save power."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_REST_CYCLES)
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
            samples[name].append(_burst(calls[name], repeats))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def error(work: Work, expected: list[Tensor]) -> float:
    """The largest, as a share of the largest value."""
    pairs = [(got[: len(want), : want.shape[1]], want) for got, want in zip(work.results, expected, strict=True)]
    return torch.stack([(got - want).abs().max() / want.abs().max() for got, want in pairs]).max().item()


def set_up() -> None:
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.cuda.set_stream(torch.cuda.Stream())


def first_launches(job: tuple[Matmul | Attention, str]) -> Iterator[float]:
    """The seconds that each takes, nearly all of them to compile."""
    case, compiler = job
    for launch in (launch for step in case.prepare().steps for launch in step):
        start = time.perf_counter()
        launch.fits(compiler)
        yield time.perf_counter() - start


def fill_caches(job: tuple[Matmul | Attention, str]) -> None:
    list(first_launches(job))


def compile_seconds(compiler: str) -> float:
    """The median for one matmul kernel, in caches of its own. The first also pays for imports."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_TILES_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder
        return statistics.median(seconds for case in CASES[:3] for seconds in first_launches((case, compiler)))


def measure(case: Matmul | Attention) -> dict[str, float]:
    work = case.prepare()
    calls: dict[Any, Callable[[], Any]] = {
        (compiler, launch.name, launch.tiling): functools.partial(launch, compiler)
        for compiler in COMPILERS
        for step in work.steps
        for launch in step
        if launch.fits(compiler)
    }
    found = microseconds({"library": work.library, **calls}, work.flops)
    expected, times, errors = work.expected(), {"library": found["library"]}, {}
    for compiler in COMPILERS:
        for result in work.results:
            result.fill_(math.nan)
        times[compiler] = 0
        for step in work.steps:
            keys = [(compiler, launch.name, launch.tiling) for launch in step]
            fastest = min((key for key in keys if key in found), key=found.__getitem__)
            calls[fastest]()
            times[compiler] += found[fastest]
        errors[compiler] = error(work, expected)
    speeds = " | ".join(f"{work.flops / times[name] / 1e6:.0f}" for name in (*COMPILERS, "library"))
    print(f"| {case} | {speeds} | {errors['tiles']:.1e} | {errors['triton']:.1e} |", flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose names match")
    cases = [case for case in CASES if re.search(parser.parse_args().only, str(case))]
    pool = multiprocessing.get_context("fork").Pool
    with pool(len(COMPILERS), set_up) as cold, pool(max(1, len(os.sched_getaffinity(0)) - 2), set_up) as warming:
        compiling = cold.map_async(compile_seconds, COMPILERS, chunksize=1)
        filling = warming.map_async(fill_caches, list(itertools.product(reversed(cases), COMPILERS)), chunksize=1)
        set_up()
        for case in cases:
            case.prepare().library()  # PyTorch has kernels to load and build too
        seconds, _ = compiling.get(), filling.get()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {version('triton')}")
    print(f"Compiling a matmul kernel: tiles {seconds[0]:.2f} s, Triton {seconds[1]:.2f} s")
    for kind, group in itertools.groupby(cases, type):
        print("\n| TFLOP/s | tiles | Triton | PyTorch | Error, tiles | Error, Triton |\n|---|---|---|---|---|---|")
        times = [measure(case) for case in group]
        means = [statistics.geometric_mean(t[peer] / t["tiles"] for t in times) for peer in ("triton", "library")]
        print(f"\n{kind.__name__}, geometric mean: {means[0]:.2f}x Triton's speed, {means[1]:.2f}x PyTorch's")


if __name__ == "__main__":
    main()
