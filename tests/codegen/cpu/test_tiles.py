"""Reductions, scans, views and products against PyTorch, at sizes on each side of a vector's length."""

import pytest
import torch
from torch.testing import assert_close

from torch_tiles.ir import types

SHAPES = [(1, 1), (1, 5), (7, 2), (9, 3), (3, 33), (40, 64), (2, 1001), (300, 9), (1, 4099)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(kernel, shape, axis):
    x, out = torch.randn(shape), torch.empty(shape)
    k = kernel(x, out)
    tile = k.read(0)
    e = k.math(k.sub(tile, k.expand_dims(k.fold("reduce", "max", tile, axis=axis), axis=axis)), function="exp")
    k.write(1, k.div(e, k.expand_dims(k.fold("reduce", "add", e, axis=axis), axis=axis)))
    k.run()
    assert_close(out, x.softmax(axis))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_argmax_is_a_reduction_of_pairs(kernel, axis):
    x = torch.randint(9, (5, 70, 19)).float()
    out = torch.empty_like(x.sum(axis), dtype=torch.int32)
    k = kernel(x, out)

    def first_largest(a, i, b, j):
        wins = k.or_(k.gt(a, b), k.and_(k.eq(a, b), k.lt(i, j)))
        return k.select(wins, a, b), k.select(wins, i, j)

    places = k.iota(*(size if dim == axis else 1 for dim, size in enumerate(x.shape)))
    k.write(1, k.fold("reduce", first_largest, k.read(0), places, axis=axis)[1])
    k.run()
    assert torch.equal(out, x.argmax(axis).int())


def test_a_sum_of_a_million_terms_does_not_drift(kernel):
    x, out = torch.full((1 << 20,), 0.1), torch.empty(())
    k = kernel(x, out)
    k.write(1, k.fold("reduce", "add", k.read(0), axis=0))
    k.run()
    assert_close(out.double(), x.double().sum(), rtol=4e-6, atol=0)


def test_a_combiner_may_branch(kernel):
    x, out = torch.randn(3, 50), torch.empty(3)
    k = kernel(x, out)

    def smaller(a, b):
        with k.region() as then:
            k.op("yield", a)
        with k.region() as otherwise:
            k.op("yield", b)
        return k.if_(k.lt(a, b), regions=[then, otherwise])

    k.write(1, k.fold("reduce", smaller, k.read(0), axis=1))
    k.run()
    assert torch.equal(out, x.amin(1))


@pytest.mark.parametrize("shape", [(1, 1), (7, 2), (3, 5), (3, 33), (20, 64), (2, 103)])
@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, False), (0, True), (1, True)])
def test_a_scan_keeps_its_order(kernel, shape, axis, reverse):
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int32) | 1 for _ in range(2))
    out = torch.empty_like(b)
    k = kernel(a, b, out)

    def compose(a1, b1, a2, b2):
        return k.mul(a1, a2), k.add(k.mul(b1, a2), b2)

    k.write(2, k.fold("scan", compose, k.read(0), k.read(1), axis=axis, reverse=reverse)[1])
    k.run()
    state = 0
    for i in range(shape[axis])[:: -1 if reverse else 1]:
        state = state * a.select(axis, i) + b.select(axis, i)
        assert torch.equal(out.select(axis, i), state)


VIEWS = {
    "permute": (lambda k, x: k.permute(x, order=(2, 0, 1)), lambda x: x.permute(2, 0, 1)),
    "reshape": (lambda k, x: k.reshape(x, shape=(2, x.type.numel // 2)), lambda x: x.reshape(2, -1)),
    "join": (lambda k, x: k.join(x, k.neg(x)), lambda x: torch.stack([x, -x], -1)),
    "split": (lambda k, x: k.sub(*k.split(x)), lambda x: x[..., 0] - x[..., 1]),
    "flatten a transpose": (
        lambda k, x: k.reshape(k.permute(x, order=(1, 2, 0)), shape=(x.type.numel,)),
        lambda x: x.permute(1, 2, 0).flatten(),
    ),
}


@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 19, 2), (35, 3, 2)])
@pytest.mark.parametrize("view", VIEWS)
def test_views(kernel, view, shape):
    build, reference = VIEWS[view]
    x = torch.randn(shape)
    out = torch.empty(reference(x).shape)
    k = kernel(x, out)
    k.write(1, build(k, k.read(0)))
    k.run()
    assert torch.equal(out, reference(x))


@pytest.mark.parametrize(
    ("source", "index", "axis"),
    [((5, 21), (9, 21), 0), ((5, 21), (5, 40), 1), ((1, 21), (3, 21), 0), ((9,), (1,), 0), ((20, 6), (20, 1), 1)],
)
def test_gather(kernel, source, index, axis):
    x, places, out = torch.randn(source), torch.randint(source[axis], index, dtype=torch.int32), torch.empty(index)
    k = kernel(x, places, out)
    k.write(2, k.value("gather", k.read(0), k.read(1), axis=axis))
    k.run()
    assert torch.equal(out, x.gather(axis, places.long()))


@pytest.mark.parametrize(
    ("a", "b", "dtype", "total"),
    [
        ((64, 32), (32, 64), torch.float32, torch.float32),
        ((13, 7), (7, 37), torch.bfloat16, torch.float32),
        ((3, 5, 9), (3, 9, 17), torch.float64, torch.float64),
        ((16, 16), (16, 16), torch.float16, torch.float16),
        ((7, 40), (40, 1), torch.int8, torch.int32),
        ((1, 9), (9, 1), torch.float32, torch.float32),
        ((6, 1), (1, 20), torch.float8_e4m3fn, torch.float32),
    ],
)
def test_dot(kernel, a, b, dtype, total):
    a, b = (torch.randint(-8, 8, shape).to(dtype) for shape in (a, b))
    product = a.double() @ b.double()
    out = torch.randint_like(product, 9).to(total)
    expected = (product + out).to(total)
    k = kernel(a, b, out)
    k.write(2, k.value("dot", k.read(0), k.read(1), k.read(2), precision="ieee"))
    k.run()
    assert torch.equal(out, expected)


def test_a_long_chain_of_ops_compiles(kernel):
    x, out = torch.arange(24, dtype=torch.int32), torch.empty(24, dtype=torch.int32)
    k = kernel(x, out)
    tile, expected = k.read(0), x
    for step in range(400):
        tile, expected = k.xor(k.mul(tile, 3), step), (expected * 3) ^ step
    k.write(1, tile)
    k.run()
    assert torch.equal(out, expected)


def test_code_does_not_grow_with_the_tile_and_only_costly_tiles_are_kept(kernel):
    def softmax(size):
        k = kernel(torch.empty(size), torch.empty(size))
        e = k.math(k.sub(k.read(0), k.fold("reduce", "max", k.read(0), axis=0)), function="exp")
        k.write(1, k.div(e, k.fold("reduce", "add", e, axis=0)))
        return k.compiled

    small, large = softmax(1 << 15), softmax(1 << 20)
    assert len(large.object_code) < 1.1 * len(small.object_code)
    assert large.scratch_bytes == 4 << 20
    assert large.llvm_ir.count("splat (float 8.900000e+01)") == 2  # exp's clamp, a compare and a select, stands once


def test_stores_that_share_work_share_a_loop(kernel):
    x, first, second = torch.randn(3, 4096)
    k = kernel(x, first, second)
    shared = k.math(k.read(0), function="erf")
    k.write(1, shared)
    k.write(2, k.cast(k.gt(shared, 0.5), to=types.float32))
    k.run()
    assert k.compiled.scratch_bytes == 0
    assert_close(first, x.erf())
    assert torch.equal(second, (first > 0.5).float())
