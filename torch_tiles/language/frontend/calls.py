"""What a call in a kernel does: inline a helper, run a `tl` function, or compute a constant in Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.language import directives
from torch_tiles.language.arithmetic import maximum, minimum
from torch_tiles.language.constants import constexpr
from torch_tiles.language.context import KernelBuilder
from torch_tiles.language.frontend.dependencies import Dependencies, belongs_to_language
from torch_tiles.language.frontend.statements import Translator
from torch_tiles.language.frontend.variables import Scope, describe, leaves_of
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.tile import tensor

MAX_CALL_DEPTH = 32


def _has_tiles(*values: Any) -> bool:
    return any(isinstance(leaf, tensor) for leaf in leaves_of(values))


def _extremum(on_constants: Callable[..., Any], on_tiles: Callable[..., tensor]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if not _has_tiles(args):
            return on_constants(*args, **kwargs)
        if len(args) == 1 and isinstance(args[0], tensor):
            name = on_constants.__name__
            raise CompilationError(f"{name} needs two or more values", hint=f"reduce a tile with tl.{name}")
        return functools.reduce(functools.partial(on_tiles, **kwargs), args if len(args) > 1 else args[0])

    return function


def _isinstance(value: Any, kinds: Any) -> bool:
    asks_for_constant = any(kind is constexpr for kind in leaves_of(kinds))
    return isinstance(value, kinds) or (asks_for_constant and not _has_tiles(value))


# Python's own functions that have a meaning for tiles.
_PYTHON_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    range: directives.range,
    print: directives.device_print,
    min: _extremum(min, minimum),
    max: _extremum(max, maximum),
    isinstance: _isinstance,
    constexpr: lambda value: value,
    zip: lambda *items, strict=False: tuple(zip(*items, strict=strict)),
    enumerate: lambda items, start=0: tuple(enumerate(items, start)),
    reversed: lambda items: (range(*items.bounds) if isinstance(items, directives.range) else items)[::-1],
    list: tuple,
    **{function: function for function in (abs, len, tuple, hasattr, type, str)},
    **{function: function for function in (operator.add, operator.mul, operator.and_, operator.or_, operator.xor)},
}


class Calls:
    def __init__(self, kernel: KernelBuilder, dependencies: Dependencies) -> None:
        self.kernel, self.dependencies = kernel, dependencies
        self.stack: list[tuple[DSLFunction, str]] = []  # each with its arguments' types and constants

    def call(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(callee, MethodType) and isinstance(callee.__func__, DSLFunction):
            callee, args = callee.__func__, (callee.__self__, *args)
        if isinstance(callee, DSLFunction):
            return self.inline(callee, self._bind(callee, args, kwargs))
        if not callable(callee):
            raise CompilationError(f"{callee!r} is not a function", hint="call a tl function or a @tt.jit function")
        if callee in _PYTHON_FUNCTIONS:
            return _PYTHON_FUNCTIONS[callee](*args, **kwargs)
        module = getattr(callee, "__module__", None)
        if belongs_to_language(module) or (isinstance(callee, type) and issubclass(callee, tuple)):
            return callee(*args, **kwargs)
        if callee is getattr:
            return self.dependencies.read_attribute(*args[:2]) if hasattr(*args[:2]) else getattr(*args)
        name = getattr(callee, "__name__", repr(callee))
        if any(str(owner).startswith("triton.") for owner in (module, type(callee).__module__)):
            hint = "import torch_tiles.language, or pass the package that defines it to tt.replace_triton"
            raise CompilationError(f"{name} belongs to the real Triton, so a kernel here cannot call it", hint=hint)
        is_fixed = isinstance(callee, BuiltinFunctionType | type) or str(module).startswith("torch_tiles.")
        if isinstance(callee, FunctionType | MethodType) and not is_fixed:
            hint = "decorate it with @tt.jit or @tt.constexpr_function, or call it on the host and pass its result"
            raise CompilationError(f"{name} is a plain Python function, which a kernel cannot call", hint=hint)
        if _has_tiles(*args, *kwargs.values()):
            hint = "cast with .to(dtype)" if callee in (int, float, bool) else "use the function of tl or libdevice"
            raise CompilationError(f"{name} works only on compile-time values", hint=hint)
        compute = functools.partial(callee, *args, **kwargs)
        return self.dependencies.adopt(compute() if is_fixed else self.dependencies.watch(compute))

    def _bind(self, function: DSLFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Scope:
        function.definition()  # which brings the signature up to date
        try:
            bound = function.signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = f"its parameters are {', '.join(function.signature.parameters)}"
            raise CompilationError(f"cannot call {function.name}: {error}", hint=hint) from None
        given = set(bound.arguments)
        bound.apply_defaults()
        return {name: v if name in given else self.dependencies.adopt(v) for name, v in bound.arguments.items()}

    def inline(self, function: DSLFunction, arguments: Scope) -> Any:
        frame = function, describe(tuple(arguments.values()))
        self._refuse_endless_recursion(frame)
        self.dependencies.read_function(function)
        self.stack.append(frame)
        call_site = self.kernel.location
        result = Translator(function, arguments, self.kernel, self.dependencies).run()
        self.kernel.location = call_site
        self.stack.pop()
        return result

    def _refuse_endless_recursion(self, frame: tuple[DSLFunction, str]) -> None:
        """Recursion can end only if a compile-time argument or a type changes on the way."""
        hint = "helpers are inlined: write a loop, or end the recursion on a tl.constexpr argument"
        if frame in self.stack:
            raise CompilationError(f"{frame[0].name} calls itself, and this recursion never ends", hint=hint)
        if len(self.stack) >= MAX_CALL_DEPTH:
            raise CompilationError(f"calls or recursion nest deeper than the limit of {MAX_CALL_DEPTH}", hint=hint)
