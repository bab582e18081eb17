"""Runs a list of named passes, and shows each stage: in the log, and as a file under TORCH_TILES_DUMP."""

from __future__ import annotations

import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from torch_tiles import settings

T = TypeVar("T")
_log = logging.getLogger(__name__)
_LONGEST_NAME = 100  # leaves room for a suffix in a file system's 255 bytes


class Stages:
    """The stages of one graph or kernel. When they are dumped, it has a folder, and each stage a numbered file."""

    def __init__(self, name: str) -> None:
        self.name, self._count = name, 0
        self.folder: Path | None = None
        if root := settings.dump_dir():
            root.mkdir(parents=True, exist_ok=True)
            stem = re.sub(r"\W", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
            self.folder = Path(tempfile.mkdtemp(prefix=f"{len(os.listdir(root)):03}_{stem}.", dir=root))

    def show(self, stage: str, text: Callable[[], str], suffix: str = "txt") -> None:
        """`text` is called only for a dump, since printing costs as much as a pass."""
        if self.folder:
            (self.folder / f"{self._count:02}_{stage}.{suffix}").write_text(text(), encoding="utf-8")
            self._count += 1

    def run(
        self,
        passes: Iterable[Callable[[T], object]],
        unit: T,
        printer: Callable[[T], str],
        verifier: Callable[[T], object],
    ) -> None:
        """Each pass changes `unit` in place, and is known by its function's name."""
        for run_pass in passes:
            start = time.perf_counter()
            run_pass(unit)
            _log.debug("%s: %s took %.2f ms", self.name, run_pass.__name__, (time.perf_counter() - start) * 1e3)
            self.show(run_pass.__name__, lambda: printer(unit))
            if settings.verifies_passes():
                try:
                    verifier(unit)
                except Exception as error:
                    error.add_note(f"after the pass {run_pass.__name__}, in {self.name}")
                    raise
