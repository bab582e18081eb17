"""Calls out of the language: inline PTX, and functions of libdevice.

`_semantic` is what a `@tl.core.extern` function that was written for Triton hands on.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType
from torch_tiles.language.constants import static_int
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import broadcast_all, check_dtype, common_type, convert, literal_type, to_tensor
from torch_tiles.language.tile import Operand, Static, emit, emit_all, tensor

Overloads = Mapping[tuple[DType, ...], tuple[str, DType]]


def _register_count(dtypes: Sequence[Any], pack: int) -> int:
    """Packed elements narrower than 32 bits share registers."""
    return sum(-(-pack // max(1, 4 // dtype.itemsize)) for dtype in dtypes)


def _check_constraints(asm: str, constraints: str, outputs: int, inputs: int) -> None:
    operands = [item for item in constraints.split(",") if not re.fullmatch(r"~\{\w+\}", item)]
    expected = [r"=&?[bchrlfd]"] * outputs + [r"[bchrlfd]|\d+"] * inputs
    if len(operands) != len(expected) or not all(map(re.fullmatch, expected, operands)):
        message = f"constraints {constraints!r} do not describe {outputs} output and {inputs} input registers"
        hint = 'list outputs and then inputs, as in "=r,r,r": h is 16 bits, r and f are 32, l and d are 64'
        raise ArgumentError("constraints", message, hint)
    for reference in re.finditer(r"\$\$|\$\{?(\d+)", asm):
        if reference[1] and int(reference[1]) >= len(operands):
            message = f"the assembly uses ${reference[1]}, but has only {len(operands)} operands"
            raise ArgumentError("asm", message, "count from $0, outputs first")


def inline_asm_elementwise(
    asm: Static,
    constraints: Static,
    args: Sequence[Operand],
    dtype: Static,
    is_pure: Static,
    pack: Static,
    _semantic: None = None,
) -> Any:
    """Run PTX on `pack` elements at a time. A tuple of dtypes gives a tuple of results."""
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    for result_type in dtypes or (None,):
        check_dtype("dtype", result_type)
    if not isinstance(args, tuple | list):
        raise ArgumentError("args", f"args must be a list, not {args!r}", "write args=[x]")
    if not isinstance(asm, str) or not isinstance(constraints, str):
        raise CompilationError("asm and constraints must be strings", hint="write string literals there")
    if static_int("pack", pack) < 1:
        raise ArgumentError("pack", f"pack cannot be {pack}", "use 1 to take one element at a time")
    tiles = broadcast_all(*map(to_tensor, args))
    constraints = "".join(constraints.split())
    inputs = _register_count([tile.dtype for tile in tiles], pack)
    _check_constraints(asm, constraints, _register_count(dtypes, pack), inputs)
    attributes = {"asm": asm, "constraints": constraints, "dtypes": dtypes, "pack": pack, "pure": bool(is_pure)}
    results = emit_all("inline_asm", *tiles, **attributes)
    return results if isinstance(dtype, tuple) else results[0]


def _adapts(operand: Operand, dtype: DType) -> bool:
    if isinstance(operand, tensor):
        return operand.dtype == dtype
    return dtype.is_floating() or dtype.holds(operand)


def call_overloaded(name: str, overloads: Overloads, args: Sequence[Operand]) -> tensor:
    """Take the overload of exactly these types, else one that the literals adapt to, else that of the common type."""
    given = tuple(arg.dtype if isinstance(arg, tensor) else literal_type(arg) for arg in args)
    types: tuple[DType, ...] | None = given
    if given not in overloads:
        fitting = [option for option in overloads if len(option) == len(args) and all(map(_adapts, args, option))]
        types = fitting[0] if fitting else (common_type(*args),) * len(args)
    if types is None or types not in overloads:
        accepted = " or ".join(f"({', '.join(map(str, option))})" for option in overloads)
        message = f"{name} is not defined on ({', '.join(map(str, given))}); it accepts {accepted}"
        raise CompilationError(message, hint="cast the arguments with .to()")
    symbol, result = overloads[types]
    return emit("extern", *broadcast_all(*map(convert, args, types)), symbol=symbol, dtypes=(result,))


def extern_elementwise(
    lib_name: Static,
    lib_path: Static,
    args: Sequence[Operand],
    arg_type_symbol_dict: Overloads,
    is_pure: Static,
    _semantic: None = None,
) -> tensor:
    """Call the libdevice symbol that `{argument types: (symbol, result type)}` gives for these arguments."""
    if lib_name not in ("", "libdevice"):
        raise ArgumentError("lib_name", f"cannot link the library {lib_name!r}", 'only "libdevice" is linked')
    return call_overloaded("the external function", arg_type_symbol_dict, args)
