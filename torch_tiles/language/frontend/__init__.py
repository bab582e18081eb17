"""The front end: from a kernel's Python source to tile IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_tiles import ir
from torch_tiles.errors import CompilationError, Location
from torch_tiles.ir.provenance import pointer_origins
from torch_tiles.language.context import ACTIVE_BUILDER, KernelBuilder, StaticAssertionError
from torch_tiles.language.conversion import check_dtype
from torch_tiles.language.frontend.calls import Calls
from torch_tiles.language.frontend.dependencies import Dependencies
from torch_tiles.language.frontend.variables import leaves_of, with_leaves
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.tile import tensor

__all__ = ["Built", "KnownInteger", "build_ir"]


@dataclass(frozen=True, slots=True)
class KnownInteger:
    """An argument that behaves as a run-time scalar, but whose value is compiled in."""

    value: int
    dtype: ir.DType


@dataclass(frozen=True, slots=True)
class Built:
    function: ir.Function  # not yet optimised
    dependencies: Dependencies  # the globals, closure variables and helpers that it read


def build_ir(function: DSLFunction, arguments: Mapping[str, object], options: ir.Options, arch: int = 0) -> Built:
    """Translate a kernel. Each argument is an `ir.Parameter`, a `KnownInteger`, or a compile-time constant."""
    definition, dependencies = function.definition(), Dependencies()
    names = list(function.signature.parameters)
    given = dependencies.adopt(tuple(arguments[name] for name in names))
    leaves = leaves_of(given)
    kernel = KernelBuilder(function.name, [leaf for leaf in leaves if isinstance(leaf, ir.Parameter)], options)
    calls = Calls(kernel, dependencies)
    kernel.call, kernel.arch = calls.call, arch
    parameters = iter(kernel.function.body.arguments)

    def enter(leaf: Any) -> Any:
        if isinstance(leaf, KnownInteger):
            return tensor(kernel.constant(leaf.value, leaf.dtype))
        return tensor(next(parameters)) if isinstance(leaf, ir.Parameter) else leaf

    file, keyword = function.fn.__code__.co_filename, definition.col_offset
    kernel.location = Location(file, definition.lineno, function.name, keyword, keyword + len(f"def {function.name}"))
    scope = dict(zip(names, with_leaves(given, map(enter, leaves)), strict=True))
    kernel.location = None
    token = ACTIVE_BUILDER.set(kernel)
    try:
        for parameter in kernel.function.parameters:
            check_dtype(parameter.name, parameter.type)
        calls.inline(function, scope)
    except CompilationError as error:
        kind = StaticAssertionError if isinstance(error, StaticAssertionError) else CompilationError
        raise kind(error.message, error.location or kernel.location, error.hint) from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        hint = "Python raised this while evaluating the marked code; check its operands and arguments"
        raise CompilationError(f"{type(error).__name__}: {error}", kernel.location, hint) from error
    finally:
        ACTIVE_BUILDER.reset(token)
    if function.const_names:
        _refuse_writes(kernel.function, function.const_names)
    return Built(kernel.function, dependencies)


def _refuse_writes(function: ir.Function, const_names: frozenset[str]) -> None:
    origins = pointer_origins(function)
    for op in function.body.walk():
        if ir.OPS[op.opcode].effect & ir.Effect.WRITE and op.operands[0] in origins:
            names = {function.parameters[position].name for position in origins[op.operands[0]]}
            if names and names <= const_names:
                message = f"{' or '.join(sorted(names))} is annotated tl.const, and cannot be written"
                raise CompilationError(message, op.location, "write to another argument, or drop the annotation")
