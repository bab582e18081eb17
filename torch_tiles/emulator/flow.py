"""Control flow: basic blocks, the order in which to run them, and when a register's value can be dropped.

Threads that diverge wait at different basic blocks, and a batch always runs the first block that has any. The order
puts a block after all that lead to it and keeps a loop's body together, so threads meet again at every join.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch_tiles.emulator.in_flight import guard_registers
from torch_tiles.emulator.kernel import Array, Instruction, Kernel
from torch_tiles.emulator.table import ORDERS, Step, decode, lookup
from torch_tiles.errors import CompilationError

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

TIMERS = ("%clock", "%clock64", "%globaltimer")


@dataclass(eq=False)
class BasicBlock:
    instructions: list[Instruction]
    branch: Instruction  # Its one input, if it has one, picks the successor. With no successor, threads exit.
    successors: list[BasicBlock] = field(default_factory=list)
    rank: int = 0
    gate: Callable[[Batch, Array], Array] | None = None  # Holds threads until the first instruction may run.
    polls: Instruction | None = None  # If it heads a loop that may wait for other threads: what the loop reads.
    steps: list[tuple[Instruction, Step, list[int]]] = field(default_factory=list)  # With the slots that die there.
    expired: list[int] = field(default_factory=list)  # Slots that are dead once all threads have come this far.


def build_blocks(kernel: Kernel) -> list[BasicBlock]:
    blocks = _reverse_postorder(_split(kernel))
    loops = _loops(blocks)
    headers = defaultdict(list)
    for header, body in loops.items():
        instructions = (each for block in sorted(body, key=lambda block: block.rank) for each in block.instructions)
        header.polls = next(filter(_polls, instructions), None)
        for block in body:
            headers[block].append(header.rank)
    blocks.sort(key=lambda block: (*sorted(headers[block]), block.rank))
    timers = {slot for name, slot in kernel.special.items() if name in TIMERS}
    for rank, block in enumerate(blocks):
        block.rank = rank
        block.steps = [(instruction, _decode(kernel, instruction, timers), []) for instruction in block.instructions]
    _mark_deaths(blocks)
    guard_registers(kernel, blocks)
    return blocks


def _decode(kernel: Kernel, instruction: Instruction, timers: set[int]) -> Step:
    try:
        step = decode(instruction)
    except CompilationError as error:
        raise CompilationError(f"{error.message}\n  in {kernel.name}, {kernel.describe(instruction)}") from None
    if timers.isdisjoint(instruction.inputs):
        return step

    def timed(batch: Batch) -> None:
        batch.advance_timers(timers)
        step(batch)

    return timed


def _gate(instruction: Instruction) -> Callable[[Batch, Array], Array] | None:
    gate = _gate_of(instruction.name)
    return (lambda batch, waiting: gate(batch, instruction, waiting)) if gate else None


@functools.cache
def _gate_of(name: str) -> Callable[[Batch, Instruction, Array], Array] | None:
    try:
        return lookup(name).row.gate
    except CompilationError:  # Decoding reports it, with its line.
        return None


def _polls(instruction: Instruction) -> bool:
    parts = instruction.name.split(".")
    return parts[0] in ("atom", "nanosleep") or (parts[0] == "ld" and not ORDERS.isdisjoint(parts))


def _split(kernel: Kernel) -> BasicBlock:
    """Cut the instructions into basic blocks, and give the first."""
    instructions = kernel.instructions
    starts = {0, len(instructions)}
    for position, instruction in enumerate(instructions):
        if instruction.name in ("bra", "exit"):
            starts.update([position + 1], (kernel.labels[label] for label in instruction.targets))
        elif _gate_of(instruction.name):
            starts.add(position)
    bounds = sorted(starts)
    blocks, following = {}, {}
    for start, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        *body, last = instructions[start:end]
        if last.name in ("bra", "exit"):
            blocks[start], following[start] = BasicBlock(body, last), [kernel.labels[name] for name in last.targets]
        else:
            blocks[start], following[start] = BasicBlock([*body, last], Instruction("bra", line=last.line)), [end]
        blocks[start].gate = _gate(instructions[start])
    for start, block in blocks.items():
        block.successors = [blocks[position] for position in following[start]]
    return blocks[0]


def _reverse_postorder(entry: BasicBlock) -> list[BasicBlock]:
    order, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        if successor := next((block for block in stack[-1][1] if block not in seen), None):
            seen.add(successor)
            stack.append((successor, iter(successor.successors)))
        else:
            order.append(stack.pop()[0])
    order.reverse()
    for rank, block in enumerate(order):
        block.rank = rank
    return order


def _loops(blocks: list[BasicBlock]) -> dict[BasicBlock, set[BasicBlock]]:
    """Map the header of each loop to the blocks from which it can be reached again."""
    predecessors = defaultdict(list)
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)
    loops = {}
    for header in blocks:
        if pending := [block for block in predecessors[header] if block.rank >= header.rank]:
            loops[header] = body = {header}
            while pending:
                if (block := pending.pop()) not in body and block.rank > header.rank:
                    body.add(block)
                    pending += predecessors[block]
    return loops


def _mark_deaths(blocks: list[BasicBlock]) -> None:
    """Dropping dead values bounds memory, and spares the next write a merge with the old value."""
    last_use: dict[int, tuple[int, int]] = {}
    home: dict[int, int] = {}  # The rank of the one block that a slot lives in, else -1.
    written = set()
    for block in blocks:
        for position, instruction in enumerate([*block.instructions, block.branch]):
            for slots, first_home in ((instruction.inputs, -1), (instruction.outputs, block.rank)):
                for slot in slots:
                    if home.setdefault(slot, first_home) != block.rank:
                        home[slot] = -1
                    last_use[slot] = (block.rank, position)
            written.update(instruction.outputs)
    # For each rank, the first later one from which no branch leads back to it.
    beyond = list(range(1, len(blocks) + 1))
    for block in reversed(blocks):
        for successor in block.successors:
            beyond[successor.rank : block.rank + 1] = [beyond[block.rank]] * (block.rank + 1 - successor.rank)
    for slot in written:
        rank, position = last_use[slot]
        if home[slot] == rank and position < len(blocks[rank].steps):
            blocks[rank].steps[position][2].append(slot)
        elif beyond[rank] < len(blocks):
            blocks[beyond[rank]].expired.append(slot)
