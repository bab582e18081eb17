"""Dots whose operands go through shared memory. The numbers are small integers, so results are exact."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl

F16, BF16, F32, E4M3, E5M2 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2


def integers(*shape, dtype=F16, device="cpu", transposed=False):
    values = torch.randint(-2, 3, shape, device=device).to(dtype)
    return values.T.contiguous().T if transposed else values


@tt.jit
def product(a, b, c, m, n, k, a_row, a_column, b_row, b_column, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, k, K):
        inner = start + tl.arange(0, K)
        left = tl.load(a + rows * a_row + inner[None, :] * a_column, (rows < m) & (inner[None, :] < k))
        total += tl.dot(
            left, tl.load(b + inner[:, None] * b_row + columns * b_column, (inner[:, None] < k) & (columns < n))
        )
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def multiply(a, b, tile, **options):
    c = torch.empty(len(a), b.shape[1], device=a.device)
    kernel = product[(tt.cdiv(len(a), tile[0]),)](a, b, c, *c.shape, len(b), *a.stride(), *b.stride(), *tile, **options)
    assert torch.equal(c.double(), a.double() @ b.double())
    return kernel


@pytest.mark.parametrize(
    ("dtype", "layout", "tile", "num_warps", "num_stages"),
    [
        (BF16, "NN", (128, 256, 64), 8, 3),
        (F16, "NT", (128, 48, 128), 4, 2),
        (BF16, "TN", (64, 96, 16), 8, 4),
        (F16, "TT", (192, 32, 48), 12, 3),
        (F16, "TN", (64, 16, 32), 16, 1),
        (BF16, "NN", (64, 288, 32), 4, 5),
        (F32, "NT", (64, 64, 32), 4, 3),
        (F32, "TN", (128, 32, 8), 8, 3),
        (E4M3, "NT", (64, 64, 128), 4, 3),
        (E5M2, "TN", (64, 32, 64), 4, 2),
    ],
    ids=str,
)
def test_wgmma_takes_every_layout(ptx_device, dtype, layout, tile, num_warps, num_stages):
    a = integers(tile[0] + 16, 272, dtype=dtype, device=ptx_device, transposed=layout[0] == "T")
    b = integers(272, max(16, tile[1] - 16), dtype=dtype, device=ptx_device, transposed=layout[1] == "T")
    kernel = multiply(a, b, tile, num_warps=num_warps, num_stages=num_stages)
    assert ("wgmma" in kernel.ptx) == (kernel.target.arch == 90)
    assert ("cp.async" in kernel.ptx) == (kernel.target.arch == 90 or num_stages > 1)


@pytest.mark.parametrize(("m", "n", "k"), [(70, 33, 101), (64, 31, 96), (5, 64, 0), (64, 64, 16)])
def test_unaligned_operands_and_short_loops(ptx_device, m, n, k):
    multiply(integers(m, k, device=ptx_device), integers(k, n, device=ptx_device), (64, 64, 32), num_stages=4)


@pytest.mark.parametrize(("tile", "num_warps"), [((16, 64, 64), 4), ((48, 24, 40), 3)])
def test_mma_is_pipelined_too(ptx_device, tile, num_warps):
    kernel = multiply(
        integers(50, 208, device=ptx_device), integers(208, 16, device=ptx_device), tile, num_warps=num_warps
    )
    assert "mma.sync" in kernel.ptx and "cp.async" in kernel.ptx and "ld.global" not in kernel.ptx


@tt.jit
def large_and_small(a, c, LIMIT: tl.constexpr):
    x = tl.load(square(a))
    tl.store(square(c), tl.dot(x, tl.trans(x), tl.full([64, 64], 2.0**20, tl.float32), max_num_imprecise_acc=LIMIT))


def test_fp8_sums_are_exact_on_request(ptx_device):
    a, c = integers(64, 64, dtype=E4M3, device=ptx_device), torch.empty(64, 64, device=ptx_device)
    assert ".f32.f16.f16" in large_and_small[(1,)](a, c, 32).ptx
    assert torch.equal(c.double(), a.double() @ a.double().T + 2**20)


def test_fp8_mma_is_used_only_where_the_hardware_has_it(ptx_device):
    a, b = integers(32, 16, dtype=E4M3, device=ptx_device), integers(16, 48, dtype=E4M3, device=ptx_device)
    multiply(a, b, (32, 48, 16), num_warps=1)  # half an instruction's depth, so the rest is constant zeros
    for target, native in (("sm_89", True), ("sm_90", False), ("sm_100", False)):
        kernel = product.compile(
            a, b, torch.empty(32, 48, device=ptx_device), 32, 48, 16, 16, 1, 48, 1, 32, 48, 16, target=target
        )
        assert (".e4m3.e4m3" in kernel.ptx) == native


def test_other_gpus_keep_mma():
    with tt.emulate("sm_80"):
        multiply(integers(64, 208, transposed=True), integers(208, 64), (64, 64, 32))
    a, c = integers(64, 64), torch.empty(64, 64)
    kernel = product.compile(a, a, c, 64, 64, 64, 64, 1, 64, 1, 64, 64, 32, target="sm_100")
    assert "wgmma" not in kernel.ptx and "cp.async" in kernel.ptx and kernel.spills == 0


@tt.jit
def square(pointer, index=0):
    return pointer + index * 4096 + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]


@tt.jit
def loops(a, b, c, table, start, stop, step, CASE: tl.constexpr):
    total, other, moving = tl.zeros([64, 64], tl.float32), tl.zeros([64, 64], tl.float32), square(b)
    fixed = tl.load(square(a))
    for i in range(start, stop, step):
        right = tl.load(square(b, tl.load(table + i) if CASE == "indirect" else i))
        if CASE == "carried":
            right = tl.load(moving)
            moving += 4096
        elif CASE == "computed":
            right = (right.to(tl.float32) * 2).to(tl.float16)
        elif CASE == "filled":
            right = tl.load(square(b, i), tl.arange(0, 64)[:, None] < 48, 1.0)
        elif CASE == "dependent":
            right = tl.load(square(b, tl.max(tl.abs(total)).to(tl.int32) % 6))
        elif CASE == "written":
            tl.store(square(b, i + 1), tl.trans(right))
        elif CASE == "reused":
            other += right.to(tl.float32)
        elif CASE == "two":
            other = tl.dot(tl.trans(right), fixed, other)
        elif CASE == "reduced":
            other += tl.sum(total, 0)[None, :]
        if CASE == "branch":
            if i % 2 == 0:
                total = tl.dot(fixed, right, total)
        elif CASE == "swapped":
            total, other = tl.dot(fixed, right, other), tl.dot(right, fixed, total)
        elif CASE == "after fma":
            exact = tl.dot(fixed.to(tl.float32), right.to(tl.float32), input_precision="ieee")
            total = tl.dot(exact.to(tl.float16), right, total)
        elif CASE == "chained":
            total = tl.dot(tl.clamp(tl.dot(fixed, right), -2.0, 2.0).to(tl.float16), tl.trans(right), -total)
        else:
            total = tl.dot(fixed, right, total)
    if CASE == "carried":
        other = tl.load(moving).to(tl.float32)
    tl.store(square(c), total + other)


CASES = [
    "indirect",
    "carried",
    "computed",
    "filled",
    "dependent",
    "written",
    "reused",
    "two",
    "reduced",
    "branch",
    "chained",
    "swapped",
    "after fma",
]
UNPIPELINED = {"filled", "dependent", "written"}


@pytest.mark.parametrize("case", CASES)
def test_loops_of_every_kind(ptx_device, case):
    a, b, table = integers(64, 64), integers(6, 64, 64), torch.tensor([3, 0, 5, 5, 1], dtype=torch.int32)
    for bounds in [(0, 5, 2), (4, -1, -2), (0, 0, 2), (0, 5, 1)][
        : 4 if case in ("indirect", "chained", "written") else 1
    ]:
        c = torch.empty(64, 64, device=ptx_device)
        kernel = loops[(1,)](*(x.clone().to(ptx_device) for x in (a, b)), c, table.to(ptx_device), *bounds, case)
        assert torch.equal(c.cpu(), expected_of(case, a.float(), b.float(), table, range(*bounds)))
        assert ("cp.async.wait_group 1" in kernel.ptx) == (case not in UNPIPELINED)


def expected_of(case, a, b, table, iterations):
    total, other = torch.zeros(64, 64), torch.zeros(64, 64)
    for iteration, i in enumerate(iterations):
        index = {"indirect": table[i], "carried": iteration, "dependent": int(total.abs().max()) % 6}.get(case, i)
        right = b[index].clone() * (2 if case == "computed" else 1)
        if case == "filled":
            right[48:] = 1
        elif case == "written":
            b[i + 1] = right.T
        other += {"reused": right, "two": right.T @ a, "reduced": total.sum(0)}.get(case, 0)
        if case == "chained":
            total = (a @ right).clamp(-2, 2) @ right.T - total
        elif case == "swapped":
            total, other = other + a @ right, total + right @ a
        elif case == "after fma":
            total = total + a @ right @ right
        elif case != "branch" or i % 2 == 0:
            total = total + a @ right
    return total + (b[len(iterations)] if case == "carried" else other)


@tt.jit
def chain(a, b, c, steps):
    tile = tl.arange(0, 128)[:, None] * 64 + tl.arange(0, 64)[None, :]
    left, total = tl.load(a + tile), tl.zeros([128, 64], tl.float32)
    for step in range(steps + tl.program_id(0)):
        right = tl.load(square(b, step))
        total = tl.dot(tl.dot(left, right).to(tl.float16), right, -total)
    tl.store(c + tl.program_id(0) * 128 * 64 + tile, total)


def test_two_groups_ping_pong_at_chained_dots(ptx_device):
    a, b = integers(128, 64, device=ptx_device), integers(3, 64, 64, device=ptx_device)
    c = torch.empty(2, 128, 64, device=ptx_device)
    kernel = chain[(2,)](a, b, c, 2, num_warps=8)
    first, second, third = a.double() @ b.double() @ b.double()
    assert torch.equal(c.double(), torch.stack([second - first, third - second + first]))
    assert ("bar.arrive" in kernel.ptx) == (kernel.target.arch == 90)


@tt.jit
def persistent(a, b, c, tiles, steps):
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        total = tl.zeros([64, 64], tl.float32)
        for step in tl.range(steps, num_stages=4):
            total = tl.dot(tl.load(square(a, tile * steps + step)), tl.load(square(b, step)), total)
        tl.store(square(c, tile), total)


def test_an_outer_loop_reuses_the_rings_for_its_epilogue(ptx_device):
    a, b = integers(3, 5, 64, 64, device=ptx_device), integers(5, 64, 64, device=ptx_device)
    c = torch.empty(3, 64, 64, device=ptx_device)
    assert persistent[(2,)](a, b, c, 3, 5, num_stages=1).shared_bytes == 4 * 2 * 64 * 64 * 2
    assert torch.equal(c, (a.float() @ b.float()).sum(1))


@pytest.mark.parametrize(
    ("tile", "options", "message"),
    [
        ((256, 256, 32), {"num_warps": 16}, r"(?s)needs 154 registers.*num_warps=16 a thread has 128.*smaller tiles"),
        ((64, 128, 32), {"maxnreg": 64}, r"(?s)needs 90 registers.*maxnreg=64 a thread has 64.*raise maxnreg"),
    ],
)
def test_a_configuration_that_does_not_fit_says_what_to_change(tile, options, message):
    a, c = integers(64, 64), torch.empty(64, 64)
    with pytest.raises(tt.CompilationError, match=message):
        product.compile(a, a, c, 64, 64, 64, 64, 1, 64, 1, *tile, target="sm_90", **options)


def test_sums_that_exceed_the_registers_spill_with_a_warning(ptx_device):
    a, b = integers(512, 32, device=ptx_device), integers(32, 64, device=ptx_device)
    c = torch.empty(512, 64, device=ptx_device)
    with pytest.warns(UserWarning, match="needs 282 registers.*num_warps=4 a thread has 255.*raise num_warps"):
        product[(1, 1)](a, b, c, 512, 64, 32, 32, 1, 64, 1, 512, 64, 32)
    assert torch.equal(c, a.float() @ b.float())


@pytest.mark.parametrize(("stages", "slots"), [(4, 4), (5, 4), (16, 4)])
def test_a_ring_is_cut_to_what_fits(stages, slots):
    a, c = integers(64, 64), torch.empty(64, 64)
    kernel = product.compile(
        a, a, c, 64, 64, 64, 64, 1, 64, 1, 128, 256, 64, target="sm_90", num_warps=8, num_stages=stages
    )
    assert kernel.shared_bytes == slots * (128 + 256) * 64 * 2


def test_operands_that_no_buffer_can_hold_stay_in_registers():
    @tt.jit
    def deep(a, b, c):
        rows, k = tl.arange(0, 64), tl.arange(0, 1024)
        total = tl.dot(tl.load(a + rows[:, None] * 1024 + k), tl.load(b + k[:, None] * 64 + rows))
        tl.store(square(c), total)

    kernel = deep.compile(integers(64, 64), integers(64, 64), torch.empty(64, 64), target="sm_90", num_warps=16)
    assert "wgmma" not in kernel.ptx and kernel.shared_bytes <= 227 << 10


@tt.jit
def few_steps(a, b, c, STEPS: tl.constexpr):
    total = tl.zeros([64, 64], tl.float32)
    for step in range(STEPS):
        total = tl.dot(tl.load(square(a, step)), tl.load(square(b, step)), total)
    tl.store(square(c), total)


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_short_loop_has_no_more_slots_than_iterations(ptx_device, steps):
    a, b = (integers(steps, 64, 64, device=ptx_device) for _ in range(2))
    c = torch.empty(64, 64, device=ptx_device)
    assert few_steps[(1,)](a, b, c, steps).shared_bytes == min(steps, 3) * 2 * 64 * 64 * 2
    assert torch.equal(c, (a.float() @ b.float()).sum(0))
