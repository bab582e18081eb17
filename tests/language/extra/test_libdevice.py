import functools
import math
import re

import mpmath
import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.extra.libdevice_references import PRECISION, domain, reference, tolerance
from tests.language.harness import assert_matches, check, evaluate, integers, normal, random_bits
from torch_tiles.language.extra import libdevice

SIZE = 16
TORCH_TYPES = {
    tl.int1: torch.bool,
    tl.int32: torch.int32,
    tl.uint32: torch.uint32,
    tl.int64: torch.int64,
    tl.uint64: torch.uint64,
    tl.float32: torch.float32,
    tl.float64: torch.float64,
}
FUNCTIONS = {name: value for name, value in vars(libdevice).items() if isinstance(value, libdevice.Function)}
OVERLOADS = [(name, types) for name, function in FUNCTIONS.items() for types in function.overloads]
BATCHES = 13


def sample(kind, dtype, position):
    if kind == "small":
        return integers(0, 6, SIZE)
    if kind == "bits":
        values = random_bits(SIZE, dtype, seed=position)
        values[position] = 0
        return values
    x = normal(SIZE, dtype=torch.float64, seed=position) * 3
    x[:4] = torch.tensor([0.5, 1.5, -2.5, 3.0]).roll(position)
    special = torch.cat([torch.tensor([math.nan, math.inf, -math.inf, 0.0]), x[4:]])
    unit = x / (1 + x.abs())
    kinds = {"real": x, "positive": x.abs(), "above_one": 1 + x.abs(), "unit": unit, "probability": unit.abs()}
    return (special if kind == "special" else kinds[kind]).to(dtype)


@functools.cache
def case(name, types):
    """The call's source, its inputs, its result and its tolerances."""
    inputs = {}
    for position, dtype in enumerate(types):
        kind = domain(name) if dtype.is_floating() else "small" if any(t.is_floating() for t in types) else "bits"
        inputs[f"{kind}_{dtype}_{position}"] = sample(kind, TORCH_TYPES[dtype], position)
    result = tl.int1 if domain(name) == "special" else FUNCTIONS[name].overloads[types][1]
    with mpmath.workprec(PRECISION):
        function = reference(name, types[0], result)
        rows = zip(*(tile.tolist() for tile in inputs.values()), strict=True)
        values = [function(*(mpmath.mpf(x) if isinstance(x, float) else x for x in row)) for row in rows]
        values = [float(value) if result.is_floating() else result.wrap(int(value)) for value in values]
    expected = torch.tensor(values, dtype=TORCH_TYPES[result])
    return f"libdevice.{name}({', '.join(inputs)})", inputs, expected, tolerance(name, result)


def check_overloads(device, overloads):
    cases = [case(*overload) for overload in overloads]
    inputs = {name: tile for _, tiles, _, _ in cases for name, tile in tiles.items()}
    results = evaluate(device, inputs, {call: expected for call, _, expected, _ in cases}, num_warps=1)
    for call, _, expected, (rtol, atol) in cases:
        actual = results[call]
        if "signbit" in call:  # which promises only a value other than zero
            actual = (actual != 0).int()
        assert_matches(actual, expected, call, rtol, atol)


def test_the_table_is_whole():
    assert (len(FUNCTIONS), len(OVERLOADS)) == (199, 325)
    assert all(function.__name__ == name for name, function in FUNCTIONS.items())
    assert tl.math.tanh is libdevice.tanh and tl.math.exp is tl.exp and "tanh" in dir(tl.math)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_overload(ptx_device, batch):
    check_overloads(ptx_device, OVERLOADS[batch::BATCHES])


def needs_ptx(name):
    return bool(
        re.fullmatch(r"(add|sub|mul|div|fma|rcp|sqrt|u?(int|ll)2\w+)_r[zdu]|cyl_bessel_i.|rcp64h|byte_perm", name)
    )


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_overload_that_the_cpu_has(batch):
    check_overloads("cpu", [overload for overload in OVERLOADS[batch::BATCHES] if not needs_ptx(overload[0])])


def test_the_cpu_refuses_the_rest():
    for overload in filter(lambda overload: needs_ptx(overload[0]), OVERLOADS):
        with pytest.raises(tt.CompilationError, match=r"tt\.emulate\(\)"):
            check_overloads("cpu", [overload])


def test_literals_and_mixed_types_find_an_overload(device):
    x = normal(8).abs() + 0.5
    expected = {
        "libdevice.pow(x, 2)": x**2,
        "libdevice.pow(x.to(tl.float64), 0.1)": x.double() ** 0.1,
        "libdevice.pow(2, x)": 2**x,
        "tl.math.atan2(x, 1)": x.atan2(torch.tensor(1.0)),
        "tl.extra.libdevice.hypot(x, x.to(tl.float64))": x.double() * math.sqrt(2),
        "tl.extra.cuda.libdevice.tanh(0.5)": torch.tensor(0.5).tanh(),
    }
    check(device, {"x": x}, expected, rtol=1e-6)
