"""Cuts a nest's axes into the dimensions of a tile, within a target's thresholds. Each plan says which cuts to make."""

import math

from torch_tiles.devices import VECTOR_BYTES, WARP_SIZE
from torch_tiles.fx_lowering.loops.index import flattened
from torch_tiles.fx_lowering.plans.footprint import Axes, Footprint
from torch_tiles.fx_lowering.plans.plan import Alignment, Dim, Walk
from torch_tiles.fx_lowering.plans.thresholds import MOST_WARPS, thresholds_of
from torch_tiles.runtime import Target, cdiv, next_power_of_2

_SMALLEST_CLASS = 64  # of symbolic sizes: two elements for each lane of a warp


def floor_power_of_2(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def repays_a_launch(elements: int, target: Target) -> bool:
    """Whether work of this size can gain more from a second kernel than that costs."""
    return elements > 16 * thresholds_of(target).least_work


def _is_symbolic(axes: Axes) -> bool:
    return any(type(axis.size) is not int for axis in axes)


class Tiler:
    def __init__(self, footprint: Footprint, target: Target) -> None:
        self.footprint, self.limits, self.is_gpu = footprint, thresholds_of(target), target.is_gpu
        self.segment = self.limits.segment_bytes // footprint.itemsize
        self.vector = VECTOR_BYTES // footprint.itemsize
        self.words = floor_power_of_2(footprint.live_words)
        self.per_thread = max(self.vector, self.limits.thread_words // self.words)
        # Small work takes the same time with any fair plan, so its symbolic sizes fall into few classes.
        self.is_coarse = _is_symbolic(footprint.axes) and footprint.count(footprint.axes) <= self.limits.coarse_work
        self.total = self.count(footprint.axes)

    @property
    def folds_each_iteration(self) -> bool:
        """A CPU keeps a loop's lanes in memory, and those of a tile's reduction in registers."""
        if self.is_gpu or not self.footprint.is_plain or len(self.footprint.folded) != 1:
            return False
        # Down columns each row of each input is a stream of its own, and the hardware prefetcher follows only a few.
        return self.footprint.folds_rows or self.words == 1

    def count(self, axes: Axes) -> int:
        count = max(1, self.footprint.count(axes))
        return max(next_power_of_2(count), _SMALLEST_CLASS) if self.is_coarse and _is_symbolic(axes) else count

    def whole(self, name: str, axes: Axes, alignment: Alignment | None = None) -> Dim:
        size, least = self.count(axes), 0
        if alignment:
            size = cdiv(size + alignment.vector - 1, alignment.vector) * alignment.vector
        if _is_symbolic(axes) and not self.is_coarse:
            size = max(size, 2)  # a block of one has no mask, and a size that comes from data may be zero
            # Four classes for each doubling: few kernels to compile, and at most a fifth of a tile idle.
            step = max(floor_power_of_2(size) // 4, min(next_power_of_2(size), WARP_SIZE * self.vector))
            most, least = self.limits.resident // self.words, max(0, (size - 1) // step * step - 2 * self.vector)
            size = min(cdiv(size, step) * step, most) if size <= most else cdiv(size, step) * step
        return Dim(name, axes, size, Walk.WHOLE, alignment=alignment, least=least)

    def spread(self, name: str, axes: Axes, block: int, alignment: Alignment | None = None) -> Dim:
        return Dim(name, axes, min(floor_power_of_2(block), next_power_of_2(self.count(axes))), alignment=alignment)

    def looped(self, name: str, axes: Axes, block: int, others: tuple[Dim, ...], programs: int) -> Dim:
        """A loop, shared so that there are about `programs` in all, if its results can wait for a second kernel."""
        footprint, size, parts = self.footprint, self.count(axes), 1
        beside = max(1, math.prod(other.programs(footprint.sizes) for other in others))
        work = size * math.prod(other.block for other in others)
        wanted = programs // beside
        if 1 <= wanted <= 2:  # take the fewest parts whose last wave idles under a fifth as many programs as run in all
            wanted = next((n for n in range(wanted, 6) if -n * beside % programs < n * beside / 5), wanted)
        can_split = len(footprint.folded) == 2 or not (footprint.revisits or footprint.scans)
        if can_split and work > 2 * self.limits.least_work:
            parts = min(wanted, work // self.limits.least_work, size // (2 * block))
        if _is_symbolic(axes) and parts != wanted:
            parts = floor_power_of_2(parts)
        block = min(block, next_power_of_2(size))
        return Dim(name, axes, block, Walk.LOOP, max(1, parts), in_runs=not self.is_gpu)

    def tile(self, elements: int) -> int:
        """`elements`, or fewer where the whole nest would not give each core two programs."""
        if not self.is_gpu:
            return elements
        return max(min(elements, floor_power_of_2(self.total // (2 * self.limits.cores))), WARP_SIZE * self.vector)

    def warps(self, *dims: Dim, per_thread: int | None = None) -> int:
        """Enough for about `per_thread` elements each, and four where each thread then still has a vector."""
        elements = math.prod(dim.block for dim in dims)
        needed = next_power_of_2(cdiv(elements * 7 // 8, WARP_SIZE * (per_thread or self.per_thread)))
        return min(max(needed, min(4, next_power_of_2(cdiv(elements, WARP_SIZE * self.vector)))), MOST_WARPS)

    def narrowness(self, inner: Axes, alignment: Alignment | None = None) -> int:
        """Two where elements must be loaded one by one, which takes a register and an instruction for each."""
        return 2 if self.is_gpu and alignment is None and self.count(inner) % self.vector else 1

    def is_ragged(self, inner: Axes) -> bool:
        """Whether rows could only be accessed one element at a time."""
        return self.narrowness(inner, self.alignment(inner)) > 1

    def alignment(self, inner: Axes) -> Alignment | None:
        """How to start rows on vector boundaries, if they do not already and most accesses would gain."""
        footprint = self.footprint
        is_short = self.is_coarse or self.count(inner) < self.limits.shortest_aligned_row
        if not self.is_gpu or not footprint.major or is_short or not footprint.has_identities:
            return None
        start = footprint.major[0].index - flattened(inner)
        if not start.is_affine() or not start.axes.isdisjoint(inner):
            return None
        if all(footprint.sizes(step) % self.vector == 0 for step in (*start.terms.values(), start.constant)):
            return None
        along = [access for access in (*footprint.loads, *footprint.stores) if not access.index.axes.isdisjoint(inner)]
        same = sum(access.index == footprint.major[0].index for access in along)
        repays_copies = self.total > 256 * self.limits.least_work and self.total > 64 * self.count(inner)
        vectors = [load for load in footprint.loads if load.index == flattened(inner) and load not in footprint.guarded]
        shared = vectors if repays_copies else []
        return Alignment(start, self.vector, tuple(shared)) if 2 * (same + len(shared)) >= len(along) else None
