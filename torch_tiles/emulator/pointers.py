"""What can be told about addresses before a kernel runs.

Knowing which parameter an address derives from lets the emulator name the argument, catch an overrun that lands in
another tensor, and skip race tracking for tensors that nothing writes.
"""

from __future__ import annotations

from torch_tiles.emulator.kernel import Instruction, Kernel
from torch_tiles.emulator.table import MEMORY_OPCODES

NO_POINTER, UNCERTAIN = -1, -2
CAS_DISTANCE = 32  # LLVM puts a dozen instructions at most between a loop's first load and its compare-and-swap.


def trace_pointers(kernel: Kernel) -> set[int] | None:
    """Annotate memory instructions. Give the parameters that are written through, or None if any may be."""
    origins = _origins(kernel)
    written: set[int | None] = set()
    for position, instruction in enumerate(kernel.instructions):
        opcode = instruction.opcode
        if opcode not in MEMORY_OPCODES or not instruction.offsets:
            continue
        if ".tensor." in instruction.name:  # A tensor map may point anywhere.
            written.update([None] if "bulk_group" in instruction.name else [])
            continue
        origin = origins.get(instruction.inputs[len(instruction.offsets) - 1], NO_POINTER)
        instruction.pointer = origin if origin >= 0 else None
        if opcode in ("st", "atom", "red") and ".shared" not in instruction.name and ".local" not in instruction.name:
            written.add(instruction.pointer)
        if opcode == "atom" and ".cas" in instruction.name:
            _mark_seed(kernel.instructions[max(0, position - CAS_DISTANCE) : position], instruction)
    return None if None in written else {parameter for parameter in written if parameter is not None}


def _mark_seed(preceding: list[Instruction], swap: Instruction) -> None:
    for load in reversed(preceding):
        if load.opcode == "ld" and (load.inputs[:1], load.offsets) == (swap.inputs[:1], swap.offsets):
            load.seeds_cas = True
            return


def _origins(kernel: Kernel) -> dict[int, int]:
    pointers = {parameter.offset: index for index, parameter in enumerate(kernel.parameters) if parameter.is_pointer}
    wide = [each for each in kernel.instructions if any(kernel.slots[slot].itemsize == 8 for slot in each.outputs)]
    origins: dict[int, int] = {}
    changed = True
    while changed:
        changed = False
        for instruction in wide:
            if instruction.name.startswith("ld.param") and instruction.inputs[0] in kernel.constants:
                origin = pointers.get(kernel.constants[instruction.inputs[0]] + instruction.offsets[0], NO_POINTER)
            else:
                origin = _derive(instruction.opcode, [origins.get(slot, NO_POINTER) for slot in instruction.inputs])
            for slot in instruction.outputs:
                if origins.setdefault(slot, origin) not in (origin, UNCERTAIN):
                    origins[slot], changed = UNCERTAIN, True
    return origins


def _derive(opcode: str, operands: list[int]) -> int:
    pointers = [origin for origin in operands if origin != NO_POINTER]
    if not pointers or opcode in MEMORY_OPCODES:
        return NO_POINTER
    if opcode == "selp":
        return operands[0] if operands[0] == operands[1] else UNCERTAIN
    keeps_origin = opcode in ("mov", "cvta", "add") or (opcode, operands.index(pointers[0])) in (("sub", 0), ("mad", 2))
    return pointers[0] if keeps_origin and len(pointers) == 1 else UNCERTAIN
