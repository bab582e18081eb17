"""Kernels on random shapes, types and block_shapes, so that every kind of layout meets every kind of op."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torch_tiles as tt
import torch_tiles.language as tl

seeded = settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 24, 33, 64, 100, 128])
shapes = st.tuples(sizes, sizes).filter(lambda shape: math.prod(shape) <= 4096) | st.sampled_from([(1, 1009), (3, 768)])
dtypes = st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.int64])


@st.composite
def block_shapes(draw):
    clusters = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (9, 0)
    blocks = draw(st.sampled_from([1, 1, 1, 2, 4, 16] if clusters else [1]))
    return {"num_warps": draw(st.sampled_from([1, 2, 3, 4, 6, 8, 32] if blocks < 4 else [1, 2, 3])), "num_ctas": blocks}


def small_integers(shape, dtype, device, transposed=False):
    values = torch.randint(-9, 10, shape, device=device).to(dtype)
    return values.T.contiguous().T if transposed else values


@tt.jit
def tile_of(pointer, M: tl.constexpr, N: tl.constexpr, STRIDES: tl.constexpr):
    return pointer + tl.arange(0, M)[:, None] * STRIDES[0] + tl.arange(0, N)[None, :] * STRIDES[1]


@tt.jit
def masked_copy(src, dst, low, high, M: tl.constexpr, N: tl.constexpr, FROM: tl.constexpr, TO: tl.constexpr):
    rows, cols = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    x = tl.load(tile_of(src, M, N, FROM), (cols >= low) & (rows < high), other=7)
    tl.store(tile_of(dst, M, N, TO), x, (cols < high) | (rows == 0))


@seeded
@given(
    shapes,
    dtypes | st.just(torch.bool),
    block_shapes(),
    st.booleans(),
    st.booleans(),
    st.integers(0, 9),
    st.integers(2, 70),
)
def test_masked_copies_and_transposes(ptx_device, shape, dtype, cta, from_columns, to_columns, low, high):
    src, dst = (small_integers(shape, dtype, ptx_device, transposed) for transposed in (from_columns, to_columns))
    rows, cols = torch.arange(shape[0], device=ptx_device)[:, None], torch.arange(shape[1], device=ptx_device)
    expected = torch.where((cols < high) | (rows == 0), src.masked_fill((cols < low) | (rows >= high), 7), dst)
    masked_copy[(1,)](src, dst, low, high, *shape, src.stride(), dst.stride(), **cta)
    assert torch.equal(dst, expected)


@tt.jit
def fold(src, dst, where, M: tl.constexpr, N: tl.constexpr, STRIDES: tl.constexpr, AXIS: tl.constexpr):
    x = tl.load(tile_of(src, M, N, STRIDES))
    tl.store(
        tile_of(dst, M, N, (N, 1)), tl.sum(x.to(tl.int64), AXIS, keep_dims=True) - tl.min(x, AXIS, keep_dims=True) + x
    )
    tl.store(where + tl.arange(0, M if AXIS else N), tl.argmax(x, AXIS))


@settings(seeded, max_examples=40)
@given(shapes, dtypes, block_shapes(), st.booleans(), st.integers(0, 1))
def test_reductions(ptx_device, shape, dtype, cta, transposed, axis):
    src = small_integers(shape, dtype, ptx_device, transposed)
    dst, where = src.new_empty(shape, dtype=torch.int64), src.new_empty(shape[1 - axis], dtype=torch.int64)
    fold[(1,)](src, dst, where, *shape, src.stride(), axis, **cta)
    x = src.long()
    assert torch.equal(dst, x.sum(axis, keepdim=True) - x.amin(axis, keepdim=True) + x)
    assert torch.equal(where, x.argmax(axis))


@tt.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@tt.jit
def recur(a, b, dst, M: tl.constexpr, N: tl.constexpr, STRIDES: tl.constexpr, AXIS: tl.constexpr, BACK: tl.constexpr):
    pair = tl.load(tile_of(a, M, N, STRIDES)), tl.load(tile_of(b, M, N, STRIDES))
    tl.store(tile_of(dst, M, N, STRIDES), tl.associative_scan(pair, AXIS, compose, reverse=BACK)[1])


@settings(seeded, max_examples=40)
@given(shapes, block_shapes(), st.booleans(), st.integers(0, 1), st.booleans())
def test_scans_keep_their_order(ptx_device, shape, cta, transposed, axis, reverse):
    a, b = (small_integers(shape, torch.int32, ptx_device, transposed) | 1 for _ in range(2))
    dst, expected, state = torch.empty_like(a), torch.empty_like(a), 0
    recur[(1,)](a, b, dst, *shape, a.stride(), axis, reverse, **cta)
    for at in range(shape[axis])[:: -1 if reverse else 1]:
        state = state * a.select(axis, at) + b.select(axis, at)
        expected.select(axis, at).copy_(state)
    assert torch.equal(dst, expected)


@tt.jit
def rearrange(src, index, dst, M: tl.constexpr, N: tl.constexpr, STRIDES: tl.constexpr, AXIS: tl.constexpr):
    x = tl.load(tile_of(src, M, N, STRIDES))
    picked = tl.gather(x, tl.load(tile_of(index, M, N, (N, 1))), AXIS)
    woven = tl.reshape(tl.join(x, picked), (2 * N, M))
    left, right = tl.split(tl.reshape(tl.trans(woven), (M, N, 2)))
    tl.store(tile_of(dst, M, N, (N, 1)), left * 2 + right)


@seeded
@given(shapes.filter(lambda shape: math.prod(shape) <= 1100), dtypes, block_shapes(), st.booleans(), st.integers(0, 1))
def test_gather_join_reshape_and_split(ptx_device, shape, dtype, cta, transposed, axis):
    src = small_integers(shape, dtype, ptx_device, transposed)
    index, dst = torch.randint(shape[axis], shape, device=ptx_device), src.new_empty(shape)
    rearrange[(1,)](src, index.int(), dst, *shape, src.stride(), axis, **cta)
    woven = torch.stack([src, src.gather(axis, index)], -1).reshape(2 * shape[1], shape[0])
    left, right = woven.T.reshape(*shape, 2).unbind(-1)
    assert torch.equal(dst, left * 2 + right)


@tt.jit
def product(
    a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr, HOW: tl.constexpr
):
    total = tl.load(tile_of(c, M, N, (N, 1)))
    total = tl.dot(tl.load(tile_of(a, M, K, A)), tl.load(tile_of(b, K, N, B)), total, input_precision=HOW)
    tl.store(tile_of(c, M, N, (N, 1)), total)


@pytest.mark.parametrize(
    ("dtype", "total", "precision"),
    [
        (torch.float16, torch.float32, None),
        (torch.bfloat16, torch.float32, None),
        (torch.float32, torch.float32, "tf32"),
        (torch.float32, torch.float32, "ieee"),
        (torch.float64, torch.float64, None),
        (torch.int8, torch.int32, None),
        (torch.float8_e4m3fn, torch.float32, None),
    ],
    ids=str,
)
@settings(seeded, max_examples=8)
@given(st.tuples(*[st.sampled_from([32, 16, 64, 48, 1, 3, 20])] * 3), block_shapes(), st.booleans(), st.booleans())
def test_dots(ptx_device, dtype, total, precision, sizes, cta, a_transposed, b_transposed):
    m, n, k = sizes
    a, b = (
        small_integers((m, k), dtype, ptx_device, a_transposed),
        small_integers((k, n), dtype, ptx_device, b_transposed),
    )
    c = small_integers((m, n), total, ptx_device)
    expected = a.double() @ b.double() + c
    product[(1,)](a, b, c, m, n, k, a.stride(), b.stride(), precision, **cta)
    assert torch.equal(c.double(), expected)
