"""The GPU target: tile IR to LLVM IR to PTX."""

from torch_tiles.codegen.nvptx.compiler import PtxKernel, compile_function
from torch_tiles.codegen.nvptx.libdevice import libdevice_path

__all__ = ["PtxKernel", "compile_function", "libdevice_path"]
