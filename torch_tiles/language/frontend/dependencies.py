"""What a kernel read from outside itself while it was compiled, to tell when its code is out of date."""

from __future__ import annotations

import builtins
import enum
import keyword
import numbers
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, MutableSet
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType, PointerType, TileType
from torch_tiles.language.block_pointer import BlockPointer
from torch_tiles.language.constants import constexpr
from torch_tiles.language.function import DSLFunction, constexpr_function
from torch_tiles.language.tile import tensor

UNDEFINED = object()
_IMMUTABLE = (tensor, BlockPointer, DType, PointerType, TileType, int, float, str, tuple, enum.Enum, enum.EnumType)


def belongs_to_language(module_name: object) -> bool:
    return isinstance(module_name, str) and f"{module_name}.".startswith("torch_tiles.language.")


def _is_equal_copy(current: object, seen: object) -> bool:
    """A property may make a new object on each read. The repr tells 0.0 from -0.0, and 1 from True."""
    comparable = type(current) is type(seen) and isinstance(seen, int | float | str | tuple | list | constexpr)
    return comparable and repr(current) == repr(seen)


class Dependencies:
    def __init__(self) -> None:
        self._globals: dict[tuple[int, str], tuple[Mapping[str, object], str, object]] = {}
        self._attributes: dict[tuple[int, str], tuple[object, str, object]] = {}
        self._watched: dict[int, tuple[Callable[[], object], str]] = {}

    def is_stale(self) -> bool:
        for namespace, name, seen in self._globals.values():
            if namespace.get(name, UNDEFINED) is not seen:
                return True
        try:
            for owner, name, seen in self._attributes.values():
                if (current := getattr(owner, name)) is not seen and not _is_equal_copy(current, seen):
                    return True
        except (AttributeError, ValueError):  # a deleted attribute, or an emptied cell
            return True
        return bool(self._watched) and any(repr(read()) != seen for read, seen in self._watched.values())

    def quick_tests(self, refer: Callable[[object], str]) -> list[str]:
        """Python expressions that, if all true, show that nothing is stale. `refer` gives a name for an object."""
        tests = [
            f"{name!r} not in {refer(space)}" if seen is UNDEFINED else f"{refer(space)}[{name!r}] is {refer(seen)}"
            for space, name, seen in self._globals.values()
        ]
        for owner, name, seen in self._attributes.values():
            if not name.isidentifier() or keyword.iskeyword(name) or getattr(owner, name, UNDEFINED) is not seen:
                break
            tests.append(f"{refer(owner)}.{name} is {refer(seen)}")
        else:
            if not self._watched:
                return tests
        return [f"not {refer(self.is_stale)}()"]

    def read_name(self, fn: FunctionType, name: str) -> Any:
        """A closure variable, global or builtin of the function, or UNDEFINED."""
        if name in fn.__code__.co_freevars and fn.__closure__:
            try:
                return self.read_attribute(fn.__closure__[fn.__code__.co_freevars.index(name)], "cell_contents")
            except ValueError:
                return UNDEFINED
        value = fn.__globals__.get(name, UNDEFINED)
        if not belongs_to_language(fn.__module__):
            self._globals[id(fn.__globals__), name] = (fn.__globals__, name, value)
        return getattr(builtins, name, UNDEFINED) if value is UNDEFINED else self.adopt(value)

    def read_attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        fixed = belongs_to_language(owner.__name__) if isinstance(owner, ModuleType) else isinstance(owner, _IMMUTABLE)
        if not fixed and getattr(value, "__self__", None) is not owner:
            self._attributes[id(owner), name] = (owner, name, value)
        return self.adopt(value)

    def read_function(self, function: DSLFunction) -> None:
        if not belongs_to_language(function.fn.__module__):
            self.read_attribute(self.read_attribute(function, "fn"), "__code__")

    def watch(self, compute: Callable[[], Any]) -> Any:
        """The result of Python code. What that reads cannot be seen, so each launch runs it again."""
        value = compute()
        self._watched[id(compute)] = (compute, repr(value))
        return value

    def adopt(self, value: Any) -> Any:
        """A value from the host in the form that kernels use: no `constexpr` wrappers, and tuples for lists."""
        if isinstance(value, constexpr):
            # `@tl.constexpr` on a function is the older spelling of `@tt.constexpr_function`.
            return constexpr_function(value.value) if isinstance(value.value, FunctionType) else self.adopt(value.value)
        if isinstance(value, _IMMUTABLE) and not isinstance(value, tuple):
            return value
        if isinstance(value, np.bool_):
            return bool(value)
        if isinstance(value, numbers.Real):  # such as NumPy's scalars
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if hasattr(type(value), "__array__") and hasattr(type(value), "__setitem__"):
            message = f"a kernel cannot read the contents of this {type(value).__name__} while it compiles"
            raise CompilationError(message, hint="pass it as a tensor argument, and read it with tl.load")
        if isinstance(value, MutableSequence | MutableMapping | MutableSet):
            self._watched[id(value)] = (lambda: value, repr(value))
        if isinstance(value, tuple | list):
            return getattr(type(value), "_make", tuple)(map(self.adopt, value))
        return value
