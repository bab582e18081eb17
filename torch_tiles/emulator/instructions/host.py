"""Instructions that reach the host: prints, asserts and traps."""

from __future__ import annotations

import itertools
import re
import struct
import sys
from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import Fault, Instruction
from torch_tiles.emulator.memory import Access
from torch_tiles.emulator.table import Form, Step, effect

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|)([diuoxXcpsfFeEgG%])")


class _Caller:
    """One thread's view of memory, for following the pointers that it passes."""

    def __init__(self, batch: Batch, instruction: Instruction, thread: int, strings: dict[int, str]) -> None:
        self.batch, self.instruction, self.thread, self.strings = batch, instruction, thread, strings

    def read(self, address: int, code: str, space: str = "") -> int:
        access = Access(self.instruction, "read", space, struct.calcsize(code))
        (place,) = self.batch.memory.locate(access, np.array([address], np.int64), np.array([self.thread]))
        return struct.unpack_from(code, place.region.data.data, int(place.offsets[0]))[0]

    def argument(self, index: int, code: str = "q") -> int:
        return self.read(int(self.batch.registers[self.instruction.inputs[index]][0]), code, "local")

    def string(self, address: int) -> str:
        if address not in self.strings:
            characters = itertools.takewhile(bool, (self.read(each, "B") for each in itertools.count(address)))
            self.strings[address] = bytes(characters).decode(errors="replace")
        return self.strings[address]

    def formatted(self) -> str:
        cursor = self.argument(-1)

        def convert(match: re.Match[str]) -> str:
            nonlocal cursor
            flags, length, kind = match.groups()
            if kind == "%":
                return kind
            code = "d" if kind in "fFeEgG" else "q" if kind in "ps" or length in ("l", "ll", "z") else "i"
            cursor += -cursor % struct.calcsize(code)
            value = self.read(cursor, code.upper() if kind in "uoxXp" else code)
            cursor += struct.calcsize(code)
            return f"%{flags}{kind}".replace("p", "#x") % (self.string(value) if kind == "s" else value)

        return CONVERSION.sub(convert, self.string(self.argument(-2)))


@effect("call")
def _call(form: Form, instruction: Instruction) -> Step:
    def print_each(batch: Batch) -> None:
        strings: dict[int, str] = {}
        sys.stdout.writelines(_Caller(batch, instruction, thread, strings).formatted() for thread in batch.threads)

    def fail(batch: Batch) -> None:
        caller = _Caller(batch, instruction, batch.threads[0], {})
        message, file = (caller.string(caller.argument(index)) for index in (0, 1))
        detail = "" if instruction.line[1] else f"the assertion is at {file}:{caller.argument(2, 'i')}"
        raise Fault(f"device assertion failed: {message}", caller.thread, detail)

    return print_each if instruction.targets == ["vprintf"] else fail


@effect("trap")
def _trap(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        raise Fault("the kernel ran a trap", batch.threads[0])

    return step
