"""A tensor keeps its strides when it is changed in place."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.fx_lowering.harness import check, check_lowered, compiled
from tests.runtime.samples import increment


def ids(y):
    return torch.arange(2, device=y.device)


UPDATES = {
    "masked_fill": lambda y: y.masked_fill_(y > 0, 1.0),
    "tril": lambda y: y.tril_(),
    "cumsum": lambda y: y.cumsum_(0),
    "index_add": lambda y: y.index_add_(0, ids(y), y[:2] * 2),
    "scatter": lambda y: y.scatter_(0, ids(y)[:, None], 3.0),
    "addmm": lambda y: y.addmm_(y + 1, torch.eye(y.shape[1], device=y.device)),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_temporary(update, dynamic):
    def function(x):
        y = x.t() * 2
        update(y)
        return y, y + 1

    check(function, torch.randn(4, 8, requires_grad=True), dynamic=dynamic)


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_the_base_of_a_changed_view_can_still_be_viewed(update, device):
    def function(x):
        y = x * 2
        update(y.view(4, 8).t())
        return y.view(2, 16) + 1

    check_lowered(function, torch.randn(32, device=device, requires_grad=True))


def test_what_follows_a_changed_input_keeps_its_channels_last(device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    check(lambda x: x.masked_fill_(x > 0, 1.0) * 2, x)


def test_as_strided_reads_eagers_elements(device):
    check(lambda x: (x.t() * 2).tril_().as_strided((8,), (1,)) + 1, torch.randn(4, 8, device=device))


@tt.jit
def first_row(x, out, step, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(x + at * step))


def test_a_kernel_is_given_the_strides_that_its_tensor_has(device):
    def function(x):
        y, out = (x.t() * 2).cumsum_(0), x.new_empty(4)
        first_row[(1,)](y, out, y.stride(1), N=4)
        return out

    check(function, torch.randn(4, 8, device=device))


def test_out_arguments():
    def function(x):
        total, values, places = x.new_empty(8, 4), x.new_empty(8, 4), x.new_empty(8, 4, dtype=torch.int64)
        torch.add(x.t(), 1, out=total)
        torch.cummax(x.t(), 0, out=(values, places))
        return total, values, places

    check(function, torch.randn(4, 8))


@torch.library.custom_op("tests::add_one", mutates_args=["x"])
def add_one(x: torch.Tensor) -> None:
    x.add_(1)


WRITERS = {"launch": lambda part: increment[(1,)](part, part.numel(), 8), "custom op": add_one}
PARTS = {
    "a slice": lambda row: row[1:3],
    "a slice after an update": lambda row: row.mul_(2)[1:3],
    "a reshaped slice": lambda row: row.view(2, 2)[1],
    "a reshaped slice after an update": lambda row: row.mul_(2).view(2, 2)[1],
    "a slice from before an update": lambda row: (row[1:3], row.mul_(2))[0],
    "all of it": lambda row: row[:],
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_part_of_an_input_that_starts_inside_its_storage_is_written(write, part, dynamic):
    def function(row):
        write(part(row))
        return row + 1

    ours = compiled(function, dynamic=dynamic)
    for start in (4, 0, 7):
        got, want = torch.arange(12.0), torch.arange(12.0)
        assert torch.equal(ours(got[start : start + 4]), function(want[start : start + 4])) and torch.equal(got, want)
