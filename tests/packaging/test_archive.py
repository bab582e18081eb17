"""The file: what is refused, and that every version of the format still opens."""

import json
import zipfile

import pytest
import torch

import torch_tiles as tt
from tests.packaging.programs import SAMPLES, Model, arguments, export
from torch_tiles.packaging import archive, building, compiling, loading


def rewritten(source, path, **changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        new.writestr(archive.MANIFEST, json.dumps(json.loads(old.read(archive.MANIFEST)) | changes))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    return path


@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
def test_a_sample_of_each_format_is_compiled_again_once(version, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loading.cache, "COMPILER_DIGEST", "a later release")
    for length in (6, 33):
        with pytest.warns(UserWarning, match="the compiler .*differed, so it is compiled again"):
            package = tt.load(SAMPLES / f"format_{version}.tiles")
        torch.testing.assert_close(package(*arguments(length), scale=2.0), Model()(*arguments(length)))
        monkeypatch.setattr(compiling, "compile_program", None)


def test_another_device_gets_kernels_of_its_own(tmp_path):
    x = torch.randn(3, 5)
    tt.package(torch.export.export(torch.nn.Softmax(1), (x,)), tmp_path / "softmax")
    with tt.emulate("sm_80"), pytest.warns(UserWarning, match="where the device cpu differed"):
        torch.testing.assert_close(tt.load(tmp_path / "softmax")(x), x.softmax(1))


def test_a_missing_gpu_is_named(packaged, tmp_path):
    with pytest.raises(tt.PackageError, match="runs on cuda:99"):
        tt.load(rewritten(packaged, tmp_path / "other", devices=["cuda:99"]))


def test_a_newer_format_is_refused(packaged, tmp_path):
    with pytest.raises(tt.PackageError, match="newer format, version 99"):
        tt.load(rewritten(packaged, tmp_path / "newer", format_version=99))


@pytest.mark.parametrize("size", [0, 3, 35, 1000, -1])
def test_a_truncated_file_is_refused(size, packaged, tmp_path):
    (tmp_path / "short").write_bytes(packaged.read_bytes()[:size])
    with pytest.raises(tt.PackageError, match="is truncated"):
        tt.load(tmp_path / "short")


def test_a_flipped_bit_in_any_member_is_refused(packaged, tmp_path):
    with zipfile.ZipFile(packaged) as file:
        members = file.infolist()
    for member in members:
        data = bytearray(packaged.read_bytes())
        data[member.header_offset + 30 + len(member.filename) + member.compress_size // 2] ^= 4
        (tmp_path / "damaged").write_bytes(data)
        with pytest.raises(tt.PackageError, match=f"is damaged: cannot read {member.filename}"):
            tt.load(tmp_path / "damaged")


@pytest.mark.parametrize("write", [lambda path: path.write_text("weights"), lambda path: torch.save(1, path)])
def test_a_foreign_file_is_refused(write, tmp_path):
    write(tmp_path / "foreign")
    with pytest.raises(tt.PackageError, match="is not a torch_tiles package"):
        tt.load(tmp_path / "foreign")


def test_a_failed_write_leaves_the_old_file(monkeypatch, tmp_path):
    (path := tmp_path / "model").write_text("old")
    monkeypatch.setattr(building, "compile_program", lambda *arguments: b"")
    monkeypatch.setattr(archive, "_bytes_of", lambda tensor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tt.package(export(Model()), path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model", "old")]
