"""The GPU architectures, their limits, and LLVM's machine for each."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from llvmlite import binding

from torch_tiles.codegen import llvm
from torch_tiles.errors import CompilationError

TRIPLE = "nvptx64-nvidia-cuda"
MAX_THREADS = 1024
MAX_REGISTERS = 255  # of a thread
BLOCK_REGISTERS = 65536
MAX_CLUSTER = 16
FIRST_CLUSTER_ARCH = 90


@dataclass(frozen=True, slots=True)
class Architecture:
    number: int
    ptx_version: int  # the oldest that has all we emit for it
    shared_bytes: int  # that one block can have


_ARCHITECTURES = [
    Architecture(number, ptx_version, kibibytes * 1024)
    for number, ptx_version, kibibytes in (
        (80, 80, 163),
        (86, 80, 99),
        (87, 80, 163),
        (89, 84, 99),
        (90, 84, 227),
        (100, 86, 227),
        (103, 88, 227),
        (110, 90, 227),
        (120, 87, 99),
        (121, 88, 99),
    )
]


def architecture(number: int) -> Architecture:
    """A GPU that is not listed runs the PTX of the newest one before it."""
    older = [each for each in _ARCHITECTURES if each.number <= number]
    if not older:
        raise CompilationError(f"sm_{number} is too old: kernels need sm_{_ARCHITECTURES[0].number} or newer")
    return older[-1]


@functools.cache
def _target() -> binding.Target:
    llvm.initialize()
    # Without this, libdevice's square roots are approximate.
    binding.set_option("torch_tiles", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")
    # Otherwise the parser verifies a module that has line tables, and ends the process if it is broken.
    binding.set_option("torch_tiles", "-disable-auto-upgrade-debug-info")
    return binding.Target.from_triple(TRIPLE)


@functools.cache
def target_machine(chosen: Architecture, exclusive: bool = False) -> binding.TargetMachine:
    """With `exclusive`, it has the instructions that no later GPU has, and its code runs on none of those."""
    name = f"sm_{chosen.number}{'a' if exclusive else ''}"
    return _target().create_target_machine(name, f"+ptx{chosen.ptx_version}", opt=2)


def run_passes(module: binding.ModuleRef, machine: binding.TargetMachine, *names: str) -> None:
    """Passes by the names of llvmlite's `add_<name>_pass`."""
    manager = binding.create_new_module_pass_manager()
    for name in names:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
