"""Each thread's registers of each value, computed when first asked for.

    p = offset(broadcast(src), i);  x = load(p, i < n)

With runs of 8, the load asks for register 0 of the mask and of `p`, so the other seven are never built. Likewise a
store pulls the whole chain for one vector before the next, which keeps few values alive. Code goes into the region
that defines the value, so nothing sinks into a loop.

Some values are rematerialised, or computed early, so that a thread holds few registers:

    x = load(src).to(float32)           128 elements: 64 registers as loaded, 128 when widened
    centred = x - mean(x)[:, None]
    store(dst, centred * rsqrt(mean(centred * centred))[:, None])

Across each reduction only the loaded words stay. `x` and `centred` are then computed again, for an instruction each.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as ll

from torch_tiles.codegen.analysis.facts import steady_comparisons
from torch_tiles.codegen.nvptx.emit.lines import LineTable
from torch_tiles.codegen.nvptx.emit.packing import Part, Register, identity, scalar, zero
from torch_tiles.codegen.nvptx.emit.thread import Thread
from torch_tiles.codegen.nvptx.layouts.registers import Layout, Offsets, row_major_strides
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.ir import OPS, Op, Value
from torch_tiles.ir.ops import VIEWS
from torch_tiles.ir.types import float32

_CHEAP_OPCODES = ("add", "sub", "mul", "fma", "neg")
_MOST_INSTRUCTIONS = 4  # to compute one element again
_FEWEST_ELEMENTS = 64  # with fewer widened elements a thread, registers do not limit the warps that run
_MOST_SOURCES = 6  # tiles that a value not yet computed may keep alive

Place = tuple[Value, int]


class Registers:
    def __init__(self, thread: Thread, kernel: KernelIR, lines: LineTable) -> None:
        self._thread, self._arithmetic, self._builder = thread, thread.arithmetic, thread.builder
        self._layouts, self._lines, self._rematerializer = kernel.layouts, lines, _Rematerializer(kernel.layouts)
        self._leaders = {
            value: kernel.layouts[value].leaders(
                [kernel.facts[value].constancy(dim) for dim in range(len(value.shape))]
            )
            for value in steady_comparisons(kernel.body)
        }
        self._visible: list[list[Value]] = [[]]  # what each open region computes on demand
        self._zeros: dict[Value, ll.Value] = {}  # for the widened values that are computed again
        self._held: dict[Value, dict[Hashable, Register]] = {}  # by register, and by the operands that gave it
        self._depths: dict[Value, int] = {}
        self._paused: list[ll.Block] = []  # where the code of each enclosing region stops for now
        self._unread: dict[Value, Callable[[int], dict[int, Register]]] = {}
        self._aside: list[tuple[Value, Hashable]] | None = None

    @property
    def depth(self) -> int:
        return len(self._paused)

    def define(self, value: Value, registers: Sequence[Register]) -> None:
        self._held[value], self._depths[value] = dict(enumerate(registers)), self.depth

    def defer_reads(self, value: Value, read: Callable[[int], dict[int, Register]]) -> None:
        """`read` fetches a register, and those beside it, from shared memory. A dot then holds few operands at once."""
        self.define(value, ())
        self._unread[value] = read

    def finish_reads(self) -> None:
        """Call this before shared memory may change, and before a region starts or ends."""
        for value in self._unread:
            self.all(value)
        self._unread.clear()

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
                    is_outside = depth < self.depth and self._aside is None
                    builder.position_at_end(self._paused[depth] if is_outside else block)
                    self._compute(target, index, [held[source][at] for source, at in inputs])
                elif index not in held[target] and target in self._unread:
                    builder.position_at_end(block)
                    held[target].update(self._unread[target](index).items())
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


class _Rematerializer:
    def __init__(self, layouts: dict[Value, Layout]) -> None:
        self._layouts = layouts
        self._costs: dict[Value, int] = {}
        self._sources: dict[Value, frozenset[Value]] = {}

    def note(self, op: Op) -> bool:
        """Note an op that is computed on demand. True if it must not wait, since that would keep many tiles alive."""
        if not op.results[0].shape or not OPS[op.opcode].elementwise:
            return False
        tiles = [value for value in op.operands if not value.producer or value.producer.opcode != "broadcast"]
        if _widens_a_load(op):
            self._costs[op.result] = 1
        elif op.opcode in _CHEAP_OPCODES and tiles and all(value in self._costs for value in tiles):
            cost = 1 + sum(self._costs[value] for value in set(tiles))
            if cost <= _MOST_INSTRUCTIONS:
                self._costs[op.result] = cost
        sources = frozenset().union(*(self._sources.get(value, {value}) for value in tiles))
        if len(sources) > _MOST_SOURCES and op.result.dtype.is_floating() and not op.result.element.is_ptr():
            return True
        self._sources[op.result] = sources
        return False

    def worth_forgetting(self, held: list[Value]) -> list[Value]:
        """Those of the values now in registers that should be computed again after a reduction."""
        cheap = [value for value in held if value in self._costs]
        widened = sum(self._layouts[value].register_count for value in cheap if self._costs[value] == 1)
        return cheap if widened >= _FEWEST_ELEMENTS else []


def _widens_a_load(op: Op) -> bool:
    if op.opcode != "cast" or op.result.dtype != float32:
        return False
    source = op.operands[0]
    is_half = source.dtype.is_floating() and source.dtype.bits == 16
    return is_half and source.producer is not None and source.producer.opcode == "load"
