"""`tl.tensor`, the run-time value that a kernel's variables hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch_tiles.errors import CompilationError
from torch_tiles.ir import Shape, TileType, Value
from torch_tiles.language.context import builder

Operand = Any  # a tile or a Python number
Static = Any  # a compile-time value

_Function = TypeVar("_Function", bound=Callable[..., Any])
_METHODS: dict[str, Callable[..., Any]] = {}


def method(function: _Function) -> _Function:
    """Make `function(tile, ...)` also callable as `tile.function(...)`."""
    _METHODS[function.__name__] = function
    return function


def _operator(name: str) -> Callable[..., tensor]:
    return lambda *operands: _METHODS[name](*operands)


def _binary(symbol: str) -> tuple[Callable[[tensor, Operand], tensor], Callable[[tensor, Operand], tensor]]:
    """An operator and its reflection."""
    return (
        lambda self, other: _METHODS["apply_operator"](self, other, symbol),
        lambda self, other: _METHODS["apply_operator"](other, self, symbol),
    )


class tensor:
    """A tile of numbers or pointers. A scalar is a tile of shape ()."""

    __slots__ = ("dtype", "handle", "shape")

    def __init__(self, handle: Value) -> None:
        self.handle = handle
        self.dtype: Any = handle.type.element
        self.shape: Shape = handle.type.shape

    @property
    def type(self) -> Any:
        return self.handle.type if self.shape else self.dtype

    @property
    def numel(self) -> int:
        return self.handle.type.numel

    @property
    def T(self) -> tensor:
        return _METHODS["trans"](self)

    __add__, __radd__ = _binary("+")
    __sub__, __rsub__ = _binary("-")
    __mul__, __rmul__ = _binary("*")
    __truediv__, __rtruediv__ = _binary("/")
    __floordiv__, __rfloordiv__ = _binary("//")
    __mod__, __rmod__ = _binary("%")
    __pow__, __rpow__ = _binary("**")
    __matmul__, __rmatmul__ = _binary("@")
    __and__, __rand__ = _binary("&")
    __or__, __ror__ = _binary("|")
    __xor__, __rxor__ = _binary("^")
    __lshift__, __rlshift__ = _binary("<<")
    __rshift__, __rrshift__ = _binary(">>")
    __lt__, __le__, __gt__, __ge__ = (_binary(symbol)[0] for symbol in ("<", "<=", ">", ">="))
    __eq__: Any = _binary("==")[0]
    __ne__: Any = _binary("!=")[0]
    __neg__, __invert__, __abs__ = map(_operator, ("negate", "invert", "abs"))
    __getitem__ = _operator("subscript")

    @property
    def to(self) -> Callable[..., tensor]:
        return self.cast

    def __pos__(self) -> tensor:
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"a tile has no attribute {name!r}")
        return MethodType(_METHODS[name], self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_METHODS]

    def __bool__(self) -> NoReturn:
        hint = "annotate the parameters and locals that it comes from with tl.constexpr"
        raise CompilationError(f"a compile-time value is needed here, not {self!r}", hint=hint)

    __index__ = __bool__

    def __iter__(self) -> NoReturn:
        raise CompilationError(f"{self!r} cannot be iterated or unpacked", hint="take it apart with tl.split")

    def __repr__(self) -> str:
        return f"a run-time {self.handle.type}"

    def __str__(self) -> str:
        return str(self.handle.type)


def emit(opcode: str, *operands: tensor, **attributes: Any) -> tensor:
    """Append an op that has one result."""
    return tensor(builder().op(opcode, *[operand.handle for operand in operands], **attributes).results[0])


def emit_all(opcode: str, *operands: tensor, **attributes: Any) -> tuple[tensor, ...]:
    """Append an op that has any number of results."""
    op = builder().op(opcode, *[operand.handle for operand in operands], **attributes)
    return tuple(map(tensor, op.results))


def block_type(element_ty: Static, shape: Static) -> TileType:
    return TileType(element_ty, tuple(shape))


class function_type(NamedTuple):
    """A signature. Helpers are inlined, so no value has this type."""

    ret_types: Sequence[Static]
    param_types: Sequence[Static]
