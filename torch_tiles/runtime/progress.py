"""Shows on a terminal how far a long compilation has come."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 2.0
_log = logging.getLogger(__name__)


def with_progress(items: Collection[T], activity: str) -> Iterator[T]:
    """Writes nothing to a file or a pipe, and leaves no trace when it ends."""
    start, shown = time.monotonic(), False
    try:
        for done, item in enumerate(items):
            if time.monotonic() - start >= QUIET_SECONDS and sys.stderr is not None and sys.stderr.isatty():
                print(f"\rtorch_tiles: {activity}, {done} of {len(items)}", end="", file=sys.stderr, flush=True)
                shown = True
            yield item
        _log.info("%s: %d in %.2f s", activity, len(items), time.monotonic() - start)
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
