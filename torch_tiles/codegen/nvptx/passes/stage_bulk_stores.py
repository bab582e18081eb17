"""Gives the stores by the copy engine room in shared memory, from what the rest of the kernel leaves.

A warp holds whole rows of a dot's result, 16 at a time. So each warp sends its own, a piece of up to 128 bytes across
at a time, through a few buffers that it uses in turn, and waits for no other warp. A tile in any other layout is
written whole, and sent by one thread.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from torch_tiles.codegen.nvptx.layouts.boxes import boxed_buffer, row_dim
from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, Layout
from torch_tiles.codegen.nvptx.layouts.shared import ALIGNMENT, BANK_ROW_BYTES, SharedBuffer
from torch_tiles.codegen.nvptx.passes.allocate_shared import check_shared_bytes, round_up
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.ir import Op

_WARP_ROWS = 16
_NARROWEST_PIECE_BYTES = 32  # a sector
_BLOCK_OVERHEAD_BYTES = 1024  # of shared memory, that the GPU keeps for each block


class Staging(NamedTuple):
    buffer: SharedBuffer  # a slot holds one piece
    by_warps: bool
    depth: int  # the slots of one sender
    start: int = 0  # in shared memory


def stage_bulk_stores(kernel: KernelIR) -> None:
    stores = [op for op in kernel.body.walk() if op.opcode in ("descriptor_store", "descriptor_reduce")]
    alike: dict[object, list[Op]] = {}
    for op in stores:
        alike.setdefault(
            (kernel.layouts[op.operands[-1]], op.operands[-1].dtype, row_dim(op.attributes["block"]) is None), []
        ).append(op)
    for number, ops in enumerate(alike.values()):
        start = round_up(kernel.own_bytes.stop, ALIGNMENT)
        kernel.own_bytes = range(kernel.own_bytes.start, start)
        choices = _choices(kernel, ops[0], f"staging{number}")
        room = _room(kernel, _bytes(choices[-1])) // (len(alike) - number)
        staging = next((choice for choice in choices if _bytes(choice) <= room), choices[-1])
        kernel.own_bytes = range(kernel.own_bytes.start, start + _bytes(staging))
        for op in ops:
            op.attributes.update(staging=staging._replace(start=start), buffer=staging.buffer)
        check_shared_bytes(kernel, ops[0].location)


def _bytes(staging: Staging) -> int:
    return staging.buffer.slots * staging.buffer.slot_bytes


def _room(kernel: KernelIR, least: int) -> int:
    """What each consumer can have without leaving room for fewer blocks on a multiprocessor than `least` does."""
    consumers, whole = kernel.consumers, kernel.arch.shared_bytes + _BLOCK_OVERHEAD_BYTES
    blocks = max(1, whole // (kernel.shared_bytes + consumers * least + _BLOCK_OVERHEAD_BYTES))
    return (whole // blocks - _BLOCK_OVERHEAD_BYTES - kernel.shared_bytes) // consumers


def _choices(kernel: KernelIR, op: Op, name: str) -> list[Staging]:
    """The best first."""
    value, warps = op.operands[-1], kernel.cta.num_warps
    layout, itemsize = kernel.layouts[value], value.dtype.itemsize
    across = _warp_columns(layout) * itemsize if row_dim(op.attributes["block"]) is not None else 0
    if not across or across % _NARROWEST_PIECE_BYTES:
        return [Staging(boxed_buffer(name, value.shape, value.dtype), False, 1)]
    choices, width = [], math.gcd(across, BANK_ROW_BYTES)
    while width >= _NARROWEST_PIECE_BYTES:
        piece = boxed_buffer(name, (_WARP_ROWS, width // itemsize), value.dtype)
        depths = range(value.type.numel * itemsize // warps // piece.slot_bytes, 0, -1)
        choices += [Staging(replace(piece, slots=warps * depth), True, depth) for depth in depths]
        width //= 2
    # With a single slot, a warp stands still while the engine reads it. Each piece costs a fence, so wide ones follow.
    return sorted(choices, key=lambda choice: (choice.depth == 1, -choice.buffer.width, -choice.depth))


def _warp_columns(layout: Layout) -> int:
    """How many neighbouring columns each warp holds of its bands of 16 rows, or 0 if it holds no such thing."""
    lanes, warps = layout.threads[:LANE_DIGITS], layout.threads[LANE_DIGITS:]
    if any(digit.dim is None for digit in layout.threads) or layout.has_padding(0) or layout.has_padding(1):
        return 0
    columns = min((digit.stride for digit in warps if digit.dim == 1), default=layout.shape[1])
    has_band = (
        any(digit.dim == 0 and digit.span == _WARP_ROWS // 2 for digit in lanes) and layout.shape[0] % _WARP_ROWS == 0
    )
    in_band = all(digit.span <= (_WARP_ROWS, _NARROWEST_PIECE_BYTES // 4)[digit.dim or 0] for digit in lanes)
    return columns if has_band and in_band and all(d.stride % _WARP_ROWS == 0 for d in warps if d.dim == 0) else 0
