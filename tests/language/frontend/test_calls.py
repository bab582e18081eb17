import enum
import math

import numpy
import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import check, integers, make_kernel, translate
from torch_tiles.language.frontend import KnownInteger

WIDTH = tl.constexpr(4)
DOUBLE_WIDTH: tl.constexpr = WIDTH * 2


class Mode(enum.Enum):
    ADD = 1
    NEGATE = 2


@tt.jit
def affine(x, scale=2, *, shift: tl.constexpr = WIDTH):
    """A docstring is no code."""
    return x * scale + shift


@tt.jit
def apply(function: tl.constexpr, *values):
    return [function(value) for value in values]


@tt.jit
def power(x, n: tl.constexpr):
    if n == 0:
        return 1
    return x * power(x, n - 1)


@tt.jit
def count_up(limit, start=0):
    while start < limit:
        start += 3
    return start


@tt.jit
def by_mode(x, mode: tl.constexpr, bias=None):
    if bias is not None and mode == Mode.ADD:
        x += bias
    elif mode in (Mode.NEGATE, "negate"):
        x = -x
    return x


def test_helpers(device):
    x = integers(-5, 6, 8)
    expected = {
        "affine(x)": x * 2 + 4,
        "affine(x, shift=1, scale=x)": x * x + 1,
        "affine(x.to(tl.bfloat16), 0.5)": x.bfloat16() * 0.5 + 4,
        "affine(*(x, 3))": x * 3 + 4,
        "apply(affine, x, x + 1)[1]": x * 2 + 6,
        "apply(tl.abs, x)[0]": x.abs(),
        "power(x, 3)": x**3,
        "count_up(tl.program_id(0) + 7)": torch.tensor(9).int(),
        "by_mode(x, Mode.ADD, x)": x * 2,
        "by_mode(x, Mode.ADD)": x,
        "by_mode(x, 'negate')": -x,
    }
    check(device, {"x": x}, expected, names=globals())


@pytest.mark.parametrize(
    "fact",
    [
        "-7 // 2 == -4 and -7 % 2 == 1 and 2**70 > 0 and 1 / 4 == 0.25",
        "WIDTH + 1 == 5 and WIDTH.value == 4 and DOUBLE_WIDTH == 8 and tl.constexpr(3) == 3",
        "min(WIDTH, 3) == 3 and max([1, 5]) == 5 and int(2.5) == 2 and float('inf') > 0 and abs(-2) == 2",
        "math.log2(DOUBLE_WIDTH) == 3 and tt.next_power_of_2(5) == 8 and tl.cdiv(7, 2) == tt.cdiv(7, 2) == 4",
        "(None or 3) == 3 and (0 and undefined) == 0 and (1 if WIDTH else undefined) == 1",
        "[WIDTH] * 2 + [1] == (4, 4, 1) and (1, 2, 3)[::-1][0] == 3",
        "[i * j for i in range(3) for j in (1, 2) if i] == [1, 2, 2, 4]",
        "[a + b for a, b in zip((1, 2), reversed(range(2)))] == [2, 2]",
        "f'{WIDTH:03d} {Mode.ADD.name!r} {tl.float16} {n}' == \"004 'ADD' fp16 int32\"",
        "{tl.float16: 2, tl.int32: 4}[n.dtype] == 4",
        "n is not None and n != None and not (n > 0 and False)",
        "hasattr(tl, 'load') and not hasattr(tl, 'semantic') and getattr(tl, 'int8') == tl.int8",
        "WIDTH.to(tl.int64).dtype == tl.int64 and WIDTH.dtype == tl.int32",
    ],
)
def test_compile_time_expressions_follow_python(fact):
    translate(make_kernel(["n"], [f"tl.static_assert({fact})"], **globals()), n=tl.int32)


def test_numpy_scalars_are_constants():
    lines = ["tl.static_assert(tl.arange(0, N).shape == [4] and SCALE * 2 == 1)"]
    translate(make_kernel(["N"], lines, SCALE=numpy.float32(0.5)), N=numpy.int64(4))


def test_wrapped_constants_compute_on_the_host():
    assert (DOUBLE_WIDTH.value, (20 - WIDTH).value, list(range(WIDTH)), math.sqrt(WIDTH)) == (8, 16, [0, 1, 2, 3], 2)
    assert WIDTH == 4 and WIDTH < DOUBLE_WIDTH and {4: "found"}[WIDTH] == "found"


def test_a_known_integer_is_a_run_time_scalar_but_no_parameter():
    lines = ["tl.static_assert((tl.full([], 1, tl.int8) + n).dtype == tl.int32)", "tl.store(p, n.to(tl.float32))"]
    function = translate(make_kernel(["n", "p"], lines), n=KnownInteger(1, tl.int32), p=tl.pi32_t).function
    assert [parameter.name for parameter in function.parameters] == ["p"]
    with pytest.raises(tt.CompilationError, match="compile-time integer"):
        translate(make_kernel(["n"], ["tl.arange(0, n)"]), n=KnownInteger(1, tl.int32))


def test_every_op_knows_its_span_and_the_calls_that_led_to_it():
    kernel = make_kernel(["p", "n"], ["for i in range(n):", "    tl.store(p, affine(i))"], affine=affine)
    ops = list(translate(kernel, p=tl.pi32_t, n=KnownInteger(1, tl.int32)).function.body.walk())
    assert all(op.location is not None for op in ops)
    (product,) = (op for op in ops if op.opcode == "mul")
    assert product.location.render().splitlines()[1::3] == [
        "    tl.store(p, affine(i))",
        "    return x * scale + shift",
    ]
    assert product.location.render().splitlines()[2::3] == [" " * 16 + "^" * 9, " " * 11 + "^" * 9]
