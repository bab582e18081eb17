import re
import runpy
import tempfile

import pytest
import torch

from tests.fx_lowering.harness import compiled
from torch_tiles.fx_lowering.execution import launches
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, aten


def broken(*args):
    raise ZeroDivisionError("planted")


def model(x, rows):
    picked = x[rows].t() * torch.tensor([1.0, 2.0])
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (picked.erf(),))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("stage", ["lowering", "kernel"])
def test_a_fault_names_the_node_and_the_line_and_leaves_a_script(stage, dynamic, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    write_kernel = launches.write_kernel

    def fails_on_erf(stage, *rest):
        return broken() if "erf" in stage.nest.name else write_kernel(stage, *rest)

    with monkeypatch.context() as patch:
        if stage == "lowering":
            patch.setitem(LOWERINGS, aten.erf.default, broken)
        else:
            patch.setattr(launches, "write_kernel", fails_on_erf)
        with pytest.raises(Exception, match=r"node erf, from test_reproduce.py:\d+: return torch.cond") as raised:
            compiled(model, dynamic=dynamic)(torch.randn(5, 6), torch.tensor([3, 1]))
        assert "ZeroDivisionError: planted" in str(raised.value)
        script = re.search(r"reproduces it: (\S+)", str(raised.value))[1]
        with pytest.raises(Exception, match="ZeroDivisionError: planted"):
            runpy.run_path(script)
    runpy.run_path(script)  # and it runs once the fault is mended
