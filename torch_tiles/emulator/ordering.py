"""Which memory accesses happen before which, under PTX's memory model.

Each access gets a stamp of the logical time and the thread. Barriers settle most questions by one comparison. For
the rest, all synchronisation is logged, and the log is walked backwards from the later access: a thread is reached
through a barrier that it shared with a reached thread, or through a release that a reached thread acquired. Atomics
that guard nothing therefore cost only their log entry.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torch_tiles.emulator.kernel import WARP, Array, Instruction

THREAD_BITS = 32
THREAD_MASK = 2**THREAD_BITS - 1

# What the backward walk knows of a thread at its current point in time.
REACHED = 1  # All its earlier accesses are ordered.
FENCE_FOLLOWS = 2  # Its earlier relaxed reads acquire.
OBSERVED = 4  # A relaxed write of its was acquired, so an earlier fence releases.


class Barrier(NamedTuple):
    time: int
    groups: Array  # Blocks or warps.
    size: int
    members: Array | None = None  # For each group, the threads that took part, if not all did.


class Fence(NamedTuple):
    time: int
    threads: Array


class Signal(NamedTuple):
    """Atomic accesses, made one after another in the order of `threads`."""

    time: int
    threads: Array
    keys: Array  # Their addresses.
    reads: bool
    writes: Array
    acquires: bool
    releases: bool


class Ordering:
    def __init__(self, blocks: int, block_size: int, cluster_size: int) -> None:
        self.block_size, self.cluster_threads, self.threads = block_size, block_size * cluster_size, blocks * block_size
        self.sites = [Instruction("")]  # The instruction at each time.
        self.log: list[Barrier | Fence | Signal] = []
        # For each block, warp or thread, the time before which its block, warp or cluster is ordered before it.
        self.block_horizon = np.zeros(blocks, np.int64)
        self.warp_horizon = np.zeros(self.threads // WARP, np.int32)
        # For each thread, the last named barrier that it passed together with others: its time, and a number for it.
        self.named_horizon, self.named_groups = np.zeros((2, 0), np.int64)
        self.cluster_horizon = np.zeros(self.threads if cluster_size > 1 else 0, np.int32)

    @property
    def now(self) -> int:
        return len(self.sites) - 1

    def tick(self, instruction: Instruction) -> None:
        self.sites.append(instruction)

    def stamp(self, threads: Array) -> Array:
        return threads + (self.now << THREAD_BITS)

    def block_barrier(self, blocks: Array) -> None:
        self.block_horizon[blocks] = self.now
        self.log.append(Barrier(self.now, blocks, self.block_size))

    def warp_barrier(self, warps: Array, members: Array) -> None:
        self.warp_horizon[warps[members.all(axis=1)]] = self.now
        self.log.append(Barrier(self.now, warps, WARP, members))

    def named_barrier(self, threads: Array, groups: Array) -> None:
        """The threads that have one number in `groups` pass a barrier together."""
        if not self.named_horizon.size:
            self.named_horizon, self.named_groups = np.zeros((2, self.threads), np.int64)
        self.named_horizon[threads], self.named_groups[threads] = self.now, groups

    def ordered_by_barrier(self, stamps: Array, threads: Array) -> Array:
        """Tell where the stamped access is the thread's own, or one barrier lies between it and the present."""
        others, times, blocks = stamps & THREAD_MASK, stamps >> THREAD_BITS, threads // self.block_size
        ordered = (others == threads) | (times == 0)
        ordered |= (others // self.block_size == blocks) & (times < self.block_horizon[blocks])
        if not ordered.all():
            ordered |= (others // WARP == threads // WARP) & (times < self.warp_horizon[threads // WARP])
            if self.named_horizon.size:
                horizons, groups = self.named_horizon, self.named_groups
                together = (horizons[others] == horizons[threads]) & (groups[others] == groups[threads])
                ordered |= together & (times < horizons[threads])
            if self.cluster_horizon.size:
                same_cluster = others // self.cluster_threads == threads // self.cluster_threads
                ordered |= same_cluster & (times < self.cluster_horizon[threads])
        return ordered

    def unordered(self, stamps: Array, threads: Array, atomic: bool = False) -> Array:
        """Give positions, all of one thread, where the stamped access is not ordered before the present."""
        suspects, blocks = np.flatnonzero(~self.ordered_by_barrier(stamps, threads)), threads // self.block_size
        if not suspects.size:
            return suspects
        # An atomic write that was itself acquired is ordered, though no fence follows it.
        wanted = REACHED | OBSERVED if atomic else REACHED
        # One walk from its last barrier usually serves a whole block.
        remaining = []
        for block in np.unique(blocks[suspects]):
            part = suspects[blocks[suspects] == block]
            start = int(self.block_horizon[block])
            remaining.append(part[~self._reaches(block * self.block_size, start, stamps[part], wanted)])
        suspects = np.concatenate(remaining)
        for thread in np.unique(threads[suspects]):
            part = suspects[threads[suspects] == thread]
            if not (reached := self._reaches(thread, self.now, stamps[part], wanted)).all():
                return part[~reached]
        return suspects[:0]

    def unordered_before_exit(self, stamps: Array, thread: int) -> Array:
        """Give the positions where the stamped access is ordered before no thread of this one's block."""
        suspects = np.flatnonzero(~self.ordered_by_barrier(stamps, np.full(stamps.size, thread)))
        first = thread - thread % self.block_size
        return suspects[~self._reaches(slice(first, first + self.block_size), self.now, stamps[suspects], REACHED)]

    def _reaches(self, thread: int | slice, start: int, stamps: Array, wanted: int) -> Array:
        others, times = stamps & THREAD_MASK, stamps >> THREAD_BITS
        flags = np.zeros(self.threads, np.uint8)
        flags[thread] = REACHED
        acquired = np.zeros(0, np.int64)
        reached = np.zeros(stamps.size, bool)
        position = len(self.log)
        for time in np.unique(times[times <= start])[::-1]:
            while position and self.log[position - 1].time >= time:
                position -= 1
                if (event := self.log[position]).time <= start:
                    acquired = _step_back(event, flags, acquired)
            reached |= (times == time) & (flags[others] & wanted != 0)
        return reached


def _step_back(event: Barrier | Fence | Signal, flags: Array, acquired: Array) -> Array:
    """Update the threads' flags across one event, and give the addresses acquired by then."""
    if isinstance(event, Barrier):
        groups, members = flags.reshape(-1, event.size), True if event.members is None else event.members
        groups[event.groups] |= np.bitwise_or.reduce(groups[event.groups] * members, axis=1, keepdims=True) * members
    elif isinstance(event, Fence):
        flags[event.threads[flags[event.threads] & (REACHED | OBSERVED) != 0]] |= REACHED | FENCE_FOLLOWS
    else:
        seen = np.isin(event.keys, acquired)
        readers = np.flatnonzero(flags[event.threads] & (REACHED if event.acquires else FENCE_FOLLOWS))[::-1]
        if event.reads and readers.size:
            keys, last = np.unique(event.keys[readers], return_index=True)
            nearest = np.minimum(np.searchsorted(keys, event.keys), keys.size - 1)
            seen |= (keys[nearest] == event.keys) & (np.arange(seen.size) < readers[last][nearest])
            acquired = np.union1d(acquired, keys)
        flags[event.threads[seen & event.writes]] |= REACHED if event.releases else OBSERVED
    return acquired
