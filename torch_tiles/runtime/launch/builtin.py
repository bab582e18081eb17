"""Functions made at run time: in Python, so that a launch loops over nothing, and as built-ins from LLVM IR."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llvmlite import binding
from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I8, I64, POINTER, call, initialize

_METH_FASTCALL = 0x80  # CPython's calling convention (self, array of arguments, count)


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def define(name: str, parameters: list[str], body: list[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """Compile a function whose globals are `names`."""
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
    namespace = dict(names)
    exec(compile(source, f"<torch_tiles {name}>", "exec"), namespace)
    return namespace[name]


class Builtin(ll.IRBuilder):
    """Builds a function of positional arguments, which is far cheaper to call than one through ctypes."""

    def __init__(self) -> None:
        method = ll.Function(ll.Module(), ll.FunctionType(POINTER, [POINTER, POINTER, I64]), "method")
        super().__init__(method.append_basic_block())
        _, self.arguments, self.count = method.args

    def c(self, name: str, result: ll.Type, *arguments: ll.Value) -> ll.Value:
        """Call a C function."""
        return call(self, name, result, *arguments)

    def item(self, array: ll.Value, index: ll.Value | int, type_: ll.Type = I8) -> ll.Value:
        return self.gep(array, [I64(index) if isinstance(index, int) else index], source_etype=type_)

    def get(self, array: ll.Value, index: ll.Value | int, type_: ll.Type) -> ll.Value:
        return self.load(self.item(array, index, type_), typ=type_)

    def stack(self, type_: ll.Type, count: ll.Value | None = None) -> ll.Value:
        memory = self.alloca(type_, count)
        memory.type = POINTER
        return memory

    def leave_if(self, condition: ll.Value, result: Callable[[], ll.Value]) -> None:
        with self.if_then(condition, likely=False):
            self.ret(result())

    @contextmanager
    def loop(self, count: ll.Value) -> Iterator[ll.Value]:
        before, test = self.block, self.append_basic_block()
        self.branch(test)
        self.position_at_end(test)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        with self.if_then(self.icmp_unsigned("<", index, count)):
            yield index
            index.add_incoming(self.add(index, I64(1)), self.block)
            self.branch(test)

    def call_built(self, address: ll.Value, first: ll.Value, arguments: ll.Value) -> ll.Value:
        """Call what `compile` gave for another builder."""
        address.type = self.function.ftype.as_pointer()
        return self.call(address, [first, arguments, I64(0)])

    def compile(self, address_of: Callable[[str], int]) -> int:
        """The code's address, which stays good. `address_of` finds the C functions that are not CPython's."""
        initialize()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(opt=1, jit=True)
        engine = binding.create_mcjit_compiler(module := binding.parse_assembly(str(self.module)), machine)
        for function in (
            each for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")
        ):
            name = function.name
            address = symbol_address(ctypes.pythonapi, name) if name.startswith("Py") else address_of(name)
            engine.add_global_mapping(function, address)
        engine.finalize_object()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        return engine.get_function_address("method")

    def finish(self, address_of: Callable[[str], int]) -> Callable[..., Any]:
        method = _MethodDefinition(b"method", self.compile(address_of), _METH_FASTCALL, None)
        # CPython reads the definition even while it frees the function at exit, so this reference is never dropped.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(method), None, None)


def symbol_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
