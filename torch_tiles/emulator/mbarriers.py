"""The state of a batch's mbarriers, which is kept beside shared memory, not in it."""

from __future__ import annotations

import numpy as np

from torch_tiles.emulator.kernel import Array

MBARRIER_BYTES = 8


class Mbarriers:
    """An mbarrier's number is its place in the batch's shared memory, in units of its size."""

    def __init__(self, blocks: int, block_bytes: int, threads: int) -> None:
        self.per_block, self.threads = block_bytes // MBARRIER_BYTES, threads
        table = np.zeros((5, blocks * self.per_block), np.int64)
        self.counts = table[0]  # The arrivals that each phase takes, or 0 before mbarrier.init.
        self.arrivals, self.bytes = table[1:3]  # What the present phase still awaits.
        self.phases = table[3]  # How many are complete.
        self.initialized = table[4]  # The stamp of mbarrier.init.
        # By an mbarrier's place in its block, how many of its phases each thread has seen complete.
        self._seen: dict[int, Array] = {}

    def initialize(self, numbers: Array, counts: Array, stamps: Array) -> None:
        self.counts[numbers] = self.arrivals[numbers] = counts
        self.bytes[numbers] = self.phases[numbers] = 0
        self.initialized[numbers] = stamps

    def advance(self, numbers: Array) -> None:
        """Start the next phase of each that awaits nothing more."""
        complete = np.unique(numbers[(self.arrivals[numbers] == 0) & (self.bytes[numbers] == 0)])
        self.phases[complete] += 1
        self.arrivals[complete] = self.counts[complete]

    def observe(self, numbers: Array, lanes: Array) -> None:
        places = numbers % self.per_block
        for place in np.unique(places):
            chosen = places == place
            self._seen_at(place)[lanes[chosen]] = self.phases[numbers[chosen]]

    def phases_seen(self, numbers: Array, lanes: Array) -> Array:
        places, seen = numbers % self.per_block, np.empty(numbers.size, np.int64)
        for place in np.unique(places):
            chosen = places == place
            seen[chosen] = self._seen_at(place)[lanes[chosen]]
        return seen

    def describe(self, number: int) -> str:
        place, phase = number % self.per_block * MBARRIER_BYTES, self.phases[number]
        state = f"the mbarrier at byte {place} is in phase {phase} and awaits {self.arrivals[number]} arrivals"
        if missing := self.bytes[number]:
            return f"{state}; {abs(missing)} bytes {'fewer' if missing > 0 else 'more'} have arrived than were expected"
        return state

    def _seen_at(self, place: int) -> Array:
        if place not in self._seen:
            self._seen[place] = np.zeros(self.threads, np.int64)
        return self._seen[place]
