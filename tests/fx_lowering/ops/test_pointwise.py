"""Pointwise ops at the edges of their types."""

import pytest
import torch

from tests.fx_lowering.harness import check, check_lowered, compiled


def test_ops_that_jump_see_16_bit_overflow_and_underflow(device):
    def function(*copies):
        jumps = [torch.nan_to_num, torch.isposinf, torch.isneginf, torch.sign, torch.Tensor.bool, torch.logical_not]
        jumps += [lambda y: y.heaviside(y + 3), lambda y: y.norm(0), lambda y: y[:1].any()]
        return [jump(x * x.abs()) for jump, x in zip(jumps, copies, strict=True)]

    x = torch.tensor([1e-5, -1e-5, 300, -300, 1.5, 0], dtype=torch.float16, device=device)
    check_lowered(function, *[x] * 9)


def test_truncation_sees_16_bits_rounded(device):
    check_lowered(lambda x: (x * 255).to(torch.uint8), torch.rand(100, device=device).bfloat16())


def test_a_common_multiple_wraps_as_in_eager(device):
    check_lowered(
        torch.lcm, *(torch.tensor(row, dtype=torch.int8, device=device) for row in ([127, -101, 0], [2, 127, 5]))
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_divided_by_zero_on_a_gpu_are_eagers(dtype, gpu):
    def divisions(a, b):
        return a % b, a.fmod(b), a // b, a.div(b, rounding_mode="trunc")

    a = torch.tensor([0, 1, 7, -1, -7, 2**31, 2**32 - 1, 2**32, -(2**40)], device=gpu).to(dtype)
    check(divisions, a[:, None], torch.tensor([0, 3], dtype=dtype, device=gpu))


@torch.no_grad()
def test_an_optimizers_update_of_one_tensor_is_one_kernel(device):
    def update(weight, gradient, variance, share):
        variance.mul_(0.9).addcmul_(gradient, gradient, value=share)
        weight.addcdiv_(gradient, variance.sqrt() + 1, value=-0.5).add_(gradient, alpha=share)

    tensors = [torch.rand(5, 7, device=device) for _ in range(3)]
    assert len(check_lowered(update, *tensors, 0.1).kernels) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tanh_of_every_16_bit_number_is_within_a_rounding(dtype, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    limits = torch.finfo(dtype)
    got = compiled(lambda x: x.tanh())(x).double()
    torch.testing.assert_close(got, x.double().tanh(), rtol=0.52 * limits.eps, atol=limits.tiny, equal_nan=True)
