"""Fixtures that run one test on each target. `-k gpu`, `-k emulator` and `-k cpu` select them."""

import contextlib
import sys

import pytest
import torch

import torch_tiles as tt

GPU = pytest.param("gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@contextlib.contextmanager
def device_for(target):
    with tt.emulate() if target == "emulator" else contextlib.nullcontext():
        yield "cuda" if target == "gpu" else "cpu"
    if target == "gpu":
        torch.cuda.synchronize()  # a fault then fails the test that caused it


@pytest.fixture(params=["cpu", "emulator", GPU])
def target(request):
    return request.param


@pytest.fixture
def device(target):
    """The device to make tensors on. For the emulator it is "cpu", and the test runs inside tt.emulate()."""
    with device_for(target) as name:
        yield name


@pytest.fixture(params=["emulator", GPU])
def ptx_device(request):
    """As `device`, for what exists only in PTX."""
    with device_for(request.param) as name:
        yield name


@pytest.fixture(params=[GPU])
def gpu(request):
    """As `device`, for what only real hardware can show."""
    with device_for(request.param) as name:
        yield name


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        patch.setenv("TORCH_TILES_VERIFY", "1")
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
