"""Finds the instructions that touch a register while a `wgmma` may still be using it.

    wgmma.mma_async {%r0, ...}, ...       %r0 is in flight, in a group that is not committed yet
    wgmma.commit_group                    no group is newer than its own
    wgmma.wait_group 1                    one may stay, so it does
    add.f32 %r9, %r0, %r0                 a fault

It also finds a `wgmma` whose registers another instruction has touched since the last `wgmma.fence`.
Like the assembler, this follows every path through the code, whichever the threads take.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from torch_tiles.emulator.kernel import Fault, Instruction, Kernel
from torch_tiles.emulator.table import Step

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch
    from torch_tiles.emulator.flow import BasicBlock

# For each (slot, whether it is a result), the fewest groups that may have been committed after its own.
Ages = dict[tuple[int, bool], int]
UNCOMMITTED = -1
State = TypeVar("State")


def guard_registers(kernel: Kernel, blocks: list[BasicBlock]) -> None:
    """Replace the step of each such instruction with a fault."""
    used = frozenset(slot for each in kernel.instructions if _multiplies(each) for slot in _registers(kernel, each))
    if not used:
        return

    def unfenced_after(instruction: Instruction, slots: frozenset[int]) -> frozenset[int]:
        if instruction.opcode == "wgmma":
            return frozenset() if instruction.name.startswith("wgmma.fence") else slots
        touched = used.intersection((*instruction.inputs, *instruction.outputs))
        return slots if touched <= slots else slots | touched

    def lacks_fence(instruction: Instruction, slots: frozenset[int]) -> str | None:
        if _multiplies(instruction) and not slots.isdisjoint(_registers(kernel, instruction)):
            return "wgmma uses registers with no wgmma.fence since their last use"
        return None

    def youngest(a: Ages, b: Ages) -> Ages:
        return a | {key: min(age, a.get(key, age)) for key, age in b.items()}

    _check_paths(blocks, used, unfenced_after, frozenset.union, lacks_fence)
    _check_paths(blocks, Ages(), functools.partial(_after, kernel), youngest, _problem)


def _check_paths(
    blocks: list[BasicBlock],
    start: State,
    after: Callable[[Instruction, State], State],
    merge: Callable[[State, State], State],
    problem_of: Callable[[Instruction, State], str | None],
) -> None:
    entering, pending = {blocks[0]: start}, {blocks[0]}
    while pending:
        pending.remove(block := min(pending, key=lambda block: block.rank))
        state = entering[block]
        for position, (instruction, _, dead) in enumerate(block.steps):
            if state and (problem := problem_of(instruction, state)):
                block.steps[position] = (instruction, _failing(problem), dead)
            state = after(instruction, state)
        for successor in block.successors:
            merged = merge(entering[successor], state) if successor in entering else state
            if merged != entering.get(successor):
                entering[successor] = merged
                pending.add(successor)


def _multiplies(instruction: Instruction) -> bool:
    return instruction.name.startswith("wgmma.mma_async")


def _fragment(kernel: Kernel, instruction: Instruction) -> list[int]:
    """The registers that hold A, unless a descriptor of 8 bytes stands in their place."""
    return instruction.inputs[:4] if kernel.slots[instruction.inputs[0]].itemsize == 4 else []


def _registers(kernel: Kernel, instruction: Instruction) -> list[int]:
    return [*instruction.outputs, *_fragment(kernel, instruction)]


def _problem(instruction: Instruction, ages: Ages) -> str | None:
    multiplies = _multiplies(instruction)
    reads = instruction.inputs[: -len(instruction.outputs)] if multiplies else instruction.inputs
    if any((slot, True) in ages for slot in reads):
        return "a result of wgmma is read before its wait"
    if any((slot, False) in ages or ((slot, True) in ages and not multiplies) for slot in instruction.outputs):
        return "a register of wgmma is written before its wait"
    return None


def _after(kernel: Kernel, instruction: Instruction, ages: Ages) -> Ages:
    if _multiplies(instruction):
        fragment = _fragment(kernel, instruction)
        keys = [*((slot, True) for slot in instruction.outputs), *((slot, False) for slot in fragment)]
        return ages | dict.fromkeys(keys, UNCOMMITTED)
    if instruction.name.startswith("wgmma.commit_group"):
        return {key: age + 1 for key, age in ages.items()}
    if instruction.name.startswith("wgmma.wait_group"):
        return {key: age for key, age in ages.items() if age < kernel.constants[instruction.inputs[0]]}
    return ages


def _failing(problem: str) -> Step:
    def step(batch: Batch) -> None:
        raise Fault(problem, batch.threads[0])

    return step
