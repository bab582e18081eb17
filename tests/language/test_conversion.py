import math

import pytest
import torch

import torch_tiles.language as tl
from tests.language.float_formats import CODES, e4b15_codes, e4b15_values, halves_at_every_tie, toward_zero
from tests.language.harness import (
    FLOATS,
    SIGNED,
    UNSIGNED,
    check,
    integers,
    make_kernel,
    normal,
    random_bits,
    tl_name,
    translate,
)

ALL_TYPES = [torch.bool, *SIGNED, *UNSIGNED, *FLOATS]


@pytest.mark.parametrize(
    ("a", "b", "expression", "result"),
    [
        (tl.bfloat16, tl.int8, "a * 0.5", tl.bfloat16),
        (tl.int8, tl.int8, "a + 1", tl.int8),
        (tl.uint8, tl.int8, "a + 255", tl.uint8),
        (tl.uint8, tl.int8, "a + -1", tl.int32),
        (tl.int64, tl.int8, "a * 0x9E3779B97F4A7C15", tl.uint64),
        (tl.int8, tl.int8, "a + 1.5", tl.float32),
        (tl.int1, tl.int8, "a + 1", tl.int32),
        (tl.bfloat16, tl.int8, "a * local", tl.float32),
        (tl.bfloat16, tl.int8, "a * constant", tl.bfloat16),
        (tl.float16, tl.bfloat16, "a + b", tl.float16),
        (tl.float16, tl.float32, "a + b", tl.float32),
        (tl.float64, tl.int64, "a + b", tl.float64),
        (tl.float16, tl.int64, "a + b", tl.float16),
        (tl.bfloat16, tl.int32, "a + b", tl.float32),
        (tl.int32, tl.uint32, "a + b", tl.uint32),
        (tl.int64, tl.uint32, "a + b", tl.int64),
        (tl.int8, tl.int1, "a + b", tl.int8),
        (tl.int64, tl.int64, "a / b", tl.float32),
        (tl.float16, tl.float16, "a / b", tl.float32),
        (tl.bfloat16, tl.int8, "a / 2", tl.float32),
        (tl.float64, tl.float16, "a / b", tl.float64),
        (tl.float8e5, tl.float8e5, "a * b", tl.float16),
        (tl.float8e5, tl.int8, "tl.where(b > 0, a, 0.0)", tl.float8e5),
        (tl.float16, tl.int8, "tl.where(b > 0, 1, 2.0)", tl.float32),
        (tl.float16, tl.int8, "tl.program_id(0)", tl.int32),
    ],
)
def test_promotion(a, b, expression, result):
    lines = [
        "local = 0.5",
        "constant: tl.constexpr = 0.5",
        f"value = {expression}",
        "tl.static_assert(value.dtype == result, f'{value}')",
    ]
    translate(make_kernel(["a", "b"], lines, result=result), a=a, b=b)


def test_types_answer_tritons_questions():
    assert tl.dtype("fp16") == tl.float16 and tl.float16.is_fp16() and not tl.bfloat16.is_fp16()
    assert (tl.bfloat16.primitive_bitwidth, tl.bfloat16.fp_mantissa_width, tl.float8e4b15.exponent_bias) == (16, 7, 15)
    assert (tl.int8.get_int_min_value(), tl.uint16.get_int_max_value()) == (-128, 65535)
    assert tl.float8e4 == tl.float8e4nv and tl.void.is_void() and tl.uint8.is_int_unsigned()
    assert tl.pi32_t == tl.pointer_type(tl.int32) and tl.pi32_t.is_ptr() and not tl.pi32_t.is_int()
    assert tl.function_type([tl.int32], [tl.float32]).param_types == [tl.float32]
    with pytest.raises(ValueError, match="'float' is no dtype"):
        tl.dtype("float")
    facts = [
        "p.type.element_ty == p.dtype.element_ty == tl.float16",
        "x.type == tl.block_type(tl.float16, [4]) and x.type.scalar.is_fp16() and x.type.is_block()",
        "x.shape == [4] and x.numel == 4 and len(x.shape) == 1",
        "isinstance(x, tl.tensor) and isinstance(x.dtype, tl.dtype) and isinstance(3, tl.constexpr)",
    ]
    lines = ["x = tl.load(p + tl.arange(0, 4))", *(f"tl.static_assert({fact}, {fact!r})" for fact in facts)]
    translate(make_kernel(["p"], lines), p=tl.pointer_type(tl.float16))


@pytest.mark.parametrize("source", ALL_TYPES, ids=str)
def test_casts_to_every_type(device, source):
    if source.is_floating_point:
        x = (normal(32).abs() * 30).clamp(max=127).to(source)
        x[0] = 0
    else:
        x = integers(0, 2, 32).bool() if source == torch.bool else random_bits(32, source)
    check(device, {"x": x}, {f"x.to({tl_name(target)})": x.to(target) for target in ALL_TYPES})


def test_float_to_integer_truncates_and_saturates(device):
    x = torch.tensor([-2.9, 2.9, -0.5, 1e30, -1e30, math.nan])
    expected = {
        "x.to(tl.int32)": torch.tensor([-2, 2, 0, 2**31 - 1, -(2**31), 0], dtype=torch.int32),
        "tl.cast(x, tl.int1)": torch.ones(6, dtype=torch.bool),
        "tl.cast(-2.9, tl.int32)": torch.tensor(-2, dtype=torch.int32),
        "tl.cast(2, tl.int1)": torch.tensor(True),
    }
    check(device, {"x": x}, expected)


def test_bitcasts(device):
    x = normal(16)
    expected = {
        "x.to(tl.int32, bitcast=True)": x.view(torch.int32),
        "x.to(tl.bfloat16).cast(tl.int16, bitcast=True)": x.bfloat16().view(torch.int16),
        "x.to(tl.float64).to(tl.uint64, bitcast=True)": x.double().view(torch.uint64),
        "(x.to(tl.uint32, bitcast=True) ^ 0x80000000).to(tl.float32, bitcast=True)": -x,
    }
    check(device, {"x": x}, expected)


def test_rounding_toward_zero(device):
    x = normal(64, dtype=torch.float64) * 100
    expected = {
        'x.to(tl.float32, fp_downcast_rounding="rtz")': toward_zero(x, torch.float32),
        'x.to(tl.float32).to(tl.float16, fp_downcast_rounding="rtz")': toward_zero(x.float(), torch.float16),
        'x.to(tl.float32).to(tl.bfloat16, fp_downcast_rounding="rtz")': toward_zero(x.float(), torch.bfloat16),
        'x.to(tl.float32, fp_downcast_rounding="rtne")': x.float(),
    }
    check(device, {"x": x}, expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_all_codes_of_pytorchs_fp8_types(device, dtype):
    x = CODES.view(dtype)
    expected = {f"x.to({tl_name(target)})": x.float().to(target) for target in FLOATS}
    expected["tl.abs(x).to(tl.float32)"] = x.float().abs()
    expected["(-x).to(tl.float32)"] = -x.float()
    expected["x > 1"] = x.float() > 1
    check(device, {"x": x}, expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_casts_to_fp8_round_to_even_and_saturate(device, dtype):
    x, largest, name = halves_at_every_tie(), torch.finfo(dtype).max, tl_name(dtype)
    rounded = x.float().clamp(-largest, largest).to(dtype)
    expected = {
        f"x.to({name})": rounded,
        f"x.to(tl.float32).to({name})": rounded,
        f"tl.full([2], 1.5, {name})": torch.full((2,), 1.5).to(dtype),
        f"tl.arange(0, 8).to({name}).to(tl.int32)": torch.arange(8).int(),
    }
    check(device, {"x": x}, expected)


def test_fp8e4b15_casts(device):
    x, single = halves_at_every_tie(), normal(256) * torch.logspace(-6, 1, 256)
    as_fp8, as_codes = "codes.to(tl.float8e4b15, bitcast=True)", ".to(tl.float8e4b15).to(tl.uint8, bitcast=True)"
    expected = {
        **{f"{as_fp8}.to({tl_name(target)})": e4b15_values().to(target) for target in FLOATS},
        f"tl.abs({as_fp8}).to(tl.float64)": e4b15_values().abs(),
        f"x{as_codes}": e4b15_codes(x),
        f"single{as_codes}": e4b15_codes(toward_zero(single, torch.float16)),
    }
    check(device, {"codes": CODES, "x": x, "single": single}, expected)
