"""Memory barrier objects that count bytes, and the stores from other blocks that they count.

An object's state is kept beside shared memory, not in it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.instructions.access import addresses_of, deposit, describe_access, locate
from torch_tiles.emulator.kernel import SHARED_START, TYPES, UNSIGNED, Array, Fault, Instruction
from torch_tiles.emulator.memory import Access
from torch_tiles.emulator.ordering import THREAD_BITS, Signal
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

OBJECT_BYTES = 8
# The rows of `Batch.mbarriers`: what this phase still awaits, its parity, and each phase's arrivals (0 if not set up).
ARRIVALS, BYTES, PARITY, COUNT = range(4)


def _objects(batch: Batch, instruction: Instruction, space: str, operand: int = 0, fresh: bool = False) -> Array:
    """Give the column of `Batch.mbarriers` that each running thread names."""
    access = Access(instruction, "use of an mbarrier", space, OBJECT_BYTES)
    (place,) = batch.memory.locate(access, addresses_of(batch, instruction, operand), batch.threads)
    columns = place.offsets // OBJECT_BYTES
    if not fresh and not (ready := batch.mbarriers[COUNT, columns] > 0).all():
        raise Fault("an mbarrier is used before mbarrier.init", batch.threads[ready.argmin()])
    return columns


def _signal(batch: Batch, columns: Array, releases: bool) -> None:
    keys = ~(columns * OBJECT_BYTES) - (batch.first_block << THREAD_BITS)
    writes = np.full(columns.size, releases)
    batch.ordering.log.append(
        Signal(batch.ordering.now, batch.threads, keys, not releases, writes, not releases, releases)
    )
    batch.wake()


def _advance(batch: Batch, columns: Array) -> None:
    """Start the next phase of each object that awaits nothing more."""
    complete = np.unique(columns[~batch.mbarriers[:PARITY, columns].any(axis=0)])
    batch.mbarriers[PARITY, complete] ^= 1
    batch.mbarriers[ARRIVALS, complete] = batch.mbarriers[COUNT, complete]
    _signal(batch, columns, releases=True)


@effect("mbarrier.init.shared.b64")
def _initialize(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 2)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        columns = _objects(batch, instruction, "shared", fresh=True)
        batch.mbarriers[:, columns] = 0
        count = batch.read_running(instruction.inputs[1], TYPES["u32"])
        batch.mbarriers[ARRIVALS, columns] = batch.mbarriers[COUNT, columns] = count

    return step


@effect("mbarrier.inval.shared.b64")
def _invalidate(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        batch.mbarriers[COUNT, _objects(batch, instruction, "shared")] = 0

    return step


@effect("fence.mbarrier_init.release.cluster")
def _publish(form: Form, instruction: Instruction) -> Step:
    return lambda batch: None


@effect("mbarrier.arrive.expect_tx.shared.b64")
def _expect(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        columns = _objects(batch, instruction, "shared")
        np.add.at(batch.mbarriers[BYTES], columns, batch.read_running(instruction.inputs[1], TYPES["s32"]))
        np.subtract.at(batch.mbarriers[ARRIVALS], columns, 1)
        batch.write(instruction.outputs[0], np.zeros(1, np.uint64))  # The token is opaque.
        _advance(batch, columns)

    return step


@effect("st.async.shared::cluster.mbarrier::complete_tx::bytes.{b32,b64}")
def _send(form: Form, instruction: Instruction) -> Step:
    access = describe_access(form, instruction, "write")
    expect_operands(instruction, 0, 3)

    def step(batch: Batch) -> None:
        (place,) = locate(batch, access)
        if batch.poison.active:
            batch.poison.store(place, instruction.inputs[2:], access.width)
        deposit(batch, access, place, batch.read_running(instruction.inputs[2], UNSIGNED[access.width]))
        columns = _objects(batch, instruction, "shared::cluster", operand=1)
        np.subtract.at(batch.mbarriers[BYTES], columns, access.width)
        batch.ordering.tick(instruction)
        _advance(batch, columns)

    return step


def _complete(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    offsets = batch.read_all(instruction.inputs[0], TYPES["s32"]) + instruction.offsets[0] - SHARED_START
    columns = (np.arange(batch.size) // batch.block_size * batch.memory.shared.stride + offsets) // OBJECT_BYTES
    parity, count = batch.mbarriers[PARITY:].take(columns, axis=1, mode="clip")
    return waiting & ((parity != batch.read_all(instruction.inputs[1], TYPES["u32"])) | (count == 0))


@effect("mbarrier.try_wait.parity.acquire.cluster.shared.b64", _complete)
def _wait(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        _signal(batch, _objects(batch, instruction, "shared"), releases=False)
        batch.write(instruction.outputs[0], np.ones(1, bool))

    return step
