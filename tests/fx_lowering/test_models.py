import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.conftest import GPU
from tests.fx_lowering.harness import compiled, programs_of
from tests.fx_lowering.models import MODELS, VOCABULARY, on_device
from torch_tiles.fx_lowering.loops.program import Call
from torch_tiles.fx_lowering.lowering.registry import is_library_call, is_view


class CallCounter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += not (is_view(op) or is_library_call(op))
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def step(model, batch):
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, [parameter.grad for parameter in model.parameters()], list(model.buffers())


def check_model(name, device):
    model, batch = on_device(name, device)
    twin = copy.deepcopy(model)
    with CallCounter() as eager:
        want = step(twin, batch)
    with programs_of() as programs:
        torch.testing.assert_close(step(compiled(model), batch), want, rtol=1e-4, atol=1e-5)
    forward, *backward = programs  # the last is for the gradients that arrived: the loss's, and not the logits'
    left = [
        step.op_name
        for program in (forward, backward[-1])
        for step in program.steps
        if isinstance(step, Call) and step.reason
    ]
    print(f"{name}: {len(left)} of {eager.calls} calls left", left)
    assert len(backward) <= 2 and len(left) <= 0.03 * eager.calls


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", ["cpu", GPU])
def test_loss_and_gradients_are_eagers(name, device):
    check_model(name, device)


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
@pytest.mark.parametrize("target", ["emulator"])
def test_loss_and_gradients_are_eagers_on_the_emulator(name, device):
    check_model(name, device)


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_generation_with_a_static_cache_gives_eagers_tokens(device):
    model, batch = on_device("llama", device)
    options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    want = copy.deepcopy(model).eval().generate(batch["input_ids"], **options)
    model.eval().forward = compiled(model.forward, dynamic=False)
    with programs_of() as programs:
        assert torch.equal(model.generate(batch["input_ids"], **options), want)
    assert len(programs) == 2  # the prompt, and every token after it


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_200_training_steps_follow_eagers_losses(device):
    model, _ = on_device("llama", device)
    starts = torch.randint(VOCABULARY, (200, 2, 1), device=device)
    batches = (starts + 3 * torch.arange(11, device=device)) % VOCABULARY

    def losses(model):
        optimizer, seen = torch.optim.AdamW(model.parameters(), lr=3e-3), []
        for ids in batches:
            optimizer.zero_grad()
            seen.append(step(model, {"input_ids": ids, "labels": ids})[0].item())
            optimizer.step()
        return seen

    want = losses(copy.deepcopy(model))
    assert losses(compiled(model)) == pytest.approx(want, abs=2e-3)
    assert want[-1] < want[0] / 5
