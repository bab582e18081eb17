"""The copy engine (TMA): boxes of an array to and from shared memory, and the tensor maps that describe them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.async_proxy import PIECE, Fills
from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.instructions.access import addresses_of, deposit, fetch, locate, race
from torch_tiles.emulator.instructions.atomic import UPDATES
from torch_tiles.emulator.instructions.mbarrier import count_bytes, mbarriers_at
from torch_tiles.emulator.kernel import TYPES, Array, Fault, Instruction
from torch_tiles.emulator.memory import PARAMETER_WINDOW, RANK_SHIFT, WINDOW_SHIFT, Access, Place
from torch_tiles.emulator.races import Conflict
from torch_tiles.emulator.table import Form, Function, Step, effect, expect_operands, function_of
from torch_tiles.emulator.tensor_maps import FIELDS, TENSOR_MAP_BYTES, Box

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

RANKS = ("1d", "2d", "3d", "4d", "5d")
_RANK = f"{{{','.join(RANKS)}}}"
_UPDATED_TYPES = {
    "add": ("u32", "s32", "u64", "f32", "f16", "bf16"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16")),
    **dict.fromkeys(("and", "or", "xor"), ("u32", "s32", "u64")),
}
_OWN_BLOCK = 2**RANK_SHIFT - 1


def _boxes(batch: Batch, instruction: Instruction, operand: int, rank: int) -> Iterator[tuple[int, int, Box]]:
    """For each running thread: its place among them, its number, and its box."""
    first = len(instruction.offsets)
    corners = np.stack([batch.read_running(slot, TYPES["s32"]) for slot in instruction.inputs[first : first + rank]], 1)
    maps = addresses_of(batch, instruction, operand).tolist()
    for at, (thread, address, corner) in enumerate(zip(batch.threads.tolist(), maps, corners.tolist(), strict=True)):
        batch.ordering.tick(instruction)
        yield at, thread, Box(_tensor_map(batch, address, thread), corner, thread)


def _tensor_map(batch: Batch, address: int, thread: int) -> bytes:
    if address >> WINDOW_SHIFT == PARAMETER_WINDOW:
        return batch.launch.parameters[address & 2**WINDOW_SHIFT - 1 :][:TENSOR_MAP_BYTES]
    current = _map_in_memory(batch, address, thread)
    if batch.acquired_maps.get((thread, address)) != current:
        raise Fault("a copy uses a tensor map that its thread has not acquired with fence.proxy.tensormap", thread)
    return current


def _map_in_memory(batch: Batch, address: int, thread: int) -> bytes:
    access, starts = Access(batch.instruction, "read", "global", PIECE), np.arange(0, TENSOR_MAP_BYTES, PIECE)
    if address % TENSOR_MAP_BYTES:
        raise Fault(f"a tensor map must start on a multiple of {TENSOR_MAP_BYTES} bytes", thread)
    (place,) = batch.memory.locate(access, address + starts, np.full(starts.size, thread))
    return fetch(batch, access, place).tobytes()


def _in_global(batch: Batch, box: Box, thread: int, verb: str) -> Iterator[tuple[Access, Place, Array]]:
    """The parts of a box that lie inside the array, each with its items' places in the box."""
    for width, elements in box.parts(writes=verb != "read"):
        access = Access(batch.instruction, verb, "global", width)
        for place in batch.memory.locate(access, box.addresses[elements], np.full(elements.size, thread)):
            yield access, place, elements[place.chosen] * box.itemsize // width


def _in_shared(batch: Batch, access: Access, addresses: Array, thread: int) -> Place:
    return batch.memory.shared.locate(access, addresses, np.full(addresses.size, thread))


@effect(
    f"cp.async.bulk.tensor.{_RANK}.{{shared,shared::cluster,shared::cluster.multicast::cluster}}"
    ".global.mbarrier::complete_tx::bytes"
)
def _load(form: Form, instruction: Instruction) -> Step:
    rank, multicast = 1 + RANKS.index(form.pick(RANKS)), "multicast::cluster" in form
    expect_operands(instruction, 0, 3 + rank + multicast)
    writing = Access(instruction, "write", "shared::cluster", PIECE)

    def step(batch: Batch) -> None:
        shared, starts, mbarriers = batch.memory.shared, *(addresses_of(batch, instruction, at) for at in (0, 2))
        masks = batch.read_running(instruction.inputs[-1], TYPES["u16"]) if multicast else None
        batch.fills = fills = batch.fills or Fills(shared.data.size)
        for at, thread, box in _boxes(batch, instruction, 1, rank):
            data = np.full(box.nbytes // 2, box.padding)
            for access, place, items in _in_global(batch, box, thread, "read"):
                values = fetch(batch, access, place)
                data.view(values.dtype)[items] = values
            if box.element == "tf32":
                data = FORMATS["tf32"].encode(FORMATS["f32"].decode(data.view(np.float32))).view(data.dtype)
            addresses, threads = box.shared_addresses(int(starts[at]) & _OWN_BLOCK, thread), np.array([thread])
            blocks = [int(starts[at]) & ~_OWN_BLOCK]
            if masks is not None:
                blocks = [peer + 1 << RANK_SHIFT for peer in range(16) if masks[at] >> peer & 1]
            for block in blocks:
                place = _in_shared(batch, writing, addresses | block, thread)
                named = mbarriers[at : at + 1] & _OWN_BLOCK | block
                (number,) = numbers = mbarriers_at(batch, instruction, writing.space, named, threads)
                try:
                    shared.tracker.fill(place.offsets, PIECE, place.threads, data)
                except Conflict as conflict:
                    raise race(batch, writing, place, conflict) from None
                fills.note(place.offsets, batch.ordering.stamp(threads)[0], number, batch.mbarriers.phases[number])
                count_bytes(batch, numbers, box.nbytes, threads)

    return step


def _reduction(kind: str, element: str) -> Function:
    if "f" not in element:
        return UPDATES[kind]
    return function_of(f"{kind}.{element}")


@effect(
    f"cp.async.bulk.tensor.{_RANK}.global.shared.bulk_group "
    f"cp.reduce.async.bulk.tensor.{_RANK}.global.shared.{{add,min,max,and,or,xor}}.bulk_group"
)
def _store(form: Form, instruction: Instruction) -> Step:
    rank, kind = 1 + RANKS.index(form.pick(RANKS)), form.pick(UPDATES)
    expect_operands(instruction, 0, 2 + rank)
    reading = Access(instruction, "read", "shared", PIECE)

    def update(batch: Batch, box: Box, access: Access, place: Place, values: Array) -> None:
        dtype, count = TYPES[box.element], access.width // box.itemsize
        cells, indices = (
            place.region.data.view(dtype),
            (place.offsets[:, None] // box.itemsize + np.arange(count)).ravel(),
        )
        cells[indices] = _reduction(kind, box.element)(cells[indices], values.view(dtype)).view(dtype)
        try:
            if shadow := place.region.shadow:
                shadow.atomic(place.offsets, access.width, place.threads, True, np.ones(place.threads.size, bool))
        except Conflict as conflict:
            raise race(batch, access, place, conflict) from None

    def step(batch: Batch) -> None:
        starts = addresses_of(batch, instruction, 1)
        for at, thread, box in _boxes(batch, instruction, 0, rank):
            if kind and box.element not in _UPDATED_TYPES[kind]:
                raise Fault(f"the copy engine has no {kind} for a tensor map of {box.element}", thread)
            if min(box.corner) < 0:
                raise Fault(f"a copy to global memory cannot start at a negative place, {box.corner[::-1]}", thread)
            source = _in_shared(batch, reading, box.shared_addresses(int(starts[at]), thread), thread)
            data = fetch(batch, reading, source)
            batch.bulk_reads.start(batch, reading, source)
            for access, place, items in _in_global(batch, box, thread, "atomic" if kind else "write"):
                values = data.view(place.region.items(access.width).dtype)[items]
                update(batch, box, access, place, values) if kind else deposit(batch, access, place, values)

    return step


@effect("cp.async.bulk.commit_group")
def _commit(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.bulk_reads.committed[batch.lanes] += 1

    return step


@effect("cp.async.bulk.wait_group{,.read}")
def _wait(form: Form, instruction: Instruction) -> Step:
    """The reads count as made now, so another thread may write there only after a barrier that follows this."""
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        for reading in batch.bulk_reads.wait(batch, int(batch.registers[instruction.inputs[0]][0])):
            fetch(batch, reading.access, reading.place)

    return step


@effect(
    "tensormap.replace.tile.{global_address,global_stride}.shared.b1024.b64 tensormap.replace.tile."
    "{rank,box_dim,global_dim,element_stride,elemtype,interleave_layout,swizzle_mode,fill_mode}.shared.b1024.b32"
)
def _replace(form: Form, instruction: Instruction) -> Step:
    field, offset = FIELDS.fields[form.pick(FIELDS.names)][:2]  # type: ignore[index]
    expect_operands(instruction, 0, 2 + len(field.shape))
    access = Access(instruction, "write", "shared", field.base.itemsize)

    def step(batch: Batch) -> None:
        (place,) = locate(batch, access)
        dim = int(batch.registers[instruction.inputs[1]][0]) if field.shape else 0
        place = place._replace(offsets=place.offsets + offset + dim * access.width)
        deposit(batch, access, place, batch.read_running(instruction.inputs[-1], field.base))

    return step


@effect("fence.proxy.tensormap::generic.release.gpu")
def _release_maps(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        batch.map_fences[batch.lanes] = batch.ordering.now

    return step


@effect("fence.proxy.tensormap::generic.acquire.gpu")
def _acquire_map(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 2)
    access = Access(instruction, "read", "global", PIECE)

    def step(batch: Batch) -> None:
        for place in locate(batch, access):
            if shadow := place.region.shadow:
                times, writers = np.divmod(shadow.last_writes(place.offsets, PIECE).max(axis=1), 2**32)
                unreleased = batch.map_fences.take(writers - batch.all_threads[0], mode="clip") < times
                if unreleased.any():
                    message = "a tensor map is acquired, and no fence.proxy.tensormap has released the write to it"
                    raise Fault(message, place.threads[unreleased.argmax()])
        for thread, address in zip(batch.threads.tolist(), addresses_of(batch, instruction).tolist(), strict=True):
            batch.acquired_maps[thread, address] = _map_in_memory(batch, address, thread)

    return step
