"""Carries our cache entries in `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`.

A process often loads its artifacts before anything has imported this package, and PyTorch drops them all if one is of a
type that it does not know. So ours pass as AOTAutograd's, under one key. PyTorch writes those into a folder of its own,
from which the cache takes them.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from torch.compiler._cache import CacheArtifactManager

_TYPE, _KEY = "aot_autograd", "torch_tiles"


class _Artifact:
    """It is read only if it is saved, so that a process holds no second copy of each kernel."""

    key = _KEY

    def __init__(self, name: str, read: Callable[[], bytes]) -> None:
        self._name, self._read = name, read

    @staticmethod
    def type() -> str:
        return _TYPE

    @property
    def content(self) -> bytes:
        return self._name.encode() + b"\n" + self._read()


def record(name: str, read: Callable[[], bytes]) -> None:
    """Have the next `save_cache_artifacts` include an entry."""
    if name not in CacheArtifactManager._seen_artifacts:
        CacheArtifactManager._seen_artifacts.add(name)  # type: ignore[arg-type]
        CacheArtifactManager._new_cache_artifacts[_TYPE].append(_Artifact(name, read))  # type: ignore[arg-type]


def take_loaded() -> Iterator[tuple[str, bytes]]:
    """The entries that `load_cache_artifacts` has written, each deleted once the caller has it."""
    # Loading artifacts and compiling both import this module. A user of kernels alone need not wait for it.
    if (folders := sys.modules.get("torch._inductor.runtime.cache_dir_utils")) is None:
        return
    with contextlib.suppress(OSError):
        folder = Path(folders.cache_dir(), "aotautograd", _KEY)
        if folder.stat().st_uid != os.getuid():  # it is under /tmp, and entries are pickles
            return
        for path in folder.glob("[!.]*"):  # PyTorch's partial files begin with a dot
            with contextlib.suppress(FileNotFoundError):  # another process was first
                name, _, data = path.read_bytes().partition(b"\n")
                yield name.decode(errors="replace"), data
                path.unlink()
