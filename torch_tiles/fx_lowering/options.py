"""The `mode` and `options` that `torch.compile` passes on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch_tiles.fx_lowering.inductor_options import advice_for
from torch_tiles.fx_lowering.rules import Rules


@dataclass(frozen=True)
class Settings:
    round_every_op: bool = False  # 16-bit results are rounded after each op, as in eager, even inside a kernel
    eager_random: bool = False  # random numbers are drawn by PyTorch, and so match eager's
    autotune: bool = False  # a few neighbouring plans are timed at a kernel's first launch
    cuda_graphs: bool = False  # a graph's launches are recorded once and then replayed
    rules: Rules | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "rules": None}  # a saved graph has had them applied


_MODES: dict[str, dict[str, Any]] = {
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
            listed = ", ".join(map(repr, accepted))
            raise ValueError(f"the tiles backend has no option {name!r}; {advice_for(name)}it accepts {listed}")
        if name == "rules":
            if not isinstance(value, Rules | None):
                raise ValueError(f"the option 'rules' takes a tt.Rules, not {value!r}")
        elif not isinstance(value, bool):
            raise ValueError(f"the option {name!r} takes True or False, not {value!r}")
    return Settings(**{**_MODES[mode or "default"], **(options or {})})
