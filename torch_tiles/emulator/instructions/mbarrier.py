"""Memory barrier objects that count arrivals and bytes, and the stores from other blocks that they count."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.instructions.access import addresses_of, deposit, describe_access, locate
from torch_tiles.emulator.kernel import SHARED_START, TYPES, UNSIGNED, Array, Fault, Instruction
from torch_tiles.emulator.mbarriers import MBARRIER_BYTES
from torch_tiles.emulator.memory import WINDOWS, Access
from torch_tiles.emulator.ordering import THREAD_BITS, Signal
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

_PHASE_SHIFT, _PHASES_APART = 24, 128  # A signal's key has the low bits of the phase above any shared address.


def mbarriers_at(batch: Batch, instruction: Instruction, space: str, addresses: Array, threads: Array) -> Array:
    """Give the numbers of the mbarriers, which each of the threads must know to be set up."""
    numbers, ordering = _numbers(batch, instruction, space, addresses, threads), batch.ordering
    ready = batch.mbarriers.counts[numbers] > 0
    if ready.all():
        ready = ordering.ordered_by_barrier(batch.mbarriers.initialized[numbers], threads)
        if ordering.cluster_horizon.size:  # With fence.mbarrier_init, even a relaxed cluster barrier will do.
            ready |= ordering.cluster_horizon[threads] > 0
    if not ready.all():
        raise Fault("an mbarrier is used before mbarrier.init, or with no barrier after that", threads[ready.argmin()])
    return numbers


def count_bytes(batch: Batch, numbers: Array, size: int, threads: Array) -> None:
    """This many bytes from each of the threads have arrived."""
    np.subtract.at(batch.mbarriers.bytes, numbers, size)
    _release(batch, numbers, threads)


def _numbers(batch: Batch, instruction: Instruction, space: str, addresses: Array, threads: Array) -> Array:
    (place,) = batch.memory.locate(Access(instruction, "use of an mbarrier", space, MBARRIER_BYTES), addresses, threads)
    return place.offsets // MBARRIER_BYTES


def _named(batch: Batch, instruction: Instruction, space: str = "shared", operand: int = 0) -> Array:
    batch.ordering.tick(instruction)
    return mbarriers_at(batch, instruction, space, addresses_of(batch, instruction, operand), batch.threads)


def _signal(batch: Batch, numbers: Array, phases: Array, threads: Array, releases: bool) -> None:
    """A wait acquires what was released in the phase that it sees complete, and nothing later."""
    keys = ~(numbers * MBARRIER_BYTES + (phases % _PHASES_APART << _PHASE_SHIFT)) - (batch.first_block << THREAD_BITS)
    writes = np.full(numbers.size, releases)
    batch.ordering.log.append(Signal(batch.ordering.now, threads, keys, not releases, writes, not releases, releases))


def _release(batch: Batch, numbers: Array, threads: Array) -> None:
    _signal(batch, numbers, batch.mbarriers.phases[numbers], threads, releases=True)
    batch.mbarriers.advance(numbers)
    batch.wake()


@effect("mbarrier.init.shared.b64")
def _initialize(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 2)

    def step(batch: Batch) -> None:
        batch.ordering.tick(instruction)
        numbers = _numbers(batch, instruction, "shared", addresses_of(batch, instruction), batch.threads)
        counts = batch.read_running(instruction.inputs[1], TYPES["u32"])
        batch.mbarriers.initialize(numbers, counts, batch.ordering.stamp(batch.threads))

    return step


@effect("mbarrier.inval.shared.b64")
def _invalidate(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 1)

    def step(batch: Batch) -> None:
        batch.mbarriers.counts[_named(batch, instruction)] = 0

    return step


@effect("fence.mbarrier_init.release.cluster")
def _publish(form: Form, instruction: Instruction) -> Step:
    return lambda batch: None


@effect("mbarrier.arrive.{expect_tx.shared,shared,shared::cluster}.b64")
def _arrive(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 1 + ("expect_tx" in form))

    def step(batch: Batch) -> None:
        numbers, mbarriers = _named(batch, instruction, form.pick(WINDOWS)), batch.mbarriers
        for slot in instruction.inputs[1:]:
            np.add.at(mbarriers.bytes, numbers, batch.read_running(slot, TYPES["s32"]))
        np.subtract.at(mbarriers.arrivals, numbers, 1)
        if (extra := mbarriers.arrivals[numbers] < 0).any():
            detail = mbarriers.describe(numbers[extra.argmax()])
            raise Fault(
                "more threads arrive at an mbarrier than its phase takes", batch.threads[extra.argmax()], detail
            )
        batch.write(instruction.outputs[0], np.zeros(1, np.uint64))  # The token is opaque.
        _release(batch, numbers, batch.threads)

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
        count_bytes(batch, _named(batch, instruction, "shared::cluster", operand=1), access.width, batch.threads)

    return step


def awaited(batch: Batch, instruction: Instruction) -> Array:
    """For every thread, the number of the mbarrier that it would wait for. Idle threads may give any."""
    offsets = batch.read_all(instruction.inputs[0], TYPES["s32"]) + instruction.offsets[0] - SHARED_START
    numbers = (np.arange(batch.size) // batch.block_size * batch.memory.shared.stride + offsets) // MBARRIER_BYTES
    return numbers.clip(0, batch.mbarriers.counts.size - 1)


def _complete(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    numbers, parity = awaited(batch, instruction), batch.read_all(instruction.inputs[1], TYPES["u32"])
    return waiting & ((batch.mbarriers.phases[numbers] % 2 != parity) | (batch.mbarriers.counts[numbers] == 0))


@effect("mbarrier.try_wait.parity{,.acquire.cluster}.shared.b64", _complete)
def _wait(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)

    def step(batch: Batch) -> None:
        numbers, threads = _named(batch, instruction), batch.threads
        batch.mbarriers.observe(numbers, threads - batch.all_threads[0])
        _signal(batch, numbers, batch.mbarriers.phases[numbers] - 1, threads, releases=False)
        batch.write(instruction.outputs[0], np.ones(1, bool))

    return step
