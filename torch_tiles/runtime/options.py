"""The launch keywords, and the values that they accept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch_tiles.devices import MAX_REGISTERS, MAX_THREADS, WARP_SIZE
from torch_tiles.errors import LaunchError
from torch_tiles.ir import Options

_ACCEPTED: dict[str, Sequence[int]] = {
    "num_warps": range(1, MAX_THREADS // WARP_SIZE + 1),
    "num_ctas": (1, 2, 4, 8, 16),
    "num_stages": range(17),
    "maxnreg": range(16, MAX_REGISTERS + 1),
    "enable_fp_fusion": (False, True),
    "launch_pdl": (False, True),
    "launch_cooperative_grid": (False, True),
}
# Triton's options, each with the values that are accepted and ignored.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("debug", "sanitize_overflow", "enable_reflect_ftz"), (None, False, True)),
    **dict.fromkeys(("ir_override", "extern_libs"), (None,)),
}


def have_no_effect(keywords: Mapping[str, Any]) -> bool:
    return all(value in _WITHOUT_EFFECT.get(name, ()) for name, value in keywords.items())


def check_keywords(values: Mapping[str, Any], parameters: Sequence[str]) -> None:
    accepted = [*parameters, *_ACCEPTED]
    for name, value in values.items():
        if name in accepted or have_no_effect({name: value}):
            continue
        if name in _WITHOUT_EFFECT:
            raise LaunchError(f"{name}={value!r} is a Triton option that torch_tiles does not have")
        raise LaunchError(f"there is no argument {name!r}; accepted are {', '.join(accepted)}")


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
