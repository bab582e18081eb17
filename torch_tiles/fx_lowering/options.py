"""The `mode` and `options` that `torch.compile` passes on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Settings:
    round_every_op: bool = False  # 16-bit results are rounded after each op, as in eager, even inside a kernel
    eager_random: bool = False  # random numbers are drawn by PyTorch, and so match eager's
    autotune: bool = False  # a few neighbouring plans are timed at a kernel's first launch
    cuda_graphs: bool = False  # a graph's launches are recorded once and then replayed


_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


def parse_settings(mode: str | None, options: Mapping[str, Any] | None) -> Settings:
    if (mode or "default") not in _MODES:
        raise ValueError(f"the tiles backend has no mode {mode!r}; it accepts {', '.join(map(repr, _MODES))}")
    accepted = [field.name for field in fields(Settings)]
    for name, value in (options or {}).items():
        if name not in accepted:
            raise ValueError(f"the tiles backend has no option {name!r}; it accepts {', '.join(map(repr, accepted))}")
        if not isinstance(value, bool):
            raise ValueError(f"the option {name!r} takes True or False, not {value!r}")
    return Settings(**{**_MODES[mode or "default"], **(options or {})})
