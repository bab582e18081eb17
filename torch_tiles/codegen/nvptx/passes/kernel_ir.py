"""A kernel on its way through the passes: its tile IR, and what they have found out about it so far."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch_tiles.codegen.analysis.facts import Facts, analyze
from torch_tiles.codegen.nvptx.layouts.mma import DotPlan
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, Layout
from torch_tiles.codegen.nvptx.layouts.shared import ALIGNMENT, SharedBuffer
from torch_tiles.codegen.nvptx.layouts.tensor_maps import TensorMap
from torch_tiles.devices import WARP_SIZE, WARPGROUP_SIZE, Architecture
from torch_tiles.errors import CompilationError
from torch_tiles.ir import OPS, Block, Function, Op, Value, print_function, verify
from torch_tiles.ir.ops import ACCESSES
from torch_tiles.ir.provenance import alias_groups, written_groups


@dataclass(frozen=True)
class Roles:
    """A producer's warps follow those of the consumers, each of which has the program's `num_warps`."""

    consumers: int = 1
    # Of a thread. If none move, these are 0 and the producer is a single warp.
    launch_registers: int = 0
    producer_registers: int = 0
    consumer_registers: int = 0


@dataclass(eq=False)
class Ring:
    """Buffers that the copy engine fills, whose slots of one number are full and empty together."""

    buffers: list[SharedBuffer]
    multicast: set[SharedBuffer]  # those that the blocks of a cluster fill for each other
    mbarriers: int = 0  # where they start in shared memory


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
    spare_bytes: int = 8 * 1024  # a block can have this much shared memory at no cost in occupancy
    own_bytes: range = range(0)  # what each consumer has a copy of; the rings lie below
    roles: Roles | None = None  # from choose_bulk_copies, and filled in by specialize_warps
    rings: dict[SharedBuffer, Ring] = field(default_factory=dict)  # from stage_operands
    tensor_maps: list[TensorMap] = field(default_factory=list)  # from plan_boxes
    made_maps: dict[Hashable, set[SharedBuffer]] = field(default_factory=dict)  # by the producer: what each fills
    draft_map: int = 0  # where it drafts one in shared memory
    cluster: int = 1  # blocks that each compute a part of the program's tiles, and know nothing of the others
    notes: list[str] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def buffer_name(self) -> str:
        return f"buffer{next(self._numbers)}"

    @property
    def consumers(self) -> int:
        return self.roles.consumers if self.roles else 1

    @property
    def threads(self) -> int:
        producer = 0 if not self.roles else WARPGROUP_SIZE if self.roles.launch_registers else WARP_SIZE
        return self.consumers * self.cta.block_threads + producer

    @property
    def own_stride(self) -> int:
        return -(-len(self.own_bytes) // ALIGNMENT) * ALIGNMENT

    @property
    def shared_bytes(self) -> int:
        return self.own_bytes.stop + (self.consumers - 1) * self.own_stride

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
            tiles = {layout for value, layout in layouts.items() if value.shape}
            if (OPS[op.opcode].elementwise or op.opcode in ACCESSES) and len(tiles) > 1:
                raise CompilationError(f"invalid IR: the values of {op.opcode} differ in layout", op.location)


def analyze_indices(kernel: KernelIR) -> None:
    """Later passes give facts to the values that they make."""
    kernel.facts, kernel.alias_groups = analyze(kernel.function), alias_groups(kernel.function)
    kernel.written_groups = written_groups(kernel.function)
