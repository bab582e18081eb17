"""What the tensor cores and the copy engine do to shared memory behind the threads' backs.

Both work at once here. These records then check that the kernel would be right if they took their time:

    a read   lasts until the thread waits for its group, and needs a proxy fence after any thread's write
    a fill   is visible only to the threads that have waited for its phase of the mbarrier
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torch_tiles.emulator.kernel import Array, Fault
from torch_tiles.emulator.memory import Access, Place
from torch_tiles.emulator.ordering import THREAD_BITS, THREAD_MASK

if TYPE_CHECKING:
    from torch_tiles.emulator.batch import Batch

PIECE = 16  # bytes: the least that either unit moves


class Reading(NamedTuple):
    """Shared memory that an instruction may still be reading."""

    groups: Array  # How many groups each thread had committed.
    time: int
    access: Access
    place: Place

    def part(self, chosen: Array) -> Reading:
        place = self.place._replace(offsets=self.place.offsets[chosen], threads=self.place.threads[chosen])
        return self._replace(groups=self.groups[chosen], place=place)


class AsyncReads:
    """The reads in flight of one kind of instruction, which threads commit in groups and wait for."""

    def __init__(self, reader: str, threads: int) -> None:
        self.reader = reader
        self.committed = np.zeros(threads, np.int64)
        self.readings: list[Reading] = []

    def start(self, batch: Batch, access: Access, place: Place) -> None:
        first = batch.all_threads[0]
        stamps = batch.memory.shared.tracker.last_writes(place.offsets, PIECE)
        fences = batch.proxy_fences.take((stamps & THREAD_MASK) - first, mode="clip")
        if (unfenced := fences < stamps >> THREAD_BITS).any():
            at = int(unfenced.any(axis=1).argmax())
            where = place.region.describe(int(place.offsets[at]))
            message = f"{self.reader} reads {where}, and no fence.proxy.async follows the write to it"
            raise Fault(message, place.threads[at])
        self.readings.append(Reading(self.committed[place.threads - first], batch.ordering.now, access, place))

    def wait(self, batch: Batch, allowed: int) -> list[Reading]:
        """Give the reads that end when the running threads leave only `allowed` groups in flight."""
        readings, self.readings, finished = self.readings, [], []
        for reading in readings:
            lanes = reading.place.threads - batch.all_threads[0]
            done = batch.mask[lanes] & (reading.groups < self.committed[lanes] - allowed)
            if done.any():
                finished.append(reading.part(done))
                self._check_unchanged(batch, finished[-1])
            if not done.all():
                self.readings.append(reading.part(~done))
        return finished

    def check_exit(self, batch: Batch) -> None:
        """The next block may get the memory as soon as this one's threads are gone."""
        for reading in self.readings:
            if (leaving := batch.mask[reading.place.threads - batch.all_threads[0]]).any():
                message = f"a thread exits before the wait for a {self.reader} that reads shared memory"
                raise Fault(message, reading.place.threads[leaving.argmax()])

    def _check_unchanged(self, batch: Batch, reading: Reading) -> None:
        place = reading.place
        stamps = batch.memory.shared.tracker.last_writes(place.offsets, PIECE).max(axis=1)
        if batch.fills is not None:
            stamps = np.maximum(stamps, batch.fills.stamps[place.offsets // PIECE])
        if (changed := stamps >> THREAD_BITS > reading.time).any():
            where = place.region.describe(int(place.offsets[changed.argmax()]))
            message = f"write at {where} before the wait for a {self.reader} that reads it"
            raise Fault(message, stamps[changed.argmax()] & THREAD_MASK)


class Fills:
    """For each piece of shared memory that a bulk copy filled: the mbarrier that counts it, and in which phase."""

    def __init__(self, shared_bytes: int) -> None:
        self.stamps, self.mbarriers, self.phases = np.zeros((3, shared_bytes // PIECE), np.int64)

    def note(self, offsets: Array, stamp: int, mbarrier: int, phase: int) -> None:
        pieces = offsets // PIECE
        self.stamps[pieces], self.mbarriers[pieces], self.phases[pieces] = stamp, mbarrier, phase

    def check(self, batch: Batch, access: Access, place: Place, overwrites: bool) -> None:
        pieces = place.offsets // PIECE
        if not (filled := np.flatnonzero(self.stamps[pieces])).size:
            return
        pieces, threads = pieces[filled], place.threads[filled]
        seen = batch.mbarriers.phases_seen(self.mbarriers[pieces], threads - batch.all_threads[0])
        if (early := seen <= self.phases[pieces]).any():
            at = int(early.argmax())
            where, stamp = place.region.describe(int(pieces[at]) * PIECE), int(self.stamps[pieces[at]])
            detail = batch.launch.describe_earlier("copy", stamp & THREAD_MASK, stamp >> THREAD_BITS)
            message = f"{access.verb} at {where} before the wait for the phase of the mbarrier that counts a copy to it"
            raise Fault(message, threads[at], detail)
        if overwrites:
            self.stamps[pieces] = 0
