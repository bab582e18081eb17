"""Writes small kernels from text, so that one compilation can check many expressions."""

import itertools
import linecache
import math
import textwrap

import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles import ir
from torch_tiles.language.extra import cuda, libdevice
from torch_tiles.language.frontend import build_ir

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

_serial = itertools.count()


def define(source, **names):
    """Run module-level source, and give its globals."""
    source, file = textwrap.dedent(source), f"<kernel {next(_serial)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"tt": tt, "tl": tl, "libdevice": libdevice, "cuda": cuda, "math": math, **names}
    exec(compile(source, file, "exec"), namespace)
    return namespace


def make_kernel(parameters, lines, **names):
    body = textwrap.indent("\n".join(lines), "    ")
    return define(f"@tt.jit\ndef kernel({', '.join(parameters)}):\n{body}\n", **names)["kernel"]


def translate(kernel, **arguments):
    """The verified IR, with a run-time parameter for each argument that is a type."""
    described = {
        name: ir.Parameter(name, value) if isinstance(value, ir.DType | ir.PointerType) else value
        for name, value in arguments.items()
    }
    built = build_ir(kernel, described, ir.Options())
    ir.verify(built.function)
    return built


def along(size, dim, rank):
    index = ", ".join(":" if other == dim else "None" for other in range(rank))
    return f"tl.arange(0, {size})[{index}]"


def offsets(shape):
    """Source for the row-major offsets of a tile."""
    terms = [f"{along(size, dim, len(shape))} * {math.prod(shape[dim + 1 :])}" for dim, size in enumerate(shape)]
    return " + ".join(terms) or "0"


def evaluate(device, inputs, outputs, names=None, **options):
    """The value of each expression, whose dtype and shape must be those of its tensor in `outputs`."""
    lines = [f"{name} = tl.load({name}_ptr + {offsets(tile.shape)})" for name, tile in inputs.items()]
    for i, (expression, like) in enumerate(outputs.items()):
        lines += [
            f"value = {expression}",
            f"tl.static_assert(value.dtype == out{i}.dtype.element_ty, {expression!r} f' is {{value}}')",
            f"tl.static_assert(value.shape == {tuple(like.shape)}, {expression!r} f' is {{value}}')",
            f"tl.store(out{i} + {offsets(like.shape)}, value)",
        ]
    parameters = [*(f"{name}_ptr" for name in inputs), *(f"out{i}" for i in range(len(outputs)))]
    results = [torch.empty(like.shape, dtype=like.dtype, device=device) for like in outputs.values()]
    for result in results:
        result.reshape(-1).view(torch.uint8).fill_(0x55)
    tiles = [tile.contiguous().to(device) for tile in inputs.values()]
    make_kernel(parameters, lines, **(names or {}))[(1,)](*tiles, *results, **options)
    return {expression: result.cpu() for expression, result in zip(outputs, results, strict=True)}


def _comparable(tensor):
    if tensor.is_floating_point():
        return tensor.double()
    return tensor.view(SIGNED[UNSIGNED.index(tensor.dtype)]) if tensor.dtype in UNSIGNED else tensor


def assert_matches(actual, expected, label="", rtol=0, atol=0):
    assert actual.dtype == expected.dtype, label
    torch.testing.assert_close(
        _comparable(actual.cpu()),
        _comparable(expected),
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda text: f"{label}\n{text}",
    )


def check(device, inputs, expected, rtol=0, atol=0, names=None, **options):
    """Assert that each expression of the inputs gives its tensor: exactly, unless a tolerance is given."""
    for expression, actual in evaluate(device, inputs, expected, names, **options).items():
        assert_matches(actual, expected[expression], expression, rtol, atol)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=seeded(seed)).to(dtype)


def integers(low, high, *shape, dtype=torch.int32, seed=0):
    return torch.randint(low, high, shape, generator=seeded(seed)).to(dtype)


def random_bits(size, dtype, seed=0):
    return integers(0, 256, size * dtype.itemsize, dtype=torch.uint8, seed=seed).view(dtype)


def tl_name(dtype):
    special = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}
    return f"tl.{special.get(dtype, str(dtype).removeprefix('torch.'))}"
