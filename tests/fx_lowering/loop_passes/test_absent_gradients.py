"""Only some outputs of a compiled function get a gradient."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import compiled, programs_of
from tests.fx_lowering.test_cache import lowerings  # noqa: F401
from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.loops.program import Call


def gradients(function, args, used):
    outputs = function(*args)
    loss = sum((outputs[i] * (i + 1)).sin().sum() for i in used)
    return torch.autograd.grad(loss, args, allow_unused=True)


FUNCTIONS = {
    "a norm at zero": lambda x, w: (x * 2 + w, (x - x.detach()).norm()),
    "an infinite slope": lambda x, w: (x * 2, (x * 0).sqrt() + w),
    "two heads": lambda x, w: (x.tanh(), x.tanh() @ w, w.sum(0)),
    "pieces of one tensor": lambda x, w: [piece * 2 for piece in (x @ w).chunk(2)],
    "scatters": lambda x, w: (x[torch.tensor([1, 1, 3])], x[1:].exp(), w.diagonal() + x.amax(0)),
    "a library call with two gradients": lambda x, w: (*torch.linalg.qr(x), w.cos()),
    "passed straight back": lambda x, w: (x + 1, w + 1),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_each_set_of_outputs_gives_eagers_gradients(function, device):
    args = [torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2)]
    ours, count = compiled(function), len(function(*args))
    for used in (*itertools.combinations(range(count), 1), (0, count - 1)):
        got, want = (gradients(each, args, used) for each in (ours, function))
        assert [each is None for each in got] == [each is None for each in want]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_symbolic_sizes_and_many_steps(mode, device):
    function = FUNCTIONS["two heads"]
    ours = compiled(function, dynamic=True, mode=mode)
    for rows in (3, 5, 5, 5, 5, 5):
        args = [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 4), (4, 6))]
        torch.testing.assert_close(*(gradients(each, args, [1]) for each in (ours, function)), rtol=1e-4, atol=1e-4)


def test_a_gradient_stays_absent_across_a_graph_break():
    def function(x):
        length = x.norm()
        torch._dynamo.graph_break()
        return x * 2, length + 1

    x = torch.zeros(4, requires_grad=True)
    compiled(function, fullgraph=False)(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_unused_logits_cost_nothing_and_the_cache_keeps_their_absence(lowerings, monkeypatch):  # noqa: F811
    def function(x, weight):
        logits = x @ weight
        return F.cross_entropy(logits, torch.arange(4)), logits

    args = [torch.randn(shape, requires_grad=True) for shape in ((4, 8), (8, 32))]
    for _ in range(2):
        torch.compiler.reset()
        with programs_of() as programs:
            torch.testing.assert_close(*(gradients(each, args, [0]) for each in (compiled(function), function)))
        assert programs[-1].inputs[-1] is None
        assert all(step.is_library for step in programs[-1].steps if isinstance(step, Call))
        monkeypatch.setattr(pipeline, "optimized", None)
    assert len(lowerings) == 2


def test_compiled_autograd_still_gets_zeros():
    x = torch.randn(4, requires_grad=True)
    used, _ = compiled(lambda x: (x.sin(), x.cos()))(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        used.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


class WithAuxiliaryLoss(torch.autograd.Function):
    """How mixtures of experts train their routers."""

    @staticmethod
    def forward(ctx, x, loss):
        ctx.save_for_backward(loss)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(*ctx.saved_tensors)


@pytest.mark.parametrize(
    "losses",
    [
        lambda w: [w.square().sum()] * 2,
        lambda w: w.sin().chunk(2),
        lambda w: w.sin().flatten().unbind(),
        lambda w: ((y := w @ w).sum(), y[torch.tensor([1, 1, 3])]),
    ],
    ids=["added", "joined", "joined in memory", "scattered"],
)
def test_a_gradient_made_from_nothing_outlives_an_absent_one(losses):
    def function(x, w):
        injected, *logged = losses(w)
        return WithAuxiliaryLoss.apply(x * 2, injected), *logged

    args = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    torch.testing.assert_close(*(gradients(each, args, [0]) for each in (compiled(function), function)))
