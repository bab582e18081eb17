"""Kernels whose threads pass data to each other. The emulator reports any race, whatever the schedule."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.codegen.nvptx.emit.cluster import MbarrierExchange
from torch_tiles.codegen.nvptx.emit.shared import SharedMemory
from torch_tiles.codegen.nvptx.emit.thread import Thread


@pytest.fixture(params=[1, 2], ids=["block", "cluster"])
def num_ctas(request, ptx_device):
    if request.param > 1 and ptx_device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    return request.param


@tt.jit
def rotate(x, steps, N: tl.constexpr):
    i = tl.arange(0, N)
    for _ in range(steps):
        tl.store(x + i, tl.load(x + (i + 1) % N))


def test_stores_and_loads_of_one_program_are_ordered(ptx_device, num_ctas):
    x = torch.arange(512, device=ptx_device)
    rotate[(1,)](x, 3, 512, num_ctas=num_ctas)
    assert torch.equal(x, torch.arange(512, device=ptx_device).roll(-3))


@tt.jit
def slide(x, steps, N: tl.constexpr):
    for step in range(steps):
        pointers = x + step + tl.arange(0, N)
        tl.store(pointers, tl.load(pointers) + 1)


def test_a_pointer_made_in_a_loop_may_meet_its_earlier_self(ptx_device, num_ctas):
    x = torch.zeros(258, device=ptx_device)
    slide[(1,)](x, 3, 256, num_ctas=num_ctas)
    assert x.tolist() == [1, 2, *[3] * 254, 2, 1]


@tt.jit
def reverse(src, dst, N: tl.constexpr):
    tl.store(dst + tl.arange(0, N), tl.load(src + N - 1 - tl.arange(0, N)))


def test_one_tensor_may_be_passed_twice(ptx_device, num_ctas):
    x = torch.arange(512, device=ptx_device)
    reverse[(1,)](x, x, 512, num_ctas=num_ctas)
    assert x.tolist() == list(range(511, -1, -1))


@tt.jit
def settle(x, out, rounds, N: tl.constexpr):
    value, done = tl.load(x + tl.arange(0, N)), 0
    while tl.max(value, 0) > 3 and done < 4:
        if done % 2 == 0:
            value = value - tl.min(value, 0) - 1
        else:
            for _ in range(rounds):
                value = (value + tl.sum(value, 0) % 3) // 2
        done += 1
    tl.store(out + tl.arange(0, N), value + tl.cumsum(value, 0) + done)


@pytest.mark.parametrize("rounds", [0, 2])
def test_reductions_in_nested_control_flow(ptx_device, num_ctas, rounds):
    x = torch.randint(9, (256,), device=ptx_device, dtype=torch.int32)
    out, value, done = torch.empty_like(x), x, 0
    settle[(1,)](x, out, rounds, 256, num_ctas=num_ctas)
    while value.max() > 3 and done < 4:
        if done % 2 == 0:
            value = value - value.min() - 1
        for _ in range(rounds * (done % 2)):
            value = (value + value.sum().fmod(3)).div(2, rounding_mode="trunc")
        done += 1
    assert torch.equal(out.long(), value + value.cumsum(0) + done)


@tt.jit
def add_under_lock(lock, total, N: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    pointers = total + tl.arange(0, N)
    tl.store(pointers, tl.load(pointers) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


def test_a_lock_guards_all_threads_of_its_program(ptx_device, num_ctas):
    lock, total = (torch.zeros(size, dtype=torch.int32, device=ptx_device) for size in (1, 256))
    add_under_lock[(5,)](lock, total, 256, num_ctas=num_ctas)
    assert total.tolist() == [10] * 256


@tt.jit
def total_then_count(x, count, N: tl.constexpr):
    tl.atomic_add(count, tl.sum(tl.load(x + tl.arange(0, N)), 0))


def run_afresh(monkeypatch, tmp_path, kernel, *arguments, **options):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    with tt.emulate():
        tt.jit(kernel.fn)[(1,)](*arguments, **options)


def test_the_emulator_notices_a_missing_barrier(monkeypatch, tmp_path):
    monkeypatch.setattr(SharedMemory, "barrier", lambda self, barrier: None)
    with pytest.raises(tt.KernelFault, match="race"):
        run_afresh(monkeypatch, tmp_path, rotate, torch.arange(512), 3, 512)


def test_the_emulator_notices_a_missing_mask_on_the_padding(monkeypatch, tmp_path):
    monkeypatch.setattr(Thread, "inside", lambda self, *place: self.arithmetic.all_of())
    with pytest.raises(tt.KernelFault, match="out-of-bounds"):
        run_afresh(monkeypatch, tmp_path, total_then_count, torch.ones(100), torch.zeros(1), 100)


def test_the_emulator_notices_a_missing_wait_for_a_peers_sum(monkeypatch, tmp_path):
    monkeypatch.setattr(MbarrierExchange, "wait", lambda self, expected_bytes: None)
    with pytest.raises(tt.KernelFault, match="race"):
        run_afresh(monkeypatch, tmp_path, total_then_count, torch.ones(512), torch.zeros(1), 512, num_ctas=2)


def test_a_cluster_sums_with_no_barrier_but_the_one_at_entry():
    ptx = total_then_count.compile(torch.ones(512), torch.zeros(1), 512, num_ctas=4, target="sm_90").ptx
    assert (ptx.count("barrier.cluster.arrive"), ptx.count("barrier.cluster.arrive.relaxed")) == (1, 1)


@tt.jit
def centre_rows(x, rows, N: tl.constexpr):
    for row in range(rows):
        pointers = x + row * N + tl.arange(0, N)
        values = tl.load(pointers)
        if row % 3 != 1:
            values -= tl.max(values, 0)
        tl.store(pointers, values - tl.sum(values, 0) + tl.min(values, 0))


@pytest.mark.parametrize("width", [64, 1000])
def test_an_mbarrier_serves_every_iteration_of_a_loop(ptx_device, num_ctas, width):
    x = torch.randint(-99, 99, (19, width), dtype=torch.int32, device=ptx_device)
    want = torch.where(torch.arange(19, device=ptx_device)[:, None] % 3 != 1, x - x.amax(1, True), x)
    want = want - want.sum(1, True) + want.amin(1, True)
    centre_rows[(1,)](x, 19, width, num_ctas=num_ctas)
    assert torch.equal(x, want.int())


@tt.jit
def three_folds(x, out, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    mean = tl.sum(values, 0) / N
    peak = tl.max(values.to(tl.int64), 0)
    tl.store(out, tl.sum((values - mean) * (values - mean), 0) + peak)


def test_only_independent_reductions_share_a_barrier(ptx_device):
    x, out = torch.randn(1000, device=ptx_device) * 9, torch.zeros((), device=ptx_device)
    three_folds[(1,)](x, out, 1000)
    torch.testing.assert_close(out, x.var(correction=0) * 1000 + x.long().max())
    assert three_folds.compile(x, out, 1000, target="sm_90").ptx.count("bar.sync") == 2


def test_only_the_first_replica_does_an_atomic(ptx_device, num_ctas):
    count = torch.zeros(1, device=ptx_device)
    total_then_count[(3,)](torch.ones(100, device=ptx_device), count, 100, num_ctas=num_ctas)
    assert count.item() == 300
