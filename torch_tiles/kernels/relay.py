"""Hands a scan's totals from program to program, so that a long row is read once and by the whole GPU.

Each block of the row has a slot, and blocks come in groups. With groups of four:

    block    0    1    2    3        4    5    6    7
    posts    t0   t1   t2   t0..t3   t4   t5   t6   t0..t7
    reads         0    0-1  0-2      3    3-4  3-5  3-6

Only the last block of a group waits before it posts. What a block combines never depends on timing, so the bits are
the same on every run. A block waits only for earlier programs, which a GPU starts first.

A slot is one zeroed 64-bit word for each 32 bits of the value, with a flag beside them, so no fence is needed.
"""

from typing import Any

import torch_tiles.language as tl
from torch_tiles.runtime import jit


@jit
def _post(slots: Any, value: Any, mask: Any) -> None:
    if value.dtype.primitive_bitwidth == 64:
        bits = value.to(tl.int64, bitcast=True)
        tl.atomic_xchg(slots + 1, bits << 32 | 1, mask, sem="relaxed")
    else:
        bits = value.to(tl.int32, bitcast=True).to(tl.int64) << 32
    tl.atomic_xchg(slots, bits | 1, mask, sem="relaxed")


@jit
def _look(slots: Any, mask: Any, dtype: tl.constexpr) -> Any:
    """The values, and 1 for each that has been posted."""
    high = tl.load(slots, mask, other=1, volatile=True)
    if dtype.primitive_bitwidth == 64:
        low = tl.load(slots + 1, mask, other=1, volatile=True)
        bits, flags = high >> 32 << 32 | low >> 32 & 0xFFFFFFFF, high & low
    else:
        bits, flags = (high >> 32).to(tl.int32), high
    return bits.to(dtype, bitcast=True), flags.to(tl.int32) & 1


@jit
def before(
    total: Any, slots: Any, mask: Any, block: Any, pitch: Any, group: tl.constexpr, combine: Any, none: Any
) -> Any:
    """The totals of all earlier blocks combined, or `none`. `total` is a scalar or one row, and has these `slots`."""
    place = block % group
    _post(slots, total, mask & (place < group - 1))
    back = tl.arange(0, group) - group
    if len(total.shape) == 2:
        back = back[:, None]
    needed = mask & (back >= -1 - place) & (back >= -block)
    carry, complete = tl.zeros_like(total), 0
    while complete == 0:
        values, flags = _look(slots + back * pitch, needed, total.dtype)
        carry = tl.reduce(tl.where(needed, values, none), 0, combine, keep_dims=len(total.shape) == 2)
        complete = tl.min(flags)
    _post(slots, combine(carry, total), mask & (place == group - 1))
    return carry
