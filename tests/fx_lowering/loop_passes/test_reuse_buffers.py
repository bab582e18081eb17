import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.execution import layout_guards


def loss(x, weight, labels):
    return F.cross_entropy(x @ weight, labels)


@pytest.fixture
def args(device):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((40, 8), (8, 300))]
    return *leaves, torch.randint(300, (40,), device=device)


@pytest.fixture
def ownership(monkeypatch):
    answers, real = [], layout_guards.hosting.is_sole_owner
    monkeypatch.setattr(layout_guards.hosting, "is_sole_owner", lambda x: answers.append(real(x)) or answers[-1])
    return answers


def test_the_gradient_overwrites_the_logits_unless_the_graph_is_retained(args, ownership):
    expected = torch.autograd.grad(loss(*args), args[:2])
    with programs_of() as programs:
        result = compiled(loss)(*args)
        for retained in (True, False):
            torch.testing.assert_close(torch.autograd.grad(result, args[:2], retain_graph=retained), expected)
    assert ownership == [False, True]
    assert [giver.shape for giver in programs[-1].reused.values() if giver in programs[-1].inputs] == [(40, 300)]


def test_a_saved_tensor_that_a_hook_holds_is_left_alone(args):
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append((x, x.clone())) or x, lambda x: x):
        result = compiled(loss)(*args)
    result.backward()
    assert all(torch.equal(*pair) for pair in seen) and any(x.shape == (40, 300) for x, _ in seen)


def test_a_saved_tensor_that_is_also_returned_is_neither_overwritten_nor_copied(args, ownership):
    result, logits = compiled(lambda x, weight, labels: (F.cross_entropy(z := x @ weight, labels), z))(*args)
    result.backward()
    torch.testing.assert_close(logits, args[0] @ args[1])
    assert ownership == []
