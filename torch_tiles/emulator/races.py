"""Shadow memory: who last touched each cell, and whether a new access races with them.

A cell is as wide as the narrowest access so far. It keeps its last plain write and, for each kind of access that
many threads may make at once, three of them: the latest, the latest by another thread and the latest by another
block. Where only block barriers order accesses, those three decide for all.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torch_tiles.emulator.kernel import UNSIGNED, WARP, Array
from torch_tiles.emulator.ordering import THREAD_BITS, THREAD_MASK, Ordering

READ, WRITE, ATOMIC_READ, ATOMIC_WRITE = "read", "write", "atomic read", "atomic write"
IN_FLIGHT = (2**30) << THREAD_BITS  # The time of an asynchronous copy that nobody has waited for.
FILLED = 1  # The stamp of a bulk copy: at time zero, but not the zero of unwritten memory.
PAGE = 4096
DENSE_BYTES = 2**22  # Beyond this, only the pages that are touched get a shadow.
UNFILED_LIMIT = 64


class Conflict(Exception):
    """The access at this byte offset meets an earlier one, or with no stamp, meets memory that nobody wrote."""

    def __init__(self, offset: int, thread: int, kind: str = WRITE, stamp: int = 0) -> None:
        self.offset, self.thread, self.kind, self.stamp = int(offset), int(thread), kind, int(stamp)


class Cells:
    """The cells that an access touches: their places in the shadow and in memory, and the thread for each."""

    def __init__(self, shadow: Array, memory: Array, threads: Array) -> None:
        self.shadow, self.memory, self.threads = shadow, memory, threads

    def __getitem__(self, chosen: Array) -> Cells:
        return Cells(self.shadow[chosen], self.memory[chosen], self.threads[chosen])


def _spread(first: Array, count: int) -> Array:
    if count == 1:
        return first
    cells = np.empty((first.size, count), np.int64)
    for position in range(count):  # NumPy broadcasts slowly along so short an axis.
        np.add(first, position, out=cells[:, position])
    return cells.ravel()


class Shadow:
    def __init__(
        self, data: Array, ordering: Ordering, starts_unwritten: bool = False, one_block: bool = False
    ) -> None:
        self.data, self.ordering, self.starts_unwritten = data, ordering, starts_unwritten
        self.group_sizes = (1,) if one_block else (1, ordering.block_size)
        self.cell = 8
        self.pages = np.full(data.size // PAGE + 1, -1) if data.size > DENSE_BYTES else None
        self.nbytes = data.size if self.pages is None else 0
        self.pages_used = 0
        self.stamps: dict[tuple[str, int], Array] = {}  # By kind, and the size of the group that it differs in.
        self.unfiled: dict[str, list[tuple[Array, Array]]] = {READ: [], ATOMIC_READ: [], ATOMIC_WRITE: []}
        self.repeats: list[tuple[Array, Array]] = []  # Writes of the value that another write had left.
        self.settled = 0  # Stamps below this are ordered before every thread.

    def settle(self) -> None:
        """Note that every thread that can reach this memory has passed one barrier."""
        self.settled = self.ordering.now << THREAD_BITS
        self.unfiled[READ].clear()
        self.repeats.clear()

    def read(self, offsets: Array, width: int, threads: Array) -> None:
        cells = self._cells(offsets, width, threads)
        self._check_written(cells)
        self._check_crowd(ATOMIC_WRITE, cells)
        self._note(READ, cells)

    def read_only(self, offsets: Array, width: int, threads: Array) -> None:
        """Check a read that promises that the kernel has not written there."""
        cells = self._cells(offsets, width, threads)
        for kind in (WRITE, ATOMIC_WRITE):
            for stamps in self._recorded(kind):
                if (found := np.flatnonzero(stamps[cells.shadow])).size:
                    raise self._conflict(cells, found[0], kind, stamps[cells.shadow[found[0]]])

    def atomic(self, offsets: Array, width: int, threads: Array, reads: bool, changes: Array) -> None:
        cells = self._cells(offsets, width, threads)
        changes = np.repeat(changes, width // self.cell)
        self._check_written(cells, must_exist=reads)
        self._check_crowd(READ, cells[changes])
        self._note(ATOMIC_WRITE, cells[changes])
        self._note(ATOMIC_READ, cells[~changes])

    def write(self, offsets: Array, width: int, threads: Array, values: Array, asynchronous: bool = False) -> None:
        """Check a plain write and make it."""
        cells = self._cells(offsets, width, threads)
        data, values = self.data.view(UNSIGNED[self.cell]), values.view(UNSIGNED[self.cell]).ravel()
        writes = self._array(WRITE, 0)
        self._check_crowd(ATOMIC_WRITE, cells)
        if (earlier := writes[cells.shadow]).any():
            repeated = (data[cells.memory] == values) & (earlier > FILLED) & ((earlier >= IN_FLIGHT) == asynchronous)
            if repeated.any():
                if not asynchronous:
                    self._note_repeat(cells[repeated])
                cells, values, earlier = cells[~repeated], values[~repeated], earlier[~repeated]
            self._check(WRITE, earlier, cells)
        for kind in (READ, ATOMIC_READ):
            self._check_crowd(kind, cells)
        for (kind, _), crowd in self.stamps.items():
            if kind != WRITE:
                crowd[cells.shadow] = 0
        stamps = cells.threads + IN_FLIGHT if asynchronous else self.ordering.stamp(cells.threads)
        data[cells.memory], writes[cells.shadow] = values, stamps
        if (overwritten := writes[cells.shadow] != stamps).any():
            if (lost := np.flatnonzero(data[cells.memory] != values)).size:
                winner = writes[cells.shadow[lost[0]]] & THREAD_MASK
                raise self._conflict(cells, lost[0], WRITE, self.ordering.stamp(winner))
            if not asynchronous:
                self._note_repeat(cells[overwritten])

    def fill(self, offsets: Array, width: int, threads: Array, values: Array) -> None:
        """Make a write by the copy engine. `Fills` checks the accesses that follow it."""
        cells = self._cells(offsets, width, threads)
        writes = self._array(WRITE, 0)
        self._check(WRITE, writes[cells.shadow], cells)
        self._check_crowd(READ, cells)
        for stamps in self.stamps.values():
            stamps[cells.shadow] = 0
        self.data.view(UNSIGNED[self.cell])[cells.memory] = values.view(UNSIGNED[self.cell])
        writes[cells.shadow] = FILLED

    def land(self, offsets: Array, width: int, threads: Array) -> None:
        """Complete asynchronous writes, which count as made now."""
        cells = self._cells(offsets, width, threads)
        self._array(WRITE, 0)[cells.shadow] = self.ordering.stamp(cells.threads)

    def last_writes(self, offsets: Array, width: int) -> Array:
        """The stamps of the cells of each access."""
        cells = self._cells(offsets, width, offsets)
        return self._array(WRITE, 0)[cells.shadow].reshape(offsets.size, -1)

    def _cells(self, offsets: Array, width: int, threads: Array) -> Cells:
        if width < self.cell:
            self._narrow(width)
        count = width // self.cell
        memory = _spread(offsets // self.cell, count)
        shadow = memory if self.pages is None else _spread(self._page_in(self.pages, offsets) // self.cell, count)
        return Cells(shadow, memory, threads if count == 1 else np.repeat(threads, count))

    def _narrow(self, width: int) -> None:
        factor, self.cell = self.cell // width, width
        self.stamps = {key: np.repeat(stamps, factor) for key, stamps in self.stamps.items()}
        for entries in (self.repeats, *self.unfiled.values()):
            entries[:] = [(_spread(cells * factor, factor), np.repeat(stamps, factor)) for cells, stamps in entries]

    def _page_in(self, table: Array, offsets: Array) -> Array:
        pages = offsets // PAGE
        if (missing := np.unique(pages[table[pages] < 0])).size:
            table[missing] = self.pages_used + np.arange(missing.size)
            self.pages_used += missing.size
            if self.pages_used * PAGE > self.nbytes:
                self.nbytes = 2 * self.pages_used * PAGE
                size = self.nbytes // self.cell
                self.stamps = {key: np.pad(stamps, (0, size - stamps.size)) for key, stamps in self.stamps.items()}
        return table[pages] * PAGE + (offsets & PAGE - 1)

    def _array(self, kind: str, group_size: int) -> Array:
        if (kind, group_size) not in self.stamps:
            self.stamps[kind, group_size] = np.zeros(self.nbytes // self.cell, np.int64)
        return self.stamps[kind, group_size]

    def _note(self, kind: str, cells: Cells) -> None:
        """Filing waits until a conflicting kind of access comes, which it often never does."""
        if cells.threads.size:
            self.unfiled[kind].append((cells.shadow, self.ordering.stamp(cells.threads)))
        if len(self.unfiled[kind]) > UNFILED_LIMIT:
            self._file(kind)

    def _note_repeat(self, cells: Cells) -> None:
        # Like a read, it conflicts only with writes that change the value.
        self._note(READ, cells)
        self.repeats.append((cells.shadow, self.ordering.stamp(cells.threads)))

    def _file(self, kind: str) -> None:
        for cells, stamps in self.unfiled[kind]:
            latest = self._array(kind, 0)
            before = latest[cells]
            latest[cells] = stamps
            winners = latest[cells] & THREAD_MASK
            for displaced in (before, stamps):
                for size in self.group_sizes:
                    differs = ((displaced & THREAD_MASK) // size != winners // size) & (displaced != 0)
                    if differs.any():
                        self._array(kind, size)[cells[differs]] = displaced[differs]
        self.unfiled[kind].clear()

    def _recorded(self, kind: str) -> Iterator[Array]:
        if self.unfiled.get(kind):
            self._file(kind)
        return (stamps for (each, _), stamps in self.stamps.items() if each == kind)

    def _check_crowd(self, kind: str, cells: Cells) -> None:
        for stamps in self._recorded(kind):
            self._check(kind, stamps[cells.shadow], cells)

    def _check(self, kind: str, stamps: Array, cells: Cells) -> None:
        latest = stamps.max(initial=0)
        if latest >= IN_FLIGHT:
            raise self._conflict(cells, int(stamps.argmax()), kind, latest)
        if latest > self.settled:
            found = self.ordering.unordered(stamps, cells.threads, atomic=kind in (ATOMIC_READ, ATOMIC_WRITE))
            if found.size:
                raise self._conflict(cells, found[0], kind, stamps[found[0]])

    def _check_written(self, cells: Cells, must_exist: bool = True) -> None:
        if not self.starts_unwritten and (WRITE, 0) not in self.stamps:
            return
        stamps = self._array(WRITE, 0)[cells.shadow]
        if self.starts_unwritten and must_exist and not stamps.all():
            atomics = sum(each[cells.shadow] for each in self._recorded(ATOMIC_WRITE))
            if (unwritten := np.flatnonzero((stamps == 0) & (atomics == 0))).size:
                raise self._conflict(cells, unwritten[0], WRITE, 0)
        if self.repeats and (found := ~self.ordering.ordered_by_barrier(stamps, cells.threads)).any():
            cells, stamps = cells[found], self._nearest_equal_write(cells[found], stamps[found])
        self._check(WRITE, stamps, cells)

    def _nearest_equal_write(self, cells: Cells, stamps: Array) -> Array:
        """Of the writes that gave a cell its value, pick the first by the reader, else by its warp or block."""
        places, repeats = (np.concatenate(part) for part in zip(*self.repeats, strict=True))
        current = repeats >> THREAD_BITS >= self._array(WRITE, 0)[places] >> THREAD_BITS
        places, repeats = np.append(cells.shadow, places[current]), np.append(stamps, repeats[current])
        for size in (self.ordering.cluster_threads, self.ordering.block_size, WARP, 1):
            keys, first = np.unique((places << THREAD_BITS) + (repeats & THREAD_MASK) // size, return_index=True)
            wanted = (cells.shadow << THREAD_BITS) + cells.threads // size
            nearest = np.minimum(np.searchsorted(keys, wanted), keys.size - 1)
            candidates = repeats[first[nearest]]
            better = (keys[nearest] == wanted) & self.ordering.ordered_by_barrier(candidates, cells.threads)
            stamps = np.where(better, candidates, stamps)
        return stamps

    def _conflict(self, cells: Cells, position: int, kind: str, stamp: int | Array) -> Conflict:
        return Conflict(cells.memory[position] * self.cell, cells.threads[position], kind, int(stamp))
