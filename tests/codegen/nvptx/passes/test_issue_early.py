"""Loads and writes that move up past dots. The numbers are small integers, so results are exact."""

import re

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.codegen.nvptx.passes.test_stage_operands import integers, square


@tt.jit
def phases(a, b, c, out, copies, OVERWRITES: tl.constexpr):
    left = tl.load(square(a))
    first = tl.dot(left, left)
    if OVERWRITES:
        tl.store(square(c), left)
    second = tl.dot(left * 2, tl.load(square(b)))
    total = first + second * tl.load(square(c))
    tl.store(square(out), total)
    tl.store(square(copies), first.to(tl.float16))
    tl.store(square(copies, 1), second.to(tl.float16))


@pytest.mark.parametrize("num_warps", [2, 4])
@pytest.mark.parametrize("overwrites", [False, True])
def test_loads_start_before_the_first_dot_unless_a_store_could_change_them(ptx_device, overwrites, num_warps):
    a, b, c = (integers(64, 64, device=ptx_device) for _ in range(3))
    out, copies = torch.empty(64, 64, device=ptx_device), torch.empty(2, 64, 64, device=ptx_device).half()
    first, second = a.float() @ a.float(), 2 * a.float() @ b.float()
    expected = first + second * (a if overwrites else c)
    ptx = phases[(1,)](a, b, c, out, copies, overwrites, num_warps=num_warps).ptx
    assert torch.equal(out, expected) and torch.equal(copies, torch.stack([first, second]).half())
    after_a_dot = ptx[re.search(r"mma\.sync|mma_async", ptx).start() :]
    assert bool(re.search(r"cp\.async\.c|ld\.global", after_a_dot)) == overwrites


def test_neighbouring_stores_share_a_barrier_and_fp32_accumulators_need_none():
    x = integers(64, 64)
    ptx = phases.compile(x, x.clone(), x.clone(), x.float(), x.clone(), False, target="sm_90").ptx
    assert ptx.count("follows a shared write by convert") == 1
    assert "st.shared" not in ptx  # the 16-bit tiles go by stmatrix
