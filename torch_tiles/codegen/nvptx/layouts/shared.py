"""Shared layouts: how a dot's operand lies in shared memory, swizzled as `wgmma` and `ldmatrix` read it.

The tile is cut along its fast dimension into panels up to 128 bytes wide, which follow one another. For bf16
[32, 128] with dimension 1 fast, element [9, 70] is in the second panel of 32 rows, 12 bytes into row 9:

    plain   = 1 * 32 * 128 + 9 * 128 + 12
    address = plain ^ (plain >> 7) % 8 * 16

so the same 16 bytes of eight neighbouring rows lie in eight different groups of banks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.registers import BlockShape, Layout, LayoutBuilder
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import DType, Shape

BANK_ROW_BYTES = 128  # 32 banks of 4 bytes
PERIOD_ROWS = 8  # after which the swizzle repeats
ALIGNMENT = PERIOD_ROWS * BANK_ROW_BYTES


class Swizzle(NamedTuple):
    """Flips the number of an address's unit by the bits `mask` of the address shifted right. The default flips none."""

    shift: int = 7  # at 7, the bits are the number of the row of banks
    unit: int = BANK_ROW_BYTES  # the bytes that stay together
    mask: int = 0

    def __call__(self, address: int) -> int:
        return address ^ (address >> self.shift & self.mask) * self.unit


@dataclass(frozen=True, eq=False, repr=False)
class SharedBuffer:
    """Room for `slots` tiles of one or two dimensions."""

    name: str
    shape: Shape
    dtype: DType
    fast: int
    width: int  # of a panel, in bytes; at 16 the swizzle changes nothing
    slots: int = 1
    is_swizzled: bool = True

    @staticmethod
    def of(name: str, shape: Shape, dtype: DType, fast: int, spans: Sequence[int], slots: int) -> SharedBuffer:
        """`spans` are numbers of elements along `fast` that must each be whole panels."""
        width = math.gcd(BANK_ROW_BYTES, *(span * dtype.itemsize for span in (shape[fast], *spans)))
        swizzled = math.prod(shape) // shape[fast] % PERIOD_ROWS == 0
        return SharedBuffer(name, shape, dtype, fast, width if swizzled else VECTOR_BYTES, slots)

    def __repr__(self) -> str:
        return f"{self.name}<{self.slots} x {self.dtype}{list(self.shape)}, {self.width} bytes along {self.fast}>"

    @property
    def swizzle(self) -> Swizzle:
        return Swizzle(unit=VECTOR_BYTES, mask=self.width // VECTOR_BYTES - 1) if self.is_swizzled else Swizzle()

    @property
    def columns(self) -> int:
        """Of one panel."""
        return self.width // self.dtype.itemsize

    @property
    def panel_bytes(self) -> int:
        return math.prod(self.shape) // self.shape[self.fast] * self.width

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def period(self, dim: int) -> int:
        """A step of this many elements moves every address by the same number of bytes."""
        return self.columns if dim == self.fast else PERIOD_ROWS

    def plain_offset(self, dim: int, steps: int) -> int:
        """The bytes from the first element to one further along a dimension, before the swizzle."""
        if dim != self.fast:
            return steps * self.width
        panel, column = divmod(steps, self.columns)
        return panel * self.panel_bytes + column * self.dtype.itemsize

    def copy_layout(self, cta: BlockShape, run: int) -> Layout:
        """Lanes cover a cache line of a row and then go down, so that a thread needs few addresses."""
        builder = LayoutBuilder(cta, self.shape)
        builder.add_registers(self.fast, run)
        slow = len(self.shape) - 1 - self.fast
        for position in range(len(cta.radices)):
            in_line = builder.covered[self.fast] * self.dtype.itemsize < BANK_ROW_BYTES
            along = (in_line and builder.left(self.fast) % 2 == 0) or builder.left(slow) == 1
            builder.add_threads(self.fast if along else slow, position)
        return builder.finish([self.fast, slow])

    def write_layout(self, cta: BlockShape) -> Layout:
        """Lanes go down the rows, which also reads a buffer with the other fast dimension without conflicts."""
        builder, slow = LayoutBuilder(cta, self.shape), len(self.shape) - 1 - self.fast
        builder.add_registers(self.fast, VECTOR_BYTES // self.dtype.itemsize)
        for position, radix in enumerate(cta.radices):
            builder.add_threads(self.fast if builder.left(slow) % radix else slow, position)
        return builder.finish([self.fast, slow])


class Factor(NamedTuple):
    """An operand that `wgmma` reads from a buffer."""

    buffer: SharedBuffer
    k: int  # the buffer's dimension that the dot sums over
