"""Tensor maps: what the copy engine (TMA) knows of an array, and of the box that one copy moves.

The hardware's 128 bytes are opaque, so these hold the same fields in a format of our own. Dimensions count from the
fastest, as in PTX.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_tiles.emulator.async_proxy import PIECE
from torch_tiles.emulator.kernel import TYPES, Array, Fault

TENSOR_MAP_BYTES = 128
MAX_RANK, MAX_BOX = 5, 256
# By the numbers that `tensormap.replace` takes.
ELEMENT_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32.ftz", "f64", "bf16", "tf32")
SWIZZLE_BYTES = (0, 32, 64, 128)
# Named as in `tensormap.replace`. The rank is one less than the number of dimensions, and strides count bytes.
FIELDS = np.dtype(
    [
        ("global_address", "u8"),
        ("global_stride", "u8", MAX_RANK - 1),
        ("global_dim", "u4", MAX_RANK),
        ("box_dim", "u4", MAX_RANK),
        ("element_stride", "u4", MAX_RANK),
        *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")),
        ("unused", "u8"),
    ]
)
_NAN_HALF = 0x7FF7  # What the hardware pads with, in every 16 bits. It is a NaN in all four float types.


def encode_tensor_map(
    address: int, element: str, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int],
    swizzle_bytes: int = 0, pads_with_nan: bool = False,
) -> bytes:  # fmt: skip
    """Stands in for the driver's cuTensorMapEncodeTiled. `element` is a PTX type, such as "bf16"."""
    fields, rank = np.zeros((), FIELDS), len(sizes)
    fields["global_address"], fields["rank"], fields["elemtype"] = address, rank - 1, ELEMENT_TYPES.index(element)
    fields["swizzle_mode"], fields["fill_mode"] = SWIZZLE_BYTES.index(swizzle_bytes), pads_with_nan
    fields["global_dim"][:rank], fields["global_stride"][: rank - 1] = sizes, strides
    fields["box_dim"][:rank], fields["element_stride"][:rank] = box, 1
    return fields.tobytes()


class Box:
    """The elements that one copy moves, in the order that they have in shared memory before the swizzle."""

    def __init__(self, encoded: bytes, corner: Sequence[int], thread: int) -> None:
        fields: Any = np.frombuffer(encoded, FIELDS)[0]
        rank, self.corner = int(fields["rank"]) + 1, list(corner)
        self.element = ELEMENT_TYPES[fields["elemtype"]].partition(".")[0]
        self.itemsize, self.swizzle = TYPES[self.element].itemsize, SWIZZLE_BYTES[fields["swizzle_mode"]]
        self.padding = np.uint16(_NAN_HALF if fields["fill_mode"] else 0)
        strides = [self.itemsize, *map(int, fields["global_stride"][: rank - 1])]
        if problem := self._problem(fields, rank, strides, corner):
            raise Fault(problem, thread)
        addresses, inside = np.array(int(fields["global_address"])), np.array(True)
        for dim in reversed(range(rank)):
            places = corner[dim] + np.arange(fields["box_dim"][dim], dtype=np.int64)
            addresses = addresses[..., None] + places * strides[dim]
            inside = inside[..., None] & (places >= 0) & (places < int(fields["global_dim"][dim]))
        self.addresses, self.inside = addresses.ravel(), inside.ravel()
        self.nbytes = self.addresses.size * self.itemsize

    def _problem(self, fields: Any, rank: int, strides: list[int], corner: Sequence[int]) -> str | None:
        box, row_bytes = fields["box_dim"][:rank], int(fields["box_dim"][0]) * self.itemsize
        if rank != len(corner):
            return f"a copy of {len(corner)} dimensions uses a tensor map of {rank}"
        if fields["interleave_layout"] or (fields["element_stride"][:rank] != 1).any():
            return "the emulator knows only tensor maps with no interleaving and element strides of 1"
        if not box.all() or box.max() > MAX_BOX or not fields["global_dim"][:rank].all():
            return f"a tensor map needs sizes of at least 1, and a box of 1 to {MAX_BOX} along each dimension"
        if any(number % PIECE for number in (int(fields["global_address"]), *strides[1:], row_bytes)):
            return f"a tensor map's address, strides and row of its box must be multiples of {PIECE} bytes"
        if self.swizzle not in (0, row_bytes):
            return f"the emulator knows a swizzle of {self.swizzle} bytes only for rows that wide, not {row_bytes}"
        if corner[0] * self.itemsize % PIECE:
            return f"a copy starts at element {corner[0]} of a row, which is no multiple of {PIECE} bytes"
        return None

    def shared_addresses(self, start: int, thread: int) -> Array:
        """Of its pieces. The swizzle works on addresses, so a box that starts inside a period is shuffled wrongly."""
        if start % (alignment := max(128, 8 * self.swizzle)):
            raise Fault(f"a copy's box in shared memory must start on a multiple of {alignment} bytes", thread)
        plain = start + np.arange(0, self.nbytes, PIECE)
        return plain ^ (plain >> 7) * PIECE % self.swizzle if self.swizzle else plain

    def parts(self, writes: bool) -> list[tuple[int, Array]]:
        """What a copy touches, as (width, first elements). It writes a whole piece even where a row ends inside it."""
        count = PIECE // self.itemsize
        whole = (np.any if writes else np.all)(self.inside.reshape(-1, count), axis=1)
        parts = [
            (PIECE, np.flatnonzero(whole) * count),
            (self.itemsize, np.flatnonzero(self.inside & ~whole.repeat(count))),
        ]
        return [(width, elements) for width, elements in parts if elements.size]
