import importlib

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.float_formats import CODES, e4b15_codes, e4b15_values, halves_at_every_tie, toward_zero
from tests.language.harness import assert_matches, check, normal
from torch_tiles.language.extra import cuda, libdevice


@pytest.mark.parametrize("num_warps", [1, 8])
def test_thread_counts_are_compile_time_values(device, num_warps):
    expected = {
        "tl.arange(0, cuda.num_threads())": torch.arange(32 * num_warps).int(),
        "tl.arange(0, tl.extra.cuda.num_warps())": torch.arange(num_warps).int(),
    }
    check(device, {}, expected, num_warps=num_warps)


def test_the_clock_advances_and_programs_name_their_multiprocessor(ptx_device):
    @tt.jit
    def kernel(out):
        start = cuda.globaltimer()
        now = start
        while now == start:
            now = cuda.globaltimer()
        tl.static_assert(now.dtype == tl.int64 and cuda.smid().dtype == tl.int32)
        tl.store(out + tl.program_id(0) * 2, now - start)
        tl.store(out + tl.program_id(0) * 2 + 1, cuda.smid())

    out = torch.full((4, 2), -1, device=ptx_device)
    kernel[(4,)](out, num_warps=1)
    elapsed, multiprocessors = out.cpu().T
    assert (elapsed > 0).all() and (multiprocessors >= 0).all() and (multiprocessors < 256).all()


def test_fp8e4b15_conversions(ptx_device):
    x, single = halves_at_every_tie(), normal(256) * torch.logspace(-6, 1, 256)
    fp8, as_codes = "codes.to(tl.float8e4b15, bitcast=True)", ".to(tl.uint8, bitcast=True)"
    expected = {
        f"cuda.convert_fp8e4b15_to_float16({fp8})": e4b15_values().half(),
        f"cuda.convert_custom_float8_sm80({fp8}, tl.float32)": e4b15_values().float(),
        f"cuda.convert_float16_to_fp8e4b15(x, has_minx2=True){as_codes}": e4b15_codes(x),
        f"cuda.convert_custom_float8_sm70(x, tl.float8e4b15){as_codes}": e4b15_codes(x),
        f'cuda.convert_custom_float8(single, tl.float8e4b15, "rtne", True){as_codes}': e4b15_codes(
            toward_zero(single, torch.float16)
        ),
    }
    check(ptx_device, {"codes": CODES, "x": x, "single": single}, expected)


def test_bytes_can_be_passed_as_fp8e4b15(device):
    @tt.jit
    def kernel(src, dst):
        i = tl.arange(0, 256)
        tl.store(dst + i, tl.load(src + i))

    values, codes = torch.empty(256, device=device), torch.empty(256, dtype=torch.uint8, device=device)
    kernel[(1,)](tt.reinterpret(CODES.to(device), tl.float8e4b15), values)
    kernel[(1,)](values, tt.reinterpret(codes, tl.float8e4b15))
    assert_matches(values, e4b15_values().float())
    assert_matches(codes, e4b15_codes(e4b15_values()))


def test_libdevice_can_be_imported_through_cuda():
    assert importlib.import_module("torch_tiles.language.extra.cuda.libdevice") is libdevice is cuda.libdevice


@tt.jit
def copy_with_prefetch(src, dst, count, SHAPE: tl.constexpr):
    at = tl.arange(0, 256)
    cuda.prefetch(src + 3 + tl.zeros(SHAPE, tl.int32), count)
    tl.store(dst + at, tl.load(src + at))


@pytest.mark.parametrize("count", [-5, 0, 3, 200])
def test_a_prefetch_changes_no_result(device, count):
    src, dst = torch.randn(256, device=device), torch.zeros(256, device=device)
    copy_with_prefetch[(1,)](src, dst, count, ())
    assert torch.equal(dst, src)


def test_a_prefetch_is_one_instruction_from_sm_90_on_and_takes_one_pointer():
    x = torch.zeros(256)
    counts = [copy_with_prefetch.compile(x, x, 200, (), target=t).ptx.count("prefetch.L2") for t in ("sm_80", "sm_90")]
    assert counts == [0, 1]
    with pytest.raises(tt.CompilationError, match="expected one pointer"):
        copy_with_prefetch.compile(x, x, 200, (4,), target="sm_90")
