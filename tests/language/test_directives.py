import contextlib
import ctypes
import re

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import assert_matches, make_kernel, normal, translate
from torch_tiles.codegen.analysis.facts import analyze


@tt.jit
def copy_listed(src, starts, dst):
    i = tl.arange(0, 64)
    places = tl.max_contiguous(tl.multiple_of(tl.load(starts + i), 8), [8])
    group = tl.max_constancy(tl.load(starts + i) // 8, 8)
    tl.assume(tl.program_id(0) >= 0)
    tl.store(dst + i, tl.load(src + places) + group + tl.multiple_of(16, 16))


def test_true_hints_change_no_value(device):
    src, places = normal(64), torch.arange(64).view(8, 8).flip(0).flatten().int()
    dst = torch.zeros(64, device=device)
    copy_listed[(1,)](src.to(device), places.to(device), dst)
    assert_matches(dst, src[places] + places // 8 + 16)


def test_hints_reach_the_index_facts():
    function = translate(copy_listed, src=tl.pi32_t, starts=tl.pi32_t, dst=tl.pi32_t).function
    facts = analyze(function)
    _, places, group = (facts[op.result] for op in function.body.ops if op.opcode == "hint")
    assert (places.aligned_run(0), group.constancy(0)) == (8, 8)


def test_hints_whose_results_are_discarded_still_count(ptx_device):
    @tt.jit
    def kernel(src, start, dst):
        places = tl.load(start) + tl.arange(0, 512)
        tl.max_contiguous(tl.multiple_of(places, 4), 4)
        for row in range(2):
            tl.multiple_of(places, 4)
            tl.store(dst + row * 512 + tl.arange(0, 512), tl.load(src + places))

    src, dst = normal(520).to(ptx_device), torch.zeros(2, 512, device=ptx_device)
    ptx = kernel[(1,)](src, torch.tensor([8], dtype=torch.int32, device=ptx_device), dst).ptx
    assert re.search(r"ld\.global\S*\.v4", ptx)
    assert torch.equal(dst, src[8:].expand(2, -1))


def test_a_result_that_must_be_used_cannot_be_discarded():
    @tt.must_use_result("it changes nothing in place")
    @tt.jit
    def doubled(x):
        return x * 2

    @tt.jit
    def kernel(p, DISCARDS: tl.constexpr):
        tl.store(p, doubled(tl.load(p)))
        if DISCARDS:
            doubled(tl.load(p))

    kernel[(1,)](x := torch.ones(1), False)
    assert x.item() == 2
    with pytest.raises(tt.CompilationError, match=r"(?s)result of doubled is not being used.*changes nothing in place"):
        kernel[(1,)](x, True)


def test_static_print_shows_constants_and_types(capsys):
    translate(make_kernel(["N"], ["tl.static_print('size', N, tl.arange(0, N), sep='|')"]), N=6)
    assert capsys.readouterr().out == "size|6|int32[6]\n"


def test_device_print_shows_each_element_once(device, capfd):
    @tt.jit
    def kernel(p):
        x = tl.load(p + tl.arange(0, 3))
        tl.device_print('100%d "é"', x)
        tl.device_print("bits", x + 1, hex=True)
        print("half", tl.sum(x) * 0.5)
        print("", tl.arange(0, 11)[None, :])

    kernel[(1,)](torch.tensor([1701, 1702, 1704], dtype=torch.int32, device=device))
    if device == "cuda":
        torch.cuda.synchronize()
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr().out
    assert sorted(re.findall(r'100%d "é".*?(170\d)', printed)) == ["1701", "1702", "1704"]
    assert sorted(re.findall(r"bits.*?0x0*(6a.)", printed)) == ["6a6", "6a7", "6a9"]
    assert printed.count("pid (0, 0, 0) idx () half: 2553.5") == printed.count("pid (0, 0, 0) idx (0,  7): 7\n") == 1


@tt.jit
def check_positive(p, n):
    i = tl.arange(0, 8)
    tl.device_assert(tl.load(p + i) > 0, "values must be positive", mask=i < n)
    assert n < 8, "too many"
    tl.store(p + i, n)


def test_device_asserts_skip_masked_elements(device):
    values = torch.tensor([1, 2, 3, -4, 5, 6, 7, 8], device=device)
    check_positive[(1,)](values, 3)
    assert values.tolist() == [3] * 8


# A failed assertion on a GPU ends the CUDA context, and every later test with it.
@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize(("last", "message"), [(-1, "values must be positive"), (1, "too many")])
def test_a_failed_device_assert_is_a_fault(emulated, last, message):
    with tt.emulate() if emulated else contextlib.nullcontext(), pytest.raises(tt.KernelFault, match=message):
        check_positive[(1,)](torch.tensor([1] * 7 + [last]), 8)
