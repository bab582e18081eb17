"""Cuts a tile in shared memory into the boxes that the copy engine moves.

A descriptor's block is seen as a matrix, with all dimensions but the last as its rows. A box is one panel of the
matrix (see `shared.py`), or a band of a panel's rows. For bf16 blocks of [1, 512, 128]:

    4 boxes of [1, 256, 64], at rows 0 and 256 of the panels at columns 0 and 64
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.shared import BANK_ROW_BYTES, PERIOD_ROWS, SharedBuffer
from torch_tiles.codegen.nvptx.layouts.tensor_maps import MAX_BOX, BoxFormat
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import DType, Shape


class Box(NamedTuple):
    offset: int  # in bytes, from the start of the tile
    row: int
    column: int


def as_matrix(block: Shape) -> Shape:
    return math.prod(block[:-1]), block[-1]


def row_dim(block: Shape) -> int | None:
    """The one dimension that counts the matrix's rows, if there is only one. Rows can be cut apart only along it."""
    long = [dim for dim, size in enumerate(block[:-1]) if size > 1]
    return long[0] if len(long) == 1 else None


def boxed_buffer(name: str, shape: Shape, dtype: DType, spans: Sequence[int] = (), slots: int = 1) -> SharedBuffer:
    """Panels too narrow for a swizzle would take a copy each, so they become as wide as a box can be."""
    buffer = SharedBuffer.of(name, shape, dtype, 1, spans, slots)
    if buffer.width > VECTOR_BYTES:
        return buffer
    columns = shape[1] if shape[1] <= MAX_BOX else math.gcd(shape[1], MAX_BOX)
    return replace(buffer, width=columns * dtype.itemsize, is_swizzled=False)


def box_rows(block: Shape, buffer: SharedBuffer, parts: int = 1) -> int | None:
    """The most that one box can have if `parts` must divide the number of boxes, or None if no boxes fit the buffer."""
    rows, panels = buffer.shape[0], buffer.shape[1] // buffer.columns
    if row_dim(block) is None:
        choices = [rows] if max(block[:-1], default=1) <= MAX_BOX else []
    else:
        choices = [size for size in range(min(rows, MAX_BOX), 0, -1) if rows % size == 0]
    alignment = PERIOD_ROWS * buffer.width if buffer.is_swizzled else BANK_ROW_BYTES
    fitting = (size for size in choices if size * buffer.width % alignment == 0 == rows // size * panels % parts)
    return next(fitting, None)


def boxes_of(buffer: SharedBuffer, rows: int) -> list[Box]:
    corners = itertools.product(range(0, buffer.shape[1], buffer.columns), range(0, buffer.shape[0], rows))
    return [Box(buffer.plain_offset(0, row) + buffer.plain_offset(1, column), row, column) for column, row in corners]


def box_format(block: Shape, buffer: SharedBuffer, rows: int, pads_with_nan: bool = False) -> BoxFormat:
    outer = (rows if dim == row_dim(block) else size for dim, size in enumerate(block[:-1]))
    swizzle_bytes = buffer.width if buffer.is_swizzled else 0
    return BoxFormat(buffer.dtype, (*outer, buffer.columns)[::-1], swizzle_bytes, pads_with_nan)
