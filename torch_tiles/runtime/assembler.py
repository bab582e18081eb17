"""PTX to machine code, with nvJitLink. It needs no GPU and releases the GIL, so kernels assemble side by side."""

from __future__ import annotations

import functools
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch_tiles import devices
from torch_tiles.devices import MAX_REGISTERS, MULTIPROCESSOR_REGISTERS
from torch_tiles.errors import CompilationError
from torch_tiles.runtime import cache

# What the nvJitLink that PyTorch has loaded says to NVVM IR from a later libNVVM. It has not looked at the PTX.
_WRAPPER_TOO_NEW = "in nvvmAddNVVMContainerToProgram"
_NVVM_MODULE = b"""target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
module asm "%s"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""


@dataclass(frozen=True, slots=True)
class Cubin:
    """Where the driver has to compile a kernel, the image is its PTX, and the counts are unknown and zero."""

    image: bytes
    registers: int
    spills: int  # bytes that a thread stores to local memory for lack of registers


class AssemblyError(CompilationError):
    """The assembler refused the PTX."""

    @property
    def ptx_line(self) -> int | None:
        found = re.search(r"line (\d+);", self.message)
        return int(found[1]) if found else None


@functools.cache
def _nvjitlink() -> Any:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        raise CompilationError(
            f"cannot load nvJitLink, which assembles GPU kernels: {error}",
            hint="pip install cuda-bindings nvidia-nvjitlink",
        ) from error
    return nvjitlink


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torch_tiles-assembler")


os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the parent's threads


def assembler_version() -> tuple[int, int]:
    return _nvjitlink().version()


def cubin_key(ptx: str) -> object:
    return ptx, assembler_version()


def _suits_assembler(gpu: int) -> bool:
    """The nvJitLink that PyTorch has loaded may be older than the GPU, and the GPU newer than our table.

    Machine code runs only within one generation. The driver always knows its GPU, and compiles any older PTX for it.
    """
    known = devices.architecture(gpu)
    return known.number // 10 == gpu // 10 and assembler_version() >= known.first_toolkit


def _for_driver(ptx: str) -> Cubin:
    return Cubin(ptx.encode() + b"\0", 0, 0)


def assemble_later(ptx: str, name: str, gpu: int | None = None) -> Future[Cubin]:
    """`gpu` is 90 for sm_90, and by default the PTX's own target."""
    if not _suits_assembler(gpu or int(re.findall(r"^\.target\s+sm_(\d+)", ptx, re.MULTILINE)[0])):
        return _pool().submit(_for_driver, ptx)
    return _pool().submit(cache.cached, "cubin", cubin_key(ptx), lambda: _assemble(ptx, name))


def _without_block_size(ptx: str) -> str:
    """nvJitLink takes a block size to mean that one block a multiprocessor will do, and spends registers freely.

    Without it, registers are weighed against occupancy as `ptxas` does. The size stays where the kernel says how many
    registers or blocks it wants, and where too many registers would keep a block from starting.
    """
    size = re.search(r"^\.reqntid (\d+)$", ptx, re.MULTILINE)
    if (
        not size
        or int(size[1]) * MAX_REGISTERS > MULTIPROCESSOR_REGISTERS
        or ".minnctapersm" in ptx
        or ".maxnreg" in ptx
    ):
        return ptx
    return ptx[: size.start()] + ptx[size.end() :]


def _as_whole_program(ptx: str, arch: str) -> bytes:
    """nvJitLink assembles PTX as one unit among others, and there the assembler ignores `setmaxnreg`.

    It takes the result of link-time optimisation as the whole program. So the PTX goes in as the assembly of an
    otherwise empty module of NVVM IR, which supplies the header.
    """
    from cuda.bindings import nvvm

    body = re.sub(r"^\.(version|target|address_size) .*", "", ptx, flags=re.MULTILINE).encode()
    quoted = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%02X" % byte[0][0], body)
    module, program = _NVVM_MODULE % quoted, nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, module, len(module), "kernel")
        nvvm.compile_program(program, 2, [f"-arch={arch.replace('sm', 'compute')}", "-gen-lto"])
        nvvm.get_compiled_result(program, result := bytearray(nvvm.get_compiled_result_size(program)))
    finally:
        nvvm.destroy_program(program)
    return bytes(result)


def _assemble(ptx: str, name: str) -> Cubin:
    ptx = _without_block_size(ptx)
    nvjitlink = _nvjitlink()
    (arch,) = re.findall(r"^\.target\s+(\w+)", ptx, re.MULTILINE)
    # A hit in nvJitLink's own cache would leave out the report of registers and spills.
    options = [f"-arch={arch}", "-lineinfo", "-no-cache", "-Xptxas=-v"]
    source, kind = ptx.encode(), nvjitlink.InputType.PTX
    if "setmaxnreg." in ptx:
        source, kind, options = _as_whole_program(ptx, arch), nvjitlink.InputType.LTOIR, [*options, "-lto"]
    handle = nvjitlink.create(len(options), options)

    def output(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(handle))
        getattr(nvjitlink, f"get_{what}")(handle, buffer)
        return bytes(buffer)

    def log(what: str) -> str:
        return output(what).decode(errors="replace").strip("\0\n")

    try:
        nvjitlink.add_data(handle, kind, source, len(source), name)
        nvjitlink.complete(handle)
        image, report = output("linked_cubin"), log("info_log")
    except nvjitlink.nvJitLinkError as error:
        if _WRAPPER_TOO_NEW in log("error_log"):
            return _for_driver(ptx)
        raise AssemblyError(f"{name} does not assemble for {arch}:\n{log('error_log') or error}") from None
    finally:
        nvjitlink.destroy(handle)
    registers = max(map(int, re.findall(r"[Uu]sed (\d+) registers", report)))
    return Cubin(image, registers, sum(map(int, re.findall(r"(\d+) bytes spill stores", report))))
