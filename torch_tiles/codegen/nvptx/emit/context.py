"""What the emitters of the ops share while one kernel is built."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.analysis.facts import hinted_values
from torch_tiles.codegen.nvptx.emit.arithmetic import GpuArithmetic
from torch_tiles.codegen.nvptx.emit.lines import LineTable
from torch_tiles.codegen.nvptx.emit.registers import Registers
from torch_tiles.codegen.nvptx.emit.shared import SharedMemory
from torch_tiles.codegen.nvptx.emit.thread import Thread
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import is_arithmetic
from torch_tiles.codegen.nvptx.passes.slicing import Dependences
from torch_tiles.ir import Block, Op, Value


class Context:
    def __init__(self, kernel: KernelIR, entry: ll.Block, emit_op: Callable[[Context, Op], None]) -> None:
        self.kernel, self.cta, self.arch, self._emit_op = kernel, kernel.cta, kernel.arch, emit_op
        self.layouts, self.facts = kernel.layouts, kernel.facts
        self.uses, self.hinted = kernel.body.use_counts(), hinted_values(kernel.body)
        self.opcodes = {op.opcode for op in kernel.body.walk()}
        self.builder = ll.IRBuilder(entry)
        self.lines = LineTable(self.builder, next((op.location for op in kernel.body.walk() if op.location), None))
        self.arithmetic = GpuArithmetic(self.builder, kernel.arch)
        self.thread = Thread(self.arithmetic, kernel.cta, entry, kernel.threads)
        self.registers = Registers(self.thread, kernel, self.lines)
        self.shared = SharedMemory(self.thread, self.registers, kernel)
        self.tensor_maps = dict(zip(kernel.tensor_maps, entry.function.args[len(kernel.body.arguments) :], strict=True))
        self._variables: dict[Hashable, ll.Value] = {}

    @functools.cached_property
    def feeding_dots(self) -> set[Op]:
        """The loads of matrices that the operands of dots are made from, unless a producer's warps bring those."""
        if self.kernel.roles or not self.kernel.dots:
            return set()
        staging = [op for op in self.kernel.body.walk() if op.opcode == "write_shared"]
        feeding = Dependences(self.kernel.body).slice([*self.kernel.dots, *staging]).ops
        return {op for op in feeding if op.opcode == "load" and sum(size > 1 for size in op.result.shape) > 1}

    def variable(self, key: Hashable, initial: ll.Value) -> ll.Value:
        """The address of a value that lives through the whole kernel. LLVM keeps it in a register."""
        if key not in self._variables:
            with self.builder.goto_block(self.thread.entry):
                self._variables[key] = self.builder.alloca(initial.type)
                self.builder.store(initial, self._variables[key])
        return self._variables[key]

    def type_of(self, value: Value) -> ll.Type:
        return self.arithmetic.type_of(value.element)

    def emit_block(self, block: Block) -> None:
        for op, following in itertools.zip_longest(block.ops, block.ops[1:]):
            if op.opcode == "barrier" and following and following.opcode == "yield":
                for value in following.operands:  # computed first, while other warps catch up
                    self.registers.scalars(value)
            if op.opcode not in ("read_shared", "dot", "release", "descriptor_store") and not is_arithmetic(op):
                self.registers.finish_reads()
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
