"""What a package's arguments must be. Kernels trust their inputs, so each call is checked against the export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from torch_tiles.fx_lowering.execution.sequence import evaluate

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Size(NamedTuple):
    """A size as Python code over the program's symbols. If it is `scale * symbol + offset`, it gives that its value."""

    code: str
    symbol: str | None = None
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class TensorArgument:
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(frozen=True)
class Constant:
    """An argument whose value the export fixed."""

    value: Any


class Checked(NamedTuple):
    strides: dict[int, tuple[int, ...]]  # those that the kernels need, for each tensor by its place
    symbols: dict[str, int]


def key_of(value: Any) -> Any:
    """Equal for two arguments if `Signature.check` says the same of both."""
    if type(value) in _PLAIN_TENSORS and value.layout == torch.strided:
        return value.shape, value.stride(), value.dtype, value.device
    return type(value), repr(value) if isinstance(value, int | float | str) else id(value)


@dataclass(frozen=True)
class Signature:
    arguments: dict[str, TensorArgument | Size | Constant]  # each leaf by its name, in the graph's order
    ranges: dict[str, tuple[int | None, int | None]]  # of the symbols
    conditions: list[str]  # what the exported Python assumed, over `inputs`

    def allows(self, symbols: dict[str, int]) -> bool:
        """Whether arguments of these sizes meet the conditions."""

        def stand_in(expected: TensorArgument | Size | Constant) -> Any:
            if not isinstance(expected, TensorArgument):
                return expected.value if isinstance(expected, Constant) else evaluate(expected.code, symbols)
            shape, strides = ([evaluate(n.code, symbols) for n in each] for each in (expected.shape, expected.strides))
            return SimpleNamespace(size=lambda: shape, stride=lambda: strides, storage_offset=lambda: 0)

        inputs = list(map(stand_in, self.arguments.values()))
        return all(evaluate(code, {"inputs": inputs}) for code in self.conditions)

    def check(self, inputs: Sequence[Any]) -> Checked:
        sizes: list[tuple[str, Size, int]] = []
        tensors: dict[int, TensorArgument] = {}
        for place, ((name, expected), value) in enumerate(zip(self.arguments.items(), inputs, strict=True)):
            _check_kind(name, expected, value)
            if isinstance(expected, TensorArgument):
                tensors[place] = expected
                pairs = enumerate(zip(expected.shape, value.shape, strict=True))
                sizes += [(f"dimension {dim} of argument {name!r}", size, given) for dim, (size, given) in pairs]
            elif isinstance(expected, Size):
                sizes.append((f"argument {name!r}", expected, value))
        symbols = self._symbols_from(sizes)
        self._check_conditions(inputs)
        for place, expected in tensors.items():  # a stride may have a symbol of its own
            for stride, given in zip(expected.strides, inputs[place].stride(), strict=True):
                if stride.symbol:
                    symbols.setdefault(stride.symbol, (given - stride.offset) // stride.scale)
        strides = {place: tuple(evaluate(s.code, symbols) for s in each.strides) for place, each in tensors.items()}
        for place, needed in strides.items():
            _check_repeats(list(self.arguments)[place], inputs[place], needed)
        return Checked(strides, symbols)

    def _symbols_from(self, sizes: list[tuple[str, Size, int]]) -> dict[str, int]:
        symbols: dict[str, int] = {}
        givers: dict[str, str] = {}
        for what, size, given in sizes:
            if size.symbol and size.symbol not in symbols:
                value, remainder = divmod(given - size.offset, size.scale)
                least, most = self.ranges[size.symbol]
                if remainder or (least is not None and value < least) or (most is not None and value > most):
                    raise ValueError(f"{what} is {given}, but was exported for {_sizes_between(size, least, most)}")
                symbols[size.symbol], givers[size.symbol] = value, what
        for what, size, given in sizes:
            if (expected := evaluate(size.code, symbols)) != given:
                reason = f", to go with {givers[size.symbol]}" if size.symbol else ""
                raise ValueError(f"{what} is {given}, but must be {expected}{reason}")
        return symbols

    def _check_conditions(self, inputs: Sequence[Any]) -> None:
        for code in self.conditions:
            if not evaluate(code, {"inputs": inputs}):
                for place, name in enumerate(self.arguments):
                    code = code.replace(f"inputs[{place}]", name)
                raise ValueError(f"the program was exported for arguments with {code}")


def _sizes_between(size: Size, least: int | None, most: int | None) -> str:
    first, last = (None if bound is None else size.scale * bound + size.offset for bound in (least, most))
    span = f"{first} or more" if last is None else f"{last} or less" if first is None else f"{first} to {last}"
    return span if size.scale == 1 else f"{span}, in steps of {size.scale}"


def _check_kind(name: str, expected: TensorArgument | Size | Constant, value: Any) -> None:
    if isinstance(expected, Constant):
        if repr(value) != repr(expected.value):
            given = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise ValueError(f"argument {name!r} is {given}, but was fixed at {expected.value!r} by the export")
    elif isinstance(expected, Size):
        if type(value) is not int:
            raise TypeError(f"argument {name!r} must be an int, not {type(value).__name__}")
    else:
        check_tensor(f"argument {name!r}", value, expected.dtype)
        if value.device != expected.device:
            raise ValueError(f"argument {name!r} is on {value.device}, but must be on {expected.device}")
        if value.dim() != len(expected.shape):
            raise ValueError(
                f"argument {name!r} has shape {list(value.shape)}, but must have {len(expected.shape)} dimensions"
            )


def check_tensor(what: str, value: Any, dtype: torch.dtype) -> None:
    if type(value) not in _PLAIN_TENSORS:
        raise TypeError(f"{what} must be a plain tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{what} is sparse or nested, but must be dense")
    if value.dtype != dtype:
        raise TypeError(f"{what} has dtype {value.dtype}, but must have {dtype}")


def _check_repeats(name: str, tensor: torch.Tensor, strides: tuple[int, ...]) -> None:
    """A copy gives a tensor any other layout, but not one in which elements share memory."""
    reach = 1
    for stride, size in sorted(zip(strides, tensor.shape, strict=True)):
        if size > 1 and stride < reach and tensor.stride() != strides and tensor.numel():
            raise ValueError(
                f"argument {name!r} has strides {list(tensor.stride())}, but was exported as an expanded tensor, "
                f"with strides {list(strides)}; export with a contiguous example"
            )
        reach += (size - 1) * stride
