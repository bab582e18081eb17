"""How many of PyTorch's OpenMP threads a launch may use.

A forked child has none of its parent's threads, but GNU OpenMP would wait for them for ever.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from torch_tiles.torch_internals.launching import linked_libraries

_PAUSE_SOFT = 1  # of `omp_pause_resource_t`
_pause_openmp = getattr(linked_libraries(), "omp_pause_resource_all", None)
_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


def _end_idle_threads() -> None:
    """Parent and child then each start their own when they next need them."""
    if _pause_openmp:
        _pause_openmp(_PAUSE_SOFT)


def _is_forked() -> bool:
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


os.register_at_fork(before=_end_idle_threads)
_MISSED_A_FORK = _is_forked()


def thread_counter() -> Callable[[], int]:
    """A function for each launch to call."""
    if not _MISSED_A_FORK:
        return torch.get_num_threads
    if torch.get_num_threads() > 1:
        warnings.warn(
            "torch_tiles runs CPU kernels on one thread in this forked process; import it before the fork to use all",
            stacklevel=1,
        )
    return lambda: 1
