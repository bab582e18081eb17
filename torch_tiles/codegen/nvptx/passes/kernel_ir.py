"""A kernel on its way through the passes: its tile IR, and what they have found out about it so far."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch_tiles.codegen.analysis.facts import Facts, analyze
from torch_tiles.codegen.nvptx.layouts.mma import DotPlan
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, Layout
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.devices import Architecture
from torch_tiles.errors import CompilationError
from torch_tiles.ir import OPS, Block, Function, Op, Value, print_function, verify
from torch_tiles.ir.ops import ACCESSES
from torch_tiles.ir.provenance import alias_groups, written_groups


@dataclass
class KernelIR:
    function: Function
    cta: BlockShape
    arch: Architecture
    max_slots: float = math.inf  # of a buffer in shared memory; at 0 the operands of dots stay in registers
    facts: Facts = field(default_factory=dict)  # this and the next two come from analyze_indices
    alias_groups: dict[Value, frozenset[int]] = field(default_factory=dict)
    written_groups: frozenset[int] = frozenset()
    layouts: dict[Value, Layout] = field(default_factory=dict)  # this and the next from assign_layouts
    dots: dict[Op, DotPlan] = field(default_factory=dict)
    buffers: dict[SharedBuffer, range] = field(default_factory=dict)  # this and the next from allocate_shared
    shared_bytes: int = 0
    spare_bytes: int = 8 * 1024  # a block can have this much shared memory at no cost in occupancy
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def buffer_name(self) -> str:
        return f"buffer{next(self._numbers)}"

    @property
    def body(self) -> Block:
        return self.function.body

    @property
    def uses_wgmma(self) -> bool:
        return any(op.opcode == "wgmma" for op in self.dots)

    def print(self) -> str:
        """Each op is followed by its source line and its results' layouts, which are spelt out at the end."""
        names: dict[Layout, str] = {}

        def comment(op: Op) -> str:
            tiles = [self.layouts[value] for value in op.results if value.shape and self.layouts]
            notes = [f"line {op.location.line}"] if op.location else []
            return "  # " + ", ".join(notes + [names.setdefault(layout, f"layout {len(names)}") for layout in tiles])

        lines = [print_function(self.function, comment), *(f"{name}: {layout}" for layout, name in names.items())]
        return "\n".join(lines + [f"{buffer}: bytes {at.start} to {at.stop}" for buffer, at in self.buffers.items()])

    def verify(self) -> None:
        verify(self.function)
        for op in self.body.walk() if self.layouts else ():
            layouts = {value: self.layouts.get(value) for value in (*op.operands, *op.results)}
            if any(layout is None or layout.shape != value.shape for value, layout in layouts.items()):
                raise CompilationError(f"invalid IR: a value of {op.opcode} has no layout of its shape", op.location)
            if (OPS[op.opcode].elementwise or op.opcode in ACCESSES) and len(set(layouts.values())) > 1:
                raise CompilationError(f"invalid IR: the values of {op.opcode} differ in layout", op.location)


def analyze_indices(kernel: KernelIR) -> None:
    """Later passes give facts to the values that they make."""
    kernel.facts, kernel.alias_groups = analyze(kernel.function), alias_groups(kernel.function)
    kernel.written_groups = written_groups(kernel.function)
