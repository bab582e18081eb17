"""Lowers a program's peak memory, and spares it calls to the allocator."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch_tiles.fx_lowering.loop_passes.lifetimes import Lifetimes
from torch_tiles.fx_lowering.loop_passes.order_steps import order_for_memory
from torch_tiles.fx_lowering.loop_passes.reuse_buffers import reuse_buffers
from torch_tiles.fx_lowering.loops.program import Buffer, Program


@dataclass(frozen=True)
class MemoryPlan:
    taken: dict[Buffer, Buffer]  # for some new buffers, the earlier one whose memory each takes
    peak_bytes: int  # at most, for the sizes that were traced


def plan_memory(program: Program, handed_over: Collection[Buffer]) -> MemoryPlan:
    """Reorders the steps, and rewrites those that will work in place."""
    lifetimes = Lifetimes(program, handed_over)
    order_for_memory(program, lifetimes)
    peak_bytes = max(lifetimes.in_use(program.steps), default=0)
    return MemoryPlan(reuse_buffers(program, lifetimes), peak_bytes)
