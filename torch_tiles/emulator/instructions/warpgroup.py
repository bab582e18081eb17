"""Hopper's asynchronous multiplication by groups of four warps, from operands that descriptors point at.

A descriptor's operand is a grid of 16-byte pieces. With a swizzle of w bytes, piece p of row r lies at

    plain   = start + r // 8 * stride + r % 8 * w + p * 16 // w * leading + p * 16 % w
    address = plain ^ (plain >> 7) * 16 % w

Rows run along M or N and pieces along K, or the other way round if the operand is transposed. The product is made at
once. Its wait then checks that the operands stayed as they were; `in_flight.py` checks the registers.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.instructions.access import fetch
from torch_tiles.emulator.instructions.barrier import whole_groups
from torch_tiles.emulator.kernel import TYPES, WARP, Array, Fault, Instruction
from torch_tiles.emulator.memory import Access, Place
from torch_tiles.emulator.ordering import THREAD_BITS, THREAD_MASK
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

GROUP = 4 * WARP
ROWS = 64
PIECE = 16
SWIZZLE_BYTES = np.array([0, 128, 64, 32])
COLUMNS = ",".join(map(str, range(16, 257, 16)))
VARIANTS = "k16.f32.f16.f16,k16.f32.bf16.bf16,k8.f32.tf32.tf32,k32.f32.e4m3.e4m3,k32.f32.e5m2.e5m2"


class Reading(NamedTuple):
    """Shared memory that a multiplication may still be reading."""

    groups: Array  # How many groups each thread had committed.
    time: int
    access: Access
    place: Place


def _whole_warpgroups(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    if batch.block_size % GROUP:
        raise Fault(f"wgmma needs whole groups of four warps, and a block has {batch.block_size} threads", 0)
    return whole_groups(waiting, GROUP)


def _addresses(descriptors: Array, rows: int, pieces: int, thread: int) -> Array:
    """Indexed by warpgroup, row and piece."""
    start, leading, stride = ((descriptors >> shift & 0x3FFF)[:, None, None] * PIECE for shift in (0, 16, 32))
    width = SWIZZLE_BYTES[descriptors >> 62 & 3][:, None, None]
    if not width.all() or (descriptors >> 49 & 7).any():
        raise Fault("the emulator knows only wgmma descriptors with a swizzle and no base offset", thread)
    row, along = np.arange(rows)[:, None], np.arange(pieces) * PIECE
    plain = start + row // 8 * stride + row % 8 * width + along // width * leading + along % width
    return plain ^ (plain >> 7) * PIECE % width


def _shared_operand(batch: Batch, access: Access, slot: int, size: int, name: str, transposed: bool) -> Array:
    """Give the values, indexed by warpgroup, M or N, and K."""
    descriptors, threads = batch.read_running(slot, TYPES["s64"]).reshape(-1, GROUP), batch.threads
    if (differs := descriptors != descriptors[:, :1]).any():
        raise Fault("the threads of a warpgroup give wgmma different descriptors", threads[differs.argmax()])
    rows, pieces = (16, size // 8) if transposed else (size, 2)
    addresses = _addresses(descriptors[:, 0], rows, pieces, threads[0])
    readers = threads.reshape(-1, GROUP)[:, np.arange(rows * pieces) % GROUP].ravel()
    (place,) = batch.memory.locate(access, addresses.ravel(), readers)
    stored = fetch(batch, access, place).view(TYPES[name]).reshape(len(addresses), rows, -1)
    stamps = batch.memory.shared.tracker.last_writes(place.offsets, PIECE)
    writers = (stamps & THREAD_MASK) - batch.all_threads[0]
    if (unfenced := batch.proxy_fences[writers] < stamps >> THREAD_BITS).any():
        where = place.region.describe(int(place.offsets[unfenced.any(axis=1).argmax()]))
        raise Fault(f"wgmma reads {where}, and no fence.proxy.async follows the write to it", threads[0])
    groups = batch.product_groups[readers - batch.all_threads[0]]
    batch.readings.append(Reading(groups, batch.ordering.now, access, place))
    values = FORMATS[name].decode(stored)
    return values.swapaxes(1, 2) if transposed else values


def _register_operand(batch: Batch, slots: list[int], name: str) -> Array:
    """Each warp holds 16 rows, as for `mma`."""
    words = np.stack([batch.read_running(slot, TYPES["b32"]) for slot in slots])
    values = FORMATS[name].decode(words.view(TYPES[name])).reshape(2, 2, batch.count // WARP, 8, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(batch.count // GROUP, ROWS, -1)


@effect(f"wgmma.mma_async.sync.aligned.m64n{{{COLUMNS}}}{{{VARIANTS}}}", _whole_warpgroups)
def _multiply(form: Form, instruction: Instruction) -> Step:
    """Sum in float64 and round once. The hardware keeps fewer bits, above all for fp8."""
    columns, name = int(re.findall(r"m64n(\d+)", form.name)[0]), form.types[1]
    outputs, inputs, flips = (
        instruction.outputs,
        instruction.inputs[: -len(instruction.outputs)],
        TYPES[name].itemsize == 2,
    )
    expect_operands(instruction, columns // 2, *(columns // 2 + count for count in (5 + 2 * flips, 8 + flips)))
    a_size = 1 if len(inputs) == 5 + 2 * flips else 4
    b_slot, adds, *immediates = inputs[a_size:]
    access = Access(instruction, "read", "shared", PIECE)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        a_sign, b_sign, *transposed = (int(batch.read(slot, TYPES["s32"])[0]) for slot in immediates)
        if a_size == 1:
            a = _shared_operand(batch, access, inputs[0], ROWS, name, flips and bool(transposed[0]))
        else:
            a = _register_operand(batch, inputs[:a_size], name)
        b = _shared_operand(batch, access, b_slot, columns, name, flips and bool(transposed[-1]))
        product = a_sign * b_sign * (a @ b.swapaxes(1, 2))
        # By warp, half of its rows, row, eight columns, lane and neighbour.
        total = product.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(outputs), -1)
        before = np.stack([batch.read_running(slot, TYPES["f32"]) for slot in outputs])
        total = np.where(batch.read_running(adds, TYPES["pred"]), total + before, total)
        for slot, values in zip(outputs, FORMATS["f32"].encode(total), strict=True):
            batch.write_running(slot, values)

    return step


@effect("wgmma.fence.sync.aligned", _whole_warpgroups)
def _fence(form: Form, instruction: Instruction) -> Step:
    return lambda batch: None


@effect("wgmma.commit_group.sync.aligned", _whole_warpgroups)
def _commit(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.product_groups[batch.lanes] += 1

    return step


@effect("wgmma.wait_group.sync.aligned", _whole_warpgroups)
def _wait(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        allowed = int(batch.registers[instruction.inputs[0]][0])
        readings, batch.readings = batch.readings, []
        for reading in readings:
            lanes = reading.place.threads - batch.all_threads[0]
            done = batch.mask[lanes] & (reading.groups < batch.product_groups[lanes] - allowed)
            if done.any():
                _finish(batch, _part(reading, done))
            if not done.all():
                batch.readings.append(_part(reading, ~done))

    return step


def _part(reading: Reading, chosen: Array) -> Reading:
    place = reading.place._replace(offsets=reading.place.offsets[chosen], threads=reading.place.threads[chosen])
    return reading._replace(groups=reading.groups[chosen], place=place)


def _finish(batch: Batch, reading: Reading) -> None:
    """The read counts as made now, so only a barrier after this wait lets another thread write there."""
    place = reading.place
    stamps = batch.memory.shared.tracker.last_writes(place.offsets, PIECE).max(axis=1)
    if (changed := stamps >> THREAD_BITS > reading.time).any():
        where = place.region.describe(int(place.offsets[changed.argmax()]))
        raise Fault(
            f"write at {where} before the wait for a wgmma that reads it", stamps[changed.argmax()] & THREAD_MASK
        )
    fetch(batch, reading.access, place)


@effect("fence.proxy.async{,.shared::cta}")
def _proxy_fence(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        batch.proxy_fences[batch.lanes] = batch.ordering.now

    return step
