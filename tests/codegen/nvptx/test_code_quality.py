"""What the generated code looks like. It is assembled, with no GPU, for an Ampere and a Hopper."""

import re
from collections import Counter

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl

pytestmark = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])


def empty(*dtypes):
    return [torch.empty(64, dtype=dtype) for dtype in dtypes]


def instructions(kernel):
    return re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.:]+)", kernel.ptx, re.MULTILINE)


def count(kernel, prefix):
    return sum(name.startswith(prefix) for name in instructions(kernel))


def accesses(kernel):
    """How many global loads and stores there are of each size in bytes."""
    found = re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bu](\d+) ", kernel.ptx)
    return Counter((kind, int(lanes or 1) * int(bits) // 8) for kind, lanes, bits in found)


@tt.jit
def masked_bias(x, bias, scale, keep, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n).to(tl.float32) + tl.load(bias + i % 768, i < n)
    value *= tl.load(scale + i // 768, i < n)
    tl.store(out + i, tl.where(tl.load(keep + i, i < n) & (i < n), value, 0.0), i < n)


def test_mixed_types_share_one_layout_with_wide_accesses(arch):
    tensors = empty(torch.bfloat16, torch.float32, torch.float32, torch.bool, torch.bfloat16)
    kernel = masked_bias.compile(*tensors, 1 << 20, 2048, target=arch)
    assert accesses(kernel) == {("ld", 16): 2 + 4, ("ld", 4): 2, ("ld", 8): 2, ("st", 16): 2}
    assert (kernel.shared_bytes, kernel.spills, count(kernel, "bra")) == (0, 0, 0)
    assert count(kernel, "setp.lt") == 2
    assert count(kernel, "cvt.rn.bf16x2.f32") == 8
    assert count(kernel, "ld.global.nc") == count(kernel, "ld.global")


@tt.jit
def layer_norm(x, weight, out, ROWS: tl.constexpr, N: tl.constexpr):
    cols = tl.arange(0, N)
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N + cols[None, :]
    value = tl.load(x + i).to(tl.float32)
    centred = value - tl.sum(value, 1)[:, None] / N
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / N)
    tl.store(out + i, centred * scale[:, None] * tl.load(weight + cols).to(tl.float32)[None, :])


@pytest.mark.parametrize(
    ("rows", "width", "warps", "vectors", "barriers"),
    [(16, 64, 4, 1, 0), (4, 768, 4, 3, 0), (4, 1000, 4, 4, 0), (1, 768, 3, 1, 2), (1, 5120, 4, 5, 2)],
)
def test_rows_take_whole_vectors_and_one_barrier_a_reduction(arch, rows, width, warps, vectors, barriers):
    kernel = layer_norm.compile(*empty(*[torch.bfloat16] * 3), rows, width, num_warps=warps, target=arch)
    assert accesses(kernel) == {("ld", 16): 2 * vectors, ("st", 16): vectors}
    assert (count(kernel, "bar.sync"), kernel.spills) == (barriers, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_long_row_stays_packed_through_its_reductions(arch, dtype):
    kernel = layer_norm.compile(*empty(*[dtype] * 3), 1, 16384, num_warps=8, maxnreg=64, target=arch)
    assert kernel.spills == 0  # its 64 elements a thread would fill every register as fp32


@tt.jit
def copy_odd_row(src, dst, N: tl.constexpr, PADDED: tl.constexpr):
    start = tl.program_id(0) * N
    cols = tl.arange(0, PADDED) - start % 8
    i = tl.multiple_of(start - start % 8, 8) + tl.arange(0, PADDED)
    tl.store(dst + i, tl.load(src + i, (cols >= 0) & (cols < N)), (cols >= 0) & (cols < N))


def test_only_the_ends_of_a_misaligned_row_are_masked(arch):
    kernel = copy_odd_row.compile(*empty(*[torch.bfloat16] * 2), 5001, 5008, target=arch)
    assert accesses(kernel) == {("ld", 16): 5, ("st", 16): 5, ("ld", 2): 2 * 8, ("st", 2): 2 * 8}
    assert len(re.findall(r"@%p\d+ ld\.global\S*\.v4", kernel.ptx)) == 2
    assert kernel.ptx.rindex("ld.global.v4") < kernel.ptx.index("bra")


@tt.jit
def transpose(src, dst, m, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < m) & (cols < n)
    tl.store(dst + cols * m + rows, tl.load(src + rows * n + cols, inside).to(tl.float32), inside)


def test_a_transpose_is_wide_on_both_sides_and_moves_only_the_narrow_data(arch):
    kernel = transpose.compile(*empty(torch.bfloat16, torch.float32), 4096, 4096, 64, target=arch)
    assert accesses(kernel) == {("ld", 16): 4, ("st", 16): 8}
    assert (kernel.shared_bytes, count(kernel, "bar.sync"), kernel.spills) == (64 * 64 * 2, 1, 0)


@tt.jit
def attend(q, k, v, out, length, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    queries, total = tl.load(q + tile), tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, length, BLOCK * BLOCK):
        scores = tl.dot(queries, tl.trans(tl.load(k + start + tile)))
        weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
        total = tl.dot(weights.to(tl.float16), tl.load(v + start + tile), total)
    tl.store(out + tile, total)


def test_one_dot_feeds_the_next_from_registers(arch):
    kernel = attend.compile(*empty(*[torch.float16] * 4), 1 << 20, 64, target=arch)
    assert accesses(kernel) == {("st", 16): 4}
    if arch == "sm_90":
        assert (count(kernel, "wgmma.mma_async.sync.aligned.m64n64k16"), count(kernel, "ldmatrix")) == (8, 0)
        assert (count(kernel, "stmatrix.sync.aligned.m8n8.x4"), count(kernel, "st.shared")) == (4, 0)
    else:
        assert count(kernel, "mma.sync.aligned.m16n8k16") == 64
        assert count(kernel, "ldmatrix.sync.aligned.m8n8.x4") == 4 + 16 + 16
    assert count(kernel, "cp.async.cg") == 3 * 8 + 4  # keys and values of three iterations; queries
    assert count(kernel, "ld.shared") == 4  # the result, on its way to the wide stores
    assert kernel.spills == 0


@tt.jit
def double_in_place(x, BLOCK: tl.constexpr):
    pointers = x + tl.arange(0, BLOCK)
    tl.store(pointers, tl.load(pointers) * 2)


@pytest.mark.parametrize(("block", "barriers"), [(1024, 0), (32, 1)])
def test_an_update_in_place_needs_a_barrier_only_with_replicas(arch, block, barriers):
    kernel = double_in_place.compile(*empty(torch.float32), block, target=arch)
    assert (count(kernel, "bar.sync"), count(kernel, "ld.global.nc")) == (barriers, 0)


@tt.jit
def every_nth(x, out, STEP: tl.constexpr):
    i = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out + i, tl.load(x + i * STEP))


@pytest.mark.parametrize(("step", "stored"), [(2, 4), (7, 2), (64, 16)])
def test_lanes_stay_close_where_a_strided_load_shares_cache_lines(arch, step, stored):
    kernel = every_nth.compile(*empty(torch.bfloat16, torch.bfloat16), step, target=arch)
    assert accesses(kernel) == {("ld", 2): 16, ("st", stored): 32 // stored}


def test_each_store_of_a_wider_type_fills_its_sectors(arch):
    kernel = every_nth.compile(*empty(torch.bfloat16, torch.float32), 1, target=arch)
    assert accesses(kernel) == {("ld", 8): 4, ("st", 16): 4}


@tt.jit
def long_rows(x, out, n):
    rows = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    at, inside = rows[:, None] * 64 + tl.arange(0, 64), rows[:, None] < n
    tl.store(out + at, tl.load(x + at, inside), inside)


def test_masks_on_wide_indices_are_compared_in_32_bits(arch):
    kernel = long_rows.compile(*empty(torch.float16, torch.float16), 1 << 40, target=arch)
    assert len(re.findall(r"setp\.\w+\.[su]64", kernel.ptx)) <= 1 < count(kernel, "setp")


@tt.jit
def inner_product(x, y, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tl.store(out, tl.sum(tl.load(x + at) * tl.load(y + at)))


def test_a_sum_over_all_axes_is_one_reduction_by_multiply_adds(arch):
    kernel = inner_product.compile(*empty(*[torch.float32] * 3), target=arch)
    assert (count(kernel, "shfl"), count(kernel, "bar.sync"), count(kernel, "fma")) == (5, 1, 32 - 4)


@tt.jit
def gated_product(a, codes, gate, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    product = tl.dot(tl.load(a + at), tl.load(codes + at).to(tl.float16) * 0.5)
    tl.store(out + at, product * tl.load(gate + tl.program_id(0)))


def test_what_an_operand_is_made_from_may_not_sink_below_a_barrier(arch):
    kernel = gated_product.compile(*empty(torch.float16, torch.int8, torch.float32, torch.float32), target=arch)
    loads = re.findall(r"ld\.global(\.nc)?(?:\.v(\d))?\.b32", kernel.ptx)
    words = [sum(int(lanes or 1) for hint, lanes in loads if hint == kind) for kind in ("", ".nc")]
    assert words == [8, 1]  # a thread's share of the codes, and the gate


@tt.jit
def product(a, b, out, depth, SIDE: tl.constexpr):
    side, inner = tl.arange(0, SIDE), tl.arange(0, 32)
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for start in range(0, depth, 32):
        at = side[:, None] * depth + start + inner
        total = tl.dot(tl.load(a + at), tl.trans(tl.load(b + at)), total)
    tl.store(out + side[:, None] * SIDE + side, total)


@pytest.mark.parametrize(("side", "num_warps"), [(128, 8), (64, 8), (128, 4)])
def test_registers_are_not_saved_for_a_block_that_the_accumulators_rule_out(arch, side, num_warps):
    tensors = empty(torch.float16, torch.float16, torch.float32)
    kernel = product.compile(*tensors, 4096, side, num_warps=num_warps, num_stages=2, target=arch)
    assert (".minnctapersm" in kernel.ptx) == ((arch, side, num_warps) == ("sm_90", 128, 8))
