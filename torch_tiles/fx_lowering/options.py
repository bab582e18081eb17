"""The `mode` and `options` that `torch.compile` passes on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from torch_tiles.fx_lowering.inductor_options import advice_for
from torch_tiles.fx_lowering.rules import Rules


@dataclass(frozen=True)
class Settings:
    round_every_op: bool = False  # 16-bit results are rounded after each op, as in eager, even inside a kernel
    eager_random: bool = False  # random numbers are drawn by PyTorch, and so match eager's
    autotune: bool = False  # a few neighbouring plans are timed at a kernel's first launch
    cuda_graphs: bool = False  # a graph's launches are recorded once and then replayed
    library_products: bool = False  # every matrix product is left to cuBLAS and its like
    rules: Rules | None = None
    eager_ops: tuple[str, ...] = ()  # ops that PyTorch runs although they could be fused, by `plain_name`

    def leaves_to_pytorch(self, op: Any) -> bool:
        return bool(self.eager_ops) and hasattr(op, "overloadpacket") and plain_name(op) in self.eager_ops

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
    options = dict(options or {})
    for name, value in options.items():
        if name not in accepted:
            listed = ", ".join(map(repr, accepted))
            raise ValueError(f"the tiles backend has no option {name!r}; {advice_for(name)}it accepts {listed}")
        if name == "rules":
            if not isinstance(value, Rules | None):
                raise ValueError(f"the option 'rules' takes a tt.Rules, not {value!r}")
        elif name == "eager_ops":
            options[name] = _op_names(value)
        elif not isinstance(value, bool):
            raise ValueError(f"the option {name!r} takes True or False, not {value!r}")
    return Settings(**{**_MODES[mode or "default"], **options})


def plain_name(op: Any) -> str:
    """One name for `aten.native_layer_norm.default` and "layer_norm", and for `aten._softmax` and "softmax"."""
    parts = str(op).split(".")
    return parts[min(1, len(parts) - 1)].strip("_").removeprefix("native_")


def _op_names(ops: Any) -> tuple[str, ...]:
    if isinstance(ops, str) or not isinstance(ops, Collection):
        raise ValueError(f"the option 'eager_ops' takes a list of ATen ops or their names, not {ops!r}")
    for op in ops:
        spellings = [f"{prefix}{plain_name(op)}" for prefix in ("", "_", "native_", "_native_")]
        if not any(hasattr(space, name) for space in (torch.ops.aten, torch.ops.prims) for name in spellings):
            raise ValueError(f"the option 'eager_ops' names {op!r}, which is no ATen op; tt.explain shows their names")
    return tuple(sorted(set(map(plain_name, ops))))
