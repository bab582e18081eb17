"""Specialising, compiling, caching and launching kernels."""

from torch_tiles.ir import Options, Parameter
from torch_tiles.runtime.arguments import dtype_of, reinterpret
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.grid import cdiv, next_power_of_2
from torch_tiles.runtime.jit import JITFunction, jit
from torch_tiles.runtime.target import Target, emulate
from torch_tiles.runtime.tuning import Config, autotune, heuristics

__all__ = [
    "CompiledKernel",
    "Config",
    "JITFunction",
    "Options",
    "Parameter",
    "Target",
    "autotune",
    "cdiv",
    "dtype_of",
    "emulate",
    "heuristics",
    "jit",
    "next_power_of_2",
    "reinterpret",
]
