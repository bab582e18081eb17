"""CPU kernels in a forked child, whose parent has used its threads."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, warnings, torch
def increments():
    import torch_tiles as tt
    from tests.runtime.samples import increment
    x = torch.zeros(5000)
    increment[(79,)](x, 5000, 64)
    return x.sum().item() == 5000
torch.set_num_threads(2)
torch.ones(1 << 20).sin()
assert sys.argv[1] == "child" or increments()
if os.fork() == 0:
    signal.alarm(30)
    with warnings.catch_warnings(record=True) as warned:
        print(increments(), any("one thread" in str(each.message) for each in warned), flush=True)
    os._exit(0)
os.wait()
assert increments()
"""


@pytest.mark.parametrize(("importer", "warns"), [("parent", False), ("child", True)])
def test_a_forked_child_runs_kernels(importer, warns):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, importer], text=True) == f"True {warns}\n"
