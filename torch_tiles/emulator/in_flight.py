"""Finds the instructions that touch a register while a `wgmma` may still be using it.

    wgmma.mma_async {%r0, ...}, ...       %r0 is in flight, in a group that is not committed yet
    wgmma.commit_group                    no group is newer than its own
    wgmma.wait_group 1                    one may stay, so it does
    add.f32 %r9, %r0, %r0                 a fault

Like the assembler, this follows every path through the code, whichever the threads take.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch_tiles.emulator.kernel import Fault, Instruction, Kernel
from torch_tiles.emulator.table import Step

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch
    from torch_tiles.emulator.flow import BasicBlock

# For each (slot, whether it is a result), the fewest groups that may have been committed after its own.
Ages = dict[tuple[int, bool], int]
UNCOMMITTED = -1
FRAGMENT_INPUTS = 8  # A wgmma with this many inputs beside its accumulators has A in its first four.


def guard_registers(kernel: Kernel, blocks: list[BasicBlock]) -> None:
    """Replace the step of each such instruction with a fault."""
    if not any(instruction.opcode == "wgmma" for instruction in kernel.instructions):
        return
    entering: dict[BasicBlock, Ages] = {blocks[0]: {}}
    pending = {blocks[0]}
    while pending:
        pending.remove(block := min(pending, key=lambda block: block.rank))
        ages = entering[block]
        for position, (instruction, _, dead) in enumerate(block.steps):
            if ages and (problem := _problem(instruction, ages)):
                block.steps[position] = (instruction, _failing(problem), dead)
            ages = _after(kernel, instruction, ages)
        for successor in block.successors:
            known = entering.get(successor)
            merged = ages if not known else known | {key: min(age, known.get(key, age)) for key, age in ages.items()}
            if merged != known:
                entering[successor] = merged
                pending.add(successor)


def _problem(instruction: Instruction, ages: Ages) -> str | None:
    multiplies = instruction.name.startswith("wgmma.mma_async")
    reads = instruction.inputs[: -len(instruction.outputs)] if multiplies else instruction.inputs
    if any((slot, True) in ages for slot in reads):
        return "a result of wgmma is read before its wait"
    if any((slot, False) in ages or ((slot, True) in ages and not multiplies) for slot in instruction.outputs):
        return "a register of wgmma is written before its wait"
    return None


def _after(kernel: Kernel, instruction: Instruction, ages: Ages) -> Ages:
    if instruction.name.startswith("wgmma.mma_async"):
        fragment = (
            instruction.inputs[:4] if len(instruction.inputs) - len(instruction.outputs) >= FRAGMENT_INPUTS else []
        )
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
