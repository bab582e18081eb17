"""Each thread's registers of each value, computed when first asked for.

    p = offset(broadcast(src), i);  x = load(p, i < n)

With runs of 8, the load asks for register 0 of the mask and of `p`, so the other seven are never built. Likewise a
store pulls the whole chain for one vector before the next, which keeps few values alive. Code goes into the region
that defines the value, so nothing sinks into a loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as ll

from torch_tiles.codegen.analysis.trust import steady_comparisons
from torch_tiles.codegen.nvptx.emit.lines import LineTable
from torch_tiles.codegen.nvptx.emit.packing import Part, Register, identity, scalar, zero
from torch_tiles.codegen.nvptx.emit.thread import Thread
from torch_tiles.codegen.nvptx.layouts.registers import Offsets, row_major_strides
from torch_tiles.codegen.nvptx.passes.assign_layouts import LaidOut
from torch_tiles.codegen.nvptx.passes.rematerialize import Rematerializer
from torch_tiles.ir import Op, Value

VIEWS = frozenset({"broadcast", "expand_dims", "permute", "reshape", "join", "split", "relabel"})

Place = tuple[Value, int]


class Registers:
    def __init__(self, thread: Thread, code: LaidOut, lines: LineTable) -> None:
        self._thread, self._arithmetic, self._builder = thread, thread.arithmetic, thread.builder
        self._layouts, self._lines, self._rematerializer = code.layouts, lines, Rematerializer(code.layouts)
        self._leaders = {
            value: code.layouts[value].leaders([code.facts[value].constancy(dim) for dim in range(len(value.shape))])
            for value in steady_comparisons(code.body)
        }
        self._visible: list[list[Value]] = [[]]  # what each open region computes on demand
        self._zeros: dict[Value, ll.Value] = {}  # for the widened values that are computed again
        self._held: dict[Value, dict[Hashable, Register]] = {}  # by register, and by the operands that gave it
        self._depths: dict[Value, int] = {}
        self._paused: list[ll.Block] = []  # where the code of each enclosing region stops for now
        self._aside: list[tuple[Value, Hashable]] | None = None

    @property
    def depth(self) -> int:
        return len(self._paused)

    def depth_of(self, value: Value) -> int:
        return self._depths[value]

    def define(self, value: Value, registers: Sequence[Register]) -> None:
        self._held[value], self._depths[value] = dict(enumerate(registers)), self.depth

    def defer(self, op: Op) -> None:
        """The op's results will be computed on demand."""
        for result in op.results:
            self.define(result, ())
        self._visible[-1] += op.results
        if self._rematerializer.note(op):
            self.all(op.result)

    def make_room(self, reduced: ll.Value) -> None:
        """Forget the values that are better computed again after a reduction than kept through it."""
        forgotten = self._rematerializer.worth_forgetting([value for value in self._visible[-1] if self._held[value]])
        after = self._thread.zero_after(reduced) if forgotten else None
        for value in forgotten:
            self._held[value] = {}
            if value.producer is not None and value.producer.opcode == "cast":
                self._zeros[value] = after

    @contextmanager
    def region(self, paused: ll.Block) -> Iterator[None]:
        """Inside, values from outside are computed at the end of `paused`, which the caller closes afterwards."""
        self._paused.append(paused)
        self._visible.append([])
        yield
        self._visible.pop()
        self._paused.pop()

    def outermost(self) -> ll.Block:
        """Where code outside all regions goes."""
        return self._paused[0] if self._paused else self._builder.block

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a path that few threads take: what it needs is computed on it, and forgotten after."""
        self._aside = []
        yield
        for value, key in self._aside:
            self._held[value].pop(key, None)
        self._aside = None

    def all(self, value: Value) -> list[Register]:
        return [self.get(value, register) for register in range(self._layouts[value].register_count)]

    def scalars(self, value: Value) -> list[ll.Value]:
        return [scalar(self._builder, register) for register in self.all(value)]

    def scalar(self, value: Value, register: int = 0) -> ll.Value:
        return scalar(self._builder, self.get(value, register))

    def get(self, value: Value, register: int) -> Register:
        held, builder = self._held, self._builder
        if register not in held[value]:
            block, line = builder.block, builder.debug_metadata
            # A chain of ops may be longer than Python's stack allows.
            stack: list[tuple[Value, int, list[Place] | None]] = [(value, register, None)]
            while stack:
                target, index, inputs = stack.pop()
                if inputs is not None:
                    depth = self._depths[target]
                    builder.position_at_end(
                        self._paused[depth] if depth < self.depth and self._aside is None else block
                    )
                    self._compute(target, index, [held[source][at] for source, at in inputs])
                elif index not in held[target]:
                    inputs = self.inputs(target, index)
                    stack.append((target, index, inputs))
                    stack.extend((source, at, None) for source, at in reversed(inputs) if at not in held[source])
            builder.position_at_end(block)
            builder.debug_metadata = line
        return held[value][register]

    def inputs(self, value: Value, register: int) -> list[Place]:
        """The registers that one register is computed from."""
        op = value.producer
        assert op is not None
        if self._follows(value, register):
            return [(value, self._leaders[value][register])]
        if op.opcode not in VIEWS:
            return [(operand, index) for index in self._together(op, register) for operand in op.operands]
        source, offsets = self._viewed(op, value, self._layouts[value].offsets[register])
        index = self._layouts[source].register_at.get(offsets)
        return [] if index is None else [(source, index)]

    def _follows(self, value: Value, register: int) -> bool:
        return value in self._leaders and self._leaders[value][register] != register

    def _together(self, op: Op, register: int) -> list[int]:
        low = register & ~1
        paired = self._arithmetic.works_in_pairs(op) and low + 1 < self._layouts[op.result].register_count
        return [low, low + 1] if paired else [register]

    def _viewed(self, op: Op, value: Value, at: Offsets) -> tuple[Value, Offsets]:
        source = op.operands[0]
        match op.opcode:
            case "broadcast":
                return source, tuple(offset if size > 1 else 0 for size, offset in zip(source.shape, at, strict=False))
            case "expand_dims":
                return source, at[: op.attributes["axis"]] + at[op.attributes["axis"] + 1 :]
            case "permute":
                return source, tuple(offset for _, offset in sorted(zip(op.attributes["order"], at, strict=True)))
            case "join":
                return op.operands[at[-1]], at[:-1]
            case "split":
                return source, (*at, op.results.index(value))
            case "reshape":
                rest, offsets = sum(o * s for o, s in zip(at, row_major_strides(value.shape), strict=True)), []
                for size, stride in zip(source.shape, row_major_strides(source.shape), strict=True):
                    offsets.append(rest // stride if size > 1 else 0)
                    rest -= offsets[-1] * stride
                return source, tuple(offsets)
        return source, at

    def _compute(self, value: Value, register: int, inputs: list[Register]) -> None:
        op, arithmetic = value.producer, self._arithmetic
        assert op is not None
        if op.opcode in VIEWS or self._follows(value, register):
            # A register that the source lacks can only be padding.
            self._keep(value, register, inputs[0] if inputs else zero(arithmetic.type_of(value.element)))
            return
        self._lines.point_at(op.location)
        if op.opcode == "arange":
            layout = self._layouts[value]
            offset = op.attributes["start"] + layout.offsets[register][0]
            self._keep(value, register, self._thread.coordinate(layout, 0, offset))
            return
        # Operands that were broadcast, or loaded from one address, give one result for many registers.
        held, together, operands = self._held[value], self._together(op, register), tuple(map(identity, inputs))
        if (0, operands) not in held:
            count = len(op.operands)
            if len(together) == 2:
                results = arithmetic.lower_pair(op, inputs[:count], inputs[count:])
            elif value in self._zeros and isinstance(inputs[0], Part):
                results = [arithmetic.widen_anew(inputs[0], self._zeros[value])]
            else:
                results = [arithmetic.lower_registers(op, inputs)]
            for place, result in enumerate(results):
                self._keep(value, (place, operands), result)
        for place, index in enumerate(together):
            self._keep(value, index, held[place, operands])

    def _keep(self, value: Value, key: Hashable, register: Register) -> None:
        self._held[value][key] = register
        if self._aside is not None:
            self._aside.append((value, key))
