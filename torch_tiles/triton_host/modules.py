"""Triton's modules, as one table of the names in each."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from torch_tiles import language, testing, tools
from torch_tiles.errors import CompilationError, KernelFault, LaunchError, ResourceError
from torch_tiles.language.aggregates import aggregate
from torch_tiles.language.context import StaticAssertionError
from torch_tiles.language.function import DSLFunction, constexpr_function, must_use_result
from torch_tiles.language.missing import no_attribute
from torch_tiles.language.type_names import SHORT_NAMES
from torch_tiles.runtime import CompiledKernel, Config, JITFunction, autotune, cdiv, heuristics, next_power_of_2
from torch_tiles.runtime.arguments import Reinterpreted, reinterpret
from torch_tiles.runtime.assembler import AssemblyError
from torch_tiles.runtime.descriptors import NullAllocator, set_allocator
from torch_tiles.runtime.jit import jit
from torch_tiles.runtime.launchable import KernelInterface
from torch_tiles.runtime.tuning import Autotuner, Heuristics
from torch_tiles.triton_host import knobs, target_info
from torch_tiles.triton_host.driver import GPUTarget, backends, driver, max_shared_mem
from torch_tiles.triton_host.signatures import ASTSource, compile

# The newest Triton whose language this one has. Libraries compare it to choose spellings and to avoid Triton's faults.
VERSION = "3.7.1"


_JIT = {
    "JITFunction": JITFunction,
    "KernelInterface": KernelInterface,
    "TensorWrapper": Reinterpreted,
    "reinterpret": reinterpret,
}
_DECORATORS = {"jit": jit, "constexpr_function": constexpr_function}
_TUNING = {"Config": Config, "autotune": autotune, "heuristics": heuristics}
_TUNERS = {"Autotuner": Autotuner, "Heuristics": Heuristics}
_RUNTIME_ERRORS = {"OutOfResources": ResourceError, "InterpreterError": KernelFault}
_COMPILING = {"CompilationError": CompilationError, "compile": compile, "max_shared_mem": max_shared_mem}
_COMPILER = {**_COMPILING, "ASTSource": ASTSource, "CompiledKernel": CompiledKernel}

# A parent comes before its children. `language`, `testing` and `tools` are our modules of those names.
_NAMES: dict[str, dict[str, Any]] = {
    "triton": {
        **_JIT,
        **_DECORATORS,
        **_TUNING,
        **_RUNTIME_ERRORS,
        **_COMPILING,
        "TritonError": CompilationError,
        "__version__": VERSION,
        "aggregate": aggregate,
        "cdiv": cdiv,
        "must_use_result": must_use_result,
        "next_power_of_2": next_power_of_2,
        "knobs": knobs,
        "language": language,
        "set_allocator": set_allocator,
        "testing": testing,
        "tools": tools,
    },
    "triton.backends": {"backends": backends},
    "triton.backends.compiler": {"GPUTarget": GPUTarget},
    "triton.compiler": _COMPILER,
    "triton.compiler.compiler": _COMPILER,
    "triton.compiler.errors": {
        "CompilationError": CompilationError,
        "CompileTimeAssertionFailure": StaticAssertionError,
        "UnsupportedLanguageConstruct": CompilationError,
    },
    "triton.errors": {"TritonError": CompilationError},
    "triton.runtime": {**_JIT, **_TUNING, **_TUNERS, **_RUNTIME_ERRORS, "driver": driver},
    "triton.runtime._allocation": {"NullAllocator": NullAllocator, "set_allocator": set_allocator},
    "triton.runtime.autotuner": {**_TUNING, **_TUNERS, "OutOfResources": ResourceError},
    "triton.runtime.driver": {"driver": driver},  # as in Triton, the object hides its module
    "triton.runtime.errors": {**_RUNTIME_ERRORS, "PTXASError": AssemblyError, "AutotunerError": LaunchError},
    "triton.runtime.jit": {
        **_JIT,
        **_DECORATORS,
        "JITCallable": DSLFunction,
        "ConstexprFunction": constexpr_function,
        "type_canonicalisation_dict": SHORT_NAMES,
    },
}


def _our_name(name: str) -> str:
    return "torch_tiles" + name.removeprefix("triton")


def _make_modules() -> dict[str, ModuleType]:
    """Modules apart from ours, so that what a library patches in them stays there."""
    made: dict[str, ModuleType] = {}
    for name, members in _NAMES.items():
        module = made[name] = ModuleType(_our_name(name))

        def refuse(attribute: str, module: ModuleType = module) -> None:
            raise no_attribute(module.__name__, attribute)

        vars(module).update(members, __getattr__=refuse)
        parent, _, leaf = name.rpartition(".")
        if parent:
            vars(made[parent]).setdefault(leaf, module)
    return made


_MODULES = _make_modules()


def extend_package() -> None:
    """Give torch_tiles the modules and names that it lacks, for code that has only changed its imports."""
    for name, module in _MODULES.items():
        ours = sys.modules.setdefault(_our_name(name), module)
        for attribute, value in vars(module).items():
            vars(ours).setdefault(attribute, value)
    vars(jit).update(_NAMES["triton.runtime.jit"])  # our `runtime.jit` is the decorator, which hides its module
    for parent, module in (("torch_tiles", knobs), ("torch_tiles.language", target_info)):
        leaf = module.__name__.rpartition(".")[2]
        sys.modules[f"{parent}.{leaf}"] = vars(sys.modules[parent])[leaf] = module


def find(name: str) -> ModuleType | None:
    """The module that stands for one of Triton's."""
    if name in _MODULES:
        return _MODULES[name]
    parent_name, _, leaf = name.rpartition(".")
    parent = find(parent_name)
    if isinstance(child := parent and vars(parent).get(leaf), ModuleType):
        return child
    if hasattr(parent, "__path__") and importlib.util.find_spec(_our_name(name)):
        return importlib.import_module(_our_name(name))
    return None


def load(name: str) -> ModuleType:
    if module := find(name):
        return module
    parent, _, leaf = name.rpartition(".")
    # As Python does, blame the outermost module that is absent.
    raise ModuleNotFoundError(f"No module named {name!r}: {no_attribute(load(parent).__name__, leaf)}", name=name)
