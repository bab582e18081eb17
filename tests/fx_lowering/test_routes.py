"""PyTorch's three ways to ship a compiled function carry our graphs and kernels to a process with an empty cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.conftest import GPU
from tests.fx_lowering.harness import compiled


def run(side, folder, device):
    """Each side has its own copy of the script, and its own caches but for Dynamo's, in which precompile is kept."""
    (own := folder / side).mkdir()
    script = shutil.copy(Path(__file__).with_name("routes.py"), own)
    if side == "load":
        shutil.copytree(folder / "save" / "pytorch" / "dynamo", own / "pytorch" / "dynamo")
    caches = {"TORCH_TILES_CACHE_DIR": str(own / "tiles"), "TORCHINDUCTOR_CACHE_DIR": str(own / "pytorch")}
    environment = {
        **os.environ,
        **caches,
        "PYTHONPATH": os.pathsep.join([str(Path(tt.__file__).parents[1]), *sys.path]),
    }
    done = subprocess.run(
        [sys.executable, script, side, folder, device], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["artifacts", "aot_compile", "precompile"], done.stderr


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_the_second_process_compiles_nothing(device, tmp_path):
    run("save", tmp_path, device)
    run("load", tmp_path, device)


def saved(function, *example, **keywords):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        graph = compiled(function, **keywords).aot_compile((example, {}))._artifacts.compiled_fn
    return type(graph).serialize_compile_artifacts(graph), type(graph).deserialize_compile_artifacts


def add_into(a, b):
    return a.add_(b.flip(0))


def test_a_saved_graph_refuses_damage_another_compiler_and_new_overlaps():
    data, load = saved(add_into, torch.zeros(4), torch.ones(4))
    with pytest.raises(tt.PackageError, match="another version"):
        load(b"x" + data[1:])
    with pytest.raises(tt.PackageError, match="damaged"):
        load(data[:-1])
    function, a = load(data), torch.zeros(4)
    function(a, torch.ones(4))
    assert a.tolist() == [1] * 4
    with pytest.raises(tt.LaunchError, match="overlap"):
        function(a, a[:])


STEP = tl.constexpr(1)


@tt.jit
def increment(x):
    tl.store(x, tl.load(x) + STEP)


def launch_increment(x):
    increment[(1,)](x)


def test_a_saved_graph_refuses_a_kernel_that_has_changed(monkeypatch):
    data, load = saved(launch_increment, torch.zeros(1))
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(2))
    with pytest.raises(tt.PackageError, match=r"increment.* has changed"):
        load(data)
