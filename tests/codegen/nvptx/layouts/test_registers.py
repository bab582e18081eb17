import itertools
import math
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tiles.codegen.nvptx.layouts.blocked import Usage, blocked_layout
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, Digit, LayoutBuilder
from torch_tiles.codegen.nvptx.layouts.transfers import plan_transfer

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
block_shapes = st.builds(BlockShape, st.sampled_from([1, 2, 3, 4]), st.sampled_from([1, 2]))
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 7, 8, 12, 16]), min_size=1, max_size=3).map(tuple)


@st.composite
def layouts(draw, cta=None, shape=None):
    cta, shape = cta or draw(block_shapes), shape or draw(shapes)
    builder, dims = LayoutBuilder(cta, shape), st.integers(0, len(shape) - 1)
    for position in draw(st.permutations(range(len(cta.radices)))):
        if draw(st.integers(0, 3)) == 0:
            builder.add_registers(draw(dims), draw(st.sampled_from([2, 3, 4])))
        if draw(st.integers(0, 4)):
            builder.add_threads(draw(dims), position)
    return builder.finish(draw(st.permutations(range(len(shape)))))


def origin(layout, thread):
    """The coordinates of a thread's first element, with threads counted through the whole cluster."""
    coordinates = [0] * len(layout.shape)
    for size, dim, stride in layout.threads:
        thread, step = divmod(thread, size)
        if dim is not None:
            coordinates[dim] += step * stride
    return coordinates


def holdings(layout):
    """For each thread, the coordinates of the elements that it holds."""
    found = []
    for thread in range(math.prod(digit.size for digit in layout.threads)):
        places = (tuple(map(sum, zip(origin(layout, thread), at, strict=True))) for at in layout.offsets)
        found.append([at for at in places if all(c < size for c, size in zip(at, layout.shape, strict=True))])
    return found


def assert_covers(layout):
    replicas = math.prod(layout.threads[position].size for position in layout.positions(None))
    assert Counter(itertools.chain(*holdings(layout))) == dict.fromkeys(np.ndindex(layout.shape), replicas)


@seeded
@given(layouts())
def test_each_replica_holds_each_element_once(layout):
    assert_covers(layout)


@seeded
@given(layouts(), st.data())
def test_permuting_moves_no_element(layout, data):
    order = data.draw(st.permutations(range(len(layout.shape))))
    expected = [[tuple(at[dim] for dim in order) for at in held] for held in holdings(layout)]
    assert holdings(layout.permuted(order)) == expected


@seeded
@given(layouts(), st.data())
def test_a_reduced_tile_broadcasts_back_with_no_element_moving(layout, data):
    axis = data.draw(st.integers(0, len(layout.shape) - 1))
    narrow = layout.without(axis).with_axis(axis)
    assert narrow == layout.narrowed(narrow.shape)
    assert_covers(narrow)
    for wide, held in zip(holdings(layout), holdings(narrow), strict=True):
        assert {(*at[:axis], 0, *at[axis + 1 :]) for at in wide} <= set(held)


@settings(seeded, max_examples=200)
@given(layouts(), st.data())
def test_reshaping_moves_no_element(layout, data):
    count = math.prod(layout.shape)
    first = data.draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0]))
    shape = data.draw(st.sampled_from([(first, count // first), (count,), (1, first, count // first)]))
    if (reshaped := layout.reshaped(shape)) is not None:
        flat = [
            [{np.ravel_multi_index(at, each.shape) for at in held} for held in holdings(each)]
            for each in (layout, reshaped)
        ]
        assert flat[0] == flat[1]


def test_powers_of_two_always_reshape():
    layout = blocked_layout(BlockShape(4), (16, 128), 1, 8, 2, Usage())
    assert layout.reshaped((16, 64, 2)).reshaped((2048,)).reshaped((16, 128)) == layout


@seeded
@given(layouts(), st.data())
def test_a_leader_lies_in_its_registers_run(layout, data):
    lengths = [data.draw(st.sampled_from([1, 2, 4, 16, 1 << 30])) for _ in layout.shape]
    for thread in range(0, 32, 5):
        runs = [
            [(o + a) // n for o, a, n in zip(origin(layout, thread), at, lengths, strict=True)] for at in layout.offsets
        ]
        assert [runs[leader] for leader in layout.leaders(lengths)] == runs


@seeded
@given(block_shapes, shapes, st.sampled_from([1, 2, 8]), st.data())
def test_blocked_layouts_cover_their_tile(cta, shape, run, data):
    assert_covers(blocked_layout(cta, shape, data.draw(st.integers(0, len(shape) - 1)), run, 2, Usage()))


def test_rows_of_768_take_one_warp_each_and_no_padding():
    layout = blocked_layout(BlockShape(4), (4, 768), 1, 8, 2, Usage({1: 1}))
    assert layout.registers == (Digit(8, 1, 1), Digit(3, 1, 256))
    assert [digit.dim for digit in layout.threads] == [1] * 5 + [0] * 2


def test_a_row_of_5120_spreads_over_four_warps_with_no_padding():
    layout = blocked_layout(BlockShape(4), (1, 5120), 1, 8, 2, Usage({1: 1}))
    assert (layout.register_count, layout.has_padding(1)) == (40, False)


def test_short_rows_share_a_warp():
    layout = blocked_layout(BlockShape(4), (32, 64), 1, 8, 2, Usage({1: 1}))
    assert layout.positions(1) == [0, 1, 2]


def test_blocks_take_rows_sooner_than_split_a_sum():
    cta = BlockShape(4, 2)
    assert blocked_layout(cta, (2, 4096), 1, 8, 2, Usage({1: 1})).threads[-1].dim == 0


def test_a_transpose_has_no_bank_conflicts():
    for itemsize in (2, 4):
        rows, columns = (
            blocked_layout(BlockShape(4), (64, 64), dim, 16 // itemsize, itemsize, Usage()) for dim in (1, 0)
        )
        transfer = plan_transfer(rows, columns, itemsize)
        for side in (transfer.writer, transfer.reader):
            assert transfer.conflicts(side) <= max(2, side.size // 4)


@seeded
@given(st.data(), shapes, st.sampled_from([1, 2, 4, 8]))
def test_a_transfer_gives_each_element_a_place_of_its_own(data, shape, itemsize):
    source, target = (data.draw(layouts(BlockShape(2), shape)) for _ in range(2))
    if source.threads != target.threads:
        transfer = plan_transfer(source, target, itemsize)
        places = {transfer.swizzle(int(np.dot(at, transfer.strides))) for at in np.ndindex(transfer.window)}
        assert len(places) == math.prod(transfer.window)
        assert max(places) < -(-transfer.size // 128) * 128
