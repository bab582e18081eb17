"""The instruction table: which forms exist, and how each becomes a step that a batch can run.

A row names its forms as a shell would, so `min{,.NaN}.{f16,f32}` is four of them. Modifiers match in any order.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from torch_tiles.emulator.kernel import TYPES, Array, Instruction
from torch_tiles.errors import CompilationError

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

Step = Callable[["Batch"], None]
Function = Callable[..., Any]
Gate = Callable[["Batch", Instruction, Array], Array]
Builder = TypeVar("Builder", bound=Callable[..., Any])

# Qualifiers of memory instructions. They leave the result alone, so they do not multiply the table.
MEMORY_OPCODES = {"ld", "st", "atom", "red", "cp"}
ORDERS = {"volatile", "relaxed", "acquire", "release", "acq_rel"}
SCOPES = {"cta", "cluster", "gpu", "sys"}
CACHE_HINTS = {
    *("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B", "L2::cache_hint"),
    *("L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"),
}
QUALIFIERS = ORDERS | SCOPES | CACHE_HINTS


@dataclass(frozen=True)
class Row:
    pattern: str
    build: Callable[..., Any]
    signature: str | None = None  # Only for functions of a thread's own registers.
    gate: Gate | None = None  # Picks, from the threads that wait at the instruction, those that may run it.

    def names(self) -> Iterator[str]:
        for pattern in self.pattern.split():
            choices = [part.split(",") for part in re.split("[{}]", pattern)]
            yield from map("".join, itertools.product(*choices))


@dataclass(frozen=True)
class Form:
    name: str
    opcode: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    row: Row

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def pick(self, choices: Any, default: str = "") -> str:
        """Give whichever of `choices` this form has as a modifier."""
        return next((choice for choice in choices if choice in self.modifiers), default)

    @functools.cached_property
    def operand_types(self) -> tuple[list[str], list[str]]:
        """The types of outputs and inputs. In a signature T is the last type, D the first, and W twice T's width."""
        assert self.row.signature is not None
        last = self.types[-1]
        letters = {"T": last, "D": self.types[0], "W": f"{last[0]}{TYPES[last].itemsize * 16}"}
        outputs, inputs = ([letters.get(n, n) for n in side.split()] for side in self.row.signature.split("="))
        return outputs, inputs


ROWS: list[Row] = []


def pure(pattern: str, signature: str) -> Callable[[Builder], Builder]:
    """Register a builder that takes a form and gives a function from operand arrays to results."""

    def register(build: Builder) -> Builder:
        ROWS.append(Row(pattern, build, signature))
        return build

    return register


def plain(pattern: str, signature: str, function: Function) -> None:
    """Register one function that serves all forms of a row."""
    ROWS.append(Row(pattern, lambda form: function, signature))


def effect(pattern: str, gate: Gate | None = None) -> Callable[[Builder], Builder]:
    """Register a builder that takes a form and an instruction, and gives a step."""

    def register(build: Builder) -> Builder:
        ROWS.append(Row(pattern, build, gate=gate))
        return build

    return register


def _split(name: str) -> tuple[str, frozenset[str], tuple[str, ...]]:
    opcode, *parts = name.replace("::cta", "").split(".")
    return opcode, frozenset(part for part in parts if part not in TYPES), tuple(p for p in parts if p in TYPES)


@functools.cache
def _rows_of(opcode: str) -> dict[tuple[str, frozenset[str], tuple[str, ...]], Row]:
    return {_split(name): row for row in ROWS if opcode in row.pattern for name in row.names()}


@functools.cache
def lookup(name: str) -> Form:
    opcode, modifiers, types = _split(name)
    essential = modifiers - QUALIFIERS if opcode in MEMORY_OPCODES else modifiers
    if not (row := _rows_of(opcode).get((opcode, essential, types))):
        raise CompilationError(f"the emulator does not know the PTX instruction {name}")
    return Form(name, opcode, modifiers, types, row)


def expect_operands(instruction: Instruction, outputs: int, *inputs: int) -> None:
    """Refuse an instruction unless it has this many outputs and one of these counts of inputs."""
    if len(instruction.outputs) != outputs or len(instruction.inputs) not in inputs:
        raise CompilationError(
            f"the emulator knows {instruction.name} with {outputs} results and {inputs[0]} sources, "
            f"not {len(instruction.outputs)} and {len(instruction.inputs)}"
        )


@functools.cache
def function_of(name: str) -> Function:
    form = lookup(name)
    return form.row.build(form)


def decode(instruction: Instruction) -> Step:
    form = lookup(instruction.name)
    if form.row.signature is None:
        return form.row.build(form, instruction)
    results, operands = form.operand_types
    outputs, function = instruction.outputs, function_of(form.name)
    expect_operands(instruction, max(1, min(len(outputs), len(results))), len(operands))
    sources = [(slot, TYPES[name]) for slot, name in zip(instruction.inputs, operands, strict=True)]
    output = outputs[0]

    def one_result(batch: Batch) -> None:
        batch.write(output, function(*[batch.read(slot, dtype) for slot, dtype in sources]))

    def several_results(batch: Batch) -> None:
        values = function(*[batch.read(slot, dtype) for slot, dtype in sources])
        for slot, value in zip(outputs, values, strict=False):
            batch.write(slot, value)

    return one_result if len(results) == 1 else several_results
