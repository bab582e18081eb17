import math
import operator

import pytest
import torch

from tests.language.harness import FLOATS, SIGNED, UNSIGNED, check, evaluate, integers, normal, random_bits

COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
NAN, INF = math.nan, math.inf


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED, ids=str)
def test_integer_operators_wrap_and_truncate(device, dtype):
    info = torch.iinfo(dtype)

    def wrapped(values):
        return torch.tensor([(value - info.min) % 2**info.bits + info.min for value in values], dtype=dtype)

    xs = [info.min, info.max, 0, 7, *random_bits(60, dtype).tolist()]
    ys = [3, info.max, 5, 7, *((value >> (i % (info.bits - 2))) or 1 for i, value in enumerate(xs[:3:-1]))]
    counts = [i % info.bits for i in range(64)]
    pairs = list(zip(xs, ys, strict=True))
    binary = {
        "x + y": operator.add,
        "x - y": operator.sub,
        "x * y": operator.mul,
        "x // y": truncated,
        "x % y": lambda a, b: a - b * truncated(a, b),
        "x & y": operator.and_,
        "x | y": operator.or_,
        "x ^ y": operator.xor,
        "-x": lambda a, b: -a,
        "+x": lambda a, b: a,
        "~x": lambda a, b: ~a,
        "tl.abs(x)": lambda a, b: abs(a),
        "5 - x": lambda a, b: 5 - a,
        "tl.minimum(x, y)": min,
        "tl.maximum(x, y)": max,
        "tl.where(x > y, x, 1)": lambda a, b: a if a > b else 1,
    }
    expected = {text: wrapped(function(*pair) for pair in pairs) for text, function in binary.items()}
    expected["x << count"] = wrapped(map(operator.lshift, xs, counts))
    expected["x >> count"] = wrapped(map(operator.rshift, xs, counts))
    for symbol, compare in COMPARISONS.items():
        expected[f"x {symbol} y"] = torch.tensor([compare(*pair) for pair in pairs])
    check(device, {"x": wrapped(xs), "y": wrapped(ys), "count": wrapped(counts)}, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operators_round_as_pytorch_does(device, dtype):
    x, y = normal(64, dtype=dtype), normal(64, dtype=dtype, seed=1)
    x[:6], y[:6] = torch.tensor([NAN, 1, NAN, INF, -INF, 2]), torch.tensor([1, NAN, NAN, 3, -INF, 2])
    chosen = torch.float32 if dtype == torch.bfloat16 else dtype
    wide = torch.promote_types(dtype, torch.float32)
    expected = {
        "x + y": x + y,
        "x - y": x - y,
        "x * y * 0.5": x * y * 0.5,
        "-x": -x,
        "abs(x)": x.abs(),
        "x % 0.75": x.to(wide).fmod(0.75),
        "tl.maximum(x, y)": x.fmax(y).to(chosen),
        "tl.minimum(x, y)": x.fmin(y).to(chosen),
        "max(x, y, 0.5)": x.fmax(y).fmax(x.new_tensor(0.5)).to(wide),
        "tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)": x.maximum(y).to(chosen),
        "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)": x.minimum(y).to(chosen),
        "tl.clamp(x, -0.5, 0.25)": x.nan_to_num(-1).clamp(-0.5, 0.25).to(wide),
        "tl.clamp(x, -0.5, 0.25, propagate_nan=tl.PropagateNan.ALL)": x.clamp(-0.5, 0.25).to(wide),
        'tl.where(x > 0, float("inf"), y)': torch.where(x > 0, INF, y),
        **{f"x {symbol} y": compare(x, y) for symbol, compare in COMPARISONS.items()},
    }
    check(device, {"x": x, "y": y}, expected, enable_fp_fusion=False)
    quotients = {"x / y": x.to(wide) / y.to(wide), "2 / y": 2 / y.to(wide)}
    check(device, {"x": x, "y": y}, quotients, rtol=3 * torch.finfo(wide).eps)


def test_boolean_operators(device):
    a, b = torch.tensor([False, False, True, True]), torch.tensor([False, True, False, True])
    expected = {
        "a & b": a & b,
        "a | b": a | b,
        "a ^ b": a ^ b,
        "~a": ~a,
        "not a": ~a,
        "a == b": a == b,
        "a != b": a != b,
        "a < b": a < b,
        "a and b": a & b,
        "a or b": a | b,
        "a and True": a,
        "False or b": b,
        "a & True": a,
        "a.logical_or(b)": a | b,
        "a + 1": a.int() + 1,
        "a * 0.5": a * 0.5,
        "tl.where(a, b, True)": b | ~a,
        "0 < a + 2 * b < 3": a ^ b,
    }
    check(device, {"a": a, "b": b}, expected)


def test_literals_keep_their_exact_values(device):
    x, i = normal(8, dtype=torch.float64), integers(-100, 100, 8)
    expected = {
        "x * 0.1": x * 0.1,
        "x + 1e-300 * 1e299": x + 1e-300 * 1e299,
        "tl.where(x > 0, 0.1, x)": torch.where(x > 0, 0.1, x),
        "tl.maximum(x, 0.1)": x.clamp(min=0.1),
        "tl.full([8], 0.1, tl.float64) == 0.1": torch.ones(8, dtype=torch.bool),
        "i.to(tl.int64) + 9007199254740993": i.long() + 9007199254740993,
        "i + 2**40": i.long() + 2**40,
        "i < 2**31": torch.ones(8, dtype=torch.bool),
        "i & 0xFFFFFFFF": i.long() & 0xFFFFFFFF,
        "i.to(tl.int8) + 300": i + 300,
        "i * 0 + -7 // 2": torch.full_like(i, -4),
        "(i * 0 - 7) // 2": torch.full_like(i, -3),
        "i >> tl.full([], 1, tl.uint32)": i >> 1,
        "tl.cdiv(tl.abs(i), 7)": (i.abs() / 7).ceil().int(),
        "i / 4": i / 4,
    }
    check(device, {"x": x, "i": i}, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_literal_bound_is_not_rounded_to_16_bits(device, dtype):
    x = torch.tensor([0, 0.1, 0.3, 257, 65504, INF, -INF, NAN], dtype=dtype)
    expected = {"tl.maximum(x, 1e-12)": x.float().fmax(torch.tensor(1e-12))}
    for bound in (1e-12, 0.1, 0.3, 257, 1e5, 0.0):
        expected |= {f"x {symbol} {bound}": compare(x.float(), bound) for symbol, compare in COMPARISONS.items()}
    check(device, {"x": x}, expected)


def test_equality_with_a_literal_of_the_other_signedness_compares_bits(device):
    x = torch.tensor([-INF, 1.0, NAN, -0.0])
    expected = {
        "x.to(tl.int32, bitcast=True) == 0xFF800000": x == -INF,
        "x.to(tl.uint32, bitcast=True) != -0x800000": x != -INF,
    }
    check(device, {"x": x}, expected)


def test_negation_flips_the_sign_of_zero(device):
    x = torch.tensor([0.0, -0.0])
    assert evaluate(device, {"x": x}, {"-x": x})["-x"].signbit().tolist() == [True, False]


def test_operands_broadcast(device):
    column, row, cube, scalar = normal(5, 1), normal(12, seed=1), normal(3, 1, 12, seed=2), normal(seed=3)
    expected = {
        "column + row": column + row,
        "cube * column": cube * column,
        "scalar - cube": scalar - cube,
        "tl.where(column > 0, row, scalar)": torch.where(column > 0, row, scalar),
    }
    check(device, {"column": column, "row": row, "cube": cube, "scalar": scalar}, expected)
