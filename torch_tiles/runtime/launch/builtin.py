"""Built-in Python functions written in LLVM IR, which cost a fraction of a call through ctypes."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from torch_tiles.codegen.llvm import initialize

# CPython's calling conventions: (self, argument), and (self, array of arguments, count).
ONE_ARGUMENT, POSITIONAL_ARGUMENTS = 0x08, 0x80
CLASS_OFFSET = object.__basicsize__ - 8  # every object's header ends with a pointer to its class


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def compile_builtin(source: str, convention: int, address_of: Callable[[str], int]) -> Callable[..., Any]:
    """The source's `@method`. Other names that it does not define are CPython's if they begin with Py."""
    defined = re.findall(r"define .*@(\w+)\(", source)

    def link(reference: re.Match[str]) -> str:
        if (name := reference[1]) in defined:
            return reference[0]
        address = symbol_address(ctypes.pythonapi, name) if name.startswith("Py") else address_of(name)
        return f"inttoptr (i64 {address} to ptr)"

    initialize()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=1, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(re.sub(r"@(\w+)", link, source)), machine)
    engine.finalize_object()
    method = _MethodDefinition(b"method", engine.get_function_address("method"), convention, None)
    # CPython reads the definition even while it frees the function at exit, so this reference is never dropped.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, method)))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(method), None, None)


def symbol_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
