"""Waits for asynchronous dots as late as can be.

    s = wgmma(Q, K[slot])
    d = wgmma(G, V[slot])
    s = wait_dots(s, pending=1)           the second dot runs on during the exponentials
    p = exp(s)

A dot's result is used only through a wait, or as the accumulator of another dot. In a pipelined loop, last dots that
only accumulate run on into the next iteration. That one waits for them, and passes a barrier, before it refills the
slot that they read. If it read their results too, the assembler would serialise every dot of the kernel.

A slot that the copy engine filled is freed at the first wait that ends the dots which read it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, buffers_of, replace_uses, within
from torch_tiles.ir import Block, Op, Value, make_op
from torch_tiles.ir.ops import CONTROL_FLOW
from torch_tiles.ir.types import int32

# Of a thread. At 192, as in attention's backward pass, the assembler runs the dots in turn, which costs a fifth.
_MOST_ACCUMULATORS = 176


@dataclass
class _Running:
    result: Value | None  # None once another dot accumulates on it
    buffers: set[SharedBuffer]
    operands: list[Value]


def place_waits(kernel: KernelIR) -> None:
    if kernel.rings or any(op.opcode == "allocate" for op in kernel.body.walk()):
        _Waits(kernel.facts, kernel.body.use_counts(), kernel.cta.block_threads).place(kernel.body)


def _first_accumulator(value: Value) -> Value:
    while value.producer is not None and value.producer.opcode == "wgmma":
        value = value.producer.operands[2]
    return value


def _trades_accumulators(body: Block) -> bool:
    """Whether a loop's dot adds to one carried value and gives another. LLVM may then move running registers."""
    if not body.ops or body.ops[-1].opcode != "yield":
        return False
    ends = zip(reversed(body.arguments), reversed(body.yielded), strict=False)
    return any((first := _first_accumulator(last)) not in (own, last) and first in body.arguments for own, last in ends)


def _takes_slots(loop: Op) -> bool:
    return any(op.opcode == "take_slot" for op in loop.regions[0].ops)


def _ping_pong(body: Block) -> None:
    """Where one dot feeds another, warpgroups take turns at the first dots, and compute during each other's."""
    dots = [op for op in body.ops if op.opcode == "wgmma"]
    if any("a" not in dot.attributes for dot in dots[1:]):
        together = itertools.takewhile(lambda op: op.opcode != "wait_dots", body.ops[body.ops.index(dots[0]) :])
        dots[0].attributes["awaits_turn"] = True
        [op for op in together if op.opcode == "wgmma"][-1].attributes["passes_turn"] = True


def _is_crowded(body: Block, threads: int) -> bool:
    """Whether a loop's dots leave too few registers for an operand to stay in them into the next iteration."""
    dots = [op for op in body.ops if op.opcode == "wgmma"]
    totals = [dot.result for dot in dots if not any(other.operands[2] is dot.result for other in dots)]
    registers = sum(math.prod(total.shape) for total in totals) // threads
    return registers > _MOST_ACCUMULATORS and any("a" not in dot.attributes for dot in dots)


class _Waits:
    def __init__(self, facts: Facts, uses: Counter[Value], threads: int) -> None:
        self.facts, self.uses, self.threads = facts, uses, threads

    def place(self, block: Block, may_overrun: bool = False) -> tuple[list[Value], list[Op]]:
        """Gives the yielded values that are left running, and the `free_slot` ops that must wait for them."""
        running: list[_Running] = []
        held: list[Op] = []
        at, moves_registers = 0, _trades_accumulators(block)
        while at < len(block.ops):
            op = block.ops[at]
            if op.opcode == "free_slot" and any(op.operands[0] in each.operands for each in running):
                held.append(block.ops.pop(at))
                continue
            if may_overrun and op.opcode == "yield" and self._can_overrun(block, running, held):
                break
            if count := self._must_finish(op, running, held):
                results = [each.result for each in running[:count] if each.result]
                running = running[count:]
                self._wait(block, at, results, len(running))
                freed = [free for free in held if not any(free.operands[0] in each.operands for each in running)]
                held = [free for free in held if free not in freed]
                block.ops[at + 1 : at + 1] = freed
                at += 1 + len(freed)
            if op.opcode == "wgmma" and moves_registers:
                op.attributes["waits"] = True
            elif op.opcode == "wgmma":
                for each in running:
                    each.result = None if each.result is op.operands[2] else each.result
                running.append(_Running(op.result, buffers_of(op), op.operands[:2]))
            elif op.opcode == "for" and (op.attributes.get("pipelined") or _takes_slots(op)):
                overrunning, frees = self.place(op.regions[0], not _is_crowded(op.regions[0], self.threads))
                if overrunning:
                    self._overrun(op, overrunning)
                    at += self._free_late(block, op, frees)
                else:
                    _ping_pong(op.regions[0])
            elif op.opcode in CONTROL_FLOW:
                for region in op.regions:
                    self.place(region)
            at += 1
        return [each.result for each in running if each.result], held

    def _can_overrun(self, body: Block, running: list[_Running], held: list[Op]) -> bool:
        """The next iteration takes its slots before it frees these, and may write the registers of carried values."""
        if any(free.attributes["buffer"].slots == 1 for free in held):
            return False
        if any(operand.shape and operand in body.arguments for each in running for operand in each.operands):
            return False
        return all(self._accumulates_in_place(body, each.result) for each in running if each.result)

    def _reads(self, op: Op, value: Value | None) -> bool:
        """Whether the op needs the value to be finished."""
        if value is None or not any(value in inner.operands for inner in within(op)):
            return False
        return not (op.opcode == "wgmma" and op.operands[2] is value and self.uses[value] == 1)

    def _must_finish(self, op: Op, running: list[_Running], held: list[Op]) -> int:
        """How many of the oldest dots. They finish in order."""
        if op.opcode in CONTROL_FLOW or op.opcode == "yield":
            return len(running)
        freed = op.attributes["buffer"] if op.opcode in ("release", "take_slot") else None
        if (
            op.opcode == "take_slot"
            and sum(free.attributes["buffer"] is freed for free in held) < op.attributes["buffer"].slots
        ):
            freed = None
        needed = [at for at, each in enumerate(running) if freed in each.buffers or self._reads(op, each.result)]
        return needed[-1] + 1 if needed else 0

    def _wait(self, block: Block, at: int, values: list[Value], pending: int) -> None:
        wait = Writer(self.facts, block.ops[at].location).op("wait_dots", *values, pending=pending)
        replace_uses(block.ops[at:], dict(zip(values, wait.results, strict=True)))
        block.ops.insert(at, wait)

    def _accumulates_in_place(self, body: Block, result: Value) -> bool:
        """Whether only dots lead from a carried value to its next, so that nothing moves or reads its registers."""
        if body.yielded.count(result) != 1:
            return False
        argument = body.arguments[1 + body.yielded.index(result)]
        return _first_accumulator(result) is argument and self.uses[argument] == 1

    def _overrun(self, loop: Op, yielded: list[Value]) -> None:
        """Wait for a loop's last dots in its next iteration. The loop itself waits for them on its way out."""
        (body,) = loop.regions
        places = [body.yielded.index(value) for value in yielded]
        arriving = [body.arguments[1 + place] for place in places]
        refill = next((op for op in body.ops if op.opcode == "copy" and op.attributes["buffer"].slots > 1), None)
        started = 0
        for at, op in enumerate(body.ops):
            if op is refill or op.opcode in CONTROL_FLOW or (started and not refill):
                self._wait(body, at, arriving, started)
                break
            if op.opcode == "wgmma":
                started += 1
                arriving = [value for value in arriving if value is not op.operands[2]]
        if refill:
            barrier = make_op("barrier", [], loop.location, reason="place_waits: no warp's dot still reads the slot")
            body.ops.insert(body.ops.index(refill), barrier)
        loop.attributes["running"] = places

    def _free_late(self, block: Block, loop: Op, frees: list[Op]) -> int:
        """The loop carries these slots past the next iteration's first wait. Gives how many ops go before it."""
        (body,), before, after = loop.regions, Writer(self.facts, loop.location), Writer(self.facts, loop.location)
        inside = Writer(self.facts, loop.location)
        for free in frees:
            (slot,) = free.operands
            loop.operands.append(before.constant(-1, int32))
            body.arguments.append(Value(slot.type))
            body.yielded.append(slot)
            loop.results.append(Value(slot.type, loop))
            for writer, carried in ((inside, body.arguments[-1]), (after, loop.results[-1])):
                self.facts[carried] = self.facts[slot]
                writer.op("free_slot", carried, **free.attributes, may_be_none=True)
        inside.insert(body, 1 + next(at for at, op in enumerate(body.ops) if op.opcode == "wait_dots"))
        after.insert(block, block.ops.index(loop) + 1)
        before.insert(block, block.ops.index(loop))
        return len(before.ops)
