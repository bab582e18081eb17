"""Keeps the disk cache within its limit, by deleting the entries that were used longest ago.

Listing the folder is slow, so writers only add to a tally, and the one that fills it makes room for the next tally's
worth. No lock is needed: an entry that vanishes is a miss, and two processes that evict at once pick the same entries.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_BLOCK_BYTES = 4096  # what the smallest file takes
_TALLY_SHARE = 16  # of the limit
# Only these are ours. The folder is the user's choice, and may hold other files.
_FOLDERS = ("autotune", "cpu", "cubin", "graphs", "plans", "ptx", "sources")
_ENTRY = re.compile(r"\w+/(partial-\w+/)?[0-9a-f]{64}|graphs/[0-9a-f]{64}/[^/]+|sources/\w+_[0-9a-f]{12}\.py")


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def count_write(root: Path, size: int, limit: int) -> None:
    """Note that `size` bytes were written, and evict if it is time to."""
    tally, allowance = root / "blocks-written", _blocks(limit) // _TALLY_SHARE
    with tally.open("ab") as file:  # a byte for each block; appends from several processes all count
        file.write(bytes(_blocks(size)))
        is_full = file.tell() > allowance
    if is_full:
        tally.unlink(missing_ok=True)
        _evict(root, _blocks(limit) - allowance)


def _evict(root: Path, room: int) -> None:
    entries = []
    for folder in _FOLDERS:
        for parent, _, names in os.walk(root / folder):
            inside = Path(parent).relative_to(root).as_posix()
            for name in (name for name in names if _ENTRY.fullmatch(f"{inside}/{name}")):
                with contextlib.suppress(OSError):
                    status = os.stat(path := os.path.join(parent, name))
                    # PyTorch reads the graphs, which only their access times show.
                    entries.append((max(status.st_mtime_ns, status.st_atime_ns), _blocks(status.st_size), path))
    for _, blocks, path in sorted(entries, reverse=True):
        room -= blocks
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
                if (own_folder := Path(path).parent).parent != root:
                    own_folder.rmdir()
