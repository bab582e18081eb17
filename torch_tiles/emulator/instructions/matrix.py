"""Tensor-core multiplication, and the loads and stores of its fragments.

A register of a warp holds a tile of 8 rows by 4 words: lane `4 * row + word` has that word. An A fragment's
registers run down its 16 rows and then along K. A B fragment is held transposed, and its registers run along K.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.instructions.access import addresses_of, assemble, deposit, fetch
from torch_tiles.emulator.instructions.barrier import whole_groups
from torch_tiles.emulator.kernel import TYPES, WARP, Array, Instruction
from torch_tiles.emulator.memory import WINDOWS, Access
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

DEPTHS = {"m16n8k4": 4, "m16n8k8": 8, "m16n8k16": 16, "m16n8k32": 32}
MMA = (
    "{m16n8k8,m16n8k16}.row.col.{f32.f16.f16.f32,f16.f16.f16.f16,f32.bf16.bf16.f32}",
    "{m16n8k4,m16n8k8}.row.col.f32.tf32.tf32.f32",
    "{m16n8k16,m16n8k32}.row.col{,.satfinite}.s32.{s8,u8}.{s8,u8}.s32",
    "m16n8k32.row.col.f32.{e4m3,e5m2}.{e4m3,e5m2}.f32",
)


def _whole_warps(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    return whole_groups(waiting, WARP)


def fragment_sizes(form: Form) -> tuple[int, int, int]:
    """How many registers hold A, B and the accumulator."""
    words = DEPTHS[form.pick(DEPTHS)] * TYPES[form.types[1]].itemsize // 16
    return 2 * words, words, TYPES[form.types[0]].itemsize


def _tiles(batch: Batch, slots: list[int], name: str) -> Array:
    """Give the registers' values, indexed by register, warp, row and column."""
    stored = np.concatenate([batch.read_all(slot, TYPES["b32"]) for slot in slots]).view(TYPES[name])
    values = FORMATS[name].decode(stored) if name in FORMATS else stored.astype(np.float64)
    return values.reshape(len(slots), batch.size // WARP, 8, -1)


@effect(" ".join(f"mma.sync.aligned.{variant}" for variant in MMA), _whole_warps)
def _multiply(form: Form, instruction: Instruction) -> Step:
    """Sum in float64 and round once. The ISA leaves the order and the rounding open."""
    (a_size, b_size, c_size), (result, a_type, b_type, _) = fragment_sizes(form), form.types
    expect_operands(instruction, c_size, a_size + b_size + c_size)
    inputs, per_half = instruction.inputs, c_size // 2

    def step(batch: Batch) -> None:
        warps = batch.size // WARP
        a = _tiles(batch, inputs[:a_size], a_type).reshape(b_size, 2, warps, 8, -1)
        b = _tiles(batch, inputs[a_size:-c_size], b_type)
        product = a.transpose(2, 1, 3, 0, 4).reshape(warps, 16, -1) @ b.transpose(1, 0, 3, 2).reshape(warps, -1, 8)
        # A lane has two neighbouring columns of a row in each half, in one register or two.
        columns = product.reshape(warps, 2, 8, 4, per_half, -1).transpose(1, 4, 0, 2, 3, 5)
        total = columns.reshape(c_size, -1) + _tiles(batch, inputs[-c_size:], result).reshape(c_size, -1)
        if result == "s32":
            total = (np.clip(total, -(2**31), 2**31 - 1) if "satfinite" in form else total).astype(np.int64)
        stored = total.astype(np.int32) if result == "s32" else FORMATS[result].encode(total)
        for slot, words in zip(instruction.outputs, stored.view(np.uint32), strict=True):
            batch.write(slot, words)

    return step


@effect("ldmatrix.sync.aligned.m8n8.{x1,x2,x4}{,.trans}{,.shared}.b16", _whole_warps)
def _load_matrices(form: Form, instruction: Instruction) -> Step:
    count, access = int(form.pick(("x1", "x2", "x4"))[1]), Access(instruction, "read", form.pick(WINDOWS), 16)
    expect_operands(instruction, count, 1)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        # Eight lanes give the addresses of each matrix's rows.
        addresses, threads = (
            each.reshape(-1, WARP)[:, : 8 * count].ravel() for each in (addresses_of(batch, instruction), batch.threads)
        )
        places = batch.memory.locate(access, addresses, threads)
        rows = assemble(threads.size, places, [fetch(batch, access, place) for place in places])
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        for index, slot in enumerate(instruction.outputs):
            matrix = matrices[:, index].swapaxes(1, 2) if "trans" in form else matrices[:, index]
            batch.write_running(slot, matrix.ravel().view(np.uint32))

    return step


@effect("stmatrix.sync.aligned.m8n8.{x1,x2,x4}{,.trans}.shared.b16", _whole_warps)
def _store_matrices(form: Form, instruction: Instruction) -> Step:
    count, access = int(form.pick(("x1", "x2", "x4"))[1]), Access(instruction, "write", "shared", 16)
    expect_operands(instruction, 0, 1 + count)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        addresses, threads = (
            each.reshape(-1, WARP)[:, : 8 * count].ravel() for each in (addresses_of(batch, instruction), batch.threads)
        )
        words = [batch.read_running(slot, TYPES["b32"]).reshape(-1, WARP) for slot in instruction.inputs[1:]]
        matrices = np.stack(words, axis=1).view(np.uint16).reshape(-1, 8, 8)
        rows = np.ascontiguousarray(matrices.swapaxes(1, 2) if "trans" in form else matrices)
        (place,) = batch.memory.locate(access, addresses, threads)
        deposit(batch, access, place, rows.view("V16").ravel())

    return step
