"""Padding, biases, convolution layouts and common subexpressions, seen from the calls that reach PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import assert_same, check, compiled, copies, observe
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering.graph_passes import padding
from torch_tiles.fx_lowering.loops.program import Call


def library_calls(function, *args):
    """Checks `function` against eager, and returns the calls of its forward and backward graphs."""
    watched, graphs = spied(function)
    assert_same(observe(watched, copies(args)), observe(function, copies(args)))
    return [step for graph in graphs for step in graph.program.steps if isinstance(step, Call)]


def small(*shape, device, grad=True):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape, device=device).half().requires_grad_(grad)


@pytest.fixture
def padding_is_free(monkeypatch):
    monkeypatch.setattr(padding, "OPERATIONS_PER_BYTE", 0)
    monkeypatch.setattr(padding, "OPERATIONS_PER_LAUNCH", 0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(F.linear, [(16, 8), (13, 8)]), (F.linear, [(5, 11), (13, 11), (13,)]), (torch.bmm, [(2, 5, 11), (2, 11, 3)])],
)
def test_every_row_of_a_padded_product_is_aligned(function, shapes, padding_is_free, ptx_device):
    calls = library_calls(function, *(small(*shape, device=ptx_device) for shape in shapes))
    assert len(calls) == 3
    for call in calls:
        assert all(step == 1 or step % 8 == 0 for matrix in (*call.args, call.result) for step in matrix.strides)


def test_rewrites_with_a_symbolic_batch(padding_is_free, ptx_device):
    shapes = (16, 8, 1, 1), (13, 16), (13,)
    filters, weight, bias = (torch.nn.Parameter(small(*shape, device=ptx_device)) for shape in shapes)

    def function(x):
        return F.linear(F.conv2d(x, filters)[:, :, 0, 0].contiguous(), weight, bias).relu()

    fast, graphs = spied(function)
    for batch in (3, 5):
        x = small(batch, 8, 2, 2, device=ptx_device)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same(observe(fast, [x]), observe(function, [x]))
    assert len(graphs) == 2


def test_rewrites_with_a_size_that_depends_on_data(padding_is_free, ptx_device):
    def function(x, weight, bias):
        chosen = x[x[:, 0] > 0]
        return F.linear(chosen, weight, bias).relu(), F.linear(chosen, weight[:8], bias[:8]).relu()

    check(function, *(small(*shape, device=ptx_device, grad=False) for shape in ((9, 8), (13, 8), (13,))))


def test_padding_does_not_spread_an_infinity(padding_is_free, ptx_device):
    left, right = (small(*shape, device=ptx_device, grad=False) for shape in ((8, 5), (5, 3)))
    left[2, 4] = torch.inf
    check(torch.mm, left, right.abs() + 1)


def test_a_small_product_is_not_padded(ptx_device):
    (call,) = library_calls(torch.mm, *(small(*shape, device=ptx_device, grad=False) for shape in ((8, 5), (5, 3))))
    assert call.result.shape == (8, 3)


def test_a_bias_moves_only_into_a_kernel_that_exists_anyway(ptx_device):
    def two_layers(x, weight, bias):
        return F.linear(F.linear(x, weight, bias).relu(), weight, bias)

    args = [small(*shape, device=ptx_device, grad=False) for shape in ((4, 8), (8, 8), (8,))]
    assert [call.origin.op for call in library_calls(two_layers, *args)] == ["mm", "addmm"]


def test_convolutions_get_channels_last_and_the_caller_gets_eagers_layout(ptx_device):
    def convolve(x, weight, bias):
        return F.conv2d(x, weight, bias, padding=1).relu()

    args = [small(*shape, device=ptx_device) for shape in ((2, 8, 3, 2), (8, 8, 3, 3), (8,))]
    calls = library_calls(convolve, *args)
    assert [call.origin.op for call in calls] == ["convolution", "convolution_backward"]
    assert all(view.strides[1] == 1 for call in calls for view in call.args[:2])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_patch_embedding_is_a_matrix_product(layout, ptx_device):
    image, weight, bias = (small(*s, device=ptx_device, grad=False) for s in ((2, 3, 8, 6), (16, 3, 4, 2), (16,)))
    image = image.contiguous(memory_format=layout)
    calls = library_calls(lambda *args: F.conv2d(*args, stride=(4, 2)), image, weight, bias)
    assert [call.origin.op for call in calls] == ["mm"]


def test_equal_products_run_once(device):
    x = torch.randn(4, 4, device=device)
    assert len(library_calls(lambda x: (x @ x).sin() + (x @ x).cos(), x)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x, x @ x, (x + 1).t(), (x + 1)[0]),
        lambda x: (1 / (x.abs() * 0.0), 1 / (x.abs() * -0.0)),
        lambda x: (x.int() * 1).float() / 2 + (x.int() * 1.5),
    ],
    ids=["outputs", "signed_zeros", "number_types"],
)
def test_what_only_looks_equal_stays_apart(function, device):
    check(function, torch.randn(4, 4, device=device))


def test_equal_random_ops_draw_twice(device):
    assert compiled(lambda x: torch.rand_like(x) - torch.rand_like(x))(torch.ones(64, device=device)).any()
