"""Functions of the tile language as JSON, with all that they read, so that a process without their module has them.

A function becomes its source and a table of the outside names in it. Helpers and constants are copied. What comes from
this package, PyTorch or Python's own library is named instead. Packages store this form, so it may only be added to.
"""

from __future__ import annotations

import ast
import collections
import copy
import hashlib
import importlib
import inspect
import linecache
import numbers
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType, types
from torch_tiles.language.constants import constexpr
from torch_tiles.language.frontend.dependencies import belongs_to_language
from torch_tiles.language.function import DSLFunction, constexpr_function
from torch_tiles.runtime.arguments import EXACT_DIVISORS, NO_DIVISORS
from torch_tiles.runtime.jit import JITFunction

_LIBRARIES = sys.stdlib_module_names | {"torch", "torch_tiles", "numpy"}
# Where a function is defined may change between releases. Where the docs say to import it from does not.
_PUBLIC_MODULES = ("", ".language", ".language.math", ".language.extra.libdevice", ".language.extra.cuda")
Path = tuple[str, ...]  # the attributes that are read in turn from a name


def encode(value: Any) -> dict[str, Any]:
    """`value` is a function, a constant, or a tuple of such."""
    encoder = _Encoder()
    return {"value": encoder.encode(value, "a launch's constant"), "functions": encoder.functions}


def decode(encoded: dict[str, Any], kernel_class: type[JITFunction] = JITFunction) -> Any:
    return _Decoder(encoded["functions"], kernel_class).decode(encoded["value"])


class _Encoder:
    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        self._numbers: dict[Any, int] = {}

    def encode(self, value: Any, what: str, paths: frozenset[Path] = frozenset([()])) -> Any:
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, tuple | list):
            return {"tuple": [self.encode(item, what) for item in value], "fields": [*getattr(value, "_fields", ())]}
        if isinstance(value, dict):
            return {"dict": [[self.encode(key, what), self.encode(item, what)] for key, item in value.items()]}
        if isinstance(value, constexpr):
            return {"constexpr": self.encode(value.value, what)}
        if isinstance(value, DType):
            return {"dtype": value.name}
        if isinstance(value, torch.dtype):
            return {"module": "torch", "name": str(value).removeprefix("torch.")}
        if named := _library_name(value):
            return named
        if isinstance(value, DSLFunction | constexpr_function | FunctionType):
            return {"function": self._function(value)}
        if () in paths:
            hint = "have it read numbers, strings, types, tuples of these, and other functions"
            raise CompilationError(f"{what} is a {type(value).__name__}, which cannot be saved", hint=hint)
        read = {name: self.encode(getattr(value, name), f"{what}.{name}", rest) for name, rest in _by_first(paths)}
        return {"attributes": read}

    def _function(self, function: DSLFunction | constexpr_function | FunctionType) -> int:
        if function in self._numbers:
            return self._numbers[function]
        self._numbers[function] = len(self.functions)
        record: dict[str, Any] = {}
        self.functions.append(record)
        fn: Any = function if isinstance(function, FunctionType) else function.fn
        definition = _bare((function if isinstance(function, DSLFunction) else DSLFunction(fn)).definition())
        outside = {**fn.__globals__, **inspect.getclosurevars(fn).nonlocals}
        record["name"], record["source"] = definition.name, ast.unparse(definition)
        record["kind"] = "kernel" if isinstance(function, DSLFunction) else type(function).__name__
        record["names"] = {
            name: self.encode(outside[name], f"{name!r}, which {definition.name} reads,", paths)
            for name, paths in _by_first(frozenset(_paths_in(definition)))
            if name in outside and name not in fn.__code__.co_varnames
        }
        header = {"defaults": fn.__defaults__, "kwdefaults": fn.__kwdefaults__, "annotations": _annotations(function)}
        record |= {part: self.encode(value, f"one of {definition.name}'s {part}") for part, value in header.items()}
        formals = function.formals if isinstance(function, JITFunction) else ()
        record["any_value"] = [formal.name for formal in formals if not formal.on_value]
        record["any_alignment"] = [formal.name for formal in formals if formal.divisors == NO_DIVISORS]
        record["exact_divisor"] = [formal.name for formal in formals if formal.divisors == EXACT_DIVISORS]
        return self._numbers[function]


def _annotations(function: Any) -> dict[str, Any]:
    """Those that change how a kernel is compiled."""
    if not isinstance(function, JITFunction):
        return {}
    typed = {formal.name: formal.annotation for formal in function.formals if formal.annotation}
    return typed | dict.fromkeys(sorted(function.constexpr_names), "constexpr")


def _bare(definition: ast.FunctionDef) -> ast.FunctionDef:
    """Without what Python evaluated at the `def`, whose names may be gone by now."""
    bare = copy.deepcopy(definition)
    bare.decorator_list, bare.returns = [], None
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(bare.args.kwonlyargs)
    for argument in ast.walk(bare.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return bare


def _paths_in(node: ast.AST, attributes: Path = ()) -> Iterator[Path]:
    if isinstance(node, ast.Name):
        yield node.id, *attributes
    elif isinstance(node, ast.Attribute):
        yield from _paths_in(node.value, (node.attr, *attributes))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _paths_in(child)


def _by_first(paths: frozenset[Path]) -> list[tuple[str, frozenset[Path]]]:
    names = sorted({path[0] for path in paths})
    return [(name, frozenset(path[1:] for path in paths if path[0] == name)) for name in names]


def _library_name(value: Any) -> dict[str, str] | None:
    if isinstance(value, ModuleType):
        return {"module": value.__name__} if value.__name__.partition(".")[0] in _LIBRARIES else None
    home = getattr(value, "__module__", None) or ""
    if home.partition(".")[0] not in _LIBRARIES:
        return None
    homes = [f"torch_tiles{module}" for module in _PUBLIC_MODULES]
    if not home.startswith("torch_tiles.") or belongs_to_language(home):
        homes.append(home)
    for module in homes:
        for name, member in vars(importlib.import_module(module)).items():
            if member is value:
                return {"module": module, "name": name}
    return None


class _Decoder:
    def __init__(self, records: list[dict[str, Any]], kernel_class: type[JITFunction]) -> None:
        self._records, self._kernel_class = records, kernel_class
        self._functions: dict[int, Any] = {}

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case {"tuple": items, "fields": fields}:
                make: Any = collections.namedtuple("Fields", fields)._make if fields else tuple  # type: ignore[attr-defined]
                return make(map(self.decode, items))
            case {"dict": pairs}:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case {"constexpr": value}:
                return constexpr(self.decode(value))
            case {"dtype": name}:
                return types.DTYPES_BY_NAME[name]
            case {"module": module, "name": name}:
                return getattr(importlib.import_module(module), name)
            case {"module": module}:
                return importlib.import_module(module)
            case {"attributes": attributes}:
                return SimpleNamespace(**{name: self.decode(value) for name, value in attributes.items()})
            case {"function": number}:
                return self._functions.get(number) or self._function(number)
        return encoded

    def _function(self, number: int) -> Any:
        record = self._records[number]
        namespace = run_source(record["source"], record["name"])
        fn = namespace[record["name"]]
        for part in ("defaults", "kwdefaults", "annotations"):
            setattr(fn, f"__{part}__", self.decode(record[part]))
        if record["kind"] == "kernel":
            fn = self._kernel_class(fn, record["any_value"], record["any_alignment"], record["exact_divisor"])
        elif record["kind"] == "constexpr_function":
            fn = constexpr_function(fn)
        self._functions[number] = fn  # before its names, which may lead back to it
        namespace |= {name: self.decode(value) for name, value in record["names"].items()}
        return fn


def run_source(source: str, name: str) -> dict[str, Any]:
    """The names that `source` defines. The front end and its errors find the text as if it were a file's."""
    path = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, path, "exec"), namespace)
    return namespace
