"""The launch keywords, and the values that they accept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch_tiles.errors import LaunchError
from torch_tiles.ir import Options

_ACCEPTED: dict[str, Sequence[int]] = {
    "num_warps": range(1, 33),
    "num_ctas": (1, 2, 4, 8, 16),
    "num_stages": range(17),
    "maxnreg": range(16, 256),
    "enable_fp_fusion": (False, True),
}


def checked_options(values: Mapping[str, Any]) -> Options:
    """The options among a launch's keywords. None asks for the default."""
    chosen = {}
    for name, accepted in _ACCEPTED.items():
        if (value := values.get(name)) is None:
            continue
        if value not in accepted:
            listed = f"from {accepted[0]} to {accepted[-1]}" if isinstance(accepted, range) else f"one of {accepted}"
            raise LaunchError(f"{name} is {value!r}; it must be {listed}")
        chosen[name] = accepted[accepted.index(value)]
    return Options(**chosen)  # type: ignore[arg-type]
