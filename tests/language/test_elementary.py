from fractions import Fraction

import mpmath
import pytest
import torch

from tests.language.harness import FLOATS, SIGNED, UNSIGNED, check, normal, random_bits

REFERENCES = {
    "exp": mpmath.exp,
    "exp2": lambda x: 2**x,
    "log": mpmath.log,
    "log2": lambda x: mpmath.log(x, 2),
    "cos": mpmath.cos,
    "sin": mpmath.sin,
    "sqrt": mpmath.sqrt,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "erf": mpmath.erf,
    "floor": mpmath.floor,
    "ceil": mpmath.ceil,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("spelling", ["tl.{}({})", "tl.math.{}({})", "{1}.{0}()"])
def test_functions_agree_with_mpmath(device, dtype, spelling):
    x = normal(48, dtype=dtype) * 2
    inputs, expected = {"x": x, "positive": x.abs()}, {}
    with mpmath.workprec(100):
        for name, reference in REFERENCES.items():
            argument = "positive" if "log" in name or "sqrt" in name else "x"
            values = [float(reference(mpmath.mpf(value))) for value in inputs[argument].tolist()]
            expected[spelling.format(name, argument)] = torch.tensor(values, dtype=dtype)
    check(device, inputs, expected, rtol=6 * torch.finfo(dtype).eps)


def test_special_values(device):
    x = torch.tensor([0.0, -1.0, float("inf"), -float("inf"), float("nan"), 200.0, -200.0, 1.0])
    expected = {f"tl.{name}(x)": getattr(torch, name)(x) for name in ("exp", "log", "sqrt", "rsqrt", "erf", "floor")}
    check(device, {"x": x}, expected, rtol=1e-6)


def test_ieee_rounded_forms_are_exact(device):
    x, y = normal(512).abs(), normal(512, seed=1)
    quotient = (x.double() / y.double()).float()
    expected = {
        "tl.div_rn(x, y)": quotient,
        "tl.fdiv(x, y, ieee_rounding=True)": quotient,
        "tl.sqrt_rn(x)": x.double().sqrt().float(),
        "tl.math.sqrt_rn(4)": torch.tensor(2.0),
    }
    check(device, {"x": x, "y": y}, expected)
    check(device, {"x": x, "y": y}, {"tl.fdiv(x, y)": quotient}, rtol=3e-7)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fma_rounds_once(device, dtype):
    x, y = 1 + normal(32, dtype=dtype).abs(), 1 + normal(32, dtype=dtype, seed=1).abs()
    z = -(x * y)
    errors = [
        Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in zip(x.tolist(), y.tolist(), z.tolist(), strict=True)
    ]
    assert any(errors)
    check(device, {"x": x, "y": y, "z": z}, {"tl.fma(x, y, z)": torch.tensor(list(map(float, errors)), dtype=dtype)})


@pytest.mark.parametrize("dtype", SIGNED[2:] + UNSIGNED[2:], ids=str)
def test_umulhi_reads_its_operands_as_unsigned(device, dtype):
    unsigned = torch.uint32 if dtype.itemsize == 4 else torch.uint64
    x, y = random_bits(32, unsigned), random_bits(32, unsigned, seed=1)
    high = [a * b >> 8 * dtype.itemsize for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    expected = {"tl.umulhi(x, y)": torch.tensor(high, dtype=unsigned).view(dtype)}
    check(device, {"x": x.view(dtype), "y": y.view(dtype)}, expected)
