"""A Python function whose source is kernel code."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch_tiles.errors import CompilationError, Location
from torch_tiles.language.constants import constexpr
from torch_tiles.language.context import builder


def _is_constexpr(annotation: object) -> bool:
    return annotation is constexpr or (isinstance(annotation, str) and bool(re.search(r"\bconstexpr\b", annotation)))


@functools.lru_cache(maxsize=32)
def _parse_file(text: str) -> ast.Module:
    # Several times faster than inspect.getsource, which tokenises in Python, and the positions are the file's own.
    return ast.parse(text)


def _find_definition(nodes: Iterable[ast.AST], name: str, line: int) -> ast.FunctionDef | None:
    for node in nodes:
        if isinstance(node, ast.expr) or getattr(node, "end_lineno", line) < line:
            continue
        if isinstance(node, ast.FunctionDef) and node.name == name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == line:
                return node
        if found := _find_definition(ast.iter_child_nodes(node), name, line):
            return found
    return None


class DSLFunction:
    """The language's decorator. Calling the function from a kernel inlines it."""

    __name__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not isinstance(fn, FunctionType) or fn.__name__ == "<lambda>":
            raise TypeError(f"a kernel must be a function made with def, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name = fn.__name__
        self._read_source()

    def _read_source(self) -> None:
        """Keep the text as it is now: the file may be edited before the first launch."""
        self._code = self.fn.__code__
        self.signature = inspect.signature(self.fn, follow_wrapped=False)
        parameters = self.signature.parameters
        self.constexpr_names = frozenset(name for name in parameters if _is_constexpr(parameters[name].annotation))
        linecache.checkcache(self._code.co_filename)
        self.lines = linecache.getlines(self._code.co_filename, self.fn.__globals__)
        self._definition: ast.FunctionDef | None = None

    def definition(self) -> ast.FunctionDef:
        if self.fn.__code__ is not self._code:  # as a notebook's autoreload does
            self._read_source()
        if self._definition is None:
            code = self._code
            self._definition = _find_definition([_parse_file("".join(self.lines))], code.co_name, code.co_firstlineno)
            if self._definition is None:
                location = Location(code.co_filename, code.co_firstlineno, self.name)
                hint = "define it in a file or a notebook, or register generated source in linecache"
                raise CompilationError(f"the source of {self.name} cannot be read", location, hint)
        return self._definition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return builder().call(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<kernel function {self.fn.__module__}.{self.fn.__qualname__}>"


class constexpr_function:
    """Lets kernels call a Python function on compile-time values. Each launch calls it again, to see if it changed."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)
