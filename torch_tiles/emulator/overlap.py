"""Programmatic dependent launch: a kernel that starts early must leave alone what earlier ones use, until it waits.

Kernels still run one after another here. Each leaves a record of the bytes that it read and wrote, and a thread of a
dependent launch is checked against those records until it passes `griddepcontrol.wait`. The kernel just
before may itself have started early, so the records of older ones are kept until a kernel waits before it lets its
dependents start. Only the latest are kept, since a GPU overlaps few.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from torch_tiles.emulator.kernel import UNSIGNED, Array, Fault

if TYPE_CHECKING:
    from torch_tiles.emulator.memory import Access, Place, Storage

_MOST_RECORDS = 64  # the tensors of a dozen kernels; each record is twice its tensor's size


class Touched:
    """The bytes of one storage that one kernel read and wrote."""

    def __init__(self, kernel: str, storage: Storage) -> None:
        self.kernel, self.base = kernel, storage.base
        self.read, self.written = np.zeros((2, storage.data.size), bool)
        self._owners = [weakref.ref(buffer.owner) for buffer in storage.buffers if buffer.owner is not None]

    @property
    def is_freed(self) -> bool:
        """Its addresses may then be another tensor's, which code outside the emulator has filled."""
        return any(owner() is None for owner in self._owners)

    def mark(self, offsets: Array, width: int, writes: bool) -> None:
        item = UNSIGNED.get(width, f"V{width}")
        (self.written if writes else self.read).view(item)[offsets // width] = np.ones(width, bool).view(item)

    def meets(self, addresses: Array, width: int, reads_too: bool) -> Array:
        """For each access, whether the kernel wrote one of its bytes, or with `reads_too` touched one."""
        at = addresses[:, None] - self.base + np.arange(width)
        found = self.written.take(at, mode="clip") | (self.read.take(at, mode="clip") & reads_too)
        return (found & (at >= 0) & (at < self.written.size)).any(axis=1)


class Overlap:
    def __init__(self, kernel: str, earlier: Sequence[Touched], threads: int) -> None:
        self.kernel, self.earlier = kernel, [each for each in earlier if not each.is_freed]
        self.touched: dict[Storage, Touched] = {}
        self.has_waited = np.zeros(threads if self.earlier else 0, bool)
        self._releases_before_wait = False

    def wait(self, threads: Array) -> None:
        if self.earlier:
            self.has_waited[threads] = True

    def launch_dependents(self, threads: Array) -> None:
        self._releases_before_wait |= bool(self.earlier) and not self.has_waited[threads].all()

    def note(self, storage: Storage, access: Access, place: Place) -> None:
        writes = access.verb != "read"
        if storage not in self.touched:
            self.touched[storage] = Touched(self.kernel, storage)
        self.touched[storage].mark(place.offsets, access.width, writes)
        if not self.earlier or not (early := np.flatnonzero(~self.has_waited[place.threads])).size:
            return
        for other in self.earlier:
            if (met := early[other.meets(place.offsets[early] + storage.base, access.width, writes)]).size:
                where, use = storage.describe(int(place.offsets[met[0]])), "using" if writes else "writing"
                message = f"{access.verb} of {where} before gdc_wait, while kernel {other.kernel} may still be {use} it"
                raise Fault(message, place.threads[met[0]], "hint: call gdc_wait() first, or launch without launch_pdl")

    def unfinished(self) -> list[Touched]:
        """What a dependent launch after this one may overlap."""
        older = [] if self.has_waited.any() and not self._releases_before_wait else self.earlier
        return [*older[-_MOST_RECORDS:], *self.touched.values()]
