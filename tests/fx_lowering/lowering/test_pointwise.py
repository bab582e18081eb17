"""Pointwise ops at the edges of their types."""

import torch

from tests.fx_lowering.harness import check_lowered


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
