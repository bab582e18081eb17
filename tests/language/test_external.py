import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import check, integers, make_kernel, normal, random_bits


def call(asm, constraints, args, dtype, pack=1):
    return f"tl.inline_asm_elementwise({asm!r}, {constraints!r}, [{args}], {dtype}, is_pure=True, pack={pack})"


def test_inline_assembly(ptx_device):
    x, y, f = integers(-1000, 1000, 40), integers(-1000, 1000, 40, seed=1), normal(40)
    two_results = call("add.s32 $0, $2, $3; cvt.rn.f32.s32 $1, $3;", "=&r,=f,r,r", "x, y", "(tl.int32, tl.float32)")
    expected = {
        call("mad.lo.s32 $0, $1, $2, $3;", "=r,r,r,r", "x, y, 5", "tl.int32"): x * y + 5,
        call("neg.f32 $0, $1;", "=f,f", "f", "tl.float32"): -f,
        call("abs.f32 $0, $1;", "=r, r", "f", "tl.float32"): f.abs(),
        call("mul.wide.s32 $0, $1, $1;", "=l,r", "x", "tl.int64"): x.long() ** 2,
        call("cvt.rn.f16.f32 $0, $1;", "=h,f", "f", "tl.float16"): f.half(),
        f"{two_results}[0]": x + y,
        f"{two_results}[1]": y.float(),
    }
    check(ptx_device, {"x": x, "y": y, "f": f}, expected)


@pytest.mark.parametrize("size", [6, 1024])
def test_packed_elements_share_registers(ptx_device, size):
    codes, halves = random_bits(size, torch.uint8), normal(size, dtype=torch.float16)
    widen = " ".join(f"bfe.u32 ${i}, $4, {8 * i}, 8;" for i in range(4))
    expected = {
        call("and.b32 $0, $1, 0x0f0f0f0f;", "=r,r", "codes", "tl.uint8", 4): codes & 15,
        call("add.f16x2 $0, $1, $1;", "=r,r", "halves", "tl.float16", 2): halves * 2,
        call(widen, "=&r,=&r,=&r,=&r,r", "codes", "tl.int32", 4): codes.int(),
    }
    check(ptx_device, {"codes": codes, "halves": halves}, expected)


def test_assembly_that_does_not_assemble_is_reported_at_its_call():
    kernel = make_kernel(["p"], [f"tl.store(p, {call('frobnicate.b32 $0, $1;', '=r,r', 'tl.load(p)', 'tl.int32')})"])
    with pytest.raises(tt.CompilationError, match="frobnicate") as caught:
        kernel.compile(torch.zeros(1, dtype=torch.int32), target="sm_90").registers  # noqa: B018
    assert caught.value.location.line == 3 and caught.value.hint


def test_the_cpu_refuses_assembly():
    kernel = make_kernel(["p"], ["tl.store(p, cuda.smid())"])
    with pytest.raises(tt.CompilationError, match=r"tt\.emulate\(\)"):
        kernel.compile(torch.zeros(1, dtype=torch.int32), target="cpu")


def test_extern_elementwise_picks_a_symbol_by_type(device):
    table = {(tl.float32,): ("__nv_tanhf", tl.float32), (tl.float64,): ("__nv_tanh", tl.float64)}
    x = normal(16)
    expected = {
        'tl.extern_elementwise("", "", [x], table, is_pure=True)': x.tanh(),
        'tl.extern_elementwise("libdevice", "", [x.to(tl.float64)], table, True)': x.double().tanh(),
    }
    check(device, {"x": x}, expected, rtol=1e-6, names={"table": table})


def test_a_python_wrapper_of_an_external_function_takes_tiles(device):
    @tl.core.extern
    def tanh(x, _semantic=None):
        table = {(tl.core.dtype("fp32"),): ("__nv_tanhf", tl.core.dtype("fp32"))}
        return tl.core.extern_elementwise("", "", [x], table, is_pure=True, _semantic=_semantic)

    x = normal(16)
    check(device, {"x": x}, {"tanh(x) + 1": x.tanh() + 1}, atol=1e-6, names={"tanh": tanh})
