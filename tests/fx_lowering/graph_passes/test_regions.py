"""`nested_compile_region`."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

import torch_tiles as tt
from tests.fx_lowering.harness import check, check_lowered, compiled


def layer(x, w, scale):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:], scale) @ w)


def model_of(block):
    def model(x, layers):
        for w, scale in layers:
            x = block(x, w, scale)
        return x.t().square().sum(0)

    return model


def operands(device, layers=3):
    def random(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    return random(6, 8), [(random(8, 8), random(8)) for _ in range(layers)]


def test_a_model_of_regions_gets_the_kernels_of_one_without(device):
    regions = check_lowered(model_of(nested_compile_region(layer)), *operands(device))
    plain = tt.explain(model_of(layer), *operands(device))
    assert (len(regions.kernels), regions.library_calls) == (len(plain.kernels), plain.library_calls)


def test_more_copies_of_a_region_compile_nothing_more():
    reports = [tt.explain(model_of(nested_compile_region(layer)), *operands("cpu", layers)) for layers in (4, 6)]
    few, many = ({each for kernel in report.kernels for each in kernel.compile()} for report in reports)
    assert few == many


def test_regions_nest_under_symbolic_sizes():
    inner = nested_compile_region(lambda x: x.flatten().cumsum(0).view(x.shape))
    outer = nested_compile_region(lambda x: (inner(x.sin()), x.shape[0] * x))
    check(lambda x: outer(outer(x)[0] * 2), torch.randn(5, 7, requires_grad=True), dynamic=True)


@pytest.mark.parametrize(
    ("checkpointed", "eager_random"), [("nowhere", False), ("outside", False), ("inside", False), ("inside", True)]
)
def test_each_call_draws_its_own_numbers_and_the_backward_pass_sees_them(checkpointed, eager_random, device):
    def wrapped(function, where):
        return (lambda x: checkpoint(function, x, use_reentrant=False)) if where == checkpointed else function

    drop = wrapped(nested_compile_region(wrapped(lambda x: F.dropout(x, 0.5), "inside")), "outside")

    def function(x):
        return drop(x), drop(x)

    x = torch.ones(300, device=device, requires_grad=True)
    first, second = compiled(function, options={"eager_random": eager_random})(x)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad((first + 3 * second).sum(), x)[0], first + 3 * second)


def test_a_region_with_a_size_from_data(device):
    positive = nested_compile_region(lambda x: (x[x > 0] * 2).sum())
    x = torch.randn(20, device=device)
    torch.testing.assert_close(compiled(lambda x: positive(x) + positive(-x))(x), 2 * x.abs().sum())


def test_a_body_with_hints_is_inlined_too(device):
    def function(x):
        return hints_wrapper(lambda x, y: x.sin() * y, (x, x + 1), {}, hints={"stage": 1}).sum(0)

    assert len(check_lowered(function, torch.randn(20, 5, device=device)).kernels) == 1
