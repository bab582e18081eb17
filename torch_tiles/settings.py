"""Settings read from the environment."""

from __future__ import annotations

import os
from pathlib import Path


def cache_dir() -> Path:
    """Where compiled kernels and autotuning results are kept."""
    if chosen := os.environ.get("TORCH_TILES_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "torch_tiles")


def cache_limit() -> int:
    """The bytes that the cache may hold."""
    value = os.environ.get("TORCH_TILES_CACHE_LIMIT_MB") or "2048"
    if not value.isdecimal():
        raise ValueError(f"TORCH_TILES_CACHE_LIMIT_MB is {value!r}; it must be a whole number of MiB, such as 2048")
    return int(value) << 20


def dump_dir() -> Path | None:
    """Where every stage of every graph and kernel is written."""
    chosen = os.environ.get("TORCH_TILES_DUMP")
    return Path(chosen).expanduser() if chosen else None


def verifies_passes() -> bool:
    """Whether the IR is verified after every pass, and not only where a pipeline ends."""
    return os.environ.get("TORCH_TILES_VERIFY", "") not in ("", "0")


def emulated_arch() -> str | None:
    """The architecture that TORCH_TILES_EMULATE asks for: 1 means sm_90."""
    value = os.environ.get("TORCH_TILES_EMULATE", "")
    return {"": None, "0": None, "1": "sm_90"}.get(value, value)
