"""Tiles that stay in shared memory for several reads."""

import re

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def outer_products(x, order, out, steps, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)
    tile, picks, total = tl.load(x + at), tl.load(order + at), tl.zeros([ROWS, COLUMNS], tl.float32)
    for j in range(steps):
        row = tl.gather(tile, tl.full([1, COLUMNS], j, tl.int16), 0)
        column = tl.sum(tl.gather(tile, tl.full([ROWS, 1], j, tl.int32), 1), 1)
        total += column[:, None] * row + tl.gather(tile, (picks + j) % ROWS, 0)
    tl.store(out + at, total)


@pytest.mark.parametrize(("shape", "dtype"), [((16, 64), torch.bfloat16), ((5, 12), torch.float32)])
def test_rows_columns_and_scattered_elements(ptx_device, shape, dtype):
    x = torch.randint(-3, 4, shape, device=ptx_device).to(dtype)
    order, out = torch.randint(shape[0], shape, device=ptx_device).int(), torch.empty(shape, device=ptx_device)
    kernel = outer_products[(1,)](x, order, out, 4, *shape)
    expected = x[:, :4].float() @ x[:4].float() + sum(x.gather(0, (order.long() + j) % shape[0]) for j in range(4))
    assert torch.equal(out, expected)
    assert not re.search("(write|read) by gather[a-z_]* on line [0-9]+ follows", kernel.ptx)


@tt.jit
def walk(rows, weights, out, steps, stride):
    """The rows are wanted both beside a dot's result and beside a loaded tile."""
    at, row_at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), rows + tl.arange(0, 16)
    w = tl.load(weights + at)
    product, plain = tl.dot(w, w), tl.load(out + at)
    for _ in range(steps):
        row = tl.load(row_at)
        product += row[None, :]
        plain += row[:, None]
        row_at += stride
    tl.store(out + at, product + plain + tl.load(row_at)[None, :])


def test_a_carried_row_of_pointers_serves_several_layouts(ptx_device):
    rows, w = torch.randint(9, (4, 16), device=ptx_device).float(), torch.randint(3, (16, 16), device=ptx_device).half()
    out = torch.zeros(16, 16, device=ptx_device)
    kernel = walk[(1,)](rows, w, out, 3, 16)
    assert torch.equal(out, w.float() @ w.float() + rows.sum(0) + rows[:3].sum(0)[:, None])
    assert "b64" not in "".join(line for line in kernel.ptx.splitlines() if "st.shared" in line)


@tt.jit
def few_queries(queries, cache, out, length, SIZE: tl.constexpr):
    """The cache serves as both keys and values."""
    at, d = tl.arange(0, 16)[:, None] * SIZE + tl.arange(0, SIZE), tl.arange(0, SIZE)
    q, total = tl.load(queries + at), tl.zeros([16, SIZE], tl.float32)
    for start in range(0, length, 32):
        keys = tl.load(cache + (start + tl.arange(0, 32)) * SIZE + d[:, None])
        total = tl.dot(tl.clamp(tl.dot(q, keys), -2.0, 2.0).to(tl.float16), tl.trans(keys), total)
    tl.store(out + at, total)


def test_few_queries_are_read_again_and_no_warp_repeats_a_product(ptx_device):
    q, cache = (torch.randint(-1, 2, (rows, 128), device=ptx_device).half() for rows in (16, 64))
    out = torch.empty(16, 128, device=ptx_device)
    few_queries[(1,)](q, cache, out, 64, 128)
    assert torch.equal(out, (q.float() @ cache.float().T).clamp(-2, 2) @ cache.float())
    wide = few_queries.compile(q, cache, out, 64, 512, target="sm_90", num_stages=2)
    assert (wide.spills, wide.ptx.count("mma.sync")) == (0, 2 * 16 * 32 * 512 // (16 * 8 * 16) // 4)


@tt.jit
def powers(x, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tiles = [tl.load(x + place * 256 + at).to(tl.float32) + 1 for place in [0, 1, 2, 3]]
    total = tl.zeros([16, 16], tl.float32)
    for left in tl.static_range(4):
        for right in tl.static_range(4):
            total = tl.dot(tiles[left], tl.trans(tiles[right]), total, input_precision="ieee")
    tl.store(out + at, total)


def test_exact_dots_do_not_hold_their_operands(ptx_device):
    x, out = torch.randint(-3, 4, (4, 16, 16), device=ptx_device).half(), torch.empty(16, 16, device=ptx_device)
    kernel = powers[(1,)](x, out, num_warps=1)
    assert torch.equal(out, (x.float() + 1).sum(0) @ (x.float() + 1).sum(0).T)
    assert kernel.spills == 0
