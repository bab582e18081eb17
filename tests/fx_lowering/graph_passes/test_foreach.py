import copy

import pytest
import torch

import torch_tiles as tt
from tests.fx_lowering.harness import check_lowered, compiled, programs_of
from torch_tiles.fx_lowering.loops.program import Call


def test_each_form_of_argument(device):
    def function(xs, ys, scale):
        torch._foreach_add_(xs, ys, alpha=0.5)
        torch._foreach_mul_(ys, scale)
        return (
            torch._foreach_addcdiv(xs, xs, ys, [2.0, 3.0]),
            torch._foreach_maximum(xs, 0.25),
            torch._foreach_minimum(xs, ys),
            torch._foreach_pow(2.0, xs),
            torch._foreach_lerp(xs, ys, 0.3),
            torch._foreach_norm(xs),
            torch._foreach_div(xs, [2, 4]),
        )

    xs, ys = ([torch.rand(shape, device=device) + 1 for shape in [(3, 5), (70,)]] for _ in range(2))
    check_lowered(function, xs, ys, torch.tensor(1.5, device=device))


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda *args, **kw: torch.optim.SGD(*args, momentum=0.9, **kw)])
def test_a_compiled_optimizer_updates_in_place(make, device):
    model = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.Linear(30, 7)).to(device)
    models = [model, copy.deepcopy(model)]
    ours, eager = (make(each.parameters(), lr=0.1, foreach=True) for each in models)
    step = compiled(ours.step, fullgraph=False)
    with programs_of() as programs:
        for x in torch.randn(3, 5, 20, device=device):
            for each, update in zip(models, (step, eager.step), strict=True):
                each.zero_grad()
                each(x).square().sum().backward()
                update()
    torch.testing.assert_close(*(list(each.parameters()) for each in models), rtol=1e-4, atol=1e-5)
    last = programs[-1]
    assert not [step.op_name for step in last.steps if isinstance(step, Call) and step.reason]
    assert all(not buffer.owned or not buffer.shape for step in last.steps for buffer in step.writes())


def test_gradient_clipping_needs_no_pytorch_call(device):
    parameters = [torch.nn.Parameter(torch.zeros(size, device=device)) for size in (5, 300)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    assert not tt.explain(lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)).fallbacks
    assert torch.cat([parameter.grad for parameter in parameters]).norm().item() == pytest.approx(1, rel=1e-4)
