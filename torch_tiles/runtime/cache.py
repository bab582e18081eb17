"""The disk cache. An entry is written whole or not at all, and one that fails its checksum is a miss.

Listing the folder is slow, so writers only add to a tally, and the one that fills it deletes the entries that were used
longest ago. No lock is needed: an entry that vanishes is a miss, and two processes that evict pick the same entries.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import pickle
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import llvmlite

from torch_tiles import settings
from torch_tiles.torch_internals import artifacts

T = TypeVar("T")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # what the smallest file takes
_TALLY_SHARE = 16  # of the limit
# Only these are ours. The folder is the user's choice, and may hold other files.
_KINDS = ("autotune", "cpu", "cubin", "graphs", "ptx", "sources")
_ENTRY = re.compile(r"(partial-\w+/)?([0-9a-f]{64}|\w+_[0-9a-f]{12}\.py)|[0-9a-f]{64}/[^/]+")
_log = logging.getLogger(__name__)
_unwritten: dict[Path, bytes] = {}  # adopted entries that a full or read-only folder refused
_adopting = threading.Lock()  # an entry on its way in is nowhere that another thread would find it
_collected: ContextVar[dict[str, bytes] | None] = ContextVar("collected", default=None)


def _compiler_digest() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# Taken at import, so that it describes the code that runs even if the files change later.
COMPILER_DIGEST = _compiler_digest()


def _name_of(kind: str, key: object) -> str:
    """An entry's path within the folder. No key holds anything that would differ in a copy of the folder."""
    return f"{kind}/{hashlib.sha256(ascii((COMPILER_DIGEST, key)).encode()).hexdigest()}"


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _encoded(name: str, value: object) -> bytes:
    payload = pickle.dumps(value)
    return _checksum(name, payload) + payload


def _read(path: Path) -> bytes:
    try:
        return _unwritten.get(path) or path.read_bytes()
    except OSError:
        return b""


def load(kind: str, key: object) -> Any:
    """The entry stored under `key`, whose repr must say all that the value depends on; or None."""
    with _adopting:
        adopt(artifacts.take_loaded())
    name = _name_of(kind, key)
    if not (data := _read(path := settings.cache_dir() / name)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, payload):
        _log.info("%s fails its checksum", path)
        return None
    artifacts.record(name, partial(_read, path))
    return pickle.loads(payload)


def store(kind: str, key: object, value: object) -> None:
    name = _name_of(kind, key)
    path, data = settings.cache_dir() / name, _encoded(name, value)
    artifacts.record(name, partial(_read, path) if _write(path, data) else lambda: data)


def adopt(entries: Iterable[tuple[str, bytes]]) -> None:
    """Take in entries that another process's cache gave."""
    for name, data in entries:
        kind, _, digest = name.partition("/")
        is_entry = kind in _KINDS and re.fullmatch("[0-9a-f]{64}", digest) and data
        if is_entry and not _write(path := settings.cache_dir() / name, data):
            _unwritten[path] = data


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, bytes]]:
    """Fills with the entries of the kernels that this thread asks for meanwhile, for another cache to `adopt`."""
    token = _collected.set(entries := dict[str, bytes]())
    try:
        yield entries
    finally:
        _collected.reset(token)


def collect(entries: Iterable[tuple[str, object, object]]) -> None:
    """Each is a kind, a key and a value. They are asked for only while `collecting`."""
    if (collected := _collected.get()) is not None:
        for kind, key, value in entries:
            name = _name_of(kind, key)
            collected[name] = _encoded(name, value)


def store_source(name: str, source: str) -> str:
    """The path of a file with a generated kernel's source, for profilers. We never read it back."""
    path = settings.cache_dir().absolute() / "sources" / f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    if not os.path.exists(path):
        _write(path, source.encode())
    return str(path)


def cached(kind: str, key: object, compute: Callable[[], T]) -> T:
    value = load(kind, key)
    if value is None:
        value = compute()
        store(kind, key, value)
    return value


def _write(path: Path, data: bytes) -> bool:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(data)
            os.replace(Path(folder, path.name), path)
        _count_write(path.parent.parent, len(data))
    except OSError as error:  # a full or read-only folder only costs the next process a compilation
        _log.info("cannot keep %s: %s", path, error)
        return False
    return True


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _count_write(root: Path, size: int) -> None:
    tally, limit = root / "blocks-written", _blocks(settings.cache_limit())
    with tally.open("ab") as file:  # a byte for each block; appends from several processes all count
        file.write(bytes(_blocks(size)))
        is_full = file.tell() > limit // _TALLY_SHARE
    if is_full:
        tally.unlink(missing_ok=True)
        _evict(root, room=limit - limit // _TALLY_SHARE)


def _evict(root: Path, room: int) -> None:
    entries = []
    for kind in _KINDS:
        for parent, _, names in os.walk(root / kind):  # unlike rglob, it bears folders that vanish
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    if _ENTRY.fullmatch(path.relative_to(root / kind).as_posix()):
                        entries.append(((status := path.stat()).st_mtime_ns, _blocks(status.st_size), path))
    for _, blocks, path in sorted(entries, reverse=True):
        room -= blocks
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
                if path.parent.parent != root:
                    path.parent.rmdir()
