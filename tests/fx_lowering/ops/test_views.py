"""Views and their scatters, where tracing is less strict than eager."""

import pytest
import torch

from tests.fx_lowering.harness import check, compiled

SCATTERS = {
    "diagonal": lambda x: torch.diagonal_scatter(x, x[0, :5] * 2, 1),
    "select": lambda x: torch.select_scatter(x, x[0] * 2, 1, 2),
    "slice": lambda x: torch.slice_scatter(x, x[:2] * 2, 0, 1, 5, 2),
    "as_strided": lambda x: torch.as_strided_scatter(x, x[0, :5] * 2, (5,), (7,), 1),
}


@pytest.mark.parametrize("scatter", SCATTERS.values(), ids=SCATTERS)
@pytest.mark.parametrize("dims", [None, 0])
def test_the_gradient_of_a_plain_sum_of_a_scatter(scatter, dims, device):
    check(lambda x: scatter(x).sum(dims), torch.randn(6, 6, device=device, requires_grad=True))


def test_a_tensor_that_is_filled_slice_by_slice(device):
    check(lambda x: torch.nn.functional.pad(x, (0, 1), "circular"), torch.randn(1, 3, 3, device=device))


def known_to_be_nonnegative(at):
    torch._check((index := at.item()) >= 0)
    return index


SELECTIONS = {
    "of a result": (lambda x, at: (x * 2)[at.item()] + 1, torch.tensor),
    "of an input": (lambda x, at: x[known_to_be_nonnegative(at)] + 1, torch.tensor),
    "scatter": (lambda x, at: x.select_scatter(x[0] * 2, 0, known_to_be_nonnegative(at)), torch.tensor),
    "by an integer": (lambda x, at: (x * 2)[at] + 1, int),
    "scatter by an integer": (lambda x, at: x.select_scatter(x[0] * 2, 0, at), int),
}


@pytest.mark.parametrize(("select", "kind"), SELECTIONS.values(), ids=SELECTIONS)
def test_an_index_past_the_end_is_refused(select, kind):
    function, x = compiled(select, fullgraph=False), torch.randn(4, 3)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for at in (2, 3):
            assert torch.equal(function(x, kind(at)), select(x, kind(at)))
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            function(x, kind(4))
