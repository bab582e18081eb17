"""The disk cache. An entry is written whole or not at all, and one that fails its checksum is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite

from torch_tiles import settings
from torch_tiles.runtime import eviction

T = TypeVar("T")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _compiler_digest() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# Taken at import, so that it describes the code that runs even if the files change later.
COMPILER_DIGEST = _compiler_digest()


def _path_of(kind: str, key: object) -> Path:
    return settings.cache_dir() / kind / hashlib.sha256(ascii((COMPILER_DIGEST, key)).encode()).hexdigest()


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def load(kind: str, key: object) -> Any:
    """The entry stored under `key`, whose repr must say all that the value depends on; or None."""
    path = _path_of(kind, key)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return pickle.loads(payload) if checksum == _checksum(path, payload) else None


def store(kind: str, key: object, value: object) -> None:
    """Keep `value` if the folder takes it. A full or read-only one only costs the next process a compilation."""
    path, payload = _path_of(kind, key), pickle.dumps(value)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(_checksum(path, payload) + payload)
            os.replace(partial, path)
        eviction.count_write(path.parent.parent, _CHECKSUM_BYTES + len(payload), settings.cache_limit())


def cached(kind: str, key: object, compute: Callable[[], T]) -> T:
    value = load(kind, key)
    if value is None:
        value = compute()
        store(kind, key, value)
    return value
