"""Runs the threads of several blocks at once.

A register is an array with an element for each thread, or with one element if all threads agree. Arrays are never
changed in place. Arithmetic is done for every thread, and kept for those that are running.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from torch_tiles.emulator.async_proxy import AsyncReads, Fills
from torch_tiles.emulator.flow import BasicBlock
from torch_tiles.emulator.instructions.mbarrier import awaited
from torch_tiles.emulator.kernel import NAMED_BARRIERS, UNSIGNED, Array, Fault
from torch_tiles.emulator.launch import Launch
from torch_tiles.emulator.mbarriers import Mbarriers
from torch_tiles.emulator.memory import LocalMemory, Place, SharedMemory, Spaces
from torch_tiles.emulator.poison import Poison
from torch_tiles.errors import KernelFault

UNSET = np.zeros(1, np.uint64)
POLLS_PER_TURN = 8  # After this many fruitless rounds of polling, other batches get to run.

Groups = dict[int, Array]  # The mask of threads at each basic block, by its rank.


def _join(groups: Groups, rank: int, mask: Array) -> None:
    groups[rank] = groups[rank] | mask if rank in groups else mask


class ClusterBarrier:
    """For each thread, how often it has arrived and waited, and the time of its last arrival that released."""

    def __init__(self, threads: int) -> None:
        self.arrivals, self.waits, self.released = np.zeros((3, threads), np.int64)
        self.released_by_phase = np.zeros((2, threads), np.int64)  # A thread can be one phase ahead of another.


class Batch:
    def __init__(self, launch: Launch, blocks: list[BasicBlock], registers: list[Array], span: range) -> None:
        self.launch, self.blocks, self.ordering = launch, blocks, launch.ordering
        self.first_block, self.block_count, self.block_size = span.start, len(span), launch.block_size
        self.size = self.block_count * self.block_size
        self.all_threads = np.arange(span.start * self.block_size, span.stop * self.block_size)
        self.dtypes, self.registers = launch.kernel.slots, registers.copy()
        for name, slot in launch.kernel.special.items():
            self.registers[slot] = launch.special_register(name, self.all_threads).astype(np.uint32)
        kernel = launch.kernel
        self.memory = Spaces(
            launch.memory,
            SharedMemory(span.start, len(span), kernel.static_shared_bytes + launch.shared_bytes, self.ordering),
            LocalMemory(span.start * self.block_size, self.size, kernel.local_bytes),
        )
        self.poison = Poison(weakref.proxy(self))  # A cycle would keep finished batches in memory.
        self.copies: list[tuple[Array, int, Place]] = []  # Asynchronous ones in flight: groups, width, destination.
        self.wgmma_reads, self.bulk_reads = AsyncReads("wgmma", self.size), AsyncReads("bulk copy", self.size)
        self.fills: Fills | None = None  # Until the first bulk copy to shared memory.
        self.acquired_maps: dict[tuple[int, int], bytes] = {}  # Tensor maps in global memory, by thread and address.
        self.alive = self.mask = np.ones(self.size, bool)
        self.living = self.count = self.size  # `mask` and `count` tell the threads that are running.
        self._lanes: Array | None = None
        self.ready: Groups = {0: self.alive}
        self.polling: Groups = {}
        self.waiting: Groups = {}
        self.steps = self.swept = 0
        self.instruction = blocks[0].branch

    @cached_property
    def copy_groups(self) -> Array:
        """How many groups of asynchronous copies each thread has committed."""
        return np.zeros(self.size, np.int64)

    @cached_property
    def named_arrivals(self) -> Array:
        """For each block and each of its barriers, the threads that have arrived without waiting."""
        return np.zeros(self.block_count * NAMED_BARRIERS, np.int64)

    @cached_property
    def register_limits(self) -> Array:
        """Of each thread, as `setmaxnreg` has left them."""
        return np.full(self.size, self.launch.kernel.max_registers)

    @cached_property
    def map_fences(self) -> Array:
        """The time at which each thread last released tensor maps."""
        return np.zeros(self.size, np.int64)

    @cached_property
    def proxy_fences(self) -> Array:
        """The time of each thread's last fence.proxy.async."""
        return np.zeros(self.size, np.int64)

    @cached_property
    def mbarriers(self) -> Mbarriers:
        return Mbarriers(self.block_count, self.memory.shared.stride, self.size)

    @cached_property
    def cluster_barrier(self) -> ClusterBarrier:
        return ClusterBarrier(self.size)

    @property
    def lanes(self) -> Array | slice:
        if self.count == self.size:
            return slice(None)
        if self._lanes is None:
            self._lanes = np.flatnonzero(self.mask)
        return self._lanes

    @property
    def threads(self) -> Array:
        return self.all_threads[self.lanes]

    def read(self, slot: int, dtype: np.dtype[Any]) -> Array:
        value = self.registers[slot]
        if value.dtype.itemsize != dtype.itemsize:
            value = value.astype(dtype if dtype.kind == "b" else UNSIGNED[dtype.itemsize])
        return value if value.dtype is dtype else value.view(dtype)

    def read_all(self, slot: int, dtype: np.dtype[Any]) -> Array:
        """Read a register, with an element for each thread."""
        value = self.read(slot, dtype)
        return value if value.size > 1 else value.repeat(self.size)

    def read_running(self, slot: int, dtype: np.dtype[Any]) -> Array:
        value = self.read(slot, dtype)
        return value[self.lanes] if value.size > 1 else value.repeat(self.count)

    def write(self, slot: int, value: Array) -> None:
        """Set a register, extending the value by its own signedness if the register is wider."""
        dtype = self.dtypes[slot]
        if value.dtype is not dtype:
            if value.dtype.kind == "f":
                value = value.view(UNSIGNED[value.dtype.itemsize])
            value = value.view(dtype) if value.dtype.itemsize == dtype.itemsize else value.astype(dtype)
        if self.count != self.living and self.registers[slot] is not UNSET:
            value = np.where(self.mask, value, self.registers[slot])
        self.registers[slot] = value

    def write_running(self, slot: int, values: Array) -> None:
        if self.count != self.size:
            values, running = np.zeros(self.size, values.dtype), values
            values[self.lanes] = running
        self.write(slot, np.ascontiguousarray(values))

    def advance_timers(self, slots: set[int]) -> None:
        for slot in slots:
            self.registers[slot] = np.array([time.time_ns()], np.uint64)

    def run(self) -> Iterator[KernelFault | None]:
        """Run all threads to their end, yielding whenever they seem to wait for another batch.

        If nothing at all has changed since the last turn, yield the fault to raise should no other batch help.
        """
        try:
            polls, living, before = 0, self.living, None
            while self.ready:
                rank = min(self.ready)
                self._run_block(self.blocks[rank], self.ready.pop(rank))
                if not self.ready and self.polling:
                    self.ready, self.polling = self.polling, {}
                    polls, living = (polls + 1 if living == self.living else 0), self.living
                    if polls and polls % POLLS_PER_TURN == 0:
                        state = self._state()
                        yield self._deadlock() if state == before else None
                        before = state
            if self.waiting:
                rank = min(self.waiting)
                self.instruction = self.blocks[rank].instructions[0]
                raise self._stranded(self.waiting[rank])
        except Fault as fault:
            raise self.launch.error(fault, self.instruction) from None

    def _run_block(self, block: BasicBlock, mask: Array) -> None:
        if block.gate:
            if block.rank in self.waiting:
                mask = mask | self.waiting.pop(block.rank)
            arrived, mask = mask, block.gate(self, mask)
            if mask is not arrived:
                if (held := arrived & ~mask).any():
                    self.waiting[block.rank] = held
                if not mask.any():
                    return
        if mask is not self.mask:
            self.mask, self.count, self._lanes = mask, int(np.count_nonzero(mask)), None
        registers, poison = self.registers, self.poison
        if self.count == self.living and block.rank > self.swept:
            for passed in self.blocks[self.swept + 1 : block.rank + 1]:
                self._drop(passed.expired)
            self.swept = block.rank
        for self.instruction, step, dead in block.steps:
            if poison.active:
                poison.run(self.instruction, step)
                poison.drop(dead)
            else:
                step(self)
            for slot in dead:
                registers[slot] = UNSET
        self.instruction = block.branch
        self.steps += len(block.steps) + 1
        if self.steps > self.launch.step_limit:
            message = f"the kernel still runs after its step limit of {self.launch.step_limit:,} instructions"
            raise Fault(message, self.threads[0], "hint: raise step_limit if this loop does end")
        self._branch(block)

    def _drop(self, slots: list[int]) -> None:
        self.poison.drop(slots)
        for slot in slots:
            self.registers[slot] = UNSET

    def _branch(self, block: BasicBlock) -> None:
        if not block.successors:
            return self._exit()
        if not block.branch.inputs:
            return self._send(block, block.successors[0], self.mask)
        if self.poison.active:
            self.poison.refuse(block.branch.inputs)
        choice = self.registers[block.branch.inputs[0]]
        if choice.dtype.kind == "b" and choice.size > 1:
            taken = self.mask & choice
            if 0 < (count := np.count_nonzero(taken)) < self.count:
                self._send(block, block.successors[0], self.mask ^ taken)
                return self._send(block, block.successors[1], taken)
            return self._send(block, block.successors[1 if count else 0], self.mask)
        for index in np.unique(choice[self.lanes]) if choice.size > 1 else choice:
            mask = self.mask & (choice == index) if choice.size > 1 else self.mask
            if index >= len(block.successors):
                raise Fault(f"branch to entry {index} of {len(block.successors)}", self.all_threads[mask][0])
            self._send(block, block.successors[int(index)], mask)

    def _send(self, source: BasicBlock, target: BasicBlock, mask: Array) -> None:
        # Threads that poll go last, or they would starve the thread that they wait for.
        _join(self.polling if target.polls and target.rank <= source.rank else self.ready, target.rank, mask)

    def _exit(self) -> None:
        self.bulk_reads.check_exit(self)
        self.alive, self.living = self.alive & ~self.mask, self.living - self.count
        self.wake()
        if self.launch.cluster_size > 1:
            shared = self.memory.shared
            finished = np.flatnonzero(~self.alive.reshape(self.block_count, -1).any(axis=1) & ~shared.exited)
            if late := shared.retire(finished):
                detail = self.launch.describe_earlier("peer's access", *late[1:])
                raise Fault("a block exits while a peer can still access its shared memory", late[0], detail)

    def wake(self) -> None:
        """Let waiting threads try their gates again."""
        for rank, mask in self.waiting.items():
            _join(self.ready, rank, mask)
        self.waiting = {}

    def _state(self) -> tuple[object, ...]:
        masks = [{rank: mask.tobytes() for rank, mask in groups.items()} for groups in (self.ready, self.waiting)]
        arrays = (*self.registers, self.memory.shared.data, self.memory.local.data)
        return self.launch.memory.changes, masks, [array.tobytes() for array in arrays]

    def _deadlock(self) -> KernelFault:
        rank = min(self.ready)
        thread = self.all_threads[self.ready[rank].argmax()]
        fault = Fault("deadlock: every running program waits for memory that none will change", thread)
        return self.launch.error(fault, self.blocks[rank].polls or self.instruction)

    def _stranded(self, mask: Array) -> Fault:
        first = int(mask.argmax())
        if any(self.blocks[rank].instructions[0].opcode in ("mbarrier", "setmaxnreg") for rank in self.waiting):
            waits = "\n  ".join(self._describe_wait(rank) for rank in sorted(self.waiting))
            return Fault("deadlock: every thread waits for another", self.all_threads[first], waits)
        start = first - first % self.block_size
        here, alive = (np.count_nonzero(each[start : start + self.block_size]) for each in (mask, self.alive))
        detail = f"of its block's {self.block_size} threads, {here} wait here and {self.block_size - alive} have exited"
        return Fault("not all threads reach this barrier", self.all_threads[first], detail)

    def _describe_wait(self, rank: int) -> str:
        instruction, first = self.blocks[rank].instructions[0], int(self.waiting[rank].argmax())
        text = f"{self.launch.describe(self.all_threads[first])} waits at {instruction.name}"
        if instruction.opcode != "mbarrier":
            return text
        return f"{text}: {self.mbarriers.describe(awaited(self, instruction)[first])}"
