"""`tl.core`: ported kernels take the language's names from here too, and a few that Triton keeps only here."""

from __future__ import annotations

from typing import Any

from torch_tiles import language
from torch_tiles.ir import DType
from torch_tiles.language.aggregates import aggregate
from torch_tiles.language.constants import constexpr
from torch_tiles.language.function import extern as extern

CONSTEXPR_0 = constexpr(0)
_aggregate = aggregate


def get_int_dtype(bitwidth: int, signed: bool) -> DType:
    return DType(f"{'int' if signed or bitwidth == 1 else 'uint'}{bitwidth}")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(language, name)
