"""NVIDIA's maths library. It is parsed only when a kernel calls it, and each kernel links a small cached slice."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding
from llvmlite.binding import ModuleRef, TargetMachine

from torch_tiles.codegen.llvm import run_passes
from torch_tiles.errors import CompilationError, Location

PATH_VARIABLE = "TORCH_TILES_LIBDEVICE_PATH"
_INSTALL = f"pip install nvidia-nvvm cuda-pathfinder, or set {PATH_VARIABLE} to a libdevice.10.bc"
_BITCODE_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


class Call(NamedTuple):
    signature: str  # as LLVM prints a function's type
    location: Location | None


def libdevice_path() -> Path | None:
    """Where libdevice should be, or None if it is not installed."""
    chosen = os.environ.get(PATH_VARIABLE)
    return Path(chosen) if chosen else _installed_path()


@functools.cache
def _installed_path() -> Path | None:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device"))
    except (ImportError, RuntimeError):
        return None


def link(module: ModuleRef, calls: Mapping[str, Call], machine: TargetMachine, context: binding.ContextRef) -> None:
    path, (symbol, first) = libdevice_path(), next(iter(calls.items()))
    if path is None or not path.is_file():
        problem = "is not installed" if path is None else f"is not at {path}"
        raise CompilationError(f"{symbol} needs libdevice, which {problem}", first.location, _INSTALL)
    bitcode, signatures = _slice(path, path.stat().st_mtime_ns, frozenset(calls), machine)
    for symbol, call in calls.items():
        if symbol not in signatures:
            raise CompilationError(f"libdevice has no function {symbol!r}", call.location)
        if signatures[symbol] != call.signature:
            raise CompilationError(f"{symbol} is {signatures[symbol]}, not {call.signature}", call.location)
    module.link_in(binding.parse_bitcode(bitcode, context))
    for symbol in calls:
        module.get_function(symbol).linkage = "internal"


@functools.lru_cache(maxsize=256)
def _slice(path: Path, modified: int, symbols: frozenset[str], machine: TargetMachine) -> tuple[bytes, dict[str, str]]:
    """The bitcode of some functions and all that they use, and their signatures."""
    context, bitcode = binding.create_context(), path.read_bytes()
    if not bitcode.startswith(_BITCODE_MAGIC):
        raise CompilationError(f"{path} is no LLVM bitcode", hint=_INSTALL)
    try:
        library = binding.parse_bitcode(bitcode, context)
    except RuntimeError as error:
        raise CompilationError(f"cannot read {path}: {error}", hint=_INSTALL) from None
    signatures = {}
    for value in (*library.functions, *library.global_variables):
        if value.name in symbols and value.is_function and not value.is_declaration:
            signatures[value.name] = str(value.global_value_type)
            value.linkage = "external"
        elif not value.is_declaration:
            value.linkage = "internal"
    library.triple, library.data_layout = machine.triple, str(machine.target_data)
    run_passes(library, machine, "global_dead_code_eliminate")
    # Once for all its uses, this settles the library's questions about the target and tidies what is left.
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(library, builder)
    bitcode = library.as_bitcode()
    library.close()
    return bitcode, signatures
