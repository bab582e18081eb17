"""Without a GPU: results against Python's integers and fractions, and against PyTorch."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.emulator.forms import BLOCKS, build, case_of
from tests.emulator.harness import emulate, kernel
from tests.emulator.operands import operand
from torch_tiles.emulator.kernel import TYPES, UNSIGNED

TORCH_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
TORCH_TYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def run(name):
    """Give a form's operands and first result, as bits."""
    case = case_of(name)
    ptx, arguments = build([case])
    operands = [operand(each, position) for position, each in enumerate(case.inputs)]
    return case, operands, emulate(ptx, BLOCKS, **arguments)["outputs"]


def values(bits, name):
    stored = bits.astype(UNSIGNED[TYPES[name].itemsize])
    if name in TORCH_TYPES:
        return torch.from_numpy(stored.view(np.uint8)).view(TORCH_TYPES[name]).double().numpy()
    return stored.view(TYPES[name])


def rounded(exact, name, mode):
    info = torch.finfo(TORCH_TYPES[name])
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    quantum = max(Fraction(2) ** exponent, Fraction(info.tiny)) * Fraction(info.eps)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / quantum) * quantum
    if abs(result) <= info.max:
        return float(result)
    stops = mode == "rz" or mode == ("rm" if exact > 0 else "rp")
    return (info.max if stops else math.inf) * (1 if exact > 0 else -1)


EXACT = {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "cvt": lambda a: a}
EXACT["fma"] = lambda a, b, c: a * b + c
MODES = ("rn", "rz", "rm", "rp")


@pytest.mark.parametrize(
    "name",
    [f"{opcode}.{mode}.{name}" for opcode in ("add", "div", "fma") for mode in MODES for name in ("f32", "f64")]
    + [f"cvt.{mode}.{types}" for mode in MODES for types in ("f32.s64", "f64.u64", "bf16.f64", "f16.f32")]
    + ["fma.rn.f16", "fma.rn.bf16", "mul.rp.f64", "cvt.rn.bf16.s32"],
)
def test_floats_round_once(name):
    opcode, mode, target, *_ = name.split(".")
    case, operands, results = run(name)
    columns = [values(bits, each).tolist() for bits, each in zip(operands, case.inputs, strict=True)]
    for result, *row in zip(values(results[0], target), *columns, strict=True):
        if all(map(math.isfinite, row)) and (opcode != "div" or row[1]):
            assert result == rounded(EXACT[opcode](*map(Fraction, row)), target, mode), row


def truncated(a, b):
    return math.trunc(Fraction(a, b or 5))


def field(a, start, length):
    start, length = start & 255, min(length & 255, 32)
    bits = a >> start & 2**length - 1
    return bits - (bits >> length - 1 << length) if length else 0


def permuted(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selectors >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes(
        bytes(source[pick] if pick < 8 else 255 * (source[pick - 8] > 127) for pick in picks), "little"
    )


INTEGER_FORMS = {
    "mul.hi.s64": lambda a, b: a * b >> 64,
    "mul.hi.u64": lambda a, b: a * b >> 64,
    "mad.wide.s32": lambda a, b, c: a * b + c,
    "mul24.lo.s32": lambda a, b: field(a, 0, 24) * field(b, 0, 24),
    "div.s32": truncated,
    "rem.s64": lambda a, b: a - truncated(a, b) * (b or 5),
    "sad.s32": lambda a, b, c: abs(a - b) + c,
    "shl.b16": lambda a, count: a << min(count, 16),
    "shr.s64": lambda a, count: a >> count,
    "shf.l.wrap.b32": lambda a, b, count: (b << 32 | a) << count % 32 >> 32,
    "shf.r.clamp.b32": lambda a, b, count: (b << 32 | a) >> min(count, 32),
    "bfe.s32": field,
    "bfi.b32": lambda a, b, at, n: b ^ (b ^ a << (at & 255)) & (2 ** (n & 255) - 1) << (at & 255),
    "prmt.b32": permuted,
    "clz.b64": lambda a: 64 - a.bit_length(),
    "popc.b64": int.bit_count,
    "brev.b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "bfind.s32": lambda a: max(a, ~a).bit_length() - 1,
    "cvt.sat.s16.u64": lambda a: min(a, 32767),
    "cvt.u64.s8": lambda a: a,
    "addc.cc.u32": lambda a, b, carry: a + b + carry,
    "cvt.rzi.s32.f32": lambda a: int(max(-(2**31), min(a, 2**31 - 1))) if a == a else 0,
    "cvt.rni.u64.f64": lambda a: round(max(0, min(a, 2**64 - 1))) if a == a else 2**63,
}


@pytest.mark.parametrize("name", INTEGER_FORMS)
def test_integer_results(name):
    case, operands, results = run(name)
    columns = [values(bits, each).tolist() for bits, each in zip(operands, case.inputs, strict=True)]
    modulus = 256 ** TYPES[case.outputs[0]].itemsize
    assert results[0].tolist() == [INTEGER_FORMS[name](*row) % modulus for row in zip(*columns, strict=True)]


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_fp8_conversions_match_pytorch(name):
    _, (high, _), results = run(f"cvt.rn.satfinite.{name}x2.f32")
    largest = torch.finfo(TORCH_TYPES[name]).max
    expected = torch.from_numpy(values(high, "f32")).float().clamp(-largest, largest).to(TORCH_TYPES[name])
    np.testing.assert_array_equal(values(results[0] >> np.uint64(8), name), expected.double().numpy())
    _, (packed,), results = run(f"cvt.rn.f16x2.{name}x2")
    np.testing.assert_array_equal(values(results[0], "f16"), values(packed, name))


@pytest.mark.parametrize(
    ("name", "nan"), [("add.rn.f32", 0x7FFFFFFF), ("mul.rn.bf16", 0x7FFF), ("max.NaN.f16", 0x7FFF)]
)
def test_nan_results_have_the_gpus_bits(name, nan):
    case, _, results = run(name)
    assert set(results[0][np.isnan(values(results[0], case.outputs[0]))].tolist()) == {nan}


def test_ldmatrix_and_mma_multiply_row_major_matrices():
    body = """mad.wide.u32 %d0, %t, 16, %a; mad.lo.u32 %r0, %t, 16, %s;
        cp.async.cg.shared.global [%r0], [%d0], 16; cp.async.wait_all; bar.sync 0;
        and.b32 %r1, %t, 15; bfe.u32 %r2, %t, 4, 1; mad.lo.u32 %r0, %r1, 2, %r2; mad.lo.u32 %r0, %r0, 16, %s;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r0];
        mad.lo.u32 %r0, %r1, 32, %s; shr.u32 %r2, %t, 5; mad.lo.u32 %r0, %r2, 16, %r0;
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r8, %r9}, [%r0+512]; mov.b32 %r3, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
            {%r10, %r11, %r12, %r13}, {%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r3, %r3, %r3, %r3};
        bfe.u32 %r0, %t, 2, 3; and.b32 %r1, %t, 3; mad.lo.u32 %r1, %r2, 4, %r1; mad.lo.u32 %r0, %r0, 8, %r1;
        mad.wide.u32 %d0, %r0, 8, %x; st.v2.b32 [%d0], {%r10, %r11}; st.v2.b32 [%d0+512], {%r12, %r13};"""
    a, b = both = np.random.default_rng(0).integers(-8, 8, (2, 16, 16)).astype(np.float16)
    result = emulate(kernel(body, "a x"), 1, a=both, x=np.zeros((16, 16), np.float32))["x"]
    np.testing.assert_array_equal(result, a @ b + 1)


@pytest.mark.parametrize(("scale", "kept"), [(1.0, True), (2.0**-140, False)])
def test_contended_float_atomics_add_in_turn_and_flush_subnormals(scale, kept):
    terms = (np.random.default_rng(0).random(128) * scale).astype(np.float32)
    body = "ld.global.f32 %r0, [%y_i]; atom.global.add.f32 %r1, [%x], %r0; st.global.f32 [%y_i], %r1;"
    result = emulate(kernel(body, "x y"), 2, x=np.zeros(1, np.float32), y=terms)
    np.testing.assert_array_equal([*result["y"], *result["x"]], [0, *np.cumsum(terms) * kept])


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("rcp.approx.ftz.f64 %d0, 0dFFF0000000000001", 0x8000000000000000),
        ("bfe.u64 %d0, 1, 0, 0x100", 1),
        ("bfe.u64 %d0, 7, 0x40000000, 0x18", 0),
        ("bfe.s64 %d0, 0x21, 0x8001, 0x7f", 0),
        ("bfe.s64 %d0, 0x99d61739e4def8e3, 0xa78331d, 0x9c0ff544", 2**64 - 1),
        ("bfi.b64 %d0, 1, 0, 0x100, 0x41", 0),
        ("bfi.b64 %d0, 2, 0x41, 0x1000001, 0x40", 0x41),
        ("cvt.rm.ftz.f16.f32 %d0, 0f80000001", 0x8001),
        ("cvt.rp.ftz.sat.f16.f32 %d0, 0f007FFFFF", 1),
    ],
)
def test_results_of_an_h200_that_the_isa_does_not_predict(instruction, expected):
    result = emulate(kernel(f"{instruction}; st.global.b64 [%x], %d0;"), 1, x=np.zeros(1, np.uint64))
    assert result["x"].item() == expected
