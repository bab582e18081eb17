"""A torch.compile backend and a tile language."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform != "linux":
    raise ImportError(f"torch_tiles runs only on Linux, not on {sys.platform}; use WSL 2 or a Linux container")

from torch_tiles import language, testing, tools
from torch_tiles.errors import CompilationError, KernelFault, LaunchError, PackageError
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
from torch_tiles.runtime.descriptors import set_allocator
from torch_tiles.triton_host import modules as _triton_modules
from torch_tiles.triton_host.replace import replace_triton

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.inspection.check import check
    from torch_tiles.fx_lowering.inspection.profile import profile
    from torch_tiles.fx_lowering.inspection.report import explain
    from torch_tiles.fx_lowering.rules import Rules
    from torch_tiles.fx_lowering.standalone import compile_fx
    from torch_tiles.packaging.building import package
    from torch_tiles.packaging.loading import load

__all__ = [
    "CompilationError",
    "Config",
    "JITFunction",
    "KernelFault",
    "LaunchError",
    "PackageError",
    "Rules",
    "aggregate",
    "autotune",
    "cdiv",
    "check",
    "compile_fx",
    "constexpr_function",
    "emulate",
    "explain",
    "heuristics",
    "jit",
    "language",
    "load",
    "next_power_of_2",
    "package",
    "profile",
    "reinterpret",
    "replace_triton",
    "set_allocator",
    "testing",
    "tools",
]
# Most of their modules import Dynamo and sympy, which a user of kernels or of a package need not wait for.
_IMPORTED_ON_USE = {
    "Rules": "fx_lowering.rules",
    "check": "fx_lowering.inspection.check",
    "compile_fx": "fx_lowering.standalone",
    "explain": "fx_lowering.inspection.report",
    "load": "packaging.loading",
    "package": "packaging.building",
    "profile": "fx_lowering.inspection.profile",
}


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)
    raise _no_attribute(__name__, name)


_triton_modules.extend_package()
