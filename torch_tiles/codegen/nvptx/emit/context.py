"""What the emitters of the ops share while one kernel is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.analysis.trust import hinted_values
from torch_tiles.codegen.nvptx.emit.arithmetic import GpuArithmetic
from torch_tiles.codegen.nvptx.emit.lines import LineTable
from torch_tiles.codegen.nvptx.emit.registers import Registers
from torch_tiles.codegen.nvptx.emit.shared import SharedMemory
from torch_tiles.codegen.nvptx.emit.thread import Thread
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.passes.assign_layouts import LaidOut
from torch_tiles.codegen.nvptx.passes.place_barriers import Barriers
from torch_tiles.ir import Block, Function, Op, Value
from torch_tiles.ir.provenance import written_groups


class Context:
    def __init__(
        self,
        function: Function,
        code: LaidOut,
        cta: BlockShape,
        arch: int,
        entry: ll.Block,
        emit_op: Callable[[Context, Op], None],
    ) -> None:
        self.cta, self.arch, self._emit_op = cta, arch, emit_op
        self.layouts, self.facts, self.dots, self._groups = code.layouts, code.facts, code.dots, code.groups
        self.body = code.body
        self.uses, self.hinted = code.body.use_counts(), hinted_values(code.body)
        self.uses_wgmma = code.uses_wgmma
        self.builder = ll.IRBuilder(entry)
        self.lines = LineTable(self.builder, next((op.location for op in code.body.walk() if op.location), None))
        self.arithmetic = GpuArithmetic(self.builder, arch)
        self.thread = Thread(self.arithmetic, cta, entry)
        self.registers = Registers(self.thread, code, self.lines)
        self.barriers = Barriers(self.builder)
        self.shared = SharedMemory(self.thread, self.registers, self.barriers)
        self.written_groups = written_groups(function)

    def alias_groups(self, pointer: Value) -> frozenset[int]:
        return self._groups[pointer]

    def type_of(self, value: Value) -> ll.Type:
        return self.arithmetic.type_of(value.element)

    def emit_block(self, block: Block) -> None:
        for op in block.ops:
            if op.opcode != "yield":
                self.lines.point_at(op.location)
                self._emit_op(self, op)

    def apply(self, combiner: Block, left: Sequence[ll.Value], right: Sequence[ll.Value]) -> list[ll.Value]:
        """Emit a combiner once, on scalars."""
        line = self.builder.debug_metadata
        for argument, value in zip(combiner.arguments, (*left, *right), strict=True):
            self.registers.define(argument, [value])
        self.emit_block(combiner)
        results = [self.registers.scalar(value) for value in combiner.yielded]
        self.builder.debug_metadata = line
        return results
