"""Software pipelining: a loop's copies into rings of buffers are made some iterations ahead.

    for k in range(0, K, 64):              copy(ring[0], p);  copy(ring[1], p + 64)
        copy(ring, p)                      for k in range(0, K, 64):
        total = dot(ring, b, total)  ->        wait for the oldest copy, then a barrier
        p += 64                                total = dot(ring[slot], b, total)
                                               copy(ring[slot - 1], ahead), unless that iteration will not come
                                               ahead += 64

The ops that lead to the addresses and masks are copied, and so are the carried values that they need.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_tiles.codegen.analysis.facts import UNBOUNDED, Fact, Facts, Runs
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, copy_op, replace_uses, within
from torch_tiles.ir import Block, DType, Effect, Op, Value, effect_of
from torch_tiles.ir.nodes import iterations_of
from torch_tiles.ir.passes import remove_dead_code
from torch_tiles.ir.types import int32


def pipeline_loops(kernel: KernelIR) -> None:
    loops = []
    for block in blocks_of(kernel.body):
        for loop in [op for op in block.ops if op.opcode == "for"]:
            copies = [op for op in loop.regions[0].ops if op.opcode == "copy" and op.attributes["buffer"].slots > 1]
            if copies:
                _Pipeline(loop, copies, kernel.facts).apply().insert(block, block.ops.index(loop))
                loops.append(loop)
    for loop in reversed(loops):
        remove_dead_code(kernel.function)
        _drop_unused_carried(loop, set(kernel.body.use_counts()))
    if loops:
        remove_dead_code(kernel.function)


@dataclass
class Slice:
    """The part of a loop's body that some values depend on, in this iteration or through earlier ones."""

    ops: list[Op]
    carried: list[int]  # positions among the carried values

    @staticmethod
    def of(body: Block, values: Iterable[Value]) -> Slice:
        inside, positions = set(body.ops), {argument: at for at, argument in enumerate(body.arguments[1:])}
        pending, ops, carried = list(values), set(), set()
        while pending:
            value = pending.pop()
            if value in positions and positions[value] not in carried:
                carried.add(positions[value])
                pending.append(body.yielded[positions[value]])
            elif value.producer in inside and value.producer not in ops:
                ops.add(value.producer)
                pending += value.producer.operands
        return Slice([op for op in body.ops if op in ops], sorted(carried))

    @property
    def can_run_early(self) -> bool:
        return not any(op.regions or op.opcode == "dot" or effect_of(op) & ~Effect.READ for op in self.ops)


class _Pipeline:
    def __init__(self, loop: Op, copies: Sequence[Op], facts: Facts) -> None:
        self.loop, self.body, self.copies, self.facts = loop, loop.regions[0], copies, facts
        self.stages = copies[0].attributes["buffer"].slots
        self.slot = self._like(copies[0].operands[0])
        self.leading = Slice.of(self.body, (operand for copy in copies for operand in copy.operands[2:]))
        self.body.ops = [op for op in self.body.ops if op not in copies]
        replace_uses(self.body.ops, {copies[0].operands[0]: self.slot})

    def _like(self, value: Value) -> Value:
        argument = Value(value.type)
        self.facts[argument] = self.facts[value]
        return argument

    def apply(self) -> Writer:
        """Rewrite the loop, and give the ops that go before it."""
        loop, body = self.loop, self.body
        is_whole = iterations_of(loop) == self.stages  # every iteration has a slot of its own
        ahead = self.stages if is_whole else self.stages - 1
        start, _, step, *initial = loop.operands
        before = Writer(self.facts, loop.location)
        for copy in self.copies:
            before.op("allocate", buffer=copy.attributes["buffer"]).location = copy.location
        iterations, state = _count_iterations(before, loop), [initial[at] for at in self.leading.carried]
        for iteration in range(ahead):
            state = self._fetch(before, start, step, iterations, iteration, before.constant(iteration, int32), state)
        entering = [before.constant(0, int32), iterations, *state]

        left, arguments = self._like(iterations), [self._like(body.arguments[1 + at]) for at in self.leading.carried]
        head, refill = Writer(self.facts, loop.location), Writer(self.facts, loop.location)
        head.op("wait_copies", pending=ahead - 1)
        head.op("barrier", reason="pipeline_loops: the oldest copies of all threads have arrived")
        if is_whole:
            state = arguments
            refill.op("commit_copies")  # an empty group, so that each iteration waits for as many
        else:
            slot = self._slot_after(refill, ahead)
            state = self._fetch(refill, body.arguments[0], step, left, ahead, slot, arguments)
        following = [self._slot_after(refill, 1), refill.value("sub", left, refill.constant(1, left.dtype)), *state]
        # The tensor cores get their work first, and the addresses are worked out while they run.
        first = next((at + 1 for at, op in enumerate(body.ops) if op.opcode == "wgmma"), 0)
        body.ops = [*head.ops, *body.ops[:first], *refill.ops, *body.ops[first:]]
        for argument, value, yielded in zip([self.slot, left, *arguments], entering, following, strict=True):
            body.arguments.append(argument)
            body.yielded.append(yielded)
            loop.operands.append(value)
            loop.results.append(Value(argument.type, loop))
            self.facts[loop.results[-1]] = self.facts[argument]
        loop.attributes["pipelined"] = True
        return before

    def _slot_after(self, writer: Writer, steps: int) -> Value:
        wraps = writer.value("ge", self.slot, writer.constant(self.stages - steps, int32))
        moves = (writer.constant(move, int32) for move in (steps - self.stages, steps))
        return writer.value("add", self.slot, writer.value("select", wraps, *moves))

    def _fetch(
        self, writer: Writer, counter: Value, step: Value, left: Value, ahead: int, slot: Value, state: list[Value]
    ) -> list[Value]:
        """Start the copies of the iteration `ahead` of `counter`'s. Takes its carried values and gives the next."""
        body, facts = self.body, self.facts
        comes = writer.value("gt", left, writer.constant(ahead, left.dtype))
        counter = writer.value("add", counter, writer.value("mul", step, writer.constant(ahead, step.dtype)))
        facts[counter] = facts[body.arguments[0]]
        values = dict(zip([body.arguments[1 + at] for at in self.leading.carried], state, strict=True))
        values[body.arguments[0]] = counter
        for op in self.leading.ops:
            early = copy_op(op, values)
            facts.update({values[result]: facts[result] for result in op.results})
            if early.opcode == "load":
                mask_load(writer, early, comes)
            writer.ops.append(early)
        for copy in self.copies:
            operands = [values.get(operand, operand) for operand in copy.operands[2:]]
            writer.op("copy", slot, comes, *operands, **copy.attributes).location = copy.location
        writer.op("commit_copies")
        return [values.get(body.yielded[at], body.yielded[at]) for at in self.leading.carried]


def _count_iterations(writer: Writer, loop: Op) -> Value:
    """Unsigned, since the distance between two signed bounds may not fit their type."""
    (start, stop, step), value = loop.operands[:3], writer.value
    unsigned = DType(f"uint{step.dtype.bits}")
    rises = value("gt", step, writer.constant(0, step.dtype))
    low, high = value("select", rises, start, stop), value("select", rises, stop, start)
    stride = value("cast", value("select", rises, step, value("neg", step)), to=unsigned)
    zero, one = writer.constant(0, unsigned), writer.constant(1, unsigned)
    distance = value("cast", value("sub", high, low), to=unsigned)
    iterations = value("add", value("div", value("sub", distance, one), stride), one)
    return value("select", value("and", value("lt", low, high), value("ne", stride, zero)), iterations, zero)


def mask_load(writer: Writer, load: Op, comes: Value) -> None:
    """An iteration that will not come must not read."""
    pointer, *rest = load.operands
    mask, other = comes, writer.constant(0, pointer.dtype)
    if pointer.shape:
        mask, other = (writer.value("broadcast", value, shape=pointer.shape) for value in (mask, other))
        writer.facts[mask] = Fact((Runs(UNBOUNDED),) * len(pointer.shape))
    if rest:
        mask, other = writer.value("and", mask, rest[0]), rest[1]
        writer.facts[mask] = writer.facts[rest[0]]
    load.operands = [pointer, mask, other]


def _drop_unused_carried(loop: Op, used: set[Value]) -> None:
    """Pointers that only the loads needed are carried no longer. `used` has the operands of all ops."""
    body = loop.regions[0]
    roots = [body.yielded[at] for at, result in enumerate(loop.results) if result in used]
    for op in body.ops[:-1]:
        if op.regions or effect_of(op) & ~Effect.READ:
            roots += (operand for inner in within(op) for operand in inner.operands)
    needed = set(Slice.of(body, roots).carried)
    kept = [at for at, result in enumerate(loop.results) if at in needed or result in used]
    body.arguments[1:] = [body.arguments[1 + at] for at in kept]
    body.yielded[:] = [body.yielded[at] for at in kept]
    loop.operands[3:] = [loop.operands[3 + at] for at in kept]
    loop.results = [loop.results[at] for at in kept]
