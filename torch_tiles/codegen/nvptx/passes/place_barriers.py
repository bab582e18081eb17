"""Places barriers, by tracking which accesses of shared and global memory no barrier has followed yet.

    write shared [0, 16)
    read shared [0, 16)       conflicts with the write: a barrier goes first
    write shared [16, 32)     conflicts with nothing
    store(p, x)
    load(p + 1)               may be another thread's element: a barrier goes first

A block's barrier settles what only its own threads touch. Anything that another block may touch needs the cluster's.
A loop's body is seen once: what it leaves pending is checked against what it does before its first barrier.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from llvmlite import ir as ll

from torch_tiles.codegen.nvptx.emit import ptx

BLOCK, CLUSTER = 0, 1


@dataclass(frozen=True, slots=True)
class MemoryAccess:
    """Of a range of bytes in shared memory, or of some groups of parameters that may alias."""

    memory: range | frozenset[int]
    writes: bool
    reach: int = BLOCK
    # Two accesses that share a key need no order between threads. With each goes the depth of the region it holds in.
    keys: frozenset[tuple[Hashable, int]] = frozenset()

    def overlaps(self, memory: range | frozenset[int]) -> bool:
        if isinstance(self.memory, range) and isinstance(memory, range):
            return self.memory.start < memory.stop and memory.start < self.memory.stop
        return isinstance(self.memory, frozenset) and isinstance(memory, frozenset) and bool(self.memory & memory)

    def conflicts(self, other: MemoryAccess, level: int) -> bool:
        hazard = (self.writes or other.writes) and max(self.reach, other.reach) >= level
        return hazard and self.overlaps(other.memory) and self.keys.isdisjoint(other.keys)


@dataclass(eq=False)
class _LoopHead:
    """Pending from the top of a loop's body until a barrier; it collects the accesses on the way."""

    exposed: list[MemoryAccess] = field(default_factory=list)


Pending = tuple[frozenset[MemoryAccess | _LoopHead], frozenset[MemoryAccess | _LoopHead]]  # by level


class Barriers:
    def __init__(self, builder: ll.IRBuilder) -> None:
        self._builder = builder
        self.pending: Pending = (frozenset(), frozenset())
        self.used_cluster = False

    def accesses(self, level: int) -> list[MemoryAccess]:
        return [each for each in self.pending[level] if isinstance(each, MemoryAccess)]

    def before(self, access: MemoryAccess) -> None:
        """Call this ahead of an access, where all threads pass."""
        for level in (CLUSTER, BLOCK):
            if any(access.conflicts(earlier, level) for earlier in self.accesses(level)):
                self.emit(level)
        for head in self.pending[BLOCK] | self.pending[CLUSTER]:
            if isinstance(head, _LoopHead):
                head.exposed.append(access)
        self.note(access)

    def note(self, access: MemoryAccess) -> None:
        """An access that is known to be safe, but that later ones may conflict with."""
        self.pending = (self.pending[BLOCK] | {access}, self.pending[CLUSTER] | {access})

    def emit(self, level: int) -> None:
        cluster = ["barrier.cluster.arrive.aligned;", "barrier.cluster.wait.aligned;"]
        for text in cluster if level == CLUSTER else ["bar.sync 0;"]:
            ptx.assembly(self._builder, text, [], [], pure=False)
        self.used_cluster |= level == CLUSTER
        self.pending = (frozenset(), frozenset() if level == CLUSTER else self.pending[CLUSTER])

    def merge(self, other: Pending) -> None:
        """Another path joins this one."""
        self.pending = (self.pending[BLOCK] | other[BLOCK], self.pending[CLUSTER] | other[CLUSTER])

    @contextmanager
    def loop(self, depth: int) -> Iterator[None]:
        """Around the body of a loop that stands at `depth`."""
        entering, heads = self.pending, (_LoopHead(), _LoopHead())
        self.merge((frozenset([heads[BLOCK]]), frozenset([heads[CLUSTER]])))
        yield
        for level in (CLUSTER, BLOCK):
            # A pointer made in the body is another pointer on the next iteration.
            left = [replace(a, keys=frozenset(k for k in a.keys if k[1] <= depth)) for a in self.accesses(level)]
            if any(access.conflicts(earlier, level) for access in heads[level].exposed for earlier in left):
                self.emit(level)
        self.pending = (self.pending[BLOCK].difference(heads), self.pending[CLUSTER].difference(heads))
        self.merge(entering)

    def finish(self) -> None:
        """No block may exit while a peer can still touch its shared memory."""
        if any(isinstance(access.memory, range) and access.reach == CLUSTER for access in self.accesses(CLUSTER)):
            self.emit(CLUSTER)
