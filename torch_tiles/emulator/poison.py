"""Follows the results of integer divisions by zero, to fault only if one of them matters.

A tile's masked-off elements are often zero, and are divided by like the rest. Such a quotient is harmless until it
is stored to global memory, used in an address or branched on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import TYPES, Array, Fault, Instruction
from torch_tiles.emulator.table import MEMORY_OPCODES, Step

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch
    from torch_tiles.emulator.memory import Place, Region

CLEAN = np.zeros(1, np.int32)


class Poison:
    """Marks are the logical time of the division, or zero."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.active = batch, False
        self.registers: dict[int, Array] = {}
        self.memory: dict[Region, Array] = {}
        self.result = CLEAN  # A step that knows better than "any input's mark" sets this.

    def of(self, slot: int) -> Array:
        return self.registers.get(slot, CLEAN)

    def divided_by_zero(self, instruction: Instruction, where: Array) -> None:
        self.batch.ordering.tick(instruction)
        self.result = np.maximum(self.result, where * np.int32(self.batch.ordering.now))
        if not self.active:
            self.active = True
            self._mark(instruction.outputs)

    def drop(self, slots: list[int]) -> None:
        for slot in slots:
            self.registers.pop(slot, None)

    def run(self, instruction: Instruction, step: Step) -> None:
        inputs, self.result = instruction.inputs, CLEAN
        if instruction.opcode in MEMORY_OPCODES:
            self.refuse(inputs[:1] if instruction.opcode == "st" else inputs)
        elif not self.registers.keys().isdisjoint(inputs):
            self.result = self._combine(instruction)
        step(self.batch)
        self._mark(instruction.outputs)

    def refuse(self, slots: list[int]) -> None:
        batch = self.batch
        for slot in self.registers.keys() & slots:
            if (marks := self.registers[slot] * batch.mask).any():
                lane = int(marks.argmax())
                detail = f"its result is used by\n  {batch.launch.kernel.describe(batch.instruction)}"
                batch.instruction = batch.ordering.sites[marks[lane]]
                raise Fault("integer division by zero", batch.all_threads[lane], detail)

    def store(self, place: Place, slots: list[int], size: int) -> None:
        """Carry marks into memory that serves only to pass values between registers."""
        batch = self.batch
        if place.region not in (batch.memory.shared, batch.memory.local):
            return self.refuse(slots)
        if place.region not in self.memory:
            self.memory[place.region] = np.zeros(place.region.data.size, np.int32)
        for index, slot in enumerate(slots):
            marks = np.broadcast_to(self.of(slot), batch.size)[batch.lanes][place.chosen]
            self.memory[place.region][place.offsets[:, None] + index * size + np.arange(size)] = marks[:, None]

    def load(self, place: Place, count: int, size: int) -> None:
        if place.region in self.memory:
            marks = self.memory[place.region][place.offsets[:, None] + np.arange(count * size)]
            self.result = np.zeros((count, self.batch.size), np.int32)
            self.result[:, place.threads - self.batch.all_threads[0]] = marks.reshape(-1, count, size).max(axis=2).T

    def _combine(self, instruction: Instruction) -> Array:
        marks, read = [self.of(slot) for slot in instruction.inputs], self.batch.read
        if instruction.opcode == "selp":
            return np.maximum(np.where(read(instruction.inputs[2], TYPES["pred"]), marks[0], marks[1]), marks[2])
        result = np.maximum.reduce(np.broadcast_arrays(*marks))
        if instruction.opcode == "and" or instruction.name == "or.pred":
            # A clean operand can decide the result alone, which is how masks combine.
            dtype = TYPES[instruction.name.rpartition(".")[2]]
            for slot, mark in zip(instruction.inputs, marks, strict=True):
                result = result * ((mark != 0) | (read(slot, dtype) != (instruction.opcode == "or")))
        return result

    def _mark(self, outputs: list[int]) -> None:
        for index, slot in enumerate(outputs):
            marks = self.result[index] if self.result.ndim == 2 else self.result
            if slot in self.registers or marks.any():
                self.registers[slot] = np.where(self.batch.mask, marks, self.of(slot))
