"""Arithmetic, conversions and maths functions against PyTorch, Python and mpmath."""

import itertools
import math

import mpmath
import pytest
import torch
from torch.testing import assert_close

from torch_tiles.ir import types

INF, NAN = math.inf, math.nan
SPECIALS = [0.0, -0.0, 1.0, -1.0, INF, -INF, NAN, 1e-40, -1e-40, 3e38, -3e38]


@pytest.fixture
def apply(kernel):
    def run(opcode, *inputs, result=None, **attributes):
        out = torch.empty(inputs[0].shape, dtype=result or inputs[0].dtype)
        k = kernel(out, *(x.contiguous() for x in inputs))
        target = k.parameters[0].dtype
        attributes |= {"cast": {"to": target}, "extern": {"dtypes": (target,)}}.get(opcode, {})
        k.write(0, k.value(opcode, *(k.read(i + 1) for i in range(len(inputs))), **attributes))
        k.run()
        return out

    return run


def assert_same(actual, expected):
    assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def floats_of_every_size():
    patterns = torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32)
    return torch.cat([patterns, torch.linspace(-152, 130, 100_001), torch.randn(100_000), torch.tensor(SPECIALS)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integer_edges(apply, dtype):
    info = torch.iinfo(dtype)
    numbers = [n for n in (info.min, -7, -1, 0, 1, 3, info.bits - 1, info.bits, info.max) if n >= info.min]
    pairs = list(itertools.product(numbers, repeat=2))
    a, b = torch.tensor(pairs, dtype=dtype).unbind(1)
    rules = {
        "div": lambda x, y: abs(x) // abs(y) * (-1 if x * y < 0 else 1) if y else x,
        "rem": lambda x, y: abs(x) % abs(y) * (-1 if x < 0 else 1) if y else 0,
        "shl": lambda x, y: x << y if 0 <= y < info.bits else 0,
        "shr": lambda x, y: x >> (y if 0 <= y < info.bits else info.bits),
        "mulhi": lambda x, y: x * y >> info.bits,
    }
    for opcode, rule in rules.items():
        expected = [(rule(x, y) - info.min) % 2**info.bits + info.min for x, y in pairs]
        assert apply(opcode, a, b).tolist() == expected, opcode


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_float_edges(apply, dtype):
    a, b = torch.tensor(list(itertools.product([*SPECIALS, 0.3, -7.5], repeat=2)), dtype=dtype).unbind(1)
    assert_same(apply("div", a, b), a / b)
    assert_same(apply("max", a, b), torch.fmax(a, b))
    assert_same(apply("min", a, b, propagate_nan=True), torch.minimum(a, b))
    assert_same(apply("ne", a, b, result=torch.bool), a != b)
    exact = [math.fmod(x, y) if y and math.isfinite(x) else NAN for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert_same(apply("rem", a, b), torch.tensor(exact, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_narrow_float_and_every_tie(apply, dtype):
    codes = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    assert_same(apply("cast", codes, result=torch.float32), codes)
    finite = codes.double()[codes.double().isfinite()].unique()
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    x = torch.cat([finite.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor(SPECIALS)])
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else INF
    assert_same(apply("cast", x, result=dtype), x.clamp(-limit, limit).to(dtype))
    x = x[x.isfinite()]
    inward = finite[torch.searchsorted(finite, x.double().abs(), right=True) - 1].copysign(x)
    assert_same(apply("cast", x, result=dtype, rounding="rtz"), inward)


def test_fp8e4b15_rounds_ties_away_and_saturates(kernel):
    x, out = torch.tensor([1.0625, -1.0624, 9.0, -INF, 2.0**-17, 2.0**-18, 2.0**-19]), torch.empty(7)
    k = kernel(x, out)
    k.write(1, k.cast(k.cast(k.read(0), to=types.float8e4b15), to=types.float32))
    k.run()
    assert out.tolist() == [1.125, -1.0, 1.75, -1.75, 2.0**-17, 2.0**-17, 0.0]


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
@pytest.mark.parametrize("target", [torch.int8, torch.int32, torch.uint32, torch.int64])
def test_float_to_integer_truncates_and_saturates(apply, source, target):
    x = torch.tensor([*SPECIALS, 2.9, -2.9, 127.5, -128.5, 2.0**31, 2.0**31 - 128, 2.0**32, 2.0**63], dtype=source)
    info = torch.iinfo(target)
    expected = [0 if math.isnan(n) else int(max(info.min, min(info.max, n))) for n in x.tolist()]
    assert apply("cast", x, result=target).tolist() == expected


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "erf", "tanh"])
def test_inline_functions_are_within_one_and_a_half_ulp(apply, name):
    x = floats_of_every_size()
    actual, exact = apply("extern", x, symbol=f"__nv_{name}f"), getattr(torch, name)(x.double())
    rounded = exact.float()
    finite = rounded.isfinite()
    assert_same(actual[~finite], rounded[~finite])
    ulp = rounded.abs().nextafter(torch.tensor(INF)) - rounded.abs()
    assert ((actual - exact).abs() / ulp)[finite].max() < 1.5
    assert torch.equal(actual.signbit()[finite], rounded.signbit()[finite])


ONE_OPERAND = {
    **{name: getattr(torch, name) for name in ("sin", "tan", "asin", "sinh", "acosh", "expm1", "log1p", "lgamma")},
    **{name: getattr(torch.special, name) for name in ("erfc", "erfinv", "erfcx")},
    "normcdfinv": torch.special.ndtri,
    "rint": torch.round,
}


@pytest.mark.parametrize("name", ONE_OPERAND)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_library_functions(apply, name, dtype):
    near = torch.logspace(-15, 0, 31, dtype=torch.float64)
    x = torch.cat([near, 1 - near, -near, torch.linspace(-26, 89, 47), torch.tensor(SPECIALS)]).to(dtype)
    actual = apply("extern", x, symbol=f"__nv_{name}{'f' * (dtype == torch.float32)}")
    info = torch.finfo(dtype)
    assert_close(actual, ONE_OPERAND[name](x.double()).to(dtype), rtol=8 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize("name", ["sinpi", "cospi"])
def test_half_turns_are_exact_at_their_zeros(apply, name):
    x = torch.cat([torch.arange(-12, 13) / 4, torch.tensor([1e15 + 0.5, 1e-9, 3.1], dtype=torch.float64)])
    expected = torch.tensor([float(getattr(mpmath, name)(n)) for n in x.tolist()], dtype=torch.float64)
    assert_close(apply("extern", x, symbol=f"__nv_{name}"), expected, rtol=1e-15, atol=0)


@pytest.mark.parametrize(
    ("symbol", "inputs", "expected"),
    [
        ("clz", [[0, 1, -1]], [32, 31, 0]),
        ("ffs", [[0, 12, -(2**31)]], [0, 3, 32]),
        ("hadd", [[2**31 - 1, -3], [2**31 - 1, 0]], [2**31 - 1, -2]),
        ("mul24", [[2**24 + 3, 2**23], [5, 1]], [15, -(2**23)]),
        ("float2int_rd", [[-0.5, 1e20, NAN]], [-1, 2**31 - 1, 0]),
        ("float2uint_ru", [[-3.0, 0.5, 1e20]], [0, 1, -1]),
        ("signbitf", [[-0.0, 0.0, -INF]], [1, 0, 1]),
        ("ilogbf", [[0.0, 9.0, NAN, INF]], [-(2**31), 3, -(2**31), 2**31 - 1]),
        ("ldexpf", [[3.0, 1.0], [4, -149]], [48.0, 2.0**-149]),
        ("powif", [[-2.0, 4.0], [3, -2]], [-8.0, 0.0625]),
        ("powf", [[-2.0, 0.0, 9.0], [3.0, 0.0, 0.5]], [-8.0, 1.0, 3.0]),
        ("norm3df", [[2.0**100], [2.0**101], [2.0**101]], [3 * 2.0**100]),
    ],
)
def test_exact_libdevice_functions(apply, symbol, inputs, expected):
    def tensor(numbers):
        return torch.tensor(numbers, dtype=torch.int32 if isinstance(numbers[0], int) else torch.float32)

    actual = apply("extern", *map(tensor, inputs), result=tensor(expected).dtype, symbol=f"__nv_{symbol}")
    assert actual.tolist() == expected
