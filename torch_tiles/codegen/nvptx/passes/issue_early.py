"""In a kernel with dots, moves loads and writes of shared memory up, so that they share their waits and barriers.

    a = load(p)                             copy(A, p);  copy(B, q);  copy(C, r)
    s = dot(a, a)                           s = dot(A, A)
    b = load(q)                       ->    t = dot(s, B)
    t = dot(s, b) * load(r)                 t = t * read_shared(C)

A tile that will meet a dot's fragments must pass through shared memory anyway, so its load becomes a copy. A copy holds
no registers, and can start long before its use. What limits that is a budget: the shared memory that a block can have
without fewer blocks running on a multiprocessor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from torch_tiles.codegen.nvptx.layouts.shared import ALIGNMENT, SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, buffers_of, is_arithmetic, within
from torch_tiles.codegen.nvptx.passes.stage_operands import copy_shape, replace_load
from torch_tiles.devices import MAX_REGISTERS, MULTIPROCESSOR_REGISTERS
from torch_tiles.ir import OPS, Block, Effect, Op, Value
from torch_tiles.ir.ops import CONTROL_FLOW, DOTS
from torch_tiles.ir.provenance import value_flows
from torch_tiles.ir.types import int32

_FEWEST_REGISTERS = 96  # of a thread: a lower guess would keep memory free for blocks that cannot run
_OTHER_REGISTERS = 32  # addresses and operands, beside the accumulators
_LIVE_ACCUMULATORS = 3  # of a kernel's dots, a guess
_SCRATCH_SHARE = 8  # one part in this many is left for exchanges
_RESERVED_BYTES = 1024  # that the driver takes for each block
_HARMLESS = {"store", "barrier", "yield", "assume", "prefetch", "allocate", "release", "write_shared"}
_HARMLESS |= {"copy", "commit_copies", "wait_copies", "wait_dots"}
_QUICK = ("load", "store", "read_shared", "reduce", "copy", "commit_copies")  # these wait for no dot of their own


def issue_early(kernel: KernelIR) -> None:
    dots = [op for op in kernel.body.walk() if op.opcode in DOTS]
    if dots and kernel.cta.num_ctas == 1 and kernel.max_slots and not kernel.rings:
        _Scheduler(kernel, dots).visit(kernel.body, 0)


def merge_conversions(kernel: KernelIR) -> None:
    """Once layouts are assigned: the conversions for neighbouring stores become one, with one barrier."""

    def size(*converts: Op) -> int:
        return sum(value.type.numel * value.element.itemsize for op in converts for value in op.operands)

    accesses = ("load", "store", "write_shared")
    for block in blocks_of(kernel.body) if kernel.dots else ():
        for op in [op for op in block.ops if op.opcode == "convert" and not op.attributes]:
            at, moving = _climb(block, [op], lambda other: is_arithmetic(other) or other.opcode in accesses)
            first = block.ops[at - 1] if at else op
            is_free = not any(value in each.operands for value in first.results for each in moving)
            is_plain = first is not op and first.opcode == "convert" and not first.attributes
            if is_plain and is_free and size(first, op) <= kernel.spare_bytes // 2:
                _move(block, moving, at - 1)
                block.ops.remove(op)
                first.operands, first.results = [*first.operands, *op.operands], [*first.results, *op.results]
                for result in op.results:
                    result.producer = first


def lets_loads_pass(op: Op) -> bool:
    """Those of tensors that it does not store to. An atomic, a wait or an assert may be what makes a load safe."""
    if op.opcode == "while" or op.attributes.get("volatile") or not op.attributes.get("pure", True):
        return False
    return op.opcode in _HARMLESS or not OPS[op.opcode].effect & ~Effect.READ


def _is_movable(op: Op) -> bool:
    """A ring's slot does not change within an iteration."""
    return is_arithmetic(op) or (op.opcode == "read_shared" and op.attributes["buffer"].slots > 1)


def _climb(block: Block, ops: list[Op], may_pass: Callable[[Op], bool]) -> tuple[int, list[Op]]:
    """The highest place that neighbouring ops can move to, and all that moves, with the arithmetic that they need."""
    at, moving = block.ops.index(ops[0]), list(ops)
    needed = {operand for op in ops for operand in op.operands}
    while at:
        op = block.ops[at - 1]
        if not needed.isdisjoint(op.results):
            if not _is_movable(op):
                break
            moving.insert(0, op)
            needed.update(op.operands)
        elif not may_pass(op):
            break
        at -= 1
    return at, moving


def _move(block: Block, moving: list[Op], at: int) -> None:
    chosen = set(moving)
    block.ops[at:] = [*moving, *(op for op in block.ops[at:] if op not in chosen)]


def _first_use(block: Block, source: Op) -> Op:
    """Arithmetic is computed on demand, so it is no use yet."""
    reached = set(source.results)
    for op in block.ops[block.ops.index(source) + 1 :]:
        if any(not reached.isdisjoint(inner.operands) for inner in within(op)):
            if not is_arithmetic(op):
                return op
            reached.update(op.results)
    return block.ops[-1]


def _sink(block: Block, source: Op, use: Op) -> None:
    """Move an op, and the arithmetic on its results, down to just before their first use."""
    start, end = block.ops.index(source), block.ops.index(use)
    reached, moving, staying = set(source.results), [source], list[Op]()
    for op in block.ops[start + 1 : end]:
        depends = not reached.isdisjoint(op.operands)
        (moving if depends else staying).append(op)
        reached.update(op.results if depends else ())
    block.ops[start:end] = [*staying, *moving]


def _bytes(buffer: SharedBuffer) -> int:
    return -(-buffer.slots * buffer.slot_bytes // ALIGNMENT) * ALIGNMENT


def _meeting_dots(body: Block) -> set[Value]:
    """The tiles that are joined, element by element, to an operand or a result of a dot."""
    neighbours: dict[Value, list[Value]] = {}
    found: set[Value] = set()
    for op in body.walk():
        if op.opcode in DOTS or op.opcode == "write_shared":
            found.update(value for value in (*op.operands, *op.results) if value.shape)
        elif OPS[op.opcode].elementwise or op.opcode == "permute" or op.opcode in CONTROL_FLOW:
            for a, b in value_flows(op):
                # A mask or a broadcast value is made again in each layout, so it joins nothing.
                is_broadcast = a.producer is not None and a.producer.opcode == "broadcast"
                if not (a.element.is_ptr() or a.dtype.is_bool() or is_broadcast):
                    neighbours.setdefault(a, []).append(b)
                    neighbours.setdefault(b, []).append(a)
    pending = list(found)
    while pending:
        fresh = [value for value in neighbours.get(pending.pop(), ()) if value not in found]
        found.update(fresh)
        pending += fresh
    return found


class _Scheduler:
    def __init__(self, kernel: KernelIR, dots: list[Op]) -> None:
        self.kernel, self.meeting = kernel, _meeting_dots(kernel.body)
        self.held: dict[Op, int] = {}  # the most bytes of the buffers of an op's block and regions, while it runs
        threads, available = kernel.cta.block_threads, kernel.arch.shared_bytes + _RESERVED_BYTES
        continued = {dot.operands[2] for dot in dots}
        sizes = sorted(dot.result.type.numel for dot in dots if dot.result not in continued)
        accumulators = sum(sizes[-_LIVE_ACCUMULATORS:]) // threads
        most = kernel.function.options.maxnreg or MAX_REGISTERS
        registers = min(most, max(_FEWEST_REGISTERS, _OTHER_REGISTERS + accumulators))
        peak = self._measure(kernel.body)
        needed = peak + peak // _SCRATCH_SHARE + _RESERVED_BYTES
        blocks = min(MULTIPROCESSOR_REGISTERS // (threads * registers), available // needed)
        kernel.spare_bytes = available // max(1, blocks) - _RESERVED_BYTES
        self.budget = max(peak, kernel.spare_bytes - kernel.spare_bytes // _SCRATCH_SHARE)

    def _measure(self, block: Block) -> int:
        changes = [0] * (len(block.ops) + 1)
        last = {buffer: at for at, op in enumerate(block.ops) for buffer in buffers_of(op)}
        for at, op in enumerate(block.ops):
            if op.opcode == "allocate":
                changes[at] += _bytes(op.attributes["buffer"])
                changes[last[op.attributes["buffer"]] + 1] -= _bytes(op.attributes["buffer"])
        for op, held in zip(block.ops, itertools.accumulate(changes), strict=False):
            self.held[op] = held + max(map(self._measure, op.regions), default=0)
        return max((self.held[op] for op in block.ops), default=0)

    def visit(self, block: Block, outside: int) -> None:
        """Inner blocks take their memory first, since they run more often."""
        for op in block.ops:
            if op.opcode in CONTROL_FLOW:
                own = self.held[op] - max(map(self._measure, op.regions))
                for region in op.regions:
                    self.visit(region, outside + own)
                self.held[op] = own + max(map(self._measure, op.regions))
        if not any(op.opcode in DOTS for op in block.walk()) and block is not self.kernel.body:
            return
        for op in [op for op in reversed(block.ops) if op.opcode == "read_shared" and _is_movable(op)]:
            _sink(block, op, _first_use(block, op))
        for op in list(block.ops):
            if op.opcode == "load" and not op.attributes.get("volatile"):
                self._raise_load(block, op, self.budget - outside)
            elif op.opcode in ("copy", "write_shared") and op.attributes["buffer"].slots == 1:
                self._raise_fill(block, op, self.budget - outside)

    def _lets_load_pass(self, pointer: Value, other: Op) -> bool:
        """Barriers do not matter, since those between accesses are placed later. A pipeline's wait stays first."""
        if other.opcode == "barrier" and "reason" in other.attributes:
            return False
        groups, ops = self.kernel.alias_groups, list(within(other))
        written = {group for op in ops if op.opcode == "store" for group in groups[op.operands[0]]}
        return all(map(lets_loads_pass, ops)) and written.isdisjoint(groups[pointer])

    def _fits(self, ops: list[Op], buffer: SharedBuffer, room: int) -> bool:
        return all(self.held.get(op, 0) + _bytes(buffer) <= room for op in ops)

    def _hold(self, ops: list[Op], buffer: SharedBuffer) -> None:
        self.held.update({op: self.held.get(op, 0) + _bytes(buffer) for op in ops})

    def _raise_load(self, block: Block, load: Op, room: int) -> None:
        value, pointer = load.result, load.operands[0]
        if pointer not in self.kernel.alias_groups:  # a pipeline made it, and has placed it
            return
        if len(value.shape) < 2:  # few registers, unless they are held through a loop
            at, moving = _climb(block, [load], lambda op: op.opcode != "for" and self._lets_load_pass(pointer, op))
            _move(block, moving, at)
        elif value in self.meeting and value.dtype.is_floating() and (shape := copy_shape(self.kernel.facts, load)):
            buffer = SharedBuffer.of(self.kernel.buffer_name(), value.shape, value.dtype, shape[0], (), 1)
            use = _first_use(block, load)
            life = block.ops[block.ops.index(load) : block.ops.index(use) + 1]
            if self._fits(life, buffer, room):
                self._hold(life[:-1] if use.regions else life, buffer)
                writer = Writer(self.kernel.facts, load.location)
                writer.op("allocate", buffer=buffer)
                replace_load(block, load, buffer, shape[1], writer, writer.constant(0, int32))
                _sink(block, load, use)
                self._raise_fill(block, next(op for op in writer.ops if op.opcode == "copy"), room)

    def _raise_fill(self, block: Block, fill: Op, room: int) -> None:
        buffer, end = fill.attributes["buffer"], block.ops.index(fill)
        allocation = next(op for op in block.ops if op.opcode == "allocate" and op.attributes["buffer"] is buffer)
        block.ops.remove(allocation)
        block.ops.insert(start := end - 1, allocation)
        ops = block.ops[start : end + 1 + (fill.opcode == "copy")]  # a copy is followed by its commit

        def climb(may_pass: Callable[[Op], bool]) -> tuple[int, list[Op]]:
            return _climb(block, ops, lambda op: self._fits([op], buffer, room) and may_pass(op))

        if fill.opcode == "copy":  # copies keep their order
            at, moving = climb(lambda op: op.opcode != "commit_copies" and self._lets_load_pass(fill.operands[2], op))
        else:
            # Above a dot it would make that dot wait, unless it joins another write, whose barrier it then shares.
            at, moving = climb(lambda op: is_arithmetic(op) or op.opcode in _QUICK or op.opcode in DOTS)
            if not at or block.ops[at - 1].opcode != "write_shared":
                at, moving = climb(lambda op: is_arithmetic(op) or op.opcode in _QUICK)
        self._hold(block.ops[at:start], buffer)
        _move(block, moving, at)
