import math

import numpy
import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import FLOATS, SIGNED, check, integers, normal


@pytest.mark.parametrize("dtype", [*SIGNED, torch.uint8, *FLOATS], ids=str)
def test_result_types_and_values(device, dtype):
    x = integers(0 if dtype == torch.uint8 else -100, 100, 6, 40, dtype=dtype)
    narrow = dtype.itemsize < 4
    widened = (torch.float32 if dtype.is_floating_point else torch.int32) if narrow else dtype
    summed = dtype if dtype.is_floating_point else torch.uint32 if dtype == torch.uint8 else widened
    unless_bfloat16 = {torch.bfloat16: torch.float32}
    exact = x.double()
    expected = {
        "tl.sum(x, 1)": exact.sum(1).to(summed),
        "x.sum()": exact.sum().to(summed),
        "tl.sum(x, axis=0, keep_dims=True, dtype=tl.float64)": exact.sum(0, keepdim=True),
        "tl.max(x, -1)": exact.amax(1).to(widened),
        "x.min(0)": exact.amin(0).to(widened),
        "tl.max(x, keep_dims=True)": exact.amax().view(1, 1).to(widened),
        "tl.argmax(x, 1)": exact.argmax(1).int(),
        "x.argmin(0, keep_dims=True)": exact.argmin(0, keepdim=True).int(),
        "tl.min(x, 1, return_indices=True)[0]": exact.amin(1).to(unless_bfloat16.get(dtype, dtype)),
        "tl.cumsum(x, 1)": exact.cumsum(1).to(unless_bfloat16.get(dtype, summed)),
    }
    check(device, {"x": x}, expected)


@pytest.mark.parametrize("num_warps", [1, 8])
@pytest.mark.parametrize("shape", [(1,), (768,), (1009,), (64, 3), (2, 5, 96)])
def test_every_axis_of_awkward_shapes(device, shape, num_warps):
    x = integers(-9, 10, *shape)
    expected = {"tl.argmax(x, None)": x.argmax().int()}
    for axis in range(len(shape)):
        expected[f"tl.sum(x, {axis})"] = x.sum(axis).int()
        expected[f"tl.max(x, {axis}, return_indices=True)[1]"] = x.argmax(axis).int()
        expected[f"tl.cumsum(x, {axis})"] = x.cumsum(axis).int()
        expected[f"tl.cumsum(x, {axis}, reverse=True)"] = x.flip(axis).cumsum(axis).flip(axis).int()
    check(device, {"x": x}, expected, num_warps=num_warps)


@pytest.mark.parametrize("num_ctas", [2, 4])
def test_reductions_cross_a_cluster(device, num_ctas):
    x = integers(-1000, 1000, 4096)
    expected = {"x - tl.sum(x, 0)": x - x.sum().int(), "tl.argmax(x, 0)": x.argmax().int()}
    check(device, {"x": x}, expected, num_ctas=num_ctas)


def test_bit_reductions_and_products(device):
    x, factors = integers(0, 2**31, 4, 50), 2.0 ** integers(-1, 2, 4, 50)
    expected = {
        "tl.xor_sum(x, 1)": torch.from_numpy(numpy.bitwise_xor.reduce(x.numpy(), 1)),
        "tl.reduce_or(x, 0)": torch.from_numpy(numpy.bitwise_or.reduce(x.numpy(), 0)),
        "tl.sum(x > 2**30, 1)": (x > 2**30).sum(1).to(torch.uint32),
        "tl.max(x > 2**30, 0)": (x > 2**30).any(0).int(),
        "tl.cumprod(factors, 1)": factors.cumprod(1),
        "factors.cumprod(reverse=True)": factors.flip(0).cumprod(0).flip(0),
    }
    check(device, {"x": x, "factors": factors}, expected)


def test_extrema_ignore_nan(device):
    x = torch.tensor([[math.nan, 1, 3, 3, -2], [2, math.nan, -1, math.nan, -1], [math.nan] * 5])
    expected = {
        "tl.max(x, 1)": torch.tensor([3, 2, math.nan]),
        "tl.min(x, 1)": torch.tensor([-2, -1, math.nan]),
        "tl.argmax(x, 1)": torch.tensor([2, 0, 0]).int(),
        "tl.argmin(x, 1)": torch.tensor([4, 2, 0]).int(),
    }
    check(device, {"x": x}, expected)


@tt.jit
def welford(mean_a, m2_a, count_a, mean_b, m2_b, count_b):
    count, delta = count_a + count_b, mean_b - mean_a
    return mean_a + delta * count_b / count, m2_a + m2_b + delta * delta * count_a * count_b / count, count


@tt.jit
def larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@tt.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


def test_combiners_over_tuples(device):
    x = normal(3, 200, dtype=torch.float64)
    moments = "tl.reduce((x, tl.zeros_like(x), tl.full([], 1, tl.float64)), 1, welford, keep_dims=True)"
    expected = {
        f"{moments}[0]": x.mean(1, keepdim=True),
        f"{moments}[1]": x.var(1, keepdim=True) * 199,
        "tl.reduce(x, None, larger_magnitude)": x.flatten()[x.abs().argmax()],
        "x.reduce(0, tl.maximum)": x.amax(0),
    }
    check(device, {"x": x}, expected, rtol=1e-12, names={"welford": welford, "larger_magnitude": larger_magnitude})


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_keeps_the_order_of_a_combiner_that_does_not_commute(device, reverse):
    scales, shifts = integers(0, 2, 3, 300) * 2 - 1, integers(-9, 10, 3, 300, seed=1)
    states, state = torch.empty_like(shifts), 0
    for step in reversed(range(300)) if reverse else range(300):
        states[:, step] = state = state * scales[:, step] + shifts[:, step]
    expected = {f"tl.associative_scan((scales, shifts), 1, compose, reverse={reverse})[1]": states}
    check(device, {"scales": scales, "shifts": shifts}, expected, names={"compose": compose})


@tt.jit
def add_amounts(a, b):
    tl.device_assert(a > 0, "an amount is not positive")
    if b > 100_000:
        tl.device_assert(a + b > 100_000)
    assert b > 0, "an amount is not positive"
    return a + b


@pytest.mark.parametrize("fold", ["tl.reduce", "tl.associative_scan"])
def test_a_combiner_asserts_on_the_elements_alone(device, target, fold):
    x = torch.arange(1, 3 * 77 + 1, dtype=torch.int32).view(3, 77)
    total = torch.sum if fold == "tl.reduce" else torch.cumsum
    expected = {f"{fold}(x, {axis}, add_amounts)": total(x, axis).int() for axis in (0, 1)}
    check(device, {"x": x}, expected, names=globals())
    if target != "gpu":  # where a failed assert ends the process's use of CUDA
        x[1, 76] = -1
        with pytest.raises(tt.KernelFault, match="an amount is not positive"):
            check(device, {"x": x}, expected, names=globals())
