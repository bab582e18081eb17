"""Compiles a kernel to object code, and loads that into the process."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import binding
from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.grid import ENTRY_POINT, OUT_OF_MEMORY, emit_entry_point
from torch_tiles.codegen.cpu.host import Host, address_of, this_host
from torch_tiles.codegen.cpu.program import ProgramEmitter
from torch_tiles.codegen.descriptors import expand_descriptors
from torch_tiles.errors import KernelFault
from torch_tiles.ir import Function, Op
from torch_tiles.stages import Stages

_C_TYPES = {"ptr": ctypes.c_void_p, "i64": ctypes.c_int64, "double": ctypes.c_double}
_library_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class CpuKernel:
    name: str
    llvm_ir: str
    object_code: bytes
    argument_types: tuple[str, ...]  # keys of _C_TYPES
    imports: tuple[str, ...]
    faults: tuple[str, ...]  # what to say when each assert fails
    scratch_bytes: int  # for each thread

    def load(self) -> Callable[..., None]:
        """Gives `run(grid_x, grid_y, grid_z, threads, *arguments)`, which takes addresses as ints."""
        linker = binding.JITLibraryBuilder().add_object_img(self.object_code).add_current_process()
        for symbol in self.imports:
            if (address := address_of(symbol)) is None:
                raise OSError(f"kernel {self.name} needs `{symbol}`, which this build of PyTorch does not provide")
            linker.import_symbol(symbol, address)
        library = linker.export_symbol(ENTRY_POINT).link(_jit(), f"kernel{next(_library_numbers)}")
        argument_types = [ctypes.c_int32] * 4 + [_C_TYPES[name] for name in self.argument_types]
        launch: Any = ctypes.CFUNCTYPE(ctypes.c_int32, *argument_types)(library[ENTRY_POINT])
        launch.library = library  # the code is unloaded with its last reference

        def run(*arguments: int | float) -> None:
            if status := launch(*arguments):
                if status == OUT_OF_MEMORY:
                    raise MemoryError(f"kernel {self.name} could not get {self.scratch_bytes} bytes for its tiles")
                raise KernelFault(self.faults[status - 1])

        return run


@functools.cache
def _jit() -> binding.LLJIT:
    jit = binding.create_lljit_compiler(this_host().target_machine(), use_jit_link=True)
    jit._owned = True  # never disposed, since kernels may outlive this module at exit
    return jit


def compile_function(function: Function) -> CpuKernel:
    """Compile an optimised function for this machine."""
    return compile_for(function, this_host())


def compile_for(function: Function, host: Host) -> CpuKernel:
    expand_descriptors(function)
    machine, module = host.target_machine(), ll.Module()
    module.triple, module.data_layout = host.triple, str(machine.target_data)
    program = ProgramEmitter(module, function, host)
    emit_entry_point(program.function, program.scratch_bytes)
    with binding.create_context() as context, binding.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        # The loops are already fused, vectorised and hoisted, so LLVM's full pipeline would only take time.
        llvm.run_passes(parsed, machine, "sroa", "instruction_combine", "simplify_cfg")
        llvm_ir, object_code = str(parsed), machine.emit_object(parsed)
        stages = Stages(f"{function.name}.cpu")
        stages.show("emitted", module.__str__, "ll")
        stages.show("optimized", lambda: llvm_ir, "ll")
    return CpuKernel(
        function.name,
        llvm_ir,
        object_code,
        argument_types=tuple(str(argument.type) for argument in program.function.args[8:]),
        imports=tuple(f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")),
        faults=tuple(_describe_fault(function, op) for op in program.asserts),
        scratch_bytes=program.scratch_bytes,
    )


def _describe_fault(function: Function, op: Op) -> str:
    summary = f"device assert failed in kernel {function.name}: {op.attributes['message']}"
    return f"{summary}\n{op.location.render()}" if op.location else summary
