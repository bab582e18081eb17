"""The package file: a zip archive, whose checksums cover every member.

| Member | Holds | Read by |
|---|---|---|
| `torch_tiles.json` | The manifest: the format's version, names, options, and kernels' sources | Every later release |
| `program.pt2` | The exported program, as `torch.export.save` writes it, without its weights | Every later release |
| `weights/N` | A tensor's elements, row by row, little-endian | Every later release |
| `compiled.pickle` | Host code and kernels | Only the compiler and hardware that the manifest names |

A change to what the first three mean needs a new FORMAT_VERSION, and a reader that still opens the older ones.
"""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torch_tiles.errors import PackageError

FORMAT_VERSION = 1
MANIFEST, PROGRAM, COMPILED = "torch_tiles.json", "program.pt2", "compiled.pickle"
# The manifest comes first, so its name tells a package that was cut short from any other file.
_ZIP_MAGIC, _FIRST_NAME_OFFSET = b"PK\x03\x04", 30
# What zipfile raises for a flipped bit, depending on the field that it falls in.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, RuntimeError, ValueError, OSError)


def write(
    path: Path, manifest: dict[str, Any], program: bytes, compiled: bytes, weights: Mapping[int, torch.Tensor]
) -> None:
    """The file at `path` is replaced only once the new one is whole."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1))
                archive.writestr(PROGRAM, program)
                archive.writestr(COMPILED, compiled)
                for number, tensor in weights.items():
                    archive.writestr(f"weights/{number}", _bytes_of(tensor), zipfile.ZIP_STORED)
            os.fsync(file.fileno())
        os.replace(partial, path)


def _bytes_of(tensor: torch.Tensor) -> bytes:
    elements = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return elements.view(-1).view(torch.uint8).numpy().tobytes()


class Archive:
    """An open package. All but its weights have been read and checked."""

    def __init__(self, path: Path) -> None:
        self.path, self._zip = path, _open(path)
        try:
            self.manifest: dict[str, Any] = self._read_manifest()
            self.program, self.compiled = self._read(PROGRAM), self._read(COMPILED)
        except PackageError:
            self.close()
            raise

    def close(self) -> None:
        self._zip.close()

    def tensor(self, number: int, dtype: torch.dtype, shape: list[int], device: torch.device) -> torch.Tensor:
        data = bytearray(self._read(f"weights/{number}"))
        tensor = torch.empty(shape, dtype=dtype, device=device)  # which, unlike a bytearray, is aligned for kernels
        if data:
            tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))
        return tensor

    def _read_manifest(self) -> dict[str, Any]:
        if MANIFEST not in self._zip.namelist() and not _starts_as_a_package(self.path):
            raise _foreign(self.path)
        manifest = json.loads(self._read(MANIFEST))
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise PackageError(
                f"{self.path} has a newer format, version {version}, and this release of torch_tiles reads up to "
                f"version {FORMAT_VERSION}; upgrade torch_tiles, or package the program again with this release"
            )
        return manifest

    def _read(self, member: str) -> bytes:
        try:
            return self._zip.read(member)
        except _DAMAGE as error:
            raise PackageError(f"{self.path} is damaged: cannot read {member}: {error}") from None


def _open(path: Path) -> zipfile.ZipFile:
    is_ours = _starts_as_a_package(path)  # a missing file raises as it does anywhere
    try:
        return zipfile.ZipFile(path)
    except _DAMAGE:
        if not is_ours:
            raise _foreign(path) from None
        size = path.stat().st_size
        raise PackageError(f"{path} is truncated, or damaged at its end: its {size} bytes end in no index") from None


def _starts_as_a_package(path: Path) -> bool:
    """Also true of a file that ends before it could say otherwise."""
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME_OFFSET + len(MANIFEST))
    return _ZIP_MAGIC.startswith(start[: len(_ZIP_MAGIC)]) and MANIFEST.encode().startswith(start[_FIRST_NAME_OFFSET:])


def _foreign(path: Path) -> PackageError:
    return PackageError(f"{path} is not a torch_tiles package; write one with tt.package(exported_program, path)")
