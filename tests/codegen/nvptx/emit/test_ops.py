"""Ops whose GPU code takes a path of its own."""

import math

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def apply(src, dst, FUNCTION: tl.constexpr, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(dst + i, FUNCTION(tl.load(src + i)))


def test_erf_is_within_two_ulp(ptx_device):
    sizes = torch.cat([torch.linspace(0, 5, 15360), torch.logspace(-37, 38, 1022), torch.tensor([math.inf, math.nan])])
    x = torch.cat([sizes, -sizes]).to(ptx_device)
    y, exact = torch.empty_like(x), x.double().erf()
    apply[(32,)](x, y, tl.erf, 1024)
    ulp = torch.ldexp(torch.ones_like(exact), exact.frexp().exponent - 24)
    assert ((y - exact).abs() / ulp)[~x.isnan()].max() <= 2
    assert torch.equal(y.isnan(), x.isnan())
    assert torch.equal(y.signbit()[~x.isnan()], x.signbit()[~x.isnan()])


@tt.jit
def convert(src, dst, N: tl.constexpr):
    tl.store(dst + tl.arange(0, N), tl.load(src + tl.arange(0, N)).to(dst.dtype.element_ty))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_fp8_converts_alike_in_hardware_and_software(arch, narrow, wide):
    codes, largest = torch.arange(256, dtype=torch.uint8).view(narrow), torch.finfo(narrow).max
    widened, values = torch.empty(256, dtype=wide), (torch.randn(256) * torch.logspace(-6, 5, 256)).to(wide)
    narrowed = torch.empty_like(codes)
    with tt.emulate(arch):
        convert[(1,)](codes, widened, 256, num_warps=1)
        convert[(1,)](values, narrowed, 256, num_warps=1)
    torch.testing.assert_close(widened, codes.to(wide), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(narrowed.view(torch.uint8), values.clamp(-largest, largest).to(narrow).view(torch.uint8))


@tt.jit
def normalize(src, dst, N: tl.constexpr):
    x = tl.load(src + tl.arange(0, N)).to(tl.float32)
    centred = x - tl.max(x, 0)
    tl.store(dst + tl.arange(0, N), centred * 2 - tl.min(centred, 0) + x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_values_computed_again_after_a_reduction_are_the_same(ptx_device, dtype):
    src, dst = torch.randn(2040, device=ptx_device).to(dtype), torch.empty(2040, device=ptx_device)
    normalize[(1,)](src, dst, 2040, num_warps=1)
    centred = src.float() - src.float().max()
    assert torch.equal(dst, centred * 2 - centred.min() + src.float())


@tt.jit
def sum_rows(src, dst, ROWS: tl.constexpr, N: tl.constexpr):
    total = tl.zeros((N,), tl.float32)
    for row in tl.static_range(ROWS):
        total += tl.load(src + row * N + tl.arange(0, N))
    index = tl.arange(0, N)
    for _ in tl.static_range(600):
        index = index * 3 % N
    tl.store(dst + tl.arange(0, N), total + index)


def test_chains_longer_than_pythons_stack(ptx_device):
    src, dst = torch.randint(9, (20, 32), device=ptx_device).float(), torch.empty(32, device=ptx_device)
    sum_rows[(1,)](src, dst, 20, 32, num_warps=1)
    assert torch.equal(dst, src.sum(0) + torch.arange(32, device=ptx_device) * pow(3, 600, 32) % 32)


@tt.jit
def wrapped_rows(src, dst, m, N: tl.constexpr):
    rows = tl.max_contiguous(tl.multiple_of(tl.arange(0, 64) % m, 64), 64)
    cols = tl.arange(0, N)[None, :]
    tl.store(dst + tl.arange(0, 64)[:, None] * N + cols, tl.load(src + rows[:, None] * N + cols))


def test_a_promise_of_contiguity_is_believed_only_within_a_vector(ptx_device):
    src, dst = torch.randn(40, 32, device=ptx_device), torch.empty(64, 32, device=ptx_device)
    wrapped_rows[(1,)](src, dst, 40, 32)
    assert torch.equal(dst, src[torch.arange(64) % 40])


@tt.jit
def overflowing(dst, N: tl.constexpr):
    number = (tl.program_id(0) + 3) * (1 << 30) + tl.arange(0, N)
    tl.store(dst + tl.arange(0, N), number // 4 < -(1 << 28) + 3)


def test_values_do_not_rest_on_the_assumption_of_no_overflow(ptx_device):
    dst = torch.empty(256, dtype=torch.bool, device=ptx_device)
    overflowing[(1,)](dst, 256, num_warps=1)
    assert dst.tolist() == [True] * 9 + [False] * 247


@tt.jit
def divide(a, b, out, n, N: tl.constexpr):
    i = tl.arange(0, N)
    x, y = tl.load(a + i, i < n), tl.load(b + i, i < n)
    tl.store(out + i, x // y + x % y, i < n)


def test_only_a_live_division_by_zero_faults():
    a, b, out = torch.arange(50), torch.full((50,), 7), torch.empty(50, dtype=torch.int64)
    with tt.emulate():
        divide[(1,)](a, b, out, 50, 100)
        assert torch.equal(out, a // 7 + a % 7)
        b[49] = 0
        with pytest.raises(tt.KernelFault, match=r"(?s)division by zero.*x // y"):
            divide[(1,)](a, b, out, 50, 100)


@tt.jit
def count_iterations(out, start, stop, step):
    iterations = 0
    for _ in range(start, stop, step):
        iterations += 1
    tl.store(out, iterations)


@pytest.mark.parametrize(
    "bounds", [(0, 9, 3), (9, -2, -4), (5, 2, 2), (2**31 - 9, 2**31 - 1, 5), (9 - 2**31, -(2**31), -7)]
)
def test_loops_count_as_python_does_even_at_the_ends_of_int32(ptx_device, bounds):
    out = torch.empty(1, dtype=torch.int32, device=ptx_device)
    count_iterations[(1,)](out, *bounds)
    assert out.item() == len(range(*bounds))


@tt.jit
def update(target, values, old, ATOMIC: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    seen = ATOMIC(target + i, tl.load(values + i), i != 3)
    tl.store(old + i[None, :] + N * tl.arange(0, 16)[:, None], seen[None, :])


@pytest.mark.parametrize(
    ("atomic", "meaning", "dtype"),
    [
        (tl.atomic_add, torch.add, torch.bfloat16),
        (tl.atomic_add, torch.add, torch.float64),
        (tl.atomic_max, torch.maximum, torch.float32),
        (tl.atomic_min, torch.minimum, torch.float64),
        (tl.atomic_min, torch.minimum, torch.int64),
        (tl.atomic_xor, torch.bitwise_xor, torch.int32),
        (tl.atomic_xchg, lambda old, new: new, torch.float32),
    ],
)
def test_atomics_hand_the_old_value_to_every_replica(ptx_device, atomic, meaning, dtype):
    before, values = ((torch.randn(24, device=ptx_device) * 20).to(dtype) for _ in range(2))
    target, old, on = before.clone(), before.new_empty(16, 24), torch.arange(24, device=ptx_device) != 3
    update[(1,)](target, values, old, atomic, 24)
    assert torch.equal(target, torch.where(on, meaning(before, values), before))
    assert torch.equal(old, before.masked_fill(~on, 0).expand(16, 24))


@tt.jit
def widen_bytes(src, low, high, N: tl.constexpr):
    a, b = tl.inline_asm_elementwise(
        '{ // a "quoted\\" comment\n not.b32 $0, $3; prmt.b32 $1, $3, 0, 0x4140; prmt.b32 $2, $3, 0, 0x4342; }',
        "=r,=r,=r,r",
        [tl.load(src + tl.arange(0, N))],
        (tl.uint8, tl.int16),
        True,
        4,
    )
    tl.store(low + tl.arange(0, N), a)
    tl.store(high + tl.arange(0, N), b)


@pytest.mark.parametrize("size", [5, 384, 1024])
def test_inline_assembly_packs_and_pads(ptx_device, size):
    src = torch.randint(256, (size,), dtype=torch.uint8, device=ptx_device)
    low, high = torch.empty_like(src), torch.empty_like(src, dtype=torch.int16)
    widen_bytes[(1,)](src, low, high, size)
    assert torch.equal(low, ~src)
    assert torch.equal(high, src.short())


@tt.jit
def inspect(src, N: tl.constexpr):
    x = tl.load(src + tl.arange(0, N))
    tl.device_print('100% "x": ', x)
    tl.device_assert(x > 0, "x is %s ≤ 0")


def test_prints_and_asserts_see_each_element_once_and_no_padding(capfd):
    with tt.emulate():
        inspect[(1,)](torch.tensor([1.5, 2, 3]), 3, num_ctas=2)
        lines = sorted(capfd.readouterr().out.splitlines())
        assert lines == [f'pid (0, 0, 0) idx ({i}) 100% "x": {x:f}' for i, x in enumerate([1.5, 2, 3])]
        with pytest.raises(tt.KernelFault, match="x is %s ≤ 0"):
            inspect[(1,)](torch.tensor([1.5, 0, 3]), 3)
    assert inspect.compile(torch.ones(3), 3, target="sm_80").registers > 0


@tt.jit
def batched(a, b, c, B: tl.constexpr, N: tl.constexpr):
    i = tl.reshape(tl.arange(0, B * N * N), (B, N, N))
    tl.store(c + i, tl.dot(tl.load(a + i), tl.load(b + i)))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float16, torch.float64], ids=str)
def test_batched_dots(arch, dtype):
    a, b = (torch.randint(-4, 5, (2, 16, 16)).to(dtype) for _ in range(2))
    c = torch.empty(2, 16, 16)
    with tt.emulate(arch):
        batched[(1,)](a, b, c, 2, 16)
    assert torch.equal(c, a.float() @ b.float())
    assert batched.compile(a, b, c, 2, 16, target=arch).spills == 0


@tt.jit
def transpose(src, dst, M: tl.constexpr, N: tl.constexpr):
    rows, cols = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    tl.store(dst + cols * M + rows, tl.load(src + rows * N + cols))


def test_a_large_transpose_goes_in_rounds(ptx_device):
    src, dst = torch.randn(256, 64, device=ptx_device), torch.empty(64, 256, device=ptx_device)
    assert transpose[(1,)](src, dst, 256, 64, num_warps=8).shared_bytes == src.nbytes // 2
    assert torch.equal(dst, src.T)


def test_bf16_adds_atomically_where_no_instruction_does():
    target, values = torch.ones(24, dtype=torch.bfloat16), torch.arange(24).bfloat16()
    with tt.emulate("sm_80"):
        update[(1,)](target, values, torch.empty(16, 24, dtype=torch.bfloat16), tl.atomic_add, 24)
    assert target.tolist() == [1 + i * (i != 3) for i in range(24)]


@tt.jit
def compare_indices(dst, start, bound, N: tl.constexpr):
    cols = 3 + (tl.arange(0, N) - start % 8) - 1
    tl.store(dst + tl.arange(0, N), (cols < bound) + 2 * (cols >= bound - 9) + 4 * (cols == bound))


@pytest.mark.parametrize("bound", [-(2**31) + 9, -2, 0, 77, 2**29, 2**31 - 1])
def test_indices_compare_rightly_with_any_bound(ptx_device, bound):
    dst, cols = torch.empty(256, dtype=torch.int32, device=ptx_device), torch.arange(256, device=ptx_device) - 3
    compare_indices[(1,)](dst, 13, bound, 256, num_warps=1)
    assert torch.equal(dst.long(), (cols < bound) + 2 * (cols >= bound - 9) + 4 * (cols == bound))


def test_many_ragged_rows_share_one_mask(ptx_device):
    @tt.jit
    def kernel(src, dst, n):
        rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 256)[None, :]
        at = rows * 256 + columns
        tl.store(dst + at, tl.load(src + at, mask=columns < n), mask=columns < n)

    src, dst = torch.randn(32, 256, device=ptx_device), torch.zeros(32, 256, device=ptx_device)
    kernel[(1,)](src, dst, 201, num_warps=2)
    assert torch.equal(dst, src * (torch.arange(256, device=ptx_device) < 201))


@pytest.mark.parametrize("bound", [-(2**63), -(2**40), -1, 0, 300, 513, 1023, 2**31, 2**32 + 5, 2**63 - 1])
def test_wide_indices_compare_with_any_bound(ptx_device, bound):
    @tt.jit(do_not_specialize=["bound"])
    def compare(out, bound: tl.int64):
        at = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512)
        tl.store(out + at, (at < bound) + 2 * (at >= bound) + 4 * (at == bound) + 8 * (at - 7 <= bound))

    out, at = torch.empty(1024, dtype=torch.int32, device=ptx_device), torch.arange(1024, device=ptx_device)
    compare[(2,)](out, bound, num_warps=1)
    assert torch.equal(out.long(), (at < bound) + 2 * (at >= bound) + 4 * (at == bound) + 8 * (at - 7 <= bound))
