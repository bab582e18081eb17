import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def column_totals(a, b, sums, peaks, M: tl.constexpr, N: tl.constexpr):
    rows, columns, depth = tl.arange(0, M), tl.arange(0, N), tl.arange(0, 16)
    z = tl.dot(tl.load(a + rows[:, None] * 16 + depth[None, :]), tl.load(b + depth[:, None] * N + columns[None, :]))
    total, peak = tl.sum(z, 0), tl.max(z, 0)
    tl.store(sums + columns, total)
    tl.store(peaks + columns, peak)


def arguments(device, m, n):
    a, b = (torch.randint(-9, 10, shape, device=device).half() for shape in ((m, 16), (16, n)))
    return a, b, *torch.empty(2, n, device=device), m, n


@pytest.mark.parametrize(
    ("m", "n", "warps"),
    [(64, 128, 4), (128, 96, 4), (128, 64, 8), (16, 64, 1), (40, 72, 2), (32, 256, 4), (48, 100, 4)],
)
def test_totals_down_the_columns_of_a_dot(ptx_device, m, n, warps):
    a, b, sums, peaks, *_ = given = arguments(ptx_device, m, n)
    column_totals[(1,)](*given, num_warps=warps)
    z = a.float() @ b.float()
    assert torch.equal(sums, z.sum(0)) and torch.equal(peaks, z.amax(0))


def test_lanes_share_out_many_totals():
    ptx = column_totals.compile(*arguments("cpu", 64, 128), target="sm_90").ptx
    assert ptx.count("shfl.sync.bfly") == 2 * (16 + 8 + 4)  # and not three for each of a thread's 32 columns
