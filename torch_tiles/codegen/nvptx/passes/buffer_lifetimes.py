"""When a copied buffer may first be used, and when any buffer's memory is free again."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import (
    Writer,
    blocks_of,
    buffers_of,
    is_arithmetic,
    read_together,
    within,
)
from torch_tiles.ir import OPS, Block, Effect, Op, make_op
from torch_tiles.ir.nodes import iterations_of
from torch_tiles.ir.ops import CONTROL_FLOW

_MOST_BESIDE_A_TILE = 128  # sums in a thread: 16-bit elements take half as many registers again


def release_buffers(kernel: KernelIR) -> None:
    for block in blocks_of(kernel.body):
        held = [op.attributes["buffer"] for op in block.ops if op.opcode == "allocate"]
        for at in reversed(range(len(block.ops) if held else 0)):
            touched, location = buffers_of(block.ops[at]), block.ops[at].location
            if freed := [buffer for buffer in held if buffer in touched]:
                held = [buffer for buffer in held if buffer not in touched]
                end = _end_of(block, at)
                block.ops[end:end] = [make_op("release", [], location, buffer=buffer) for buffer in freed]


def free_slots(kernel: KernelIR) -> None:
    """A ring's slot is handed back after its last use. `place_waits` holds that back while a dot still reads it."""
    for block in blocks_of(kernel.body):
        for take in [op for op in block.ops if op.opcode == "take_slot"]:
            users = [
                (at, op) for at, outer in enumerate(block.ops) for op in within(outer) if take.result in op.operands
            ]
            after_reads = any(op.opcode == "read_shared" for _, op in users)
            free = make_op("free_slot", [take.result], take.location, **take.attributes, after_reads=after_reads)
            end = 1 + (users[-1][0] if users else block.ops.index(take))
            block.ops.insert(_past_store(kernel, block, end) if after_reads else end, free)


def _past_store(kernel: KernelIR, block: Block, end: int) -> int:
    """A tile that would not fit beside the sums that it joins is read a piece at a time, as those are stored."""
    at = next(
        at for at in range(end, len(block.ops)) if block.ops[at].opcode == "yield" or not is_arithmetic(block.ops[at])
    )
    if block.ops[at].opcode != "descriptor_store":
        return end
    return at + 1 if block.ops[at].operands[-1].type.numel > _MOST_BESIDE_A_TILE * kernel.cta.block_threads else end


def _end_of(block: Block, at: int) -> int:
    """A release waits for the `wgmma` that reads the buffer. So it goes where the result or the memory is needed."""
    if block.ops[at].opcode != "wgmma":
        return at + 1
    running = block.ops[at].result
    for end, op in enumerate(block.ops[at + 1 :], at + 1):
        if op.opcode == "wgmma" and op.operands[2] is running:
            running = op.result
        elif running in op.operands or op.opcode in ("allocate", "yield") or op.opcode in CONTROL_FLOW:
            return end
    return len(block.ops)


class _InFlight(NamedTuple):
    copy: Op
    group: int  # how many its block has committed before


def wait_for_copies(kernel: KernelIR) -> None:
    """For those outside rings: before their first use, and before any write that could change their source."""
    for block in blocks_of(kernel.body):
        ops, block.ops, committed = block.ops, [], 0
        copying: list[_InFlight] = []
        for at, op in enumerate(ops):
            wait = Writer(kernel.facts, op.location)
            needed = [c.group for c in copying if any(_needs(kernel, each, c.copy) for each in read_together(ops, at))]
            if needed and op.attributes.get("pipelined") and iterations_of(op):
                copying = [each for each in copying if each.group > max(needed)]  # its first wait covers older copies
            elif needed:
                # The reads that follow at once share this wait.
                soon = list(takewhile(_is_quick, ops[at + 1 :]))
                last = max(needed + [c.group for c in copying if any(_needs(kernel, each, c.copy) for each in soon)])
                wait.op("wait_copies", pending=committed - last - 1)
                wait.op("barrier", reason="wait_for_copies: the copies of all threads have arrived")
                copying = [each for each in copying if each.group > last]
            # After a pipelined loop, in case it has no iteration.
            block.ops += [op, *wait.ops] if op.attributes.get("pipelined") else [*wait.ops, op]
            committed += op.opcode == "commit_copies"
            if op.opcode == "copy" and op.attributes["buffer"].slots == 1:
                copying.append(_InFlight(op, committed))


def _is_quick(op: Op) -> bool:
    return is_arithmetic(op) or op.opcode in ("read_shared", "release", "wgmma")


def _needs(kernel: KernelIR, op: Op, copy: Op) -> bool:
    if copy.attributes["buffer"] in buffers_of(op):
        return True
    source = kernel.alias_groups[copy.operands[2]]
    for write in (inner for inner in within(op) if OPS[inner.opcode].effect & Effect.WRITE):
        if write.opcode != "store" or not source.isdisjoint(kernel.alias_groups[write.operands[0]]):
            return True
    return False
