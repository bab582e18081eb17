"""One side of PyTorch's routes for shipping a compiled function: `python routes.py save|load FOLDER DEVICE`.

The loading side fails if it lowers a graph, or generates or assembles a kernel.
"""

import contextlib
import sys
from pathlib import Path

import torch

side, folder, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
if side == "load":  # as a user of the backend's entry point does, before anything has imported the package
    assert "torch_tiles" not in sys.modules
    assert torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())

import torch_tiles as tt  # noqa: E402
import torch_tiles.language as tl  # noqa: E402
from torch_tiles.codegen import cpu, nvptx  # noqa: E402
from torch_tiles.fx_lowering import pipeline  # noqa: E402
from torch_tiles.fx_lowering.backend import compile_graph  # noqa: E402
from torch_tiles.runtime import assembler  # noqa: E402


@tt.jit
def shift(x, out, n, BY: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i, mask=i < n) + BY, mask=i < n)


def shifted(x, by):
    out = torch.empty_like(x)
    shift[(1,)](x, out, x.numel(), by)
    return out


# No two of these share a kernel, so no route can lean on another.
def for_artifacts(x, w):
    return (shifted(x, 1) @ w).softmax(-1)


def for_aot_compile(x, w):
    return (shifted(x, 2) @ w).tanh().sum(0)


def for_precompile(x, w):
    y = shifted(x, 3) @ w
    return y.sigmoid().cumsum(1), y.cos()  # the second gets no gradient, which takes another backward pass


def check(compiled, function):
    x, w = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
    results = [each(x, w) for each in (compiled, function)]
    torch.testing.assert_close(*results)
    results = [result[0] if isinstance(result, tuple) else result for result in results]
    seed = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(result, w, seed) for result in results))


def refuse(*args, **kwargs):
    raise AssertionError("the second process compiled something")


if side == "load":
    pipeline.lower_graph = cpu.compile_function = nvptx.compile_function = assembler._assemble = refuse

with tt.emulate() if device == "cpu" else contextlib.nullcontext():  # so that PTX travels too
    check(torch.compile(for_artifacts, backend=compile_graph), for_artifacts)
if side == "save":
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
print("artifacts")

with torch._dynamo.config.patch(enable_aot_compile=True):
    if side == "save":
        example = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
        function = torch.compile(for_aot_compile, backend=compile_graph, fullgraph=True).aot_compile((example, {}))
        function.save_compiled_function(str(folder / "aot"))  # before any call has compiled a kernel
    else:
        with (folder / "aot").open("rb") as file:
            function = torch.compiler.load_compiled_function(file, f_globals=globals())
    check(function, for_aot_compile)
print("aot_compile")

with torch._dynamo.config.patch(caching_precompile=True):
    function = torch.compile(for_precompile, backend=compile_graph)
    with torch.compiler.set_stance("fail_on_recompile" if side == "load" else "default"):
        check(function, for_precompile)
    torch.compiler.save_cache_artifacts()
print("precompile")
