"""Software pipelining: a loop's loads become asynchronous copies into a ring of buffers, made some iterations ahead.

    for k in range(0, K, 64):              copy(ring[0], p);  copy(ring[1], p + 64)
        a = load(p)                        for k in range(0, K, 64):
        total = dot(a, b, total)     ->        wait for the oldest copy, then a barrier
        p += 64                                total = dot(ring[slot], b, total)
                                               copy(ring[slot - 1], ahead), unless that iteration will not come
                                               ahead += 64

The ops that lead to the addresses and masks are copied, and so are the carried values that they need.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, copy_op
from torch_tiles.ir import Block, DType, Effect, Op, TileType, Value, effect_of
from torch_tiles.ir.types import int32


class Copy(NamedTuple):
    """A load that goes straight to shared memory."""

    operands: list[Value]  # the pointer, and the mask if there is one
    buffer: SharedBuffer
    run: int  # elements in one instruction
    load: Op

    def write(self, writer: Writer, slot: Value, wanted: Value, copies: dict[Value, Value]) -> None:
        operands = [copies.get(operand, operand) for operand in self.operands]
        op = writer.op("copy", slot, wanted, *operands, buffer=self.buffer, run=self.run)
        op.location = self.load.location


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


class Pipeline:
    """Made while the loop still has its loads, and applied once they are gone."""

    def __init__(self, loop: Op, copies: Sequence[Copy], facts: Facts) -> None:
        self.loop, self.body, self.copies, self.facts = loop, loop.regions[0], copies, facts
        self.stages = copies[0].buffer.slots
        self.slot = self._argument(int32)
        found = Slice.of(self.body, (operand for copy in copies for operand in copy.operands))
        self.carried = found.carried
        # A load that gives indices may itself be about to change, so these are copies.
        self._originals: dict[Value, Value] = {}
        self.ops = [copy_op(op, self._originals) for op in found.ops]

    def _argument(self, dtype: DType) -> Value:
        return self._like(Writer(self.facts, None).constant(0, dtype))

    def _like(self, value: Value) -> Value:
        argument = Value(TileType(value.element, value.shape))
        self.facts[argument] = self.facts[value]
        return argument

    def apply(self) -> list[Op]:
        """Rewrite the loop, and give the ops that go before it."""
        loop, body, ahead = self.loop, self.body, self.stages - 1
        start, _, step, *initial = loop.operands
        before = Writer(self.facts, loop.location)
        for copy in self.copies:
            before.op("allocate", buffer=copy.buffer).location = copy.load.location
        iterations, state = _count_iterations(before, loop), [initial[at] for at in self.carried]
        for iteration in range(ahead):
            state = self._fetch(before, start, step, iterations, iteration, before.constant(iteration, int32), state)
        entering = [before.constant(0, int32), iterations, *state]

        left, arguments = self._like(iterations), [self._like(body.arguments[1 + at]) for at in self.carried]
        head, refill = Writer(self.facts, loop.location), Writer(self.facts, loop.location)
        head.op("wait_copies", pending=ahead - 1)
        state = self._fetch(refill, body.arguments[0], step, left, ahead, self._slot_after(refill, ahead), arguments)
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
        return before.ops

    def _slot_after(self, writer: Writer, steps: int) -> Value:
        wraps = writer.value("ge", self.slot, writer.constant(self.stages - steps, int32))
        moves = (writer.constant(move, int32) for move in (steps - self.stages, steps))
        return writer.value("add", self.slot, writer.value("select", wraps, *moves))

    def _fetch(
        self, writer: Writer, counter: Value, step: Value, left: Value, ahead: int, slot: Value, state: list[Value]
    ) -> list[Value]:
        """Start the copies of the iteration `ahead` of `counter`'s, given its carried values, and give the next iteration's."""
        body, facts = self.body, self.facts
        comes = writer.value("gt", left, writer.constant(ahead, left.dtype))
        counter = writer.value("add", counter, writer.value("mul", step, writer.constant(ahead, step.dtype)))
        facts[counter] = facts[body.arguments[0]]
        values = dict(zip([body.arguments[1 + at] for at in self.carried], state, strict=True))
        values[body.arguments[0]] = counter
        for op in self.ops:
            copy = copy_op(op, values)
            if copy.opcode == "load":
                _mask_load(writer, copy, comes)
            writer.ops.append(copy)
        for original, template in self._originals.items():
            values[original] = values[template]
            facts[values[original]] = facts[original]
        for each in self.copies:
            each.write(writer, slot, comes, values)
        writer.op("commit_copies")
        return [values.get(body.yielded[at], body.yielded[at]) for at in self.carried]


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


def _mask_load(writer: Writer, load: Op, comes: Value) -> None:
    """An iteration that will not come must not read."""
    pointer, *rest = load.operands
    mask, other = comes, writer.constant(0, pointer.dtype)
    if pointer.shape:
        mask, other = (writer.value("broadcast", value, shape=pointer.shape) for value in (mask, other))
    load.operands = [pointer, writer.value("and", mask, rest[0]), rest[1]] if rest else [pointer, mask, other]


def drop_unused_carried(loop: Op, used: set[Value]) -> None:
    """Pointers that only the loads needed are carried no longer. `used` has the operands of all ops."""
    body = loop.regions[0]
    roots = [body.yielded[at] for at, result in enumerate(loop.results) if result in used]
    for op in body.ops[:-1]:
        if op.regions or effect_of(op) & ~Effect.READ:
            roots += (operand for inner in Block([], [op]).walk() for operand in inner.operands)
    needed = set(Slice.of(body, roots).carried)
    kept = [at for at, result in enumerate(loop.results) if at in needed or result in used]
    body.arguments[1:] = [body.arguments[1 + at] for at in kept]
    body.yielded[:] = [body.yielded[at] for at in kept]
    loop.operands[3:] = [loop.operands[3 + at] for at in kept]
    loop.results = [loop.results[at] for at in kept]
