"""Hopper's asynchronous multiplication by groups of four warps, from operands that descriptors point at.

A descriptor's operand is a grid of 16-byte pieces. With a swizzle of w bytes, piece p of row r lies at

    plain   = start + r // 8 * stride + r % 8 * w + p * 16 // w * leading + p * 16 % w
    address = plain ^ (plain >> 7) * 16 % w

Rows run along M or N and pieces along K, or the other way round if the operand is transposed. The product is made at
once. Its wait then checks that the operands stayed as they were; `in_flight.py` checks the registers.
"""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.async_proxy import PIECE
from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.instructions.access import fetch
from torch_tiles.emulator.kernel import TYPES, WARP, Array, Fault, Instruction
from torch_tiles.emulator.memory import Access
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

GROUP = 4 * WARP
ROWS = 64
SWIZZLE_BYTES = np.array([0, 128, 64, 32])
COLUMNS = ",".join(map(str, range(16, 257, 16)))
VARIANTS = (
    "k16.f32.f16.f16,k16.f32.bf16.bf16,k8.f32.tf32.tf32,k32.f32.e4m3.e4m3,k32.f32.e5m2.e5m2,k32.s32.s8.s8,k32.s32.u8.u8"
)


def _whole_warpgroups(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    groups = (
        np.arange(batch.size) // batch.block_size * batch.block_size + np.arange(batch.size) % batch.block_size // GROUP
    )
    return waiting & (np.bincount(groups[waiting], minlength=batch.size)[groups] == GROUP)


def _addresses(descriptors: Array, rows: int, pieces: int, thread: int) -> Array:
    """Indexed by warpgroup, row and piece."""
    start, leading, stride = ((descriptors >> shift & 0x3FFF)[:, None, None] * PIECE for shift in (0, 16, 32))
    width = SWIZZLE_BYTES[descriptors >> 62 & 3][:, None, None]
    if not width.all() or (descriptors >> 49 & 7).any():
        raise Fault("the emulator knows only wgmma descriptors with a swizzle and no base offset", thread)
    row, along = np.arange(rows)[:, None], np.arange(pieces) * PIECE
    plain = start + row // 8 * stride + row % 8 * width + along // width * leading + along % width
    return plain ^ (plain >> 7) * PIECE % width


def _decode(stored: Array, name: str) -> Array:
    return FORMATS[name].decode(stored) if name in FORMATS else stored.astype(np.float64)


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
    batch.wgmma_reads.start(batch, access, place)
    values = _decode(stored, name)
    return values.swapaxes(1, 2) if transposed else values


def _register_operand(batch: Batch, slots: list[int], name: str) -> Array:
    """Each warp holds 16 rows, as for `mma`."""
    words = np.stack([batch.read_running(slot, TYPES["b32"]) for slot in slots])
    values = _decode(words.view(TYPES[name]), name).reshape(2, 2, batch.count // WARP, 8, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(batch.count // GROUP, ROWS, -1)


@effect(f"wgmma.mma_async.sync.aligned.m64n{{{COLUMNS}}}{{{VARIANTS}}}", _whole_warpgroups)
def _multiply(form: Form, instruction: Instruction) -> Step:
    """Sum in float64 and round once. The hardware keeps fewer bits, above all for fp8."""
    columns, (result, name, _) = int(re.findall(r"m64n(\d+)", form.name)[0]), form.types
    outputs, inputs = instruction.outputs, instruction.inputs[: -len(instruction.outputs)]
    flips, signs = TYPES[name].itemsize == 2, 2 * (result == "f32")
    with_descriptor, with_fragment = 3 + signs + 2 * flips, 6 + signs + flips
    expect_operands(instruction, columns // 2, columns // 2 + with_descriptor, columns // 2 + with_fragment)
    a_size = 1 if len(inputs) == with_descriptor else 4
    b_slot, adds, *immediates = inputs[a_size:]
    access = Access(instruction, "read", "shared", PIECE)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        numbers = [int(batch.read(slot, TYPES["s32"])[0]) for slot in immediates]
        sign, transposed = math.prod(numbers[:signs]), numbers[signs:]
        if a_size == 1:
            a = _shared_operand(batch, access, inputs[0], ROWS, name, flips and bool(transposed[0]))
        else:
            a = _register_operand(batch, inputs[:a_size], name)
        b = _shared_operand(batch, access, b_slot, columns, name, flips and bool(transposed[-1]))
        product = sign * (a @ b.swapaxes(1, 2))
        # By warp, half of its rows, row, eight columns, lane and neighbour.
        total = product.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(outputs), -1)
        before = np.stack([batch.read_running(slot, TYPES[result]) for slot in outputs])
        total = np.where(batch.read_running(adds, TYPES["pred"]), total + before, total)
        stored = FORMATS[result].encode(total) if signs else total.astype(np.int64).astype(np.int32)
        for slot, values in zip(outputs, stored, strict=True):
            batch.write_running(slot, values)

    return step


@effect("wgmma.fence.sync.aligned", _whole_warpgroups)
def _fence(form: Form, instruction: Instruction) -> Step:
    return lambda batch: None


@effect("wgmma.commit_group.sync.aligned", _whole_warpgroups)
def _commit(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.wgmma_reads.committed[batch.lanes] += 1

    return step


@effect("wgmma.wait_group.sync.aligned", _whole_warpgroups)
def _wait(form: Form, instruction: Instruction) -> Step:
    """The reads count as made now, by whole warps: once any lane has signalled, another thread may write there."""
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        for reading in batch.wgmma_reads.wait(batch, int(batch.registers[instruction.inputs[0]][0])):
            fetch(batch, reading.access, reading.place)
        batch.ordering.tick(instruction)
        warps = batch.threads[::WARP] // WARP
        batch.ordering.warp_barrier(warps, np.ones((warps.size, WARP), bool))

    return step


def _registers_are_free(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    """A group that wants more waits until others have given up as many. Those that exit keep theirs."""
    if not batch.launch.kernel.max_registers:
        raise Fault("setmaxnreg does nothing in a kernel without .maxnreg", batch.all_threads[waiting.argmax()])
    waiting = _whole_warpgroups(batch, instruction, waiting)
    limits = np.where(waiting, int(batch.registers[instruction.inputs[0]][0]), batch.register_limits)
    fits = limits.reshape(-1, batch.block_size).mean(axis=1) <= batch.launch.kernel.max_registers
    return waiting & fits.repeat(batch.block_size)


@effect("setmaxnreg.{inc,dec}.sync.aligned.u32", _registers_are_free)
def _set_register_limit(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        limit, before = int(batch.registers[instruction.inputs[0]][0]), batch.register_limits[batch.lanes]
        if (before > limit if "inc" in form else before < limit).any():
            raise Fault(f"{form.name} cannot go from {before[0]} registers to {limit}", batch.threads[0])
        batch.register_limits[batch.lanes] = limit
        batch.wake()

    return step


@effect("fence.proxy.async{,.shared::cta}")
def _proxy_fence(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        batch.proxy_fences[batch.lanes] = batch.ordering.now

    return step
