"""The state spaces, and how addresses resolve to checked places in them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torch_tiles.emulator.kernel import SHARED_START, UNSIGNED, Array, Fault, Instruction, Kernel
from torch_tiles.emulator.ordering import THREAD_BITS, THREAD_MASK, Ordering
from torch_tiles.emulator.overlap import Overlap
from torch_tiles.emulator.races import Shadow

WIDEST_ACCESS = 16
WINDOW_SHIFT = 56  # A generic address carries its space above any host address.
WINDOWS = {"global": 0, "const": 0, "shared": 1, "shared::cluster": 1, "local": 2}
PARAMETER_WINDOW = 3  # Only the copy engine reads through it, for tensor maps.
RANK_SHIFT = 24  # A shared address carries one more than a peer's rank here, or zero for the block's own memory.
ALL = slice(None)

Selection = Array | slice


@dataclass(frozen=True)
class Buffer:
    """The whole storage of one tensor argument, at its host address."""

    name: str
    address: int
    nbytes: int
    owner: object = None  # whose death frees the memory


class Region:
    """Contiguous bytes, with a shadow if races on them are possible."""

    def __init__(self, data: Array, shadow: Shadow | None) -> None:
        self.data, self.shadow = data, shadow

    def items(self, width: int) -> Array:
        return self.data.view(UNSIGNED.get(width, f"V{width}"))

    def describe(self, offset: int) -> str:
        return "local memory"


class Storage(Region):
    """Buffers that overlap, so that they share one shadow."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self.buffers = buffers
        self.start, self.end = buffers[0].address, max(buffer.address + buffer.nbytes for buffer in buffers)
        self.base = self.start - self.start % WIDEST_ACCESS
        nbytes = -((self.base - self.end) // WIDEST_ACCESS) * WIDEST_ACCESS
        super().__init__(np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(self.base)), np.uint8), None)

    def describe(self, offset: int) -> str:
        address = self.base + offset
        inside = [buffer for buffer in self.buffers if 0 <= address - buffer.address < buffer.nbytes] or self.buffers
        names = " and ".join(dict.fromkeys(f"'{buffer.name}'" for buffer in inside))
        return f"byte {address - inside[0].address} of {names}"


class Place(NamedTuple):
    """The part of an access that falls in one region."""

    region: Region
    chosen: Selection  # Which of the running threads.
    offsets: Array
    threads: Array


class Access(NamedTuple):
    instruction: Instruction
    verb: str
    space: str  # Empty for a generic address.
    width: int


def _require(good: Array, threads: Array, describe: Callable[[int], str]) -> None:
    if not good.all():
        position = int(good.argmin())
        raise Fault(describe(position), threads[position])


class GlobalMemory:
    def __init__(
        self, kernel: Kernel, arguments: Sequence[bytes], buffers: Sequence[Buffer], written: set[int] | None,
        ordering: Ordering, overlap: Overlap,
    ) -> None:  # fmt: skip
        self.overlap = overlap
        tables = [Buffer(name, table.ctypes.data, table.size) for name, table in kernel.tables.items()]
        groups: list[list[Buffer]] = []
        end = 0
        for buffer in sorted([*buffers, *tables], key=lambda buffer: buffer.address):
            if buffer.address >= end:
                groups.append([])
            groups[-1].append(buffer)
            end = max(end, buffer.address + buffer.nbytes)
        self.storages = [Storage(group) for group in groups]
        self.starts = np.array([storage.start for storage in self.storages], np.int64)
        self.changes = 0  # Counts the instructions that may have changed it.
        self.pointed_at: dict[int | None, Storage] = {}
        for index, (parameter, argument) in enumerate(zip(kernel.parameters, arguments, strict=True)):
            address = int.from_bytes(argument, "little")
            for storage in self.storages:
                if parameter.is_pointer and storage.start <= address <= storage.end:
                    self.pointed_at[index] = storage
        known = written is not None and written <= self.pointed_at.keys()
        for storage in {self.pointed_at[index] for index in written or ()} if known else self.storages:
            storage.shadow = Shadow(storage.data, ordering)

    def locate(self, access: Access, addresses: Array, threads: Array) -> Iterator[Place]:
        if storage := self.pointed_at.get(access.instruction.pointer):
            yield self._place(storage, access, ALL, addresses, threads)
            return
        if not self.storages:
            raise Fault(f"{access.verb} at {addresses[0]:#x}, but the kernel was given no tensor", threads[0])
        indices = np.maximum(np.searchsorted(self.starts, addresses, side="right") - 1, 0)
        for index in np.flatnonzero(np.bincount(indices)):
            chosen = np.flatnonzero(indices == index)
            yield self._place(self.storages[index], access, chosen, addresses[chosen], threads[chosen])

    def _place(self, storage: Storage, access: Access, chosen: Selection, addresses: Array, threads: Array) -> Place:
        start, end, instruction = storage.start, storage.end, access.instruction
        if access.width == 4 and (instruction.seeds_cas or ".cas" in instruction.name):
            start, end = start & -4, end + -end % 4  # A narrow atomic swaps the whole word around it.
        last = end - access.width
        if addresses.min() < start or addresses.max() > last:
            position = int(((addresses < start) | (addresses > last)).argmax())
            raise Fault(
                f"out-of-bounds {access.verb} of {access.width} bytes at "
                f"{storage.describe(int(addresses[position]) - storage.base)}, "
                f"whose storage has {storage.end - storage.start} bytes",
                threads[position],
            )
        place = Place(storage, chosen, addresses - storage.base, threads)
        self.overlap.note(storage, access, place)
        return place


class SharedMemory(Region):
    """The shared memory of a batch's blocks, one after another."""

    def __init__(self, first_block: int, blocks: int, nbytes: int, ordering: Ordering) -> None:
        self.first_block, self.nbytes, self.ordering = first_block, nbytes, ordering
        self.stride = nbytes + -nbytes % WIDEST_ACCESS or WIDEST_ACCESS
        self.cluster_size = ordering.cluster_threads // ordering.block_size
        data = np.zeros(blocks * self.stride, np.uint8)
        self.tracker = Shadow(data, ordering, starts_unwritten=True, one_block=self.cluster_size == 1)
        super().__init__(data, self.tracker)
        self.exited = np.zeros(blocks, bool)
        # For each block, the stamp of the latest access to its memory by each thread of its peers.
        self.visits = np.zeros((blocks, ordering.cluster_threads if self.cluster_size > 1 else 0), np.int64)

    def describe(self, offset: int) -> str:
        block, offset = divmod(offset, self.stride)
        owner = f"block {block % self.cluster_size}'s " if self.cluster_size > 1 else ""
        return f"byte {offset} of {owner}shared memory"

    def locate(self, access: Access, addresses: Array, threads: Array) -> Place:
        blocks = threads // self.ordering.block_size - self.first_block
        if access.space != "shared":
            blocks = self._visit(access, addresses >> RANK_SHIFT, blocks, threads)
            addresses = addresses & 2**RANK_SHIFT - 1
        offsets = addresses - SHARED_START
        _require(
            offsets.view(np.uint64) < max(0, self.nbytes - access.width + 1),
            threads,
            lambda at: f"out-of-bounds {access.verb} at byte {offsets[at]} of {self.nbytes} bytes of shared memory",
        )
        return Place(self, ALL, blocks * self.stride + offsets, threads)

    def _visit(self, access: Access, fields: Array, own: Array, threads: Array) -> Array:
        """Give the blocks that own the addresses, after checking that those are sure to be running."""
        ordering, size = self.ordering, self.cluster_size
        _require(
            fields.view(np.uint64) <= size,
            threads,
            lambda at: f"{access.verb} of the shared memory of block {fields[at] - 1} in a cluster of {size}",
        )
        owners = np.where(fields == 0, own, own - own % size + fields - 1)
        if (remote := owners != own).any():
            peers, visitors = owners[remote], threads[remote]
            what = f"{access.verb} of the shared memory of a block that"
            started = ordering.cluster_horizon[visitors] > 0
            _require(started, visitors, lambda _: f"{what} may not have started: no cluster barrier comes first")
            _require(~self.exited[peers], visitors, lambda _: f"{what} has exited")
            self.visits[peers, visitors % ordering.cluster_threads] = ordering.stamp(visitors)
        return owners

    def retire(self, blocks: Array) -> tuple[int, int, int] | None:
        """Close exited blocks. If a peer's access is not ordered before that, give a thread of each and the time."""
        self.exited[blocks] = True
        ordering, size = self.ordering, self.ordering.block_size
        for block in blocks[self.visits[blocks].any(axis=1)]:
            first = (self.first_block + block) * size
            last_to_wait = first + ordering.cluster_horizon[first : first + size].argmax()
            stamps = self.visits[block]
            if (found := ordering.unordered_before_exit(stamps, last_to_wait)).size:
                return last_to_wait, stamps[found[0]] & THREAD_MASK, stamps[found[0]] >> THREAD_BITS
        return None


class LocalMemory(Region):
    def __init__(self, first_thread: int, threads: int, nbytes: int) -> None:
        super().__init__(np.zeros(threads * nbytes, np.uint8), None)
        self.first_thread, self.nbytes = first_thread, nbytes

    def locate(self, access: Access, addresses: Array, threads: Array) -> Place:
        _require(
            addresses.view(np.uint64) < max(0, self.nbytes - access.width + 1),
            threads,
            lambda at: f"out-of-bounds {access.verb} at byte {addresses[at]} of {self.nbytes} bytes of local memory",
        )
        return Place(self, ALL, (threads - self.first_thread) * self.nbytes + addresses, threads)


class Spaces(NamedTuple):
    """All the memory that a batch can address."""

    global_: GlobalMemory
    shared: SharedMemory
    local: LocalMemory

    def locate(self, access: Access, addresses: Array, threads: Array) -> list[Place]:
        places = self._route(access, addresses, threads)
        for region, _, offsets, owners in places:
            if np.bitwise_or.reduce(offsets) % access.width:
                position = int((offsets % access.width != 0).argmax())
                where = region.describe(int(offsets[position]))
                raise Fault(f"misaligned {access.verb} of {access.width} bytes at {where}", owners[position])
        return places

    def _route(self, access: Access, addresses: Array, threads: Array) -> list[Place]:
        if access.space:
            window = WINDOWS[access.space]
            if window == WINDOWS["global"]:
                return list(self.global_.locate(access, addresses, threads))
            return [(self.shared if window == WINDOWS["shared"] else self.local).locate(access, addresses, threads)]
        windows = addresses >> WINDOW_SHIFT
        windows[(windows < 0) | (windows > WINDOWS["local"])] = WINDOWS["global"]
        places = []
        for space in ("global", "shared::cluster", "local"):
            if (chosen := np.flatnonzero(windows == WINDOWS[space])).size:
                inner = addresses[chosen] - (WINDOWS[space] << WINDOW_SHIFT)
                for place in self._route(access._replace(space=space), inner, threads[chosen]):
                    places.append(place._replace(chosen=chosen[place.chosen]))
        return places
