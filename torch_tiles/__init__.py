"""A torch.compile backend and a tile language."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_tiles import language, testing
from torch_tiles.errors import CompilationError, KernelFault, LaunchError
from torch_tiles.language.aggregates import aggregate
from torch_tiles.language.function import constexpr_function
from torch_tiles.language.missing import no_attribute as _no_attribute
from torch_tiles.runtime import (
    Config,
    JITFunction,
    autotune,
    cdiv,
    emulate,
    heuristics,
    jit,
    next_power_of_2,
    reinterpret,
)
from torch_tiles.triton_host import modules as _triton_modules
from torch_tiles.triton_host.replace import replace_triton

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.inspection.check import check
    from torch_tiles.fx_lowering.inspection.profile import profile
    from torch_tiles.fx_lowering.inspection.report import explain

__all__ = [
    "CompilationError",
    "Config",
    "JITFunction",
    "KernelFault",
    "LaunchError",
    "aggregate",
    "autotune",
    "cdiv",
    "check",
    "constexpr_function",
    "emulate",
    "explain",
    "heuristics",
    "jit",
    "language",
    "next_power_of_2",
    "profile",
    "reinterpret",
    "replace_triton",
    "testing",
]
# Their modules import Dynamo and sympy, which a user of kernels alone need not wait for.
_IMPORTED_ON_USE = {
    "check": "fx_lowering.inspection.check",
    "explain": "fx_lowering.inspection.report",
    "profile": "fx_lowering.inspection.profile",
}


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)
    raise _no_attribute(__name__, name)


_triton_modules.extend_package()
