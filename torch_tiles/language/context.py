"""The kernel being compiled, which every `tl` function appends its ops to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.ir import Block, Builder, Op, Value

MAX_STEPS = 100_000
MAX_NESTING = 128  # the passes recurse into regions, on Python's stack


class KernelBuilder(Builder):
    # Calls any function as the kernel's own source would, inlining it if it is written in the language.
    call: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
    arch: int  # what it is compiled for: 90 for sm_90, 0 for a CPU
    _steps = 0
    nesting = 0

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            message = f"the kernel unrolls and inlines to more than the limit of {MAX_STEPS} statements and operations"
            raise CompilationError(message, hint="use range in place of tl.static_range")

    def nest(self) -> None:
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            message = f"run-time branches and loops nest deeper than the limit of {MAX_NESTING}"
            hint = "what follows an early `return` nests inside it: put an unrolled loop's body under an `if` instead"
            raise CompilationError(message, hint=hint)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer = self.nesting
        self.nest()
        with super().inside(block):
            yield block
        self.nesting = outer

    def op(self, opcode: str, *operands: Value, regions: Sequence[Block] = (), **attributes: Any) -> Op:
        self.count_step()
        return super().op(opcode, *operands, regions=regions, **attributes)


ACTIVE_BUILDER: ContextVar[KernelBuilder] = ContextVar("builder")


def builder() -> KernelBuilder:
    try:
        return ACTIVE_BUILDER.get()
    except LookupError:
        hint = "call it from a @tt.jit function, and launch that as kernel[grid](...)"
        raise CompilationError("this function exists only inside a kernel", hint=hint) from None


class ArgumentError(CompilationError):
    """A fault in one argument of a `tl` function. The front end underlines that argument."""

    def __init__(self, parameter: str, message: str, hint: str) -> None:
        super().__init__(message, None, hint)
        self.parameter = parameter


class StaticAssertionError(CompilationError):
    """The kernel refused its own arguments. Autotuning skips such a configuration."""


def check_choice(parameter: str, value: object, choices: Collection[object]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        accepted = ", ".join(repr(choice) for choice in choices if choice)
        raise ArgumentError(parameter, f"{parameter} cannot be {value!r}", f"use one of {accepted}")
