"""What both targets need of llvmlite: set-up, types, constants, declarations and names."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence

import numpy as np
from llvmlite import binding
from llvmlite import ir as ll

from torch_tiles.ir import DType
from torch_tiles.ir.types import bfloat16, float16, float32, float64


@functools.cache
def initialize() -> None:
    """Register LLVM's targets. Call it before anything in `llvmlite.binding` that needs one."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


def run_passes(module: binding.ModuleRef, machine: binding.TargetMachine, *names: str) -> None:
    """Passes by the names of llvmlite's `add_<name>_pass`."""
    with binding.create_new_module_pass_manager() as manager, binding.create_pipeline_tuning_options() as tuning:
        for name in names:
            getattr(manager, f"add_{name}_pass")()
        with binding.create_pass_builder(machine, tuning) as builder:
            manager.run(module, builder)


class BFloatType(ll.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    null = "0xR0000"
    intrinsic_name = "bf16"

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)

    def format_constant(self, value: float) -> str:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        return f"0xR{0x7FC0 if value != value else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16:04X}"


I1, I8, I16, I32, I64 = (ll.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, BF16, F32, F64 = ll.HalfType(), BFloatType(), ll.FloatType(), ll.DoubleType()
POINTER, VOID = ll.PointerType(), ll.VoidType()
_FLOAT_TYPES = {float16: F16, bfloat16: BF16, float32: F32, float64: F64}
_NUMPY_FLOATS: dict[ll.Type, type] = {F16: np.float16, BF16: np.float32, F32: np.float32, F64: np.float64}


def number_type(dtype: DType) -> ll.Type:
    """How a number is held in a register: int1 as i1, and fp8 as its byte."""
    return _FLOAT_TYPES.get(dtype) or ll.IntType(dtype.bits)


def memory_type(dtype: DType) -> ll.Type:
    return I8 if dtype.is_bool() else number_type(dtype)


def lanes_of(value: ll.Value) -> int | None:
    """The length of a vector, and None for a scalar."""
    return value.type.count if isinstance(value.type, ll.VectorType) else None


def element_of(type_: ll.Type) -> ll.Type:
    return type_.element if isinstance(type_, ll.VectorType) else type_


def vector_of(element: ll.Type, lanes: int | None) -> ll.Type:
    return element if lanes is None else ll.VectorType(element, lanes)


def shaped_like(value: ll.Value, element: ll.Type) -> ll.Type:
    return vector_of(element, lanes_of(value))


class _Splat(ll.Constant):
    def __init__(self, type_: ll.Type, scalar: ll.Constant) -> None:
        self.type, self.constant = type_, scalar

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def constant(type_: ll.Type, number: int | float) -> ll.Constant:
    """The number in every lane, rounded to a float type or wrapped to an integer type."""
    element = element_of(type_)
    if isinstance(element, ll.IntType):
        half = 1 << (element.width - 1)
        scalar = ll.Constant(element, int(number) & 1 if half == 1 else (int(number) + half) % (2 * half) - half)
    else:
        with np.errstate(over="ignore"):
            scalar = ll.Constant(element, float(_NUMPY_FLOATS[element](number)))
    return scalar if element is type_ else _Splat(type_, scalar)


def shuffle(builder: ll.IRBuilder, a: ll.Value, order: Sequence[int], b: ll.Value | None = None) -> ll.Value:
    """The lanes `order` of `a` followed by `b`."""
    mask = ll.Constant(ll.VectorType(I32, len(order)), list(order))
    return builder.shuffle_vector(a, ll.Constant(a.type, None) if b is None else b, mask)


def splat(builder: ll.IRBuilder, scalar: ll.Value, lanes: int) -> ll.Value:
    if isinstance(scalar, ll.Constant):
        return _Splat(ll.VectorType(scalar.type, lanes), scalar)
    single = builder.insert_element(ll.Constant(ll.VectorType(scalar.type, 1), None), scalar, I32(0))
    return shuffle(builder, single, [0] * lanes)


def call(builder: ll.IRBuilder, name: str, result: ll.Type, *arguments: ll.Value) -> ll.Value:
    """Call a function by its full name, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ll.Function(builder.module, ll.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(function, arguments)


def type_suffix(type_: ll.Type) -> str:
    """The type as the name of an overloaded intrinsic spells it: f32, v8i64, p0."""
    if isinstance(type_, ll.VectorType):
        return f"v{type_.count}{type_suffix(type_.element)}"
    return str(type_.intrinsic_name)


def intrinsic(builder: ll.IRBuilder, name: str, *arguments: ll.Value) -> ll.Value:
    """Call `llvm.<name>`, an intrinsic that is overloaded on its first argument's type and returns that type."""
    result = arguments[0].type
    return call(builder, f"llvm.{name}.{type_suffix(result)}", result, *arguments)


def c_string(module: ll.Module, text: str, address_space: int = 0) -> ll.GlobalVariable:
    """A private constant that holds the text in UTF-8 and a closing zero."""
    data = bytearray(text.encode(errors="backslashreplace") + b"\0")
    array = ll.ArrayType(I8, len(data))
    variable = ll.GlobalVariable(module, array, module.get_unique_name("text"), address_space)
    variable.initializer, variable.global_constant, variable.linkage = ll.Constant(array, data), True, "private"
    return variable


def symbol_name(name: str) -> str:
    """A user's name as an identifier that LLVM, PTX and linkers all accept."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return plain if plain[:1].isalpha() else f"kernel_{plain}"
