"""A fixed slice of PyTorch's OpInfo database. `python -m tests.fx_lowering.opinfo` runs all of it."""

import importlib
import signal
import zlib
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

from tests.fx_lowering.workers import Workers
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, aten

pytest.importorskip("expecttest")  # the database imports it
_ONE_IN = 16


@pytest.fixture(scope="module")
def opinfo():
    """Importing the database takes seconds, so only tests that use it do."""
    return importlib.import_module("tests.fx_lowering.opinfo")


@pytest.mark.parametrize("variant", ["float32", "bfloat16", "int64", "gradients"])
def test_no_wrong_result_and_no_crash(opinfo, variant):
    names = [name for name in opinfo.OPS if zlib.crc32(f"{name} {variant}".encode()) % _ONE_IN == 0]
    outcomes = {name: opinfo.run_op(name, variant, limit=2) for name in names}
    assert {name: each.wrong + each.crashed for name, each in outcomes.items() if each.wrong or each.crashed} == {}
    ran = [each for each in outcomes.values() if each.passed]
    assert len(ran) > 15 and sum(not each.aten_calls for each in ran) > len(ran) / 2


@pytest.mark.parametrize("name", ["view_copy", "cumsum", "nn.functional.group_norm"])
def test_permuted_inputs(opinfo, name):
    outcome = opinfo.run_op(name, "float32", limit=8, permuted=True)
    assert outcome.passed and outcome.wrong + outcome.crashed == []


@pytest.mark.parametrize("variant", ["float32", "bfloat16", "gradients"])
def test_a_wrong_lowering_is_caught(opinfo, variant, monkeypatch):
    sine = LOWERINGS[aten.sin.default]
    monkeypatch.setitem(LOWERINGS, aten.sin.default, lambda *args: sine(*args) * 1.05)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert opinfo.run_op("cos" if variant == "gradients" else "sin", variant).wrong


def test_a_worker_that_dies_costs_only_its_own_item():
    results = dict(Workers(2).results(signal.raise_signal, [signal.SIGKILL, signal.SIGCHLD, signal.SIGWINCH]))
    assert isinstance(results.pop(signal.SIGKILL), BrokenProcessPool)
    assert results == {signal.SIGCHLD: None, signal.SIGWINCH: None}
