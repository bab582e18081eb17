import itertools

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.codegen.nvptx.test_code_quality import accesses


@tt.jit
def reverse_groups(x, out, n, K: tl.constexpr, START: tl.constexpr):
    """The last group is masked off, so it shows what masked loads give."""
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    parts = ()
    for k in tl.static_range(K):
        parts += (tl.load(x + (i * K + (START + K - 1 - k)), i < n - 1, other=3),)
    for k in tl.static_range(K):
        tl.store(out + i * K + (START + k), parts[k], i < n)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("count", "start", "skipped"), [(2, 0, 0), (4, 0, 0), (6, 2, 0), (3, 0, 0), (4, 1, 0), (2, 0, 1)]
)
def test_neighbours_keep_their_places(ptx_device, dtype, count, start, skipped):
    n = 1501
    x = torch.randint(-100, 100, (skipped + start + n * count,), device=ptx_device).to(dtype)[skipped:]
    out, want = torch.zeros_like(x), torch.zeros_like(x)
    reverse_groups[(2,)](x, out, n, count, start)
    want[start:] = x[start:].view(n, count).flip(1).flatten()
    want[-count:] = 3
    assert torch.equal(out, want)


@pytest.mark.parametrize(("dtype", "count"), [(torch.int8, 8), (torch.bfloat16, 2), (torch.float32, 2)])
def test_neighbours_go_in_vectors(dtype, count):
    x, out = torch.empty(64, dtype=dtype), torch.empty(64, dtype=dtype)
    found = accesses(reverse_groups.compile(x, out, 1 << 20, count, 0, target="sm_90"))
    assert found["ld", 16] == found["st", 16] == 8 * count * dtype.itemsize // 16


@tt.jit
def overlapping_stores(out, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    i = tl.arange(0, 256) * 2
    tl.store(out + (i + A), 1)
    tl.store(out + (i + B), 2)
    tl.store(out + (i + C), 3)


@pytest.mark.parametrize("starts", [*itertools.permutations(range(3)), (0, 1, 0), (0, 0, 1)])
def test_the_last_of_overlapping_stores_wins(ptx_device, starts):
    out, want = torch.zeros(2, 528, dtype=torch.int16, device=ptx_device)
    overlapping_stores[(1,)](out, *starts)
    for value, start in enumerate(starts, 1):
        want[start : start + 512 : 2] = value
    assert torch.equal(out, want)


@tt.jit
def through_an_alias(x, same, out):
    i = tl.arange(0, 256) * 2
    first = tl.load(x + i)
    tl.store(same + i + 1, first + 1)
    tl.store(x + i, tl.load(x + i + 1) * 2)
    tl.store(out + i, tl.load(same + i))
    tl.store(x + i + 1, first)


def test_no_access_passes_one_that_it_may_meet(ptx_device):
    x = torch.arange(512, dtype=torch.int32, device=ptx_device)
    first, out = x[::2].clone(), torch.zeros_like(x)
    through_an_alias[(1,)](x, x, out)
    assert torch.equal(out[::2], (first + 1) * 2) and torch.equal(x[::2], out[::2]) and torch.equal(x[1::2], first)


@tt.jit
def looked_up_pairs(places, table, out):
    i = tl.arange(0, 256)
    left, right = tl.load(places + 2 * i), tl.load(places + 2 * i + 1)
    total = tl.load(table + left * 2) - tl.load(table + left * 2 + 1)
    tl.store(out + i, total + tl.load(table + right * 2 + 1) * tl.load(table + right * 2))


def test_pairs_at_places_that_were_loaded_in_pairs(ptx_device):
    places = torch.randint(50, (256, 2), dtype=torch.int32, device=ptx_device)
    table, out = torch.randint(-9, 9, (50, 2), device=ptx_device).float(), torch.empty(256, device=ptx_device)
    looked_up_pairs[(1,)](places, table, out)
    assert torch.equal(out, -table[places[:, 0]].diff()[:, 0] + table[places[:, 1]].prod(1))
