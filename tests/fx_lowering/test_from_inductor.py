"""What docs/inductor.md promises: advice for Inductor's options, and training under Hugging Face's tools."""

import copy
import re
from pathlib import Path

import pytest
import torch

from tests.fx_lowering.harness import programs_of
from torch_tiles.fx_lowering.backend import compile_graph
from torch_tiles.fx_lowering.options import parse_settings

PAGE = (Path(__file__).parents[2] / "docs" / "inductor.md").read_text(encoding="utf-8")
OPTION_ROWS = re.findall(r"^\| (`.*) \| (.*) \|$", PAGE.partition("## Options")[2].partition("\n## ")[0], re.MULTILINE)


def test_each_option_on_the_page_is_inductors_and_its_error_names_ours():
    assert len(OPTION_ROWS) > 10
    inductors = torch._inductor.list_options()
    for names, ours in OPTION_ROWS:
        for name in re.findall("`(.*?)`", names):
            assert name in inductors
            with pytest.raises(ValueError, match="it is Inductor's: ") as caught:
                parse_settings(None, {name: True})
            advice = str(caught.value).partition("Otherwise")[0]
            assert re.match(r"\[?`(.*?)`", ours)[1] in advice if "`" in ours else "leave it out" in advice


def test_any_other_option_is_not_called_inductors():
    with pytest.raises(ValueError, match="no option 'faster'; it accepts"):
        parse_settings(None, {"faster": True})


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x, labels):
        return {"loss": (self.linear(x).tanh() - labels).square().mean()}


def with_trainer(model, rows, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=4, optim="sgd", learning_rate=0.5, use_cpu=True
    )
    Trainer(model, arguments, train_dataset=rows).train()


def with_accelerate(model, rows, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader, optimizer = torch.utils.data.DataLoader(rows, batch_size=4), torch.optim.SGD(model.parameters(), lr=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("train", [with_trainer, with_accelerate])
def test_a_model_compiled_in_place_trains_as_in_eager(train, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"x": torch.randn(4), "labels": torch.randn(4)} for _ in range(12)]
    untrained = Regression()
    eager, model = copy.deepcopy(untrained), copy.deepcopy(untrained)
    model.compile(backend=compile_graph)
    with programs_of() as programs:
        for each in (eager, model):
            train(each, rows, tmp_path)
    assert len(programs) == 2  # forward and backward
    assert not torch.allclose(model.linear.weight, untrained.linear.weight)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
