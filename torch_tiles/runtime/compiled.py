"""A kernel compiled for one target."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from torch_tiles import ir
from torch_tiles.errors import CompilationError, LaunchError, Location, ResourceError
from torch_tiles.ir.provenance import forges_pointers
from torch_tiles.runtime import cache, workers
from torch_tiles.runtime.assembler import AssemblyError, Cubin, assemble_later, cubin_key
from torch_tiles.runtime.launch import launchers
from torch_tiles.runtime.target import Target
from torch_tiles.runtime.triton_kernel import TritonKernel


class CompiledKernel(TritonKernel):
    """Shows each stage: `ir`, `llvm_ir` and, for a GPU, `ptx`, `registers`, `spills` and `shared_bytes`."""

    def __init__(
        self, function: ir.Function, target: Target, arg_names: Sequence[str], ahead: Future[Any] | None = None
    ) -> None:
        self.arg_names = arg_names  # the constants' too
        self.name, self.target, self.options = function.name, target, function.options
        self.parameters = tuple(function.parameters)
        self.ir = ir.print_function(function)
        self._launchers: dict[int | None, launchers.Launchers] = {}
        self._forges_pointers = forges_pointers(function)
        ops = list(function.body.walk())
        self._key = _key_of(function, self.ir, target)
        if target.kind == "cpu":
            self._code = cache.cached("cpu", self._key, lambda: _generate_host_code(function))
            return
        inline_assembly = [op.location for op in ops if op.opcode == "inline_asm"]
        self._code = cache.cached("ptx", self._key, lambda: self._generate_ptx(function, ahead))
        if self.shared_bytes > target.shared_bytes:
            raise ResourceError(
                f"{self.name} needs {self.shared_bytes} bytes of shared memory, and {target} has {target.shared_bytes}",
                next((op.location for op in ops if op.opcode == "dot"), ops[0].location),
                "use smaller tiles",
            )
        for note in self.notes:
            warnings.warn(f"{self.name}: {note}", stacklevel=1)
        if inline_assembly:
            self._check_inline_assembly(inline_assembly)
        elif target.kind == "cuda":
            _ = self._cubin  # starts in a thread, while the caller goes on to its next kernel

    @property
    def llvm_ir(self) -> str:
        return self._code.llvm_ir

    @property
    def ptx(self) -> str:
        return self._gpu_code.ptx

    @property
    def notes(self) -> tuple[str, ...]:
        """What the kernel asked for and did not get, such as a warp-specialised loop, and why."""
        return () if self.target.kind == "cpu" else self._code.notes

    @property
    def shared_bytes(self) -> int:
        return self._gpu_code.shared_bytes

    @property
    def registers(self) -> int:
        """Registers of one thread."""
        return self._cubin.result().registers

    @property
    def spills(self) -> int:
        """Bytes that one thread spills to local memory."""
        return self._cubin.result().spills

    @property
    def binary(self) -> bytes:
        return self._cubin.result().image

    def launcher(self, device: torch.device) -> launchers.Launcher:
        """`launch(grid_x, grid_y, grid_z, *run_time_arguments)` on the current stream. It checks no argument."""
        return self._launchers_on(device).for_tensors

    def address_launcher(self, device: torch.device) -> launchers.Launcher | None:
        """The same with addresses in place of tensors, or None for the emulator."""
        make = self._launchers_on(device).make_for_addresses
        return make() if make else None

    def packet(self, device: torch.device, *grid_and_arguments: Any) -> bytes | None:
        """A launch on a GPU as data for a call list, with addresses in place of tensors. None if the grid is empty."""
        make = self._launchers_on(device).make_packer
        assert make is not None
        return make()(*grid_and_arguments)

    def cache_entries(self) -> Iterator[tuple[str, object, object]]:
        """The kind, key and value of each."""
        yield "ptx" if self.target.is_gpu else "cpu", self._key, self._code
        if self.target.kind == "cuda":
            yield "cubin", cubin_key(self.ptx), self._cubin.result()

    def __getstate__(self) -> dict[str, Any]:
        """With its machine code, so that a copy needs no assembler."""
        cubin = self._cubin.result() if self.target.kind == "cuda" else None
        return {**vars(self), "_launchers": {}, "_cubin": cubin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cubin = state.pop("_cubin")
        vars(self).update(state)
        if cubin is not None:
            self._cubin = Future()
            self._cubin.set_result(cubin)

    def __repr__(self) -> str:
        return f"<kernel {self.name} compiled for {self.target}>"

    def _generate_ptx(self, function: ir.Function, ahead: Future[Any] | None) -> Any:
        from torch_tiles.codegen import nvptx

        if ahead is None or ahead.cancel() or ahead.result() is None:
            return nvptx.compile_function(function, self.target.arch)
        code, cubin = ahead.result()
        if cubin is not None:
            self._cubin = cubin
        return code

    def _launchers_on(self, device: torch.device) -> launchers.Launchers:
        if device.type != ("cuda" if self.target.kind == "cuda" else "cpu"):
            raise LaunchError(f"{self.name} was compiled for {self.target} and cannot run on {device}")
        index = None
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
        if index in self._launchers:
            return self._launchers[index]
        cooperative = self.options.launch_cooperative_grid
        if index is not None:
            made = launchers.cuda_launcher(self._code, self.binary, self.parameters, index, cooperative)
        elif self.target.kind == "emulator":
            made = launchers.emulator_launcher(self._code, self.parameters, self._forges_pointers)
        else:
            made = launchers.cpu_launcher(self._code, self.parameters, cooperative)
        return self._launchers.setdefault(index, made)

    @property
    def _gpu_code(self) -> Any:
        if self.target.kind == "cpu":
            raise ValueError(f'{self.name} was compiled for the CPU; compile it with target="sm_90" to see GPU code')
        return self._code

    @functools.cached_property
    def _cubin(self) -> Future[Cubin]:
        return assemble_later(self.ptx, self._code.name, self.target.arch)

    def _check_inline_assembly(self, locations: list[Location | None]) -> None:
        try:
            self._cubin.result()
        except AssemblyError as error:
            before = "\n".join(self.ptx.splitlines()[: error.ptx_line])
            source_line = [0, *map(int, re.findall(r"\.loc\s+\d+\s+(\d+)", before))][-1]
            blamed = next((where for where in locations if where and where.line == source_line), locations[0])
            hint = "check the instruction's name and types, and that $0, $1, ... match the constraints"
            raise CompilationError(f"inline assembly in {error.message}", blamed, hint) from None


def _key_of(function: ir.Function, text: str, target: Target) -> object:
    """Generated code quotes source lines, so they belong in the key. Their folders do not, since programs move."""
    lines = [_without_folders(op.location) for op in function.body.walk()]
    if target.kind == "cpu":
        from torch_tiles.codegen import cpu

        return text, lines, cpu.host_key()
    from torch_tiles.codegen import nvptx

    path = nvptx.libdevice_path()  # which only a kernel that calls it needs
    return text, lines, target.arch, path and path.is_file() and _digest_of(path, path.stat().st_mtime_ns)


def _without_folders(where: Location | None) -> object:
    if where is None:
        return None
    span = where.line, where.column, where.end_column
    return os.path.basename(where.file), where.function, span, _without_folders(where.caller)


@functools.cache
def _digest_of(path: Path, modified: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def generate_ahead(function: ir.Function, target: Target) -> Future[Any] | None:
    """Start on a GPU kernel's PTX in another process, unless it is on disk, and then on its machine code."""
    from torch_tiles.codegen import nvptx

    def assemble(code: nvptx.PtxKernel) -> tuple[nvptx.PtxKernel, Future[Cubin] | None]:
        return code, assemble_later(code.ptx, code.name, target.arch) if target.kind == "cuda" else None

    if cache.load("ptx", _key_of(function, ir.print_function(function), target)) is not None:
        return None
    return workers.generate_later(function, target.arch, nvptx.libdevice_path(), assemble)


def _generate_host_code(function: ir.Function) -> Any:
    from torch_tiles.codegen import cpu

    return cpu.compile_function(function)
