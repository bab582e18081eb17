import functools
import operator

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import FLOATS, SIGNED, UNSIGNED, assert_matches, check, integers, make_kernel, normal


@pytest.mark.parametrize("dtype", [torch.bool, *SIGNED, *UNSIGNED, *FLOATS, torch.float8_e5m2], ids=str)
def test_masks_guard_loads_and_stores(device, dtype):
    @tt.jit
    def kernel(src, dst, n):
        i = tl.arange(0, 48)
        tl.store(dst + i, tl.load(src + i, mask=i < n))
        tl.store(dst + 48 + i, tl.load(src + i, i < n, other=1), mask=i < 40)

    src = integers(0, 5, 37).float()
    dst = torch.full((96,), 2.0).to(dtype).to(device)
    kernel[(1,)](src.to(dtype).to(device), dst, 37)
    assert_matches(dst, torch.cat([src, torch.zeros(11), src, torch.ones(3), torch.full((8,), 2.0)]).to(dtype))


def test_forms_of_load(device):
    x, index = normal(16), integers(0, 16, 3, 5)
    i, rows = "tl.arange(0, 16)", "tl.arange(0, 3)[:, None]"
    expected = {
        "tl.load(x_ptr + 3)": x[3],
        "tl.load(3 + x_ptr - 1, mask=True)": x[2],
        "tl.load(x_ptr + 1000, mask=False, other=0.5)": torch.tensor(0.5),
        "tl.load(x_ptr + index)": x[index],
        "tl.load(x_ptr + 15 - index.to(tl.uint8))": x[15 - index],
        "tl.load(x_ptr + (index > 7))": x[(index > 7).long()],
        f"tl.load(x_ptr + {i}, mask={rows} < 2)": torch.stack([x, x, x * 0]),
        f"tl.load(x_ptr, mask={i} < 4, other={i})": torch.where(torch.arange(16) < 4, x[0], torch.arange(16)),
        "tl.load(tl.where(index > 7, x_ptr + 1, x_ptr))": x[(index > 7).long()],
        f"tl.load(x_ptr.to(tl.pointer_type(tl.int16)) + {i})": x.view(torch.int16)[:16],
        "tl.load((x_ptr.to(tl.int64) + 8).to(tl.pointer_type(tl.float32)))": x[2],
        "x_ptr + index < x_ptr + 8": index < 8,
    }
    check(device, {"x": x, "index": index}, expected)


def test_cache_keywords_change_no_value(device):
    evictions = ['eviction_policy="evict_first"', 'eviction_policy="evict_last"', 'eviction_policy="evict_normal"']
    loads = [*(f'cache_modifier=".{name}"' for name in ("ca", "cg", "cv")), *evictions, "volatile=True"]
    stores = [*(f'cache_modifier=".{name}"' for name in ("wb", "cg", "cs", "wt")), *evictions]
    lines = ["i = tl.arange(0, 512)"] + [
        f"tl.store(dst + {row * 512} + i, tl.load(src + i, {load}), {store})"
        for row, (load, store) in enumerate(zip(loads, stores, strict=True))
    ]
    src, dst = normal(512), torch.zeros(7, 512, device=device)
    make_kernel(["src", "dst"], lines)[(1,)](src.to(device), dst)
    assert_matches(dst, src.expand(7, 512))


def test_stores_cast_and_broadcast(device):
    @tt.jit
    def kernel(dst):
        rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 3)
        tl.store(dst + rows * 3 + columns, columns + 0.75, mask=rows == 0)
        (dst + 3 + tl.arange(0, 2)).store(7)
        tl.store(dst + 5, tl.sum(columns), mask=tl.program_id(0) == 0)

    dst = torch.full((6,), -1, device=device)
    kernel[(1,)](dst)
    assert dst.tolist() == [0, 1, 2, 7, 7, 3]


@pytest.mark.parametrize("barrier", [False, True])
def test_a_load_sees_an_earlier_store_of_its_program(device, barrier):
    @tt.jit
    def kernel(scratch, dst, BARRIER: tl.constexpr):
        i = tl.arange(0, 512)
        tl.store(scratch + i, i)
        if BARRIER:
            tl.debug_barrier()
        tl.store(dst + i, tl.load(scratch + 511 - i))

    scratch, dst = (torch.zeros(512, dtype=torch.int32, device=device) for _ in range(2))
    kernel[(1,)](scratch, dst, barrier)
    assert dst.tolist() == list(range(511, -1, -1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32, *FLOATS], ids=str)
def test_atomics_from_many_programs(device, dtype):
    updates = {"add": operator.add}
    if dtype.itemsize >= 4:
        updates |= {"min": min, "max": max}
    if not dtype.is_floating_point:
        updates |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
    lines = ["i = tl.arange(0, 24)", "value = tl.load(src + tl.program_id(0) * 24 + i)"]
    lines += [f"tl.atomic_{kind}(dst + {row * 24} + i, value, mask=i < 20)" for row, kind in enumerate(updates)]
    src = integers(0 if dtype == torch.uint32 else -20, 20, 7, 24)
    dst = src[6].repeat(len(updates), 1).to(dtype).to(device)
    make_kernel(["src", "dst"], lines)[(6,)](src.to(dtype).to(device), dst)
    expected = [
        [functools.reduce(update, column) if i < 20 else column[6] for i, column in enumerate(src.T.tolist())]
        for update in updates.values()
    ]
    assert_matches(dst, torch.tensor(expected).to(dtype))


@pytest.mark.parametrize(("sem", "scope"), [(None, None), ("relaxed", "cta"), ("acquire", "gpu"), ("release", "sys")])
def test_atomics_give_old_values_and_happen_once(device, sem, scope):
    @tt.jit
    def kernel(counters, old, SEM: tl.constexpr, SCOPE: tl.constexpr):
        i = tl.arange(0, 6)
        ticket = tl.atomic_add(counters, 10, sem=SEM, scope=SCOPE)
        tl.store(old + i, tl.atomic_xchg(counters + 1 + i, ticket + i, mask=i < 5, sem=SEM, scope=SCOPE))
        (counters + 7 + tl.arange(0, 300) % 2).atomic_add(1, sem=SEM, scope=SCOPE)

    counters = torch.arange(100, 109, dtype=torch.int32, device=device)
    old = torch.full_like(counters[:6], -1)
    kernel[(1,)](counters, old, sem, scope)
    assert old.tolist() == [101, 102, 103, 104, 105, 0]
    assert counters.tolist() == [110, 100, 101, 102, 103, 104, 106, 257, 258]


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64, torch.float16, torch.float32], ids=str)
def test_compare_and_swap(device, dtype):
    @tt.jit
    def kernel(data, old):
        i = tl.arange(0, 6)
        tl.store(old + i, tl.atomic_cas(data + i, 1, i + 10))

    data = torch.tensor([1, 2, 1, 1, 0, 3], dtype=dtype, device=device)
    old = torch.zeros_like(data)
    kernel[(1,)](data, old)
    assert (data.tolist(), old.tolist()) == ([10, 2, 12, 13, 0, 3], [1, 2, 1, 1, 0, 3])


def test_a_spin_lock_orders_plain_accesses(device):
    @tt.jit
    def kernel(lock, total):
        i = tl.arange(0, 200)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total + i, tl.load(total + i) + i)
        tl.atomic_xchg(lock, 0)

    lock, total = (torch.zeros(size, dtype=torch.int32, device=device) for size in (1, 200))
    kernel[(12,)](lock, total)
    assert (lock.item(), total.tolist()) == (0, list(range(0, 2400, 12)))


def test_an_acquiring_atomic_may_be_followed_by_a_change_of_layout(device):
    @tt.jit
    def transpose_if_first(x, out, count):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        if tl.atomic_add(count, 1) == 0:
            tl.store(out + at, tl.load(x + at).T)

    x, out = torch.randn(32, 32, device=device), torch.zeros(32, 32, device=device)
    transpose_if_first[(2,)](x, out, torch.zeros(1, dtype=torch.int32, device=device))
    assert torch.equal(out, x.T)
