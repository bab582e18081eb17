import math

import pytest
import torch

import torch_tiles as tt
from tests.language.harness import check, integers

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
STORAGE = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16, "fp16": torch.float16}
M, N, K = 16, 32, 64


def operand(lines, format, k_pack, seed):
    """Stored as [lines, K], and its values. Every format holds them, so that the sums are exact."""
    codes = integers(0, 16, lines, K, dtype=torch.uint8, seed=seed)
    values = E2M1[codes.long()]
    if format != "e2m1":
        return values.to(STORAGE[format]), values
    return (codes[:, ::2] | codes[:, 1::2] << 4 if k_pack else codes[::2] | codes[1::2] << 4), values


@pytest.mark.parametrize(
    ("left", "right", "k_pack"),
    [("e2m1", "e4m3", True), ("e2m1", "e2m1", False), ("fp16", "e2m1", True), ("e5m2", "bf16", True)],
)
def test_formats_and_scales(device, left, right, k_pack):
    (a, x), (b, y) = operand(M, left, k_pack, 0), operand(N, right, k_pack, 1)
    powers = integers(125, 130, M, K // 32, dtype=torch.uint8)
    powers[3, 1] = 255
    fractions = integers(1, 8, N, K // 16, dtype=torch.float32) / 2
    x_scales = torch.where(powers == 255, math.nan, 2.0 ** (powers - 127.0)).repeat_interleave(32, 1)
    y_scales, packing = fractions.repeat_interleave(16, 1), f"lhs_k_pack={k_pack}, rhs_k_pack={k_pack}"
    expected = {
        f"tl.dot_scaled(a, s, {left!r}, b, None, {right!r}, {packing})": (x * x_scales) @ y.T,
        f"tl.dot_scaled(a, None, {left!r}, b, t, {right!r}, tl.full([{M}, {N}], 1, tl.float32), {packing})": (
            x @ (y * y_scales).T + 1
        ),
    }
    check(device, {"a": a, "b": b.T, "s": powers, "t": fractions.to(torch.float8_e4m3fn)}, expected)


def test_the_ends_of_a_scales_range(device):
    inputs = {
        "a": torch.tensor([2.0**127, 2.0**-126], dtype=torch.bfloat16)[:, None].expand(2, 32),
        "s": torch.tensor([[0], [254]], dtype=torch.uint8),
        "b": torch.ones(32, 1, dtype=torch.bfloat16),
    }
    check(device, inputs, {"tl.dot_scaled(a, s, 'bf16', b, None, 'bf16')": torch.tensor([[32.0], [64.0]])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a, s, 'e3m2', a.T, None, 'e4m3'", "lhs_format cannot be 'e3m2'"),
        ("a, s, 'bf16', a.T, None, 'e4m3'", "lhs holds uint8, which is not the format 'bf16'"),
        (
            "a, None, 'e4m3', a.T, s.T, 'e4m3'",
            r"rhs_scale has shape \[2, 16\], but 16 lines of 64 need a scale for each 32",
        ),
        ("a, s * 1.0, 'e4m3', a.T, None, 'e4m3'", "lhs_scale cannot hold fp32"),
        ("a, s, 'e4m3', a.T, None, 'e4m3', lhs_k_pack=False", "e4m3 is not packed"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    inputs = {"a": torch.zeros(M, K, dtype=torch.uint8), "s": torch.zeros(M, 2, dtype=torch.uint8)}
    with pytest.raises(tt.CompilationError, match=message):
        check("cpu", inputs, {f"tl.dot_scaled({arguments})": torch.zeros(M, M)})
