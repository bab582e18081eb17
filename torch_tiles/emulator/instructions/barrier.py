"""Barriers of blocks and clusters, and the order between kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import NAMED_BARRIERS, TYPES, Array, Fault, Instruction
from torch_tiles.emulator.ordering import Signal
from torch_tiles.emulator.table import Form, Step, effect, expect_operands

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

_NAMED_KEYS = -(2**61)  # Where the keys of their signals start, far from those of any address.


def whole_groups(waiting: Array, size: int) -> Array:
    return waiting if waiting.all() else waiting.reshape(-1, size).all(axis=1).repeat(size)


def _whole_blocks(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    if len(instruction.inputs) == 2 and not instruction.outputs:
        barriers, expected = _named(batch, instruction)
        present = batch.named_arrivals + np.bincount(barriers[waiting], minlength=batch.named_arrivals.size)
        return waiting & (present[barriers] >= expected)
    return whole_groups(waiting, batch.block_size)


def _named(batch: Batch, instruction: Instruction) -> tuple[Array, int]:
    """For a barrier with a thread count: each thread's place in `Batch.named_arrivals`, and that count."""
    names = batch.read_all(instruction.inputs[0], TYPES["s32"]) % NAMED_BARRIERS
    return np.arange(batch.size) // batch.block_size * NAMED_BARRIERS + names, int(
        batch.registers[instruction.inputs[1]][0]
    )


@effect("bar.arrive")
def _arrive_at_named(form: Form, instruction: Instruction) -> Step:
    """All who arrive release, and those who also wait acquire."""
    expect_operands(instruction, 0, 2)

    def step(batch: Batch) -> None:
        (barriers, expected), ordering, threads = _named(batch, instruction), batch.ordering, batch.threads
        barriers, arrivals = barriers[batch.lanes], batch.named_arrivals
        np.add.at(arrivals, barriers, 1)
        arrivals[barriers] %= expected
        keys, everyone = _NAMED_KEYS + batch.first_block * NAMED_BARRIERS + barriers, np.ones(threads.size, bool)
        ordering.tick(instruction)
        ordering.log.append(Signal(ordering.now, threads, keys, False, everyone, False, True))
        if "sync" in form:
            ordering.log.append(Signal(ordering.now, threads, keys, True, ~everyone, True, False))
            ordering.named_barrier(threads, keys)
        batch.wake()

    return step


def _pass_barrier(batch: Batch, instruction: Instruction) -> None:
    batch.ordering.tick(instruction)
    batch.ordering.block_barrier(batch.first_block + np.flatnonzero(batch.mask[:: batch.block_size]))
    if batch.count == batch.living and batch.launch.cluster_size == 1:
        batch.memory.shared.tracker.settle()


@effect("bar{,.cta}.sync barrier{,.cta}.sync{,.aligned}", _whole_blocks)
def _block_barrier(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 0, 1, 2)
    if len(instruction.inputs) == 2:
        return _arrive_at_named(form, instruction)
    return lambda batch: _pass_barrier(batch, instruction)


@effect("{bar,barrier}{,.cta}.red.{popc.u32,and.pred,or.pred}", _whole_blocks)
def _reducing_barrier(form: Form, instruction: Instruction) -> Step:
    expect_operands(instruction, 1, 2)

    def step(batch: Batch) -> None:
        votes = batch.read_all(instruction.inputs[1], TYPES["pred"]).reshape(-1, batch.block_size).sum(axis=1)
        result = votes if "popc" in form else votes == batch.block_size if "and" in form else votes > 0
        batch.write(instruction.outputs[0], result.repeat(batch.block_size))
        _pass_barrier(batch, instruction)

    return step


def _signal(batch: Batch, phases: Array, arrives: bool) -> None:
    """Log an arrival as a release and a wait as an acquire, of an address of that cluster and phase."""
    ordering, threads = batch.ordering, batch.threads
    keys = -(2**62) + (threads // ordering.cluster_threads << 24) + phases
    writes = np.full(threads.size, arrives)
    releases = arrives and ".relaxed" not in batch.instruction.name
    ordering.log.append(Signal(ordering.now, threads, keys, not arrives, writes, not arrives, releases))


@effect("barrier.cluster.arrive{,.release,.relaxed}{,.aligned}")
def _arrive(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        state, lanes = batch.cluster_barrier, np.flatnonzero(batch.mask)
        if (again := state.arrivals[lanes] > state.waits[lanes]).any():
            raise Fault("a thread arrives at the cluster barrier twice without waiting", batch.threads[again.argmax()])
        batch.ordering.tick(instruction)
        phases = state.arrivals[lanes]
        if "relaxed" not in form:
            state.released[lanes] = batch.ordering.now
        state.released_by_phase[phases % 2, lanes] = state.released[lanes]
        state.arrivals[lanes] += 1
        _signal(batch, phases, arrives=True)
        batch.wake()

    return step


def _cluster_arrived(batch: Batch, instruction: Instruction, waiting: Array) -> Array:
    state, size = batch.cluster_barrier, batch.ordering.cluster_threads
    return waiting & (state.arrivals.reshape(-1, size).min(axis=1).repeat(size) > state.waits)


@effect("barrier.cluster.wait{,.acquire}{,.aligned}", _cluster_arrived)
def _wait(form: Form, instruction: Instruction) -> Step:
    def step(batch: Batch) -> None:
        state, ordering, lanes = batch.cluster_barrier, batch.ordering, np.flatnonzero(batch.mask)
        ordering.tick(instruction)
        phases, size = state.waits[lanes], ordering.cluster_threads
        if ordering.cluster_horizon.size:
            earliest = state.released_by_phase.reshape(2, -1, size).min(axis=2)
            # At least 1, which orders nothing but shows that the peers have started.
            ordering.cluster_horizon[batch.threads] = np.maximum(earliest[phases % 2, lanes // size], 1)
        state.waits[lanes] += 1
        _signal(batch, phases, arrives=False)

    return step


@effect("griddepcontrol.wait")
def _wait_for_earlier_kernel(form: Form, instruction: Instruction) -> Step:
    return lambda batch: batch.launch.overlap.wait(batch.threads)


@effect("griddepcontrol.launch_dependents")
def _launch_dependents(form: Form, instruction: Instruction) -> Step:
    return lambda batch: batch.launch.overlap.launch_dependents(batch.threads)
