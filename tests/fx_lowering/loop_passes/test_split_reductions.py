import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import check, check_lowered
from torch_tiles.fx_lowering.loop_passes import split_reductions


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(split_reductions, "repays_a_launch", lambda elements, target: True)


def entropy(x):
    return (x.softmax(-1) * x.log_softmax(-1)).sum()


def test_a_total_of_softmax_terms_reads_its_input_once(device):
    rows, total = check_lowered(entropy, torch.randn(3, 7, 200, device=device)).kernels
    assert rows.source.count("tl.load") == 1 and "tl.exp" not in total.source


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.var_mean(x, (0, 2)),
        lambda x: x.amin((0, 2)),
        lambda x: x.round().transpose(0, 1).flatten(1).argmax(1),
    ],
)
def test_short_pieces_are_reduced_last(device, function):
    assert len(check_lowered(function, torch.randn(40, 6, 9, device=device)).kernels) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_group_norm_of_channels_last(device, dynamic):
    x = torch.randn(2, 12, 5, 7, device=device).to(memory_format=torch.channels_last).requires_grad_()
    check(lambda x: F.group_norm(x.contiguous(), 3), x, dynamic=dynamic)
