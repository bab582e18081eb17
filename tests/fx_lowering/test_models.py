import copy

import pytest
import torch

from tests.fx_lowering.harness import compiled
from tests.fx_lowering.models import on_device


def step(model, batch):
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, [parameter.grad for parameter in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_logits_and_gradients_are_eagers(name, device):
    model, batch = on_device(name, device)
    want = step(copy.deepcopy(model), batch)
    torch.testing.assert_close(step(compiled(model), batch), want, rtol=1e-4, atol=1e-5)
