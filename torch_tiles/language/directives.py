"""Loop ranges, promises to the compiler, printing and assertions."""

from __future__ import annotations

import builtins
from typing import Any

from torch_tiles.ir.types import int1
from torch_tiles.language.constants import static_int, static_ints
from torch_tiles.language.context import ArgumentError, StaticAssertionError
from torch_tiles.language.conversion import convert, to_tensor
from torch_tiles.language.tile import Operand, Static, emit, emit_all, tensor


def _bounds(arg1: Operand, arg2: Operand, step: Operand) -> tuple[Operand, Operand, Operand]:
    if isinstance(step, int) and step == 0:
        raise ArgumentError("step", "a loop's step cannot be zero", "count up or down")
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return start, stop, 1 if step is None else step


class range:
    """A run-time loop, as Python's `range`. `num_stages` asks for pipelining; the other keywords change nothing."""

    def __init__(
        self,
        arg1: Operand,
        arg2: Operand = None,
        step: Operand = None,
        num_stages: Static = None,
        loop_unroll_factor: Static = None,
        disallow_acc_multi_buffer: Static = False,
        flatten: Static = False,
        warp_specialize: Static = False,
        disable_licm: Static = False,
    ) -> None:
        self.bounds = _bounds(arg1, arg2, step)
        self.attributes = {} if num_stages is None else {"num_stages": static_int("num_stages", num_stages)}
        if warp_specialize:
            self.attributes["warp_specialize"] = True

    def __iter__(self) -> Any:
        return iter(builtins.range(*self.bounds))


def static_range(arg1: Static, arg2: Static = None, step: Static = None) -> builtins.range:
    """A loop that is unrolled, so that its counter is a compile-time value."""
    return builtins.range(*(static_int("each bound of static_range", bound) for bound in _bounds(arg1, arg2, step)))


def condition(arg1: Operand, disable_licm: Static = False) -> Operand:
    """A `while` loop's condition. The keyword changes nothing."""
    return arg1


def _hint(kind: str, input: Operand, values: Static) -> Any:
    if not isinstance(input, tensor):
        return input
    values = static_ints("values", values)
    if len(values) != max(1, len(input.shape)) or min(values) < 1:
        message = f"{kind} got {list(values)} for a tile of shape {list(input.shape)}"
        raise ArgumentError("values", message, "give one positive value for each dimension")
    return emit("hint", input, kind=kind, values=values)


def multiple_of(input: Operand, values: Static) -> Any:
    """Promise that each run of consecutive values starts at a multiple of `values` (in bytes, for pointers)."""
    return _hint("multiple_of", input, values)


def max_contiguous(input: Operand, values: Static) -> Any:
    """Promise that the tile counts up by one within each aligned group of `values` elements."""
    return _hint("max_contiguous", input, values)


def max_constancy(input: Operand, values: Static) -> Any:
    """Promise that each aligned group of `values` elements holds one value."""
    return _hint("max_constancy", input, values)


def assume(cond: Operand) -> None:
    """Let the compiler take a condition as true."""
    emit_all("assume", convert(cond, int1))


def debug_barrier() -> None:
    """Make the program's threads wait for one another."""
    emit_all("barrier")


def static_print(*values: Static, sep: str = " ", end: str = "\n", file: Static = None, flush: bool = False) -> None:
    """Print while compiling. A tile shows as its type."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


def static_assert(cond: Static, msg: Static = "") -> None:
    """Refuse to compile unless a compile-time condition holds."""
    if isinstance(cond, tensor):
        raise ArgumentError("cond", f"static_assert got {cond!r}", "check run-time values with tl.device_assert")
    if not cond:
        hint = "pass arguments for which the condition holds"
        raise StaticAssertionError(f"static assertion failed{f': {msg}' if msg else ''}", hint=hint)


def _check_text(parameter: str, text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentError(parameter, f"{parameter} must be a string, not {text!r}", "write a string literal there")


def device_print(prefix: Static, *args: Operand, hex: Static = False) -> None:
    """Print one line for each element of each argument, while running."""
    _check_text("prefix", prefix)
    prefix = f"{prefix.removesuffix(' ').removesuffix(':')}: " if args else prefix
    emit_all("print", *map(to_tensor, args), prefix=prefix, hex=bool(hex))


def device_assert(cond: Operand, msg: Static = "", mask: Operand = None) -> None:
    """Stop the kernel unless the condition holds wherever the mask is on. It is always checked."""
    _check_text("msg", msg)
    holds = convert(cond, int1)
    emit_all("assert", holds if mask is None else holds | ~convert(mask, int1), message=msg)
