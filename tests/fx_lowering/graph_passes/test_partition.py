"""What the backward pass is given, and what it computes again."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.loops.program import Nest

BUDGETS = {
    "default": {},
    "nothing": {"activation_memory_budget": 0.0},
    "little": {"activation_memory_budget": 0.2},
    "aggressive": {"aggressive_recomputation": True},
}


class Stateful(torch.nn.Module):
    def __init__(self, step, shape=(4, 8)):
        super().__init__()
        self.step, self.weight = step, torch.nn.Parameter(torch.randn(shape[-1]))
        self.register_buffer("past", torch.randn(shape))

    def forward(self, x):
        return self.step(self, x)


def saved_shapes(forward):
    """Of the saved tensors that the forward graph makes."""
    return [saved.buffer.shape for saved in forward.outputs[1:] if saved.buffer.owned]


def assert_trains_as_eager(model, x, steps=2, **keywords):
    twin = copy.deepcopy(model)
    function = compiled(twin, **keywords)
    for step in range(steps):
        for each in (model, function):
            each(x + step).backward()
        torch.testing.assert_close((twin.weight.grad, twin.past), (model.weight.grad, model.past), rtol=1e-4, atol=1e-4)


READS = {
    "cat": lambda past, x: torch.cat([past, x]),
    "embedding": lambda past, x: F.embedding((x[:, 0] > 0).long(), past),
    "pad": lambda past, x: F.pad(past, (0, 0, 1, 1)),
    "clone": lambda past, x: past.clone(),
    "arithmetic": lambda past, x: past * 2 + x,
    "strided part": lambda past, x: past[::2].flip(0) + 1,
    "checkpointed": lambda past, x: checkpoint(torch.sin, past + 1, use_reentrant=False),
}
WRITES = {
    "copy": lambda past, x: past.copy_(x),
    "slice": lambda past, x: past[1:3].add_(x[:2]),
    "scatter": lambda past, x: past.index_fill_(0, (x[:, 0] > 0).long(), 3.0),
}


def read_then_write(read, write):
    def step(self, x):
        loss = (READS[read](self.past, x) * self.weight).tanh().sum()
        WRITES[write](self.past, x)
        return loss

    return step


@pytest.mark.parametrize(("read", "write"), [*zip(READS, [*WRITES] * 3, strict=False)])
def test_the_backward_pass_sees_state_as_it_was_read(read, write, device):
    assert_trains_as_eager(Stateful(read_then_write(read, write)).to(device), torch.randn(4, 8, device=device))


@pytest.mark.parametrize("budget", [*BUDGETS.values()][1:], ids=[*BUDGETS][1:])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_memory_budget_does_not_give_up_the_old_state(budget, dynamic):
    with config.patch(budget):
        assert_trains_as_eager(Stateful(read_then_write("cat", "copy")), torch.randn(4, 8), dynamic=dynamic)


def test_a_changed_input_that_has_a_gradient_itself():
    def step(x, weight):
        loss = (torch.cat([x, x]) * weight).tanh().sum()
        x.mul_(2)
        return loss + x.sum()

    leaves = [torch.randn(4, 8, requires_grad=True), torch.randn(8, requires_grad=True)]
    got, want = (torch.autograd.grad(f(leaves[0] * 1, leaves[1]), leaves) for f in (compiled(step), step))
    torch.testing.assert_close(got, want)


def reads_the_new_cache(self, x):
    self.past[8:12] = x
    return (self.past[:64] @ self.weight).tanh().sum()


def reads_the_scattered_cache(self, x):
    self.past.index_copy_(0, torch.arange(4) + 8, x)
    return (self.past @ self.weight).tanh().sum()


def reads_an_old_row(self, x):
    loss = ((self.past[8] + x) * self.weight).tanh().sum()
    self.past[8:12] = x
    return loss


def needs_no_state(self, x):
    loss = (x * self.weight).tanh().sum() + self.past[8].sum()
    self.past[8:12] = x
    return loss


@pytest.mark.parametrize("step", [reads_the_new_cache, reads_the_scattered_cache, reads_an_old_row, needs_no_state])
def test_a_cache_is_never_copied(step):
    with programs_of() as programs:
        assert_trains_as_eager(Stateful(step, (256, 8)), torch.randn(4, 8))
    made = [buffer for nest in programs[0].steps if isinstance(nest, Nest) for buffer in nest.writes() if buffer.owned]
    assert all(torch.Size(buffer.shape).numel() <= 256 for buffer in made)


@pytest.mark.parametrize("reads_first", [True, False])
def test_two_calls_may_share_a_backward_pass_where_eager_allows_it(reads_first):
    def step(self, x):
        old = self.past * 2
        self.past[1:3] = x[:2]
        return ((old if reads_first else self.past * 2) * self.weight).tanh().sum()

    twin, x = copy.deepcopy(model := Stateful(step)), torch.randn(4, 8)
    for each in (model, compiled(twin)):
        (each(x) + each(x * 2)).backward()
    torch.testing.assert_close(twin.weight.grad, model.weight.grad)


def dropped(x, weight):
    return F.dropout((x @ weight).sin(), 0.5) * torch.rand_like(x)


@pytest.mark.parametrize("budget", BUDGETS.values(), ids=BUDGETS)
@pytest.mark.parametrize("eager_random", [False, True])
def test_the_backward_pass_uses_the_numbers_that_were_drawn(budget, eager_random):
    x, weight = torch.rand(32, 32) + 0.1, torch.eye(32).requires_grad_()
    with config.patch(budget):
        y = compiled(dropped, options={"eager_random": eager_random})(x, weight)
        y.sum().backward()
    torch.testing.assert_close(weight.grad, x.t() @ (y.detach() / x.sin() * x.cos()), rtol=1e-4, atol=1e-4)


def test_a_layer_with_dropout_has_the_same_gradient_under_a_budget():
    layer, x, gradients = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.3), torch.randn(6, 2, 16), []
    for context in (contextlib.nullcontext(), config.patch(BUDGETS["little"])):
        torch.compiler.reset()
        torch.manual_seed(0)
        with context:
            gradients.append(torch.autograd.grad(compiled(layer)(x).sin().sum(), layer.linear1.weight))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


GATHERS = {
    "index_select": lambda h, source: h.index_select(0, source),
    "index": lambda h, source: h[source],
    "gather": lambda h, source: h.gather(0, source[:, None].expand(-1, 16)),
    "embedding": lambda h, source: F.embedding(source, h),
    "repeat_interleave": lambda h, source: h.repeat_interleave(32, 0),
}


@pytest.mark.parametrize("gather", GATHERS.values(), ids=GATHERS)
def test_a_gather_larger_than_its_table_is_redone(gather):
    def layer(h, weight, edges, source):
        h = (h @ weight).relu()
        return torch.zeros_like(h).index_add(0, source.flip(0), gather(h, source) * edges)

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((8, 16), (16, 16), (256, 1))]
    source = torch.randint(8, (256,))
    with programs_of() as programs:
        got, want = (torch.autograd.grad(f(*leaves, source).sum(), leaves) for f in (compiled(layer), layer))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert all(torch.Size(shape).numel() < 256 * 16 for shape in saved_shapes(programs[0]))
