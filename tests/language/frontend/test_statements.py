"""Control flow. Most of these functions are also plain Python, which is then their reference."""

import itertools
from typing import NamedTuple

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import assert_matches, make_kernel, normal, translate
from torch_tiles.ir import Effect
from torch_tiles.ir.provenance import accessed_parameters


def branches(a, b):
    result = 0
    if a > b:
        result = a
        extra = 1
    elif a == b:
        extra = 2
    else:
        extra = 3
        if b:
            result -= b
    return result * 10 + extra


def early_returns(a, b):
    if a < 0:
        return -1
    b += 1
    if a == b:
        return a * 100
    else:
        b *= 2
    return a + b


def nested_returns(a, b):
    total = 1
    if a > 0:
        scale = 2
        if b > 0:
            if a > b:
                return 7
            total += 4
        total *= 3
    else:
        if b == 0:
            return 8
        scale = 5
    if total > 10:
        return total
    return total * scale + b


def loops_in_both_directions(a, b):
    total = 0
    for i in range(a):
        total += i
    for i in range(a, b):
        total = total * 2 + i
    for i in range(b, a, -2):
        total = total * 3 - i
    for i in range(0, 5 * a, b if b != 0 else 1):
        total += i
    return total


def nested_loops(a, b):
    low, high = 0, 1
    for i in range(a + 3):
        for j in range(i, b + 3):
            if i != j:
                low, high = high, (low + high) & 255
    return low * 1000 + high


def while_loops(a, b):
    n, steps = a * a + b * b + 1, 0
    while n != 1 and steps < 12:
        n = 3 * n + 1 if n & 1 else n >> 1
        steps += 1
    return steps * 1000 + n


def tuples_are_carried(a, b):
    state = (0, (a, 1))
    for i in range(b):
        count, (x, y) = state
        state = (count + 1, (y, x + i))
    return state[0] * 100 + state[1][0] * 10 + state[-1][-1]


def unrolled_loops_may_return(a, b):
    for i, limit in enumerate((0, 2, 4)):
        if a + b < limit:
            return i
    return 9


def conditions_combine(a, b):
    result = 1 if -1 < a <= b else 2
    result += 10 if not a or (b > 0 and a != b) else 20
    return result + 100 * min(a, b, 2) + 1000 * max(a, abs(b))


def connectives_give_an_operand(a, b):
    result = (a or 7) + 10 * (a and b) + 100 * (a or b or 5) + 1000 * (a and 3)
    return result + 10_000 * ((a > b and 4) or 6) + 100_000 * (0 or b) + 1_000_000 * (a and b > 0)


def annotated_and_chained_assignment(a, b):
    x: int = a
    y = z = b + 1
    x -= z
    y <<= 1
    return x * y


@pytest.mark.parametrize(
    "function",
    [
        branches,
        early_returns,
        nested_returns,
        loops_in_both_directions,
        nested_loops,
        while_loops,
        tuples_are_carried,
        unrolled_loops_may_return,
        conditions_combine,
        connectives_give_an_operand,
        annotated_and_chained_assignment,
    ],
    ids=lambda function: function.__name__,
)
def test_control_flow_agrees_with_python(device, function):
    helper = tt.jit(function)

    @tt.jit
    def kernel(out):
        tl.store(out + tl.program_id(0) * 7 + tl.program_id(1), helper(tl.program_id(0) - 2, tl.program_id(1) - 2))

    out = torch.zeros(49, dtype=torch.int32, device=device)
    kernel[(7, 7)](out, num_warps=1)
    assert out.tolist() == [function(a, b) for a, b in itertools.product(range(-2, 5), repeat=2)]


def test_connectives_on_tiles(device):
    @tt.jit
    def kernel(out):
        at = tl.arange(0, 4)
        tl.store(out + at, (at * 2 or 9) + (at and 0.5), mask=at - 1 and at - 2)

    out = torch.zeros(4, device=device)
    kernel[(1,)](out)
    assert out.tolist() == [9, 0, 0, 6.5]


class Moments(NamedTuple):
    total: tl.tensor
    squares: tl.tensor


def test_loops_carry_tiles_pointers_and_named_tuples(device):
    @tt.jit
    def kernel(src, dst, rows, SKIP: tl.constexpr, unused=None):
        pointers = src + tl.arange(0, 24)
        moments = Moments(tl.zeros([24], tl.float32), tl.zeros([24], tl.float32))
        for row in tl.range(rows, num_stages=2):
            x = tl.load(pointers)
            if row != SKIP:
                moments = Moments(moments.total + x, moments.squares + x * x)
            if unused is not None:
                unused += 1
                SKIP += 1
            pointers += 24
        tl.static_assert(SKIP == 2)
        tl.store(dst + tl.arange(0, 24), moments.total + moments.squares)

    src, dst = (normal(5, 24) * 4).round(), torch.zeros(24, device=device)
    kernel[(1,)](src.to(device), dst, 5, 2)
    assert_matches(dst, (src + src * src)[[0, 1, 3, 4]].sum(0))


def test_a_kernel_returns_early(device):
    @tt.jit
    def kernel(out):
        row = out + tl.program_id(0) * 4 + tl.arange(0, 4)
        if tl.program_id(0) == 1:
            return
        tl.store(row, 1)
        if tl.full([1], tl.program_id(0), tl.int32) == 2:
            return
        tl.store(row, tl.sum(tl.load(row)))

    out = torch.zeros(3, 4, device=device)
    kernel[(3,)](out)
    assert out.tolist() == [[4] * 4, [0] * 4, [1] * 4]


def test_counters_take_the_type_of_their_bounds(device):
    @tt.jit
    def kernel(out, start):
        for i in range(start, start + 3):
            tl.store(out + (i - start), i)
        for i in tl.static_range(4, 0, -2):
            tl.store(out + 2 + i // 2, tl.sum(tl.arange(0, i)))

    out = torch.zeros(5, dtype=torch.int64, device=device)
    kernel[(1,)](out, 2**40)
    assert out.tolist() == [2**40, 2**40 + 1, 2**40 + 2, 1, 6]


def test_a_nested_return_does_not_hide_which_arguments_are_written():
    lines = [
        "if n > 0:",
        "    if n > 1:",
        "        return",
        "    dst += 1",
        "tl.store(dst, tl.load(src))",
    ]
    pointer = tl.pointer_type(tl.float32)
    function = translate(make_kernel(["src", "dst", "n"], lines), src=pointer, dst=pointer, n=tl.int32).function
    assert accessed_parameters(function, Effect.WRITE) == {1}


def test_code_grows_linearly_with_nested_returns():
    def count_ops(repeats):
        lines = [f"if n > {i}:\n    if tl.load(p) > {i}:\n        return\ntl.store(p, n)" for i in range(repeats)]
        built = translate(make_kernel(["p", "n"], lines), p=tl.pi32_t, n=tl.int32)
        return sum(1 for _ in built.function.body.walk())

    assert count_ops(20) <= 2 * count_ops(10)


def test_long_kernels_and_long_expressions():
    lines = [*(["n = n * 3 + 1"] * 3000), f"tl.store(p, {' + '.join(['n'] * 800)})"]
    function = translate(make_kernel(["p", "n"], lines), p=tl.pi32_t, n=tl.int32).function
    assert sum(op.opcode == "add" for op in function.body.ops) == 3000 + 799
