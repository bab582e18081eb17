"""Loads and stores at every kind of stride and mask, and their order."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tiles.ir import types

TRUNCATED = {"div": lambda a, b: torch.div(a, b, rounding_mode="trunc"), "rem": torch.fmod}
NUMBERS = st.sampled_from([-33, -1, 1, 2, 3, 8, 16, 49, 64, 100])
INDICES = st.recursive(
    st.just("i"),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub"]), inner, inner)
        | st.tuples(st.sampled_from(["add", "sub", "mul", "div", "rem"]), inner, NUMBERS)
        | st.tuples(st.sampled_from(["add", "div", "rem"]), inner, st.just("n"))
    ),
    max_leaves=3,
)


def evaluate(term, names, apply):
    if isinstance(term, tuple):
        return apply(term[0], *(evaluate(operand, names, apply) for operand in term[1:]))
    return names.get(term, term)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    index=INDICES,
    mask=st.tuples(st.sampled_from(["lt", "le", "gt", "ge", "ne"]), INDICES, NUMBERS | st.just("n")),
    n=st.integers(1, 120),
    size=st.sampled_from([5, 64, 77]),
    dtype=st.sampled_from([torch.float32, torch.int16, torch.int64]),
)
def test_any_index_and_mask(kernel, index, mask, n, size, dtype):
    def in_torch(opcode, a, b):
        return (TRUNCATED.get(opcode) or getattr(torch, opcode))(a, b)

    places, on = (evaluate(term, {"i": torch.arange(3 * size), "n": n}, in_torch) for term in (index, mask))
    reach = int(places.abs().max())
    if reach > 1 << 20:
        return
    source = (torch.arange(2 * reach + 1) % 30011).to(dtype)
    loaded, target = torch.empty(3 * size, dtype=dtype), torch.full_like(source, -1)
    k = kernel(source[reach:], loaded, target[reach:], n)
    names = {"i": k.add(k.mul(k.program_id(axis=0), size), k.iota(size)), "n": k.parameters[3]}
    at, lanes = (evaluate(term, names, lambda opcode, a, b: getattr(k, opcode)(a, b)) for term in (index, mask))
    tile = k.load(k.offset(k.parameters[0], at), lanes, -7)
    k.store(k.offset(k.parameters[1], names["i"]), tile)
    k.store(k.offset(k.parameters[2], at), tile, lanes)
    k.run((3, 1, 1))
    assert torch.equal(loaded, source[places + reach].where(on, -7))
    written = places[on] + reach
    assert torch.equal(target, torch.full_like(source, -1).index_put((written,), source[written]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("step", [1, 2])
def test_a_masked_off_lane_touches_no_memory(kernel, dtype, step):
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    usable = torch.frombuffer(pages, dtype=dtype, count=mmap.PAGESIZE // dtype.itemsize)
    guard = ctypes.c_void_p(usable.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    x, out = usable[-37:], torch.ones(64, dtype=dtype)
    k = kernel(x, out, 37)
    at = k.mul(k.iota(64), step)
    pointers, inside = k.offset(k.parameters[0], at), k.lt(at, k.parameters[2])
    k.store(pointers, k.read(1), inside)
    k.write(1, k.load(pointers, inside, k.constant(0, k.parameters[0].dtype)))
    k.run()
    assert x[::step].all() and x.sum() == out.sum() == len(x[::step])


def test_a_table_lookup_by_rows(kernel):
    table, rows, out = torch.randn(50, 21), torch.randint(50, (30,)), torch.empty(30, 21)
    k = kernel(table, rows, out)
    i = k.iota(630)
    row = k.load(k.offset(k.parameters[1], k.div(i, 21)))
    k.write(2, k.load(k.offset(k.offset(k.parameters[0], k.mul(row, 21)), k.rem(i, 21))))
    k.run()
    assert torch.equal(out, table[rows])


@pytest.mark.parametrize("shape", [(32, 64), (19, 45)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_one_operand_transposed(kernel, shape, dtype):
    x, y = (torch.randint(99, each).to(dtype) for each in (shape, shape[::-1]))
    out = torch.empty_like(x)
    k = kernel(x, y, out)
    across = k.add(k.iota(shape[0], 1), k.mul(k.iota(1, shape[1]), shape[0]))
    k.write(2, k.add(k.read(0), k.load(k.offset(k.parameters[1], across))))
    k.run()
    assert torch.equal(out, x + y.t())


def test_a_tile_is_read_whole_before_it_is_overwritten(kernel):
    x = torch.arange(100.0)
    k = kernel(x, x, distinct=False)
    k.store(k.offset(k.parameters[1], k.sub(99, k.iota(100))), k.read(0))
    k.run()
    assert torch.equal(x, torch.arange(100.0).flip(0))


def test_loads_see_exactly_the_stores_before_them(kernel):
    x, out = torch.zeros(40), torch.empty(40)
    k = kernel(x, out)
    before, first_before = k.read(0), k.load(k.parameters[0])
    k.write(0, k.cast(k.add(k.iota(40), 1), to=types.float32))
    after, first_after = k.load(k.offset(k.parameters[0], k.sub(39, k.iota(40)))), k.load(k.parameters[0])
    k.store(k.parameters[0], -5)
    k.write(1, k.add(k.add(before, first_before), k.add(after, first_after)))
    k.run()
    assert torch.equal(out, 41 - torch.arange(40.0))
    assert x[0] == -5


def test_an_unsigned_index_may_wrap_in_a_lane_that_is_off(kernel):
    x, out = torch.randn(40), torch.empty(64)
    k = kernel(x, out)
    before = k.sub(k.cast(k.iota(64), to=types.uint32), 3)
    k.write(1, k.load(k.offset(k.parameters[0], before), k.lt(before, 40), 0))
    k.run()
    assert torch.equal(out, torch.nn.functional.pad(x, (3, 21)))
