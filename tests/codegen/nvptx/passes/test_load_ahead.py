"""Loops whose small loads are made an iteration early. The numbers are small integers, so results are exact."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.codegen.nvptx.test_code_quality import count


@tt.jit
def recur(keys, values, gates, out, start, stop, STEP: tl.constexpr, FEEDS_BACK: tl.constexpr = False):
    rows, columns = tl.arange(0, 128), tl.arange(0, 16)
    state, key_at = tl.zeros([128, 16], tl.float32), keys + rows
    for t in range(start, stop, STEP):
        key = tl.load(key_at, rows < 112, 1.0).to(tl.float32)
        value = tl.load(values + (t - start) * 16 + columns).to(tl.float32)
        state = state * tl.load(gates + (t - start)) + key[:, None] * value
        tl.store(out + (t - start) * 16 + columns, tl.sum(state * key[:, None], 0))
        if FEEDS_BACK:
            tl.store(gates + (t - start) + 1, 2.0)
        key_at += 128 * STEP


def inputs(length, device="cpu"):
    """Each ends with its last step, so the emulator reports a load for a step that does not come."""
    keys, values = (torch.randint(-2, 3, (length, width), device=device).bfloat16() for width in (128, 16))
    return keys, values, torch.randint(-1, 2, (length,), device=device).float(), torch.zeros(length, 16, device=device)


def expected(keys, values, gates, step):
    keys = torch.where(torch.arange(128, device=keys.device) < 112, keys.float(), 1)
    state, out = 0, torch.zeros_like(values, dtype=torch.float32)
    for t in range(0, len(out), step):
        state = state * gates[t] + keys[t, :, None] * values[t]
        out[t] = (state * keys[t, :, None]).sum(0)
    return out


@pytest.mark.parametrize(("start", "length", "step"), [(0, 5, 1), (3, 1, 1), (0, 5, 2), (2**31 - 6, 5, 4)])
def test_a_recurrence_reads_each_step_and_no_more(ptx_device, start, length, step):
    keys, values, gates, out = inputs(length, ptx_device)
    kernel = recur[(1,)](keys, values, gates, out, start, start + length, step, num_warps=1)
    assert torch.equal(out, expected(keys, values, gates, step))
    assert "prefetch.global.L2" in kernel.ptx


def test_a_loop_that_never_runs_reads_nothing(ptx_device):
    short = torch.zeros(1, dtype=torch.bfloat16, device=ptx_device)
    out = torch.zeros(16, device=ptx_device)
    recur[(1,)](short, short.clone(), short.float(), out, 7, 7, 1, num_warps=1)
    assert not out.any()


def test_a_prefetch_far_outside_any_tensor_does_no_harm(ptx_device):
    keys, values, gates, out = inputs(1, ptx_device)
    recur[(1,)](keys, values, gates, out, 0, 1, 1 << 30, num_warps=1)
    assert torch.equal(out, expected(keys, values, gates, 1))


def test_a_load_of_what_the_loop_writes_stays_in_its_iteration(ptx_device):
    keys, values, _, out = inputs(4, ptx_device)
    gates = torch.ones(5, device=ptx_device)
    recur[(1,)](keys, values, gates, out, 0, 4, 1, True, num_warps=1)
    assert torch.equal(out, expected(keys, values, [1, 2, 2, 2], 1))


def test_a_state_that_starts_as_zeros_is_laid_out_for_the_vectors_that_update_it():
    kernel = recur.compile(*inputs(2), 0, 2, 1, num_warps=1, num_stages=1, target="sm_90")
    assert kernel.spills == 0
    assert count(kernel, "ld.global") <= 4
    assert count(kernel, "add.rn.f32") < 32  # the sum of 64 products takes multiply-adds


def test_the_loads_of_a_reduction_stay_where_they_are():
    @tt.jit
    def column_sums(x, out, rows):
        total = tl.zeros([1024], tl.float32)
        for row in range(rows):
            total += tl.load(x + row * 1024 + tl.arange(0, 1024))
        tl.store(out + tl.arange(0, 1024), total)

    kernel = column_sums.compile(torch.ones(1024).half(), torch.ones(1024), 2, target="sm_90")
    assert kernel.ptx.index("ld.global") > kernel.ptx.index("bra") and not count(kernel, "prefetch")
