"""`tl.math`: the maths builtins, and libdevice for every other name."""

from torch_tiles.language.elementary import (
    abs,
    ceil,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sin,
    sqrt,
    sqrt_rn,
    umulhi,
)
from torch_tiles.language.extra import libdevice

__all__ = [
    "abs",
    "ceil",
    "cos",
    "div_rn",
    "erf",
    "exp",
    "exp2",
    "fdiv",
    "floor",
    "fma",
    "log",
    "log2",
    "rsqrt",
    "sin",
    "sqrt",
    "sqrt_rn",
    "umulhi",
]


def __getattr__(name: str) -> libdevice.Function:
    if not isinstance(function := getattr(libdevice, name, None), libdevice.Function):
        raise AttributeError(f"tl.math has no function {name!r}")
    return function


def __dir__() -> list[str]:
    return sorted(
        {*__all__, *(name for name, value in vars(libdevice).items() if isinstance(value, libdevice.Function))}
    )
