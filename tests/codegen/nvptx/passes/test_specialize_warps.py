"""Producers, consumers and their rings: the results, what is asked for and not given, and every wait and fence."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.runtime import assembler
from torch_tiles.runtime.launch.launchers import emulator_launcher


@tt.jit
def product(a, b, y, r, M, N, K, BLOCK: tl.constexpr, EPILOGUE: tl.constexpr = "", TRANSPOSED: tl.constexpr = False):
    BM: tl.constexpr = BLOCK[0]
    BN: tl.constexpr = BLOCK[1]
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BLOCK[2]])
    if TRANSPOSED:
        right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [BN, BLOCK[2]])
    else:
        right = tl.make_tensor_descriptor(b, [K, N], [N, 1], [BLOCK[2], BN])
    added, result = (tl.make_tensor_descriptor(each, [M, N], [N, 1], [BM, BN]) for each in (r, y))
    across = tl.cdiv(N, BN)
    for tile in tl.range(
        tl.program_id(0), tl.cdiv(M, BM) * across, tl.num_programs(0), flatten=True, warp_specialize=True
    ):
        row, column = tile // across * BM, tile % across * BN
        total = tl.zeros([BM, BN], tl.float32)
        for k in range(0, K, BLOCK[2]):
            total = tl.dot(
                left.load([row, k]), right.load([column, k]).T if TRANSPOSED else right.load([k, column]), total
            )
        if EPILOGUE == "residual":
            total += added.load([row, column])
        if EPILOGUE == "centred":
            total -= tl.max(total, 0)[None, :]
        if EPILOGUE == "pairs":
            even, odd = tl.split(tl.reshape(total, BM, BN // 2, 2))
            total = tl.interleave(even, odd + 1) - (tl.arange(0, BN) % 2)[None, :] + added.load([row, column])
        if EPILOGUE == "pointers":
            rows, columns = row + tl.arange(0, BM)[:, None], column + tl.arange(0, BN)[None, :]
            inside = (rows < M) & (columns < N)
            tl.store(y + rows * N + columns, total + tl.load(r + rows * N + columns, inside), inside)
        else:
            result.store([row, column], total)


def operands(m, n, k, device="cpu"):
    a, b, r = (torch.randint(-3, 4, shape, device=device).half() for shape in ((m, k), (k, n), (m, n)))
    return a, b, torch.full_like(r, torch.nan), r


def threads_of(kernel):
    return int(re.search(r"\.reqntid (\d+)", kernel.ptx)[1])


@pytest.mark.parametrize(
    ("block", "options", "epilogue", "transposed", "threads"),
    [
        ((128, 64, 32), {"num_warps": 8}, "", True, 384),
        ((64, 128, 32), {"num_warps": 8, "num_stages": 1}, "residual", False, 384),
        ((64, 48, 32), {"num_stages": 2}, "residual", True, 384),
        ((64, 64, 16), {"num_stages": 4}, "pointers", False, 384),
        ((32, 32, 32), {"num_warps": 2}, "", False, 96),
        ((128, 64, 32), {"num_ctas": 2}, "pointers", True, 384),
        ((128, 64, 32), {"num_ctas": 2}, "pairs", True, 384),
        ((64, 128, 16), {"num_warps": 8, "num_ctas": 2}, "residual", False, 384),
    ],
)
def test_rings_run_on_across_ragged_tiles(ptx_device, block, options, epilogue, transposed, threads):
    m, n, k = 2 * block[0] + 8, block[1] + 24, 2 * block[2] + 8
    a, b, y, r = operands(m, n, k, ptx_device)
    kernel = product[(2,)](
        a, b.T.contiguous() if transposed else b, y, r, m, n, k, block, epilogue, transposed, **options
    )
    assert torch.equal(y, (a.float() @ b.float() + r * bool(epilogue)).half())
    if kernel.target.arch == 90:
        assert threads_of(kernel) == threads
        assert ("multicast" in kernel.ptx) == ("num_ctas" in options)
        assert ("setmaxnreg" in kernel.ptx) == (threads == 384)


def test_a_wide_residual_is_read_as_it_is_stored(ptx_device):
    a, b, y, r = operands(264, 200, 16, ptx_device)
    kernel = product[(1,)](a, b, y, r, 264, 200, 16, (128, 192, 16), "residual")
    assert torch.equal(y, (a.float() @ b.float() + r).half())
    if kernel.target.arch == 90:
        assert kernel.ptx.index("stmatrix") < kernel.ptx.rindex("ldmatrix")


def test_the_driver_takes_over_where_nvjitlink_cannot_read_the_wrapper(ptx_device, monkeypatch, tmp_path):
    def from_a_later_version(ptx, arch, wrap=assembler._as_whole_program):
        wrapped = bytearray(wrap(ptx, arch))
        wrapped[4] += 1  # the container's major version
        return bytes(wrapped)

    monkeypatch.setattr(assembler, "_as_whole_program", from_a_later_version)
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    a, b, y, r = operands(264, 200, 48, ptx_device)
    kernel = tt.jit(product.fn)[(2,)](a, b, y, r, 264, 200, 48, (128, 192, 16))
    assert torch.equal(y, (a.float() @ b.float()).half())
    if kernel.target.arch == 90:
        assert "setmaxnreg" in kernel.ptx and kernel.registers == 0


def test_consumers_get_the_producers_registers():
    kernel = product.compile(*operands(256, 256, 64), 256, 256, 64, (128, 192, 64), num_stages=4, target="sm_90")
    assert (kernel.registers, kernel.spills) == (168, 0)  # at the start, and 192 accumulators fit later


def test_four_warps_become_eight_for_a_large_tile():
    kernel = product.compile(*operands(256, 256, 64), 256, 256, 64, (128, 256, 64), num_warps=4, target="sm_90")
    assert (threads_of(kernel), kernel.ptx.count("m64n256k16")) == (384, 4)


def test_two_consumers_reduce_in_scratch_of_their_own(ptx_device):
    a, b, y, r = operands(256, 32, 32, ptx_device)
    product[(1,)](a, b, y, r, 256, 32, 32, (64, 32, 32), "centred")
    tiles = (a.float() @ b.float()).view(4, 64, 32)
    assert torch.equal(y, (tiles - tiles.amax(1, keepdim=True)).view(256, 32).half())


def test_tiles_with_nothing_to_sum_are_zero(ptx_device):
    a, b, y, r = operands(192, 32, 0, ptx_device)
    product[(1,)](a, b, y, r, 192, 32, 0, (64, 32, 32), "residual")
    assert torch.equal(y, r)


@tt.jit
def running_sum(x, y, steps, SOURCE: tl.constexpr):
    rows = tl.make_tensor_descriptor(y if SOURCE == "written" else x, [64, 16], [16, 1], [8, 16])
    total, at = tl.zeros([8, 16], tl.float32), tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for step in tl.range(steps, warp_specialize=True):
        row = 8 * step
        if SOURCE == "reduced":
            row += tl.max(tl.where(total > 1e9, 1, 0))
        total += tl.load(x + 16 * row + at) if SOURCE == "pointers" else rows.load([row, 0])
    tl.store(y + at, total)


@pytest.mark.parametrize(
    ("source", "reason"),
    [("written", "may write the tensor"), ("reduced", "depends on a tile"), ("pointers", "loads nothing through")],
)
def test_a_loop_that_cannot_be_specialised_says_why_and_runs(ptx_device, source, reason):
    x = torch.randn(64, 16, device=ptx_device)
    with pytest.warns(match=rf"the loop on line \d+ is not warp-specialised: .*{reason}"):
        kernel = running_sum[(1,)](x, y := x.clone(), 5, source)
    torch.testing.assert_close(y[:8], x.view(8, 8, 16)[:5].sum(0))
    assert reason in kernel.notes[0]
    assert threads_of(kernel) == 128


def test_a_loop_without_dots_gets_a_producer_if_it_asks(ptx_device):
    x = torch.randn(64, 16, device=ptx_device)
    kernel = running_sum[(1,)](x, y := x.clone(), 7, "descriptor")
    torch.testing.assert_close(y[:8], x.view(8, 8, 16)[:7].sum(0))
    assert (kernel.notes, threads_of(kernel)) == ((), 160)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\{ \.reg \.pred done; again: mbarrier\.try_wait[^}]*\}",
        r"mbarrier\.arrive\.expect_tx[^;]*;",
        r"@%p\d+ mbarrier\.arrive\.shared[^;]*;",
        r"wgmma\.(fence|wait_group)[^;]*;",
        r"fence\.proxy\.async[^;]*;|cp\.async\.bulk\.wait_group[^;]*;|bar\.sync 0;",
    ],
)
def test_each_wait_and_fence_is_missed(pattern):
    arguments = (*operands(256, 32, 48), 256, 32, 48)
    kernel = product.compile(*arguments, (128, 32, 16), num_warps=8, num_stages=2, target="sm_90")

    def run(ptx):
        emulator_launcher(replace(kernel._code, ptx=ptx), kernel.parameters, False)[0](1, 1, 1, *arguments)

    run(kernel.ptx)
    matches = list(re.finditer(pattern, kernel.ptx))
    assert matches
    for match in matches:
        with pytest.raises(tt.KernelFault):
            run(kernel.ptx[: match.start()] + kernel.ptx[match.end() :])


@tt.jit
def grouped(a, b, y, starts, groups, K, FROM_TABLE: tl.constexpr):
    for group in tl.range(tl.program_id(0), groups, tl.num_programs(0), warp_specialize=True):
        start, stop = tl.load(starts + group), tl.load(starts + group + 1)
        weights = tl.load(b + group).to(a.dtype) if FROM_TABLE else b + group * K * 32
        left = tl.make_tensor_descriptor(a + start * K, [stop - start, K], [K, 1], [64, 16])
        right = tl.make_tensor_descriptor(weights, [K, 32], [32, 1], [16, 32])
        total = tl.zeros([64, 32], tl.float32)
        for k in range(0, K, 16):
            total = tl.dot(left.load([0, k]), right.load([k, 0]), total)
        tl.make_tensor_descriptor(y + start * 32, [stop - start, 32], [32, 1], [64, 32]).store([0, 0], total)


@pytest.mark.parametrize("from_table", [False, True])
def test_a_producer_makes_the_maps_that_the_host_cannot(ptx_device, from_table):
    starts = [0, 50, 50, 114, 117, 140]
    a, b, y, _ = operands(140, 32, 40, ptx_device)
    weights = torch.stack([b.roll(group, 0) for group in range(5)])
    table = torch.tensor([each.data_ptr() for each in weights], device=ptx_device)
    bounds = torch.tensor(starts, dtype=torch.int32, device=ptx_device)
    for _ in range(2):
        kernel = grouped[(2,)](a, table if from_table else weights, y.fill_(torch.nan), bounds, 5, 40, from_table)
        parts = [
            a[start:stop].float() @ w.float()
            for (start, stop), w in zip(itertools.pairwise(starts), weights, strict=True)
        ]
        assert torch.equal(y, torch.cat(parts).half())
    assert ("tensormap.replace" in kernel.ptx) == (kernel.target.arch == 90)


@pytest.mark.parametrize("transposed", [False, True])
def test_int8_runs_on_wgmma(ptx_device, transposed):
    @tt.jit
    def kernel(a, b, y, TRANSPOSED: tl.constexpr):
        left, right = (tl.make_tensor_descriptor(each, [128, 128], [128, 1], [64, 64]) for each in (a, b))
        total = tl.zeros([64, 64], tl.int32)
        for k in range(0, 128, 64):
            total += tl.dot(left.load([0, k]), right.load([0, k]).T if TRANSPOSED else right.load([k, 0]))
        tl.make_tensor_descriptor(y, [64, 64], [64, 1], [64, 64]).store([0, 0], total)

    a, b = torch.randint(-128, 128, (2, 128, 128), dtype=torch.int8, device=ptx_device)
    y = torch.empty(64, 64, dtype=torch.int32, device=ptx_device)
    compiled = kernel[(1,)](a, b, y, transposed)
    assert torch.equal(y.double(), (a.double() @ (b.T if transposed else b).double())[:64, :64])
    assert ("m64n64k32.s32.s8.s8" in compiled.ptx) == (compiled.target.arch == 90)


@tt.jit
def irregular(a, b, y, K, FORM: tl.constexpr):
    left, right = (tl.make_tensor_descriptor(each, [128, K], [K, 1], [64, 16]) for each in (a, b))
    rows, total, first = tl.arange(0, 64), tl.zeros([64, 64], tl.float32), left.load([0, 0])
    if FORM == "while":
        k = 0
        while k < K:
            total, k = tl.dot(left.load([0, k]), right.load([0, k]).T, total), k + 16
    elif FORM == "branch":
        for k in range(0, 2 * K, 16):
            if k % 32 == 0:
                total = tl.dot(left.load([0, k // 2]), right.load([0, k // 2]).T, total)
    elif FORM == "pointers":
        for k in range(0, K, 16):
            total = tl.dot(left.load([0, k]), tl.load(b + rows[:, None] * K + k + tl.arange(0, 16)[None, :]).T, total)
    elif FORM == "carried":
        for k in range(0, K, 16):
            total, first = tl.dot(first, right.load([0, k]).T, total), left.load([0, k + 16])
    elif FORM == "two loops":
        for k in range(0, 32, 16):
            total = tl.dot(left.load([0, k]), right.load([0, k]).T, total)
        for k in range(32, K, 16):
            total = tl.dot(left.load([0, k]), right.load([0, k]).T, total)
    else:
        for k in range(0, K, 16):
            total = tl.dot(right.load([0, k]), (left.load([0, k]) * 1).T, total)
        total = total.T
    halves = tl.split(total.reshape(64, 2, 32).permute(0, 2, 1))
    for half in tl.static_range(2):
        tl.make_tensor_descriptor(y, [64, 64], [64, 1], [64, 32]).store([0, 32 * half], halves[half])


@pytest.mark.parametrize("form", ["while", "branch", "pointers", "carried", "two loops", "computed"])
def test_a_producer_follows_any_loop(ptx_device, form):
    a, b = torch.randint(-3, 4, (2, 128, 80), device=ptx_device).half()
    kernel = irregular[(1,)](a, b, y := torch.empty(64, 64, device=ptx_device), 80, form, num_stages=2)
    assert torch.equal(y, a[:64].float() @ b[:64].float().T)
    assert threads_of(kernel) == (160 if kernel.target.arch >= 90 else 128)
