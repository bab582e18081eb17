"""What autograd may do around a compiled graph, where no guard looks."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks

import torch_tiles as tt
from tests.fx_lowering.harness import compiled

LAYOUTS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[:, 2:5],
    "expanded": lambda x: x[:1].expand(5, -1),
    "overlapping": lambda x: x[0].unfold(0, 3, 1),
}


def sine(x):
    return x.sin()


def assert_same_gradient(use, x, function=sine, **keywords):
    """`use` takes the function and x, and runs a backward pass."""
    gradients = []
    for each in (compiled(function, **keywords), function):
        use(each, leaf := x.clone().requires_grad_())
        gradients.append(leaf.grad + 0)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hook_may_lay_a_saved_tensor_out_anew(layout, dynamic, device):
    def use(function, x):
        with saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
            y = function(LAYOUTS[layout](x))
        y.sum().backward()

    assert_same_gradient(use, torch.randn(6, 8, device=device), dynamic=dynamic)


def test_a_saved_tensor_of_another_size_is_refused(device):
    with saved_tensors_hooks(lambda saved: saved.detach()[:2], lambda saved: saved):
        y = compiled(sine)(torch.randn(8, device=device, requires_grad=True))
    with pytest.raises(tt.LaunchError, match=r"has shape \[2\], but was traced with shape \[8\]"):
        y.sum().backward()


@pytest.mark.parametrize(
    "loss",
    [torch.sgn, lambda y: (torch.complex(torch.zeros_like(y), y).conj() * (1 + 2j)).real],
    ids=["without memory", "lazily negated"],
)
def test_gradients_that_are_not_what_their_memory_holds(loss, device):
    assert_same_gradient(lambda function, x: loss(function(x)).backward(), torch.tensor(0.5, device=device))


def test_a_backward_pass_under_autocast_keeps_its_traced_types(device):
    def function(x):
        return (x @ x.T / 16).sin()

    x = torch.randn(16, 16, device=device, requires_grad=True)
    loss = compiled(function)(x).sum()
    with torch.autocast(device):
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(function(x).sum(), x)[0])


def test_batched_gradients_are_refused():
    with pytest.raises(NotImplementedError, match="batched gradients"):
        torch.autograd.functional.jacobian(compiled(sine), torch.randn(3), vectorize=True)


def test_dual_tensors_are_refused_rather_than_stripped():
    function, x = compiled(sine), torch.randn(3)
    with forward_ad.dual_level():
        torch.testing.assert_close(function(x), x.sin())
        with pytest.raises(NotImplementedError, match="dual tensors"):
            function(forward_ad.make_dual(x, torch.ones(3)))


@pytest.mark.parametrize("changed", ["input", "output"])
def test_a_write_to_the_base_of_a_saved_view_is_noticed(changed, device):
    def function(x, w):
        y = F.linear(x, w)
        return (y.view(-1, 4, 2) @ w[:2]).sum(), y

    x, w = torch.randn(2, 3, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
    loss, y = compiled(function)(x, w)
    (x if changed == "input" else y).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_of_an_output_of_any_layout(layout, device):
    def use(function, x):
        y = function(x)
        y.backward(torch.arange(y.numel(), dtype=y.dtype, device=device).view(y.shape))

    assert_same_gradient(use, torch.randn(6, 8, device=device), lambda x: LAYOUTS[layout](x.tanh()))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("change", [lambda x: x.select(1, 1).zero_(), lambda x: x.add_(1)], ids=["part", "whole"])
@pytest.mark.parametrize("layout", [lambda x: x[1:], lambda x: x[1:, ::2]], ids=["offset", "strided"])
def test_a_view_of_a_changed_input_of_symbolic_size(layout, change, trains, device):
    def function(x, w):
        rest = x[1:]
        change(x)
        return w.sin(), rest[1::3]

    ours, w = compiled(function, dynamic=True), torch.ones(2, device=device, requires_grad=trains)
    for shape in [(11, 6), (13, 10)]:
        x = torch.randn(shape, device=device)
        (_, got), (_, want) = (each(layout(x.clone()), w) for each in (ours, function))
        assert torch.equal(got, want) and got.storage_offset() == want.storage_offset()
