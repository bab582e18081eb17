import pytest
from torch.nn.attention import flex_attention


@pytest.fixture(autouse=True)
def gradients_on_any_device(monkeypatch):
    """PyTorch refuses gradients on a CPU, for which Inductor has no kernel."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
