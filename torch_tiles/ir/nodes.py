"""The tile IR as plain data: structured SSA with one kind of op record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch_tiles.errors import Location
from torch_tiles.ir.types import DType, ElementType, PointerType, Shape, TileType


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """The result of an op, or (with no producer) an argument of a block."""

    type: TileType
    producer: Op | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def element(self) -> ElementType:
        return self.type.element

    @property
    def dtype(self) -> DType:
        """The number type: the element itself, or what a pointer points at."""
        element = self.type.element
        return element.element_ty if isinstance(element, PointerType) else element

    def __repr__(self) -> str:
        return f"<{self.producer.opcode if self.producer else 'argument'}: {self.type}>"


@dataclass(eq=False, slots=True)
class Op:
    """What each opcode means is in `ops.py`."""

    opcode: str
    operands: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)
    location: Location | None = None
    results: list[Value] = field(default_factory=list)

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result


@dataclass(eq=False, slots=True)
class Block:
    """A list of ops. A region's block ends in a `yield`, and sees the values of the blocks around it."""

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands

    def walk(self) -> Iterator[Op]:
        """Every op, each before those of its regions."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def use_counts(self) -> Counter[Value]:
        return Counter(operand for op in self.walk() for operand in op.operands)


@dataclass(frozen=True, slots=True)
class Parameter:
    """A run-time argument, and what the launcher guarantees about it."""

    name: str
    type: ElementType
    divisor: int = 1  # a power of two that divides the integer, or the address in bytes
    distinct: bool = False  # no other parameter writes memory that this one touches, or touches what it writes


@dataclass(frozen=True, slots=True)
class Options:
    """The launch keywords that change the generated code."""

    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    launch_pdl: bool = False  # may start before the kernel before it has ended
    launch_cooperative_grid: bool = False  # all programs run at once


@dataclass(eq=False, slots=True)
class Function:
    """A kernel, with helpers inlined. `body.arguments` match `parameters`; the body has no `yield`."""

    name: str
    parameters: list[Parameter]
    body: Block
    options: Options = Options()


def constant_of(value: Value) -> int | float | None:
    """The number that every element holds, if the IR says so."""
    op = value.producer
    while op is not None and op.opcode in ("broadcast", "expand_dims"):
        op = op.operands[0].producer
    return op.attributes["value"] if op is not None and op.opcode == "constant" else None


def iterations_of(loop: Op) -> int | None:
    """How often a `for` runs, if its bounds are constants."""
    start, stop, step = map(constant_of, loop.operands[:3])
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and step:
        return max(0, -((start - stop) // step))
    return None
