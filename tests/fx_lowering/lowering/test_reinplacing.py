"""Updates work in place where that is safe, and only there."""

import pytest
import torch

import torch_tiles as tt
from tests.fx_lowering.harness import assert_same, check, compiled, copies, observe, programs_of
from tests.runtime.samples import axpy, blocks, increment
from torch_tiles.fx_lowering.loops.program import Call, Nest
from torch_tiles.fx_lowering.loops.sizes import product


def stored_elements(program):
    nests = (step for step in program.steps if isinstance(step, Nest))
    return sum(program.hinted()(product(a.size for a in store.axes)) for nest in nests for store in nest.stores)


def by_index(cache, new, rows):
    cache[:, :, rows] = new


def by_index_copy(cache, new, rows):
    cache.index_copy_(2, rows, new)


def by_slice(cache, new, rows):
    cache[:, :, 5:8] = new


def by_nested_slices(cache, new, rows):
    cache[:1, :, 5:8] = new[:1]


def by_layer(cache, new, rows):
    for layer in range(2):
        cache[layer, :, rows] = new[layer]


def by_flat_slot(cache, new, rows):
    cache.view(-1, 8)[rows] = new[0, 0]


def by_adding(cache, new, rows):
    cache[:, :, 5:8] += new


def by_scatter(cache, new, rows):
    cache.scatter_(2, rows[:, None].expand(new.shape), new)


WRITES = [by_index, by_index_copy, by_slice, by_nested_slices, by_layer, by_flat_slot, by_adding, by_scatter]


def cache_arguments(device):
    cache, new = (torch.randn(2, 4, rows, 8, device=device) for rows in (64, 3))
    return cache, new, torch.tensor([9, 2, 40], device=device)


@pytest.mark.parametrize("write", WRITES)
def test_a_cache_write_touches_only_the_new_rows(write, device):
    def attend(cache, new, rows):
        write(cache, new * 2, rows)
        return new @ cache.mT

    args = cache_arguments(device)
    with programs_of() as programs:
        check(attend, *args)
    assert stored_elements(*programs) <= args[1].numel()


def test_a_cache_write_at_a_changing_position_compiles_once(device):
    def write(cache, new, start):
        cache[:, :, start : start + 3] = new
        cache.select(2, start).add_(1)

    function, (cache, new, _) = compiled(write, dynamic=True), cache_arguments(device)
    with programs_of() as programs:
        for start in (5, 20, 33):
            assert_same(observe(function, copies((cache, new, start))), observe(write, copies((cache, new, start))))
    assert stored_elements(*programs) <= 2 * new.numel()


def old_value_read_later(x, rows):
    changed = x.index_fill(0, rows, 1.0)
    total = x.sum(0) + changed.sum(0)
    x.copy_(changed)
    return total


def old_view_read_later(x, rows):
    y = x @ x
    return y.index_fill(0, rows, 1.0), y.t()[1:] * 2


def result_returned_and_copied(x, rows):
    changed = x.index_fill(0, rows, 1.0)
    x.copy_(changed)
    return changed


def source_overlaps(x, rows):
    x.copy_(x.index_copy(0, rows, x[1:4]))


def source_computed_from_it(x, rows):
    x[rows] = x[rows.flip(0)] + x.t()[:3]


def other_part_put_back(x, rows):
    x.copy_(x.select_scatter(x[0].index_fill(0, rows, 1.0), 0, 1))


def input_only_read(x, rows):
    return x.index_fill(0, rows, 1.0).slice_scatter(x[:1] * 2, 0, 0, 1)


def transposed_on_the_way_back(x, rows):
    x.copy_(x.index_fill(0, rows, 1.0).t())


@pytest.mark.parametrize(
    "function",
    [
        *(old_value_read_later, old_view_read_later, result_returned_and_copied, source_overlaps),
        *(source_computed_from_it, other_part_put_back, input_only_read, transposed_on_the_way_back),
    ],
)
def test_what_is_still_needed_is_not_overwritten(function, device):
    check(function, torch.randn(40, 40, device=device), torch.tensor([3, 0, 2], device=device))


def test_a_launch_writes_its_arguments_in_place(device):
    def launches(x, state):
        out = torch.empty_like(x)
        axpy[blocks](x, x, out, 2.0, x.numel(), BLOCK=64)
        increment[(1,)](state[2:], 4, 4)
        return out

    args = torch.randn(100, device=device), torch.zeros(8, device=device)
    with programs_of() as programs:
        check(launches, *args)
    assert stored_elements(*programs) <= 1  # the float that the first launch is passed
    assert [step.op_name for step in programs[0].steps if isinstance(step, Call)] == ["torch_tiles.launch.default"] * 2
    assert not tt.explain(launches, *args).fallbacks


@torch.library.custom_op("tests::double_and_count", mutates_args=["x"])
def double_and_count(x: torch.Tensor) -> torch.Tensor:
    return (x.mul_(2) > 0).sum()


@double_and_count.register_fake
def _(x):
    return x.new_empty((), dtype=torch.int64)


def test_a_custom_op_keeps_values_that_are_still_needed(device):
    def function(x):
        y = x + 1
        before = y.t().clone()
        return double_and_count(y[:, 1::2]), before * y.t(), double_and_count(x.t())

    check(function, torch.randn(6, 10, device=device))
