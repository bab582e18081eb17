"""A Python function whose source is kernel code."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch_tiles.errors import CompilationError, Location
from torch_tiles.language.constants import constexpr
from torch_tiles.language.context import builder


class const:
    """As an annotation, marks a pointer that the kernel must not write through."""


def _annotated(signature: inspect.Signature, marker: type) -> frozenset[str]:
    def is_marked(annotation: object) -> bool:
        return annotation is marker or (isinstance(annotation, str) and marker.__name__ in re.split(r"\W", annotation))

    return frozenset(name for name, parameter in signature.parameters.items() if is_marked(parameter.annotation))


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
    why_result_matters: str | None = None  # see `must_use_result`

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
        self.constexpr_names, self.const_names = (_annotated(self.signature, marker) for marker in (constexpr, const))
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

    @property
    def src(self) -> str:
        """The text of the `def`, without its decorators."""
        definition = self.definition()
        lines = self.lines[definition.lineno - 1 : definition.end_lineno]
        indent = lines[0][: definition.col_offset]
        return "".join(line.removeprefix(indent) for line in lines)

    def _unsafe_update_src(self, text: str) -> None:
        """Give the function another body. Private in Triton too, but libraries make kernels from templates with it."""
        old, file = self.fn, f"<{self.name} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
        (definition,) = ast.parse(text).body
        if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
            raise ValueError(f"the source of {self.name} must be one `def`, with no decorators")
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        code = old.__code__.replace(co_filename=file, co_name=definition.name, co_firstlineno=definition.lineno)
        self.fn = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        self.fn.__annotations__, self.fn.__kwdefaults__ = old.__annotations__, old.__kwdefaults__

    @property
    def cache_key(self) -> str:
        """A digest of the source, of the helpers that it names and theirs, and of the constants that they name."""
        functions, parts = [self], []
        for function in functions:  # which grows on the way
            parts.append(function.src)
            for value in function._named_values():
                if isinstance(value, DSLFunction) and value not in functions:
                    functions.append(value)
                elif isinstance(value, constexpr | int | float | str):
                    parts.append(repr(value))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _named_values(self) -> Iterator[object]:
        outer = self.fn.__globals__ | inspect.getclosurevars(self.fn).nonlocals  # type: ignore[operator]

        def value_of(node: ast.AST) -> object:
            if isinstance(node, ast.Attribute) and isinstance(owner := value_of(node.value), ModuleType):
                return getattr(owner, node.attr, None)
            return outer.get(node.id) if isinstance(node, ast.Name) else None

        return map(value_of, ast.walk(self.definition()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return builder().call(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<kernel function {self.fn.__module__}.{self.fn.__qualname__}>"


def must_use_result(function_or_reason: Any, reason: str = "") -> Any:
    """Make a call of a `@tt.jit` function an error if it discards the result. Given a reason, it is a decorator."""
    if isinstance(function_or_reason, str):
        return functools.partial(must_use_result, reason=function_or_reason)
    function_or_reason.why_result_matters = reason
    return function_or_reason


class extern:
    """Lets kernels call a Python function on tiles, to wrap `extern_elementwise` or `inline_asm_elementwise`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


class constexpr_function:
    """Lets kernels call a Python function on compile-time values. Each launch calls it again, to see if it changed."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)
