"""Follows the results of integer divisions by zero, to fault only if one of them matters.

A tile's masked-off elements are often zero, and are divided by like the rest. Such a quotient is harmless until it
is stored to global memory, used in an address or branched on. It is followed by the bit, because narrow elements
that are on share registers with those that are off.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torch_tiles.emulator.kernel import UNSIGNED, Array, Fault, Instruction
from torch_tiles.emulator.table import MEMORY_OPCODES, Step

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch
    from torch_tiles.emulator.memory import Place, Region

# These only move, mask or select bits. Running one with the poisoned bits clear and then set shows where they go.
MOVES_BITS = re.compile(r"(mov|prmt|bfe|bfi|shl|shr|shf|and|or|selp|shfl)\.|cvt\.[su]\d+\.[su]\d+")
ALL_BITS = np.array([2**64 - 1], np.uint64)


class Taint(NamedTuple):
    bits: Array
    times: Array  # The logical time of the division, where any bit is set, and otherwise zero.


CLEAN = Taint(np.zeros(1, np.uint64), np.zeros(1, np.int32))


def _whole(times: Array) -> Taint:
    return Taint((times != 0) * ALL_BITS, times)


class Poison:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.active = batch, False
        self.registers: dict[int, Taint] = {}
        self.memory: dict[Region, Array] = {}  # A time for each byte.
        self.results: list[Taint] = []  # Of the instruction that is running.

    def divided_by_zero(self, instruction: Instruction, where: Array) -> None:
        self.batch.ordering.tick(instruction)
        earlier = self.results[0] if self.results else CLEAN
        self.results = [_whole(np.where(where, self.batch.ordering.now, earlier.times))]
        if not self.active:
            self.active = True
            self._mark(instruction.outputs)

    def drop(self, slots: list[int]) -> None:
        for slot in slots:
            self.registers.pop(slot, None)

    def run(self, instruction: Instruction, step: Step) -> None:
        inputs, outputs = instruction.inputs, instruction.outputs
        self.results = [CLEAN] * len(outputs)
        if instruction.opcode in MEMORY_OPCODES:
            self.refuse(inputs[:1] if instruction.opcode == "st" else inputs)
        elif tainted := self.registers.keys() & inputs:
            times = functools.reduce(np.maximum, (self.registers[slot].times for slot in tainted))
            if MOVES_BITS.match(instruction.name):
                times = np.where(times, times, times.max())  # A shuffle brings another lane's.
                steered = self._steered(instruction)
                moved = (bits | steered for bits in self._probe(instruction, step, tainted))
                self.results = [Taint(bits, times * (bits != 0)) for bits in moved]
            else:
                self.results = [_whole(times)] * len(outputs)
        step(self.batch)
        self._mark(outputs)

    def refuse(self, slots: list[int], bits: Array = ALL_BITS) -> None:
        batch = self.batch
        for taint in (self.registers[slot] for slot in slots if slot in self.registers):
            if (used := batch.mask & (taint.bits & bits != 0)).any():
                lane = int(used.argmax())
                detail = f"its result is used by\n  {batch.launch.kernel.describe(batch.instruction)}"
                batch.instruction = batch.ordering.sites[taint.times[lane]]
                raise Fault("integer division by zero", batch.all_threads[lane], detail)

    def store(self, place: Place, slots: list[int], size: int) -> None:
        """Carry poison into memory that serves only to pass values between registers."""
        batch = self.batch
        if place.region not in (batch.memory.shared, batch.memory.local):
            return self.refuse(slots, ALL_BITS >> 64 - 8 * size)
        if place.region not in self.memory:
            self.memory[place.region] = np.zeros(place.region.data.size, np.int32)
        lanes = place.threads - batch.all_threads[0]
        for index, slot in enumerate(slots):
            bits, times = (np.broadcast_to(each, batch.size)[lanes, None] for each in self.registers.get(slot, CLEAN))
            poisoned = bits.view(np.uint8)[:, :size] != 0
            self.memory[place.region][place.offsets[:, None] + index * size + np.arange(size)] = poisoned * times

    def load(self, place: Place, size: int) -> None:
        if place.region not in self.memory:
            return
        lanes = place.threads - self.batch.all_threads[0]
        for index in range(len(self.results)):
            times = self.memory[place.region][place.offsets[:, None] + index * size + np.arange(size)]
            self.results[index] = taint = Taint(*(each.repeat(self.batch.size) for each in CLEAN))
            taint.bits[lanes] = ((times != 0) * np.uint8(0xFF)).view(UNSIGNED[size]).ravel()
            taint.times[lanes] = times.max(axis=1)

    def _steered(self, instruction: Instruction) -> Array:
        """All bits, where a shift count, a selector or the like is poisoned."""
        data = {"mov": 4, "bfe": 1, "shl": 1, "shr": 1, "shfl": 1}.get(instruction.opcode, 2)
        times = (self.registers.get(slot, CLEAN).times for slot in instruction.inputs[data:])
        return _whole(functools.reduce(np.maximum, times, CLEAN.times)).bits

    def _probe(self, instruction: Instruction, step: Step, tainted: set[int]) -> list[Array]:
        registers, runs = self.batch.registers, []
        saved = {slot: registers[slot] for slot in (*tainted, *instruction.outputs)}
        for sets in (False, True):
            for slot in tainted:
                bits = self.registers[slot].bits.astype(self.batch.dtypes[slot])
                registers[slot] = saved[slot] | bits if sets else saved[slot] & ~bits
            step(self.batch)
            runs.append([registers[slot].astype(np.uint64) for slot in instruction.outputs])
            for slot, value in saved.items():
                registers[slot] = value
        return [clear ^ set_ for clear, set_ in zip(*runs, strict=True)]

    def _mark(self, outputs: list[int]) -> None:
        for slot, taint in zip(outputs, self.results, strict=True):
            if slot in self.registers or taint.times.any():
                pairs = zip(taint, self.registers.get(slot, CLEAN), strict=True)
                self.registers[slot] = Taint(*(np.where(self.batch.mask, new, old) for new, old in pairs))
