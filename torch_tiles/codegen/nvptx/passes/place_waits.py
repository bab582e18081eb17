"""Waits for asynchronous dots as late as can be.

    s = wgmma(Q, K[slot])
    d = wgmma(G, V[slot])
    s = wait_dots(s, pending=1)           the second dot runs on during the exponentials
    p = exp(s)

A dot's result is used only through a wait, or as the accumulator of another dot. In a pipelined loop, last dots that
only accumulate run on into the next iteration. That one waits for them, and passes a barrier, before it refills the
slot that they read. If it read their results too, the assembler would serialise every dot of the kernel.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from torch_tiles.codegen.analysis.facts import Facts
from torch_tiles.codegen.nvptx.layouts.shared import SharedBuffer
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, buffers_of, replace_uses, within
from torch_tiles.ir import Block, Op, Value, make_op
from torch_tiles.ir.ops import CONTROL_FLOW

# Of a thread. At 192, as in attention's backward pass, the assembler runs the dots in turn, which costs a fifth.
_MOST_ACCUMULATORS = 176


@dataclass
class _Running:
    result: Value | None  # None once another dot accumulates on it
    buffers: set[SharedBuffer]


def place_waits(kernel: KernelIR) -> None:
    if any(op.opcode == "allocate" for op in kernel.body.walk()):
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


def _ping_pong(body: Block) -> None:
    """Where one dot feeds another, a warpgroup that gets ahead at the first computes during the other's dots."""
    dots = [op for op in body.ops if op.opcode == "wgmma"]
    if any("a" not in dot.attributes for dot in dots[1:]):
        dots[0].attributes["ping_pong"] = True


def _is_crowded(body: Block, threads: int) -> bool:
    """Whether a loop's dots leave too few registers for an operand to stay in them into the next iteration."""
    dots = [op for op in body.ops if op.opcode == "wgmma"]
    totals = [dot.result for dot in dots if not any(other.operands[2] is dot.result for other in dots)]
    registers = sum(math.prod(total.shape) for total in totals) // threads
    return registers > _MOST_ACCUMULATORS and any("a" not in dot.attributes for dot in dots)


class _Waits:
    def __init__(self, facts: Facts, uses: Counter[Value], threads: int) -> None:
        self.facts, self.uses, self.threads = facts, uses, threads

    def place(self, block: Block, may_overrun: bool = False) -> list[Value]:
        """Gives the yielded values that are left running."""
        running: list[_Running] = []
        at, moves_registers = 0, _trades_accumulators(block)
        while at < len(block.ops):
            op = block.ops[at]
            last = may_overrun and op.opcode == "yield"
            if last and all(self._accumulates_in_place(block, each.result) for each in running if each.result):
                break
            if count := self._must_finish(op, running):
                results = [each.result for each in running[:count] if each.result]
                running = running[count:]
                self._wait(block, at, results, len(running))
                at += 1
            if op.opcode == "wgmma" and moves_registers:
                op.attributes["waits"] = True
            elif op.opcode == "wgmma":
                for each in running:
                    each.result = None if each.result is op.operands[2] else each.result
                running.append(_Running(op.result, buffers_of(op)))
            elif op.opcode == "for" and op.attributes.get("pipelined"):
                if overrunning := self.place(op.regions[0], not _is_crowded(op.regions[0], self.threads)):
                    self._overrun(op, overrunning)
                else:
                    _ping_pong(op.regions[0])
            elif op.opcode in CONTROL_FLOW:
                for region in op.regions:
                    self.place(region)
            at += 1
        return [each.result for each in running if each.result]

    def _reads(self, op: Op, value: Value | None) -> bool:
        """Whether the op needs the value to be finished."""
        if value is None or not any(value in inner.operands for inner in within(op)):
            return False
        return not (op.opcode == "wgmma" and op.operands[2] is value and self.uses[value] == 1)

    def _must_finish(self, op: Op, running: list[_Running]) -> int:
        """How many of the oldest dots. They finish in order."""
        if op.opcode in CONTROL_FLOW or op.opcode == "yield":
            return len(running)
        freed = op.attributes["buffer"] if op.opcode == "release" else None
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
            if op is refill or op.opcode in CONTROL_FLOW:
                self._wait(body, at, arriving, started)
                break
            if op.opcode == "wgmma":
                started += 1
                arriving = [value for value in arriving if value is not op.operands[2]]
        if refill:
            barrier = make_op("barrier", [], loop.location, reason="place_waits: no warp's dot still reads the slot")
            body.ops.insert(body.ops.index(refill), barrier)
        loop.attributes["running"] = places
