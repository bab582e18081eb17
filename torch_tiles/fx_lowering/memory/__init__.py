"""Lowers a program's peak memory, and spares it calls to the allocator."""

from __future__ import annotations

from collections.abc import Collection

from torch_tiles.fx_lowering.loops.program import Buffer, Program
from torch_tiles.fx_lowering.memory.lifetimes import Lifetimes
from torch_tiles.fx_lowering.memory.order import order_for_memory
from torch_tiles.fx_lowering.memory.reuse import reuse_buffers


def plan_memory(program: Program, handed_over: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """Reorder the steps, and return for some new buffers the earlier one whose memory each takes."""
    lifetimes = Lifetimes(program, handed_over)
    order_for_memory(program, lifetimes)
    return reuse_buffers(program, lifetimes)
