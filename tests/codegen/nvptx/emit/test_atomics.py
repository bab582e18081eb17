"""Atomics on tiles: their width, what they pay for ordering, and their values where a mask cuts a vector."""

import re

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def accumulate(total, x, old, n, SEM: tl.constexpr = None, BLOCK: tl.constexpr = 2048):
    at = tl.arange(0, BLOCK)
    before = tl.atomic_add(total + at, tl.load(x + at), mask=at < n, sem=SEM)
    if old is not None:
        tl.store(old + at, before)


def atomics_and_fences(kernel):
    return re.findall(r"\b(?:atom|red|fence)\.[\w.]+", kernel.ptx)


@pytest.mark.parametrize(
    ("dtype", "target", "ending", "count"),
    [
        (torch.bfloat16, "sm_90", "noftz.v4.bf16x2", 2),
        (torch.float16, "sm_90", "noftz.v4.f16x2", 2),
        (torch.float32, "sm_90", "v4.f32", 4),
        (torch.float16, "sm_80", "noftz.f16x2", 8),
        (torch.float32, "sm_80", "f32", 16),
        (torch.int32, "sm_90", "u32", 16),
    ],
)
def test_adds_are_as_wide_as_the_hardware_has_and_release_once(dtype, target, ending, count):
    x = torch.empty(2048, dtype=dtype, device="meta")
    kernel = accumulate.compile(x, x, None, 2048, target=target)
    assert atomics_and_fences(kernel) == ["fence.acq_rel.gpu", *[f"red.relaxed.gpu.global.add.{ending}"] * count]
    assert kernel.spills == 0


@pytest.mark.parametrize(
    ("sem", "before", "after"), [("relaxed", 0, 0), ("release", 1, 0), ("acquire", 0, 1), ("acq_rel", 1, 1)]
)
def test_a_fence_stands_on_each_side_that_is_ordered(sem, before, after):
    x, fence = torch.empty(2048, device="meta"), ["fence.acq_rel.gpu"]
    found = atomics_and_fences(accumulate.compile(x, x, x, 2048, sem, target="sm_90"))
    assert found == fence * before + ["atom.relaxed.gpu.global.add.v4.f32"] * 4 + fence * after


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("block", "n"), [(2048, 1003), (256, 256), (512, 3), (1001, 2000)])
def test_vectors_give_old_values_and_stop_at_the_mask(ptx_device, dtype, block, n):
    start, x = (torch.randint(1, 50, (2048,), device=ptx_device).to(dtype) for _ in range(2))
    on = torch.arange(2048, device=ptx_device) < min(n, block)
    total, old = start.clone(), torch.zeros_like(start)
    accumulate[(1,)](total, x, old, n, BLOCK=block)
    accumulate[(2,)](total, x, None, n, BLOCK=block)
    assert torch.equal(old, start * on) and torch.equal(total, start + 3 * x * on)


def test_a_tile_of_atomics_hands_data_from_one_program_to_another(ptx_device):
    @tt.jit
    def hand_over(data, flags, out):
        at = tl.arange(0, 1024)
        if tl.program_id(0) == 0:
            tl.store(data + at, at)
            tl.atomic_add(flags + at, 1.0, sem="release")
        else:
            while tl.max(tl.atomic_add(flags + at, 0.0, sem="acquire"), 0) == 0:
                pass
            tl.store(out + at, tl.load(data + 1023 - at))

    data, flags, out = (torch.zeros(1024, device=ptx_device) for _ in range(3))
    hand_over[(2,)](data, flags, out)
    assert torch.equal(out.cpu(), torch.arange(1024.0).flip(0))


def test_one_element_of_a_vector_can_be_acquired_alone(ptx_device):
    @tt.jit
    def hand_over(data, flags, out):
        if tl.program_id(0) == 0:
            tl.store(data, 5.0)
            tl.atomic_add(flags + tl.arange(0, 1024), 1.0, sem="release")
        else:
            while tl.atomic_add(flags + 3, 0.0, sem="acquire") == 0:
                pass
            tl.store(out, tl.load(data))

    data, flags, out = (torch.zeros(1024, device=ptx_device) for _ in range(3))
    hand_over[(2,)](data, flags, out)
    assert out[0] == 5


@pytest.mark.parametrize(("taken", "freed"), [("acquire", "release"), ("relaxed", "acq_rel"), ("release", "acq_rel")])
def test_a_lock_that_is_taken_with_no_acquire_is_freed_with_one(taken, freed):
    @tt.jit
    def add_under_lock(total, lock, SEM: tl.constexpr):
        while tl.atomic_cas(lock, 0, 1, sem=SEM) == 1:
            pass
        tl.store(total, tl.load(total) + 1)
        tl.atomic_xchg(lock, 0)

    x = torch.empty(1, dtype=torch.int32, device="meta")
    assert f"atom.{freed}.gpu.global.exch" in add_under_lock.compile(x, x, taken, target="sm_90").ptx


def test_a_release_waits_for_the_adds_of_the_programs_other_threads():
    @tt.jit
    def count_when_done(total, counter):
        tl.atomic_add(total + tl.arange(0, 128), 1, sem="relaxed")
        tl.atomic_add(counter, 1, sem="release")

    x = torch.empty(128, dtype=torch.int32, device="meta")
    assert re.search(r"(?s)red\.relaxed.*bar\.sync.*red\.release", count_when_done.compile(x, x, target="sm_90").ptx)


def test_the_loads_of_a_long_copy_may_not_sink_to_their_stores():
    @tt.jit
    def copy(x, out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))

    x = torch.empty(8192, device="meta")
    assert [".nc" in copy.compile(x, x, block, target="sm_90").ptx for block in (1024, 8192)] == [True, False]
