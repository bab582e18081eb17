"""Tile IR to vector code that runs on PyTorch's threads."""

from torch_tiles.codegen.cpu.host import host_key
from torch_tiles.codegen.cpu.kernel import CpuKernel, compile_function

__all__ = ["CpuKernel", "compile_function", "host_key"]
