"""Instructions by which the lanes of a warp work together."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import TYPES, WARP, Array, Fault, Instruction
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

U32, FULL = TYPES["u32"], 2**WARP - 1
LANES = np.arange(WARP, dtype=np.uint32)


def _ballot(votes: Array) -> Array:
    """Give each thread its warp's votes as bits."""
    return np.packbits(votes, bitorder="little").view(np.uint32).repeat(WARP)


def _members_arrived(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    """The last operand names the lanes to wait for. Those that have exited do not count."""
    if np.count_nonzero(waiting) == batch.living:
        return waiting
    return waiting & (batch.read(instruction.inputs[-1], U32) & _ballot(batch.alive & ~waiting) == 0)


def _members(batch: Batch, instruction: Instruction) -> Array:
    """Give each thread the bits of the lanes that it works with, which must include its own."""
    named = batch.read(instruction.inputs[-1], U32)
    if batch.count == batch.size and (named == FULL).all():
        return named
    members = named & _ballot(batch.mask)
    if (outside := batch.mask & ((members.reshape(-1, WARP) >> LANES).ravel() & 1 == 0)).any():
        raise Fault("a thread is not in the member mask that it gives", batch.all_threads[outside.argmax()])
    return members


@effect("shfl.sync.{up,down,bfly,idx}.b32", _members_arrived)
def _shuffle(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, min(max(len(instruction.outputs), 1), 2), 4)
    value, mode = instruction.inputs[0], form.pick(("up", "down", "bfly", "idx"))

    def step(batch: Batch) -> None:
        b, c = (batch.read(slot, TYPES["s32"]) for slot in instruction.inputs[1:3])
        b, c, lane = *(each.reshape(-1, min(each.size, WARP)) for each in (b & 31, c)), LANES.view(np.int32)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b}.get(mode, lane & segment | b & ~segment)
        valid = source >= limit if mode == "up" else source <= limit
        source = np.where(valid, source, lane)
        indices = (source + np.arange(0, batch.size, WARP)[:, None]).ravel()
        members = _members(batch, instruction)
        if members.size > 1 and (absent := batch.mask & (members >> indices % WARP & 1 == 0)).any():
            raise Fault("a shuffle reads a lane that takes no part in it", batch.all_threads[absent.argmax()])
        batch.write(instruction.outputs[0], batch.read_all(value, U32).take(indices))
        for slot in instruction.outputs[1:]:
            batch.write(slot, np.broadcast_to(valid, (batch.size // WARP, WARP)).ravel())

    return step


@effect("vote.sync.{all.pred,any.pred,uni.pred,ballot.b32}", _members_arrived)
def _vote(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)

    def step(batch: Batch) -> None:
        members = _members(batch, instruction)
        votes = _ballot(batch.read_all(instruction.inputs[0], TYPES["pred"])) & members
        results = {"all": votes == members, "any": votes != 0, "uni": (votes == members) | (votes == 0)}
        batch.write(instruction.outputs[0], results.get(form.pick(results), votes))

    return step


@effect("redux.sync.{add,min,max}.{s32,u32} redux.sync.{and,or,xor}.b32", _members_arrived)
def _reduce(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)
    dtype = TYPES[form.types[0]]
    operations: dict[str, tuple[np.ufunc, int]] = {
        "add": (np.add, 0),
        "min": (np.minimum, np.iinfo(dtype).max),
        "max": (np.maximum, np.iinfo(dtype).min),
        "and": (np.bitwise_and, FULL),
        "or": (np.bitwise_or, 0),
        "xor": (np.bitwise_xor, 0),
    }
    operation, identity = operations[form.pick(operations)]

    def step(batch: Batch) -> None:
        values, members = batch.read_all(instruction.inputs[0], dtype).reshape(-1, WARP), _members(batch, instruction)
        if members.size > 1:
            values = np.where(members[:, None] >> LANES & 1, values.repeat(WARP, axis=0), dtype.type(identity))
        result = operation.reduce(values, axis=1, dtype=dtype)
        batch.write(instruction.outputs[0], result.repeat(batch.size // result.size))

    return step


@effect("elect.sync", _members_arrived)
def _elect(form: Form, instruction: Instruction) -> Step:
    """The lowest lane wins."""
    expect_operands(instruction, 2, 1)

    def step(batch: Batch) -> None:
        members = np.broadcast_to(_members(batch, instruction), batch.size)
        leaders = np.log2(np.maximum(members & -members, 1)).astype(np.uint32)
        batch.write(instruction.outputs[0], leaders)
        batch.write(instruction.outputs[1], leaders == np.arange(batch.size) % WARP)

    return step


@effect("activemask.b32")
def _active_mask(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 0)
    return lambda batch: batch.write(instruction.outputs[0], _ballot(batch.mask))


@effect("bar.warp.sync", _members_arrived)
def _warp_barrier(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        members = np.broadcast_to(_members(batch, instruction), batch.size)
        for bits in np.unique(members[batch.lanes]):
            together = (batch.mask & (members == bits)).reshape(-1, WARP)
            warps = np.flatnonzero(together.any(axis=1))
            batch.ordering.warp_barrier(batch.all_threads[0] // WARP + warps, together[warps])

    return step
