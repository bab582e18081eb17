import pytest
from torch.nn.attention import flex_attention

from torch_tiles.fx_lowering.attention import rewriting


@pytest.fixture(autouse=True)
def gradients_on_any_device(monkeypatch):
    """PyTorch refuses gradients on a CPU, for which Inductor has no kernel."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)


@pytest.fixture(autouse=True)
def small_problems_fuse(monkeypatch):
    monkeypatch.setattr(rewriting, "_CPU_CACHED_SCORES", 0)
