"""A parsed kernel as plain data: one flat list of instructions whose operands are all register slots."""

from __future__ import annotations

import functools
import linecache
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Dim3 = tuple[int, int, int]

WARP = 32
NAMED_BARRIERS = 16  # In a block.
SHARED_START = 1024  # As on sm_80 and later, which keep the first kilobyte; a null pointer then faults.

# NumPy has no bfloat16, TF32, fp8 or packed type, so those travel as their bits.
TYPES: dict[str, np.dtype[Any]] = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in (("b", "u"), ("u", "u"), ("s", "i"), ("f", "f"))
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {
    name: np.dtype(code)
    for code, names in {
        "?": "pred",
        "u1": "e4m3 e5m2",
        "u2": "bf16 e4m3x2 e5m2x2",
        "u4": "tf32 f16x2 bf16x2 s16x2 u16x2",
    }.items()
    for name in names.split()
}
UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Fault(Exception):
    """A fault of one thread, numbered across the grid. The batch that runs it adds the kernel and the line."""

    def __init__(self, message: str, thread: int, detail: str = "") -> None:
        super().__init__(message)
        self.message, self.thread, self.detail = message, int(thread), detail


@dataclass(slots=True, eq=False)
class Instruction:
    name: str
    outputs: list[int] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # One for each [base+offset]; the bases lead `inputs`.
    targets: list[str] = field(default_factory=list)  # A branch's labels or a call's function.
    line: tuple[int, int] = (0, 0)  # File number and line, from `.loc`.
    pointer: int | None = None  # The parameter that its global address derives from, where that is certain.
    seeds_cas: bool = False  # A load that only gives a compare-and-swap loop its first guess.

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]


class Parameter(NamedTuple):
    offset: int
    nbytes: int
    is_pointer: bool


@dataclass
class Kernel:
    name: str = ""
    block: Dim3 = (0, 0, 0)
    cluster: Dim3 = (1, 1, 1)
    max_registers: int = 0  # Of a thread at its start, or 0 if the assembler may choose.
    parameters: list[Parameter] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    slots: list[np.dtype[Any]] = field(default_factory=list)  # Each register's unsigned type.
    constants: dict[int, int] = field(default_factory=dict)  # Slot to bits: literals and variables' addresses.
    special: dict[str, int] = field(default_factory=dict)  # %tid.x and its kin, to their slots.
    tables: dict[str, Array] = field(default_factory=dict)  # The bytes of .global and .const variables.
    static_shared_bytes: int = 0
    local_bytes: int = 0
    files: dict[int, str] = field(default_factory=dict)

    @functools.cached_property
    def has_fence(self) -> bool:
        return any(each.opcode in ("fence", "membar") and ".proxy" not in each.name for each in self.instructions)

    def describe(self, instruction: Instruction) -> str:
        """Give the source line that an instruction came from, and the instruction."""
        file, line = instruction.line
        if file not in self.files:
            return f"at {instruction.name}"
        place = f"{os.path.basename(self.files[file])}:{line}, at {instruction.name}"
        text = linecache.getline(self.files[file], line).strip()
        return f"{place}\n    {text}" if text else place
