import errno
import os
import pathlib
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.runtime.samples import put
from torch_tiles.codegen import cpu, nvptx
from torch_tiles.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    names = []
    for module in (cpu, nvptx):

        def counted(function, *rest, original=module.compile_function):
            names.append(function.name)
            return original(function, *rest)

        monkeypatch.setattr(module, "compile_function", counted)
    return names


def launch_afresh(device="cpu", **options):
    """Launch a kernel that has nothing in memory, as a new process would."""
    out = torch.zeros(1, device=device)
    kernel = tt.jit(put.fn)[(1,)](out, 2.5, **options)
    assert out.item() == 2.5
    return kernel


def entries(folder):
    return [path for path in folder.glob("*/**/*") if path.is_file()]


def test_a_second_use_compiles_nothing(device, compilations):
    assert launch_afresh(device).llvm_ir == launch_afresh(device).llvm_ir
    assert len(compilations) == 1


def test_another_process_fills_the_cache_for_this_one(compilations):
    code = "from tests.runtime.test_cache import launch_afresh; launch_afresh()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pathlib.Path(__file__).parents[2])
    launch_afresh()
    assert not compilations


def test_options_architecture_and_compiler_are_in_the_key(compilations, monkeypatch):
    with tt.emulate():
        launch_afresh()
        launch_afresh(num_warps=2)
    with tt.emulate(arch="sm_80"):
        launch_afresh()
        monkeypatch.setattr(cache, "COMPILER_DIGEST", "another version")
        launch_afresh()
    assert len(compilations) == 4


def test_kernels_with_one_text_and_different_closures_do_not_share_code():
    def make(value):
        @tt.jit
        def constant(out):
            tl.store(out, value)

        return constant

    out = torch.zeros(2)
    make(1.5)[(1,)](out)
    make(2.5)[(1,)](out[1:].view(1))
    make(3.5)[(1,)](out)
    assert out.tolist() == [3.5, 2.5]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + b"?" * 9])
def test_a_damaged_entry_costs_one_compilation(folder, compilations, damage):
    launch_afresh()
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    launch_afresh()
    launch_afresh()
    assert len(compilations) == 2


def test_a_write_that_is_cut_short_leaves_no_entry(folder, compilations, monkeypatch):
    def disk_full(path, data):
        with open(path, "wb") as file:
            file.write(data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pathlib.Path, "write_bytes", disk_full)
    launch_afresh()
    launch_afresh()
    assert len(compilations) == 2 and not entries(folder)


def test_a_folder_that_cannot_be_made_costs_only_compilations(folder, compilations):
    folder.write_text("a file is in the way")
    launch_afresh()
    launch_afresh()
    assert len(compilations) == 2


def test_readers_see_a_whole_entry_while_others_replace_it():
    values = [bytes([i]) * 200_000 for i in range(8)]

    def churn(value):
        cache.store("test", "key", value)
        return cache.load("test", "key")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(churn, values * 10)) <= set(values)


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("TORCH_TILES_CACHE_LIMIT_MB", "1")
    for key in range(60):
        cache.store("ptx", key, bytes(40_000))
        for path in entries(folder):  # a second passes, which the file system's clock cannot miss
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        assert cache.load("ptx", 0) is not None
        assert sum(path.stat().st_size for path in entries(folder)) <= 1 << 20
    kept = [key for key in range(60) if cache.load("ptx", key)]
    assert len(kept) > 20 and kept == [0, *range(61 - len(kept), 60)]


def test_eviction_takes_every_kind_of_entry_and_nothing_else(folder, monkeypatch):
    digest = "0123456789abcdef" * 4
    ours = [
        f"graphs/{digest}/entry",
        "sources/add_0123456789ab.py",
        f"cubin/partial-x1/{digest}",
        f"graphs/{digest[::-1]}",
    ]
    theirs = {"notes.txt", "sources/main.py", "graphs/loss/plot.png", f"objects/{digest}"}
    for name in (*ours, *theirs):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
    monkeypatch.setenv("TORCH_TILES_CACHE_LIMIT_MB", "0")
    launch_afresh()
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == theirs
    assert not (folder / "graphs" / digest).exists()


def test_writers_that_evict_at_once_read_right_values_or_none(folder, monkeypatch):
    monkeypatch.setenv("TORCH_TILES_CACHE_LIMIT_MB", "1")

    def use(key):
        return cache.cached("cpu", key, lambda: bytes([key]) * 100_000) == bytes([key]) * 100_000

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, list(range(40)) * 5))
    use(40)
    assert len(entries(folder)) <= 10


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_TILES_CACHE_LIMIT_MB", "2G")
    with pytest.raises(ValueError, match="TORCH_TILES_CACHE_LIMIT_MB is '2G'"):
        launch_afresh()


def test_a_copy_of_the_folder_serves_a_program_that_has_moved(compilations, monkeypatch, tmp_path):
    for place in (tmp_path / "built", tmp_path / "served"):
        place.mkdir()
        source = "import torch_tiles.language as tl\ndef one(x):\n    tl.store(x, 1)\n"
        (place / "kernel.py").write_text(source)
        monkeypatch.setenv("TORCH_TILES_LIBDEVICE_PATH", shutil.copy(nvptx.libdevice_path(), place))
        if place.name == "served":
            shutil.copytree(tmp_path / "built" / "cache", place / "cache")
        monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(place / "cache"))
        kernel = tt.jit(runpy.run_path(str(place / "kernel.py"))["one"])
        kernel.compile(torch.zeros(1), target="cpu")
        assert kernel.compile(torch.zeros(1), target="sm_90").registers
    assert len(compilations) == 2


def test_adopted_entries_serve_even_where_the_folder_cannot_be_written(compilations, monkeypatch, tmp_path):
    with cache.collecting() as collected:
        launch_afresh()
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path / "file"))
    cache.adopt(collected.items())
    launch_afresh()
    assert len(compilations) == 1


def test_a_tilde_in_the_folders_name_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", "~/kernels")
    launch_afresh()
    assert entries(tmp_path / "kernels")
