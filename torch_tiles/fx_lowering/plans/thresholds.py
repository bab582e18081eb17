"""What each target likes a program to hold, and why."""

from dataclasses import dataclass
from functools import cache

from torch_tiles.devices import MULTIPROCESSOR_REGISTERS, WARP_SIZE
from torch_tiles.runtime import Target

MOST_WARPS = 16  # each thread then still has 128 registers
LOOP_WARPS = 8  # of a program with a long loop: two such blocks share a multiprocessor, and one loads as the other adds
_BOOKKEEPING_REGISTERS = 24  # of a thread: addresses, masks and running results


@dataclass(frozen=True)
class Thresholds:
    """Tile sizes count 32-bit words of live data."""

    cores: int
    programs: int  # that keep the device busy when each runs a long loop
    tile: int  # for work that passes through once
    thread_words: int  # that a thread likes to hold
    resident: int  # the most that one block keeps on chip
    beside_totals: int  # the rows that a program takes at once while it holds column totals
    segment_bytes: int  # a contiguous piece that memory serves at full speed; an eighth is the least it transfers
    least_work: int  # elements below which another program, or a second kernel, costs more than it gains
    coarse_work: int  # elements up to which a kernel's time hardly depends on its plan, next to the cost of calling it
    cluster: int = 1  # the most blocks that can share a row
    cluster_share: int = 0  # what each of them likes to hold
    prefetch_bytes: int = 0  # how far ahead of its loads a large kernel prefetches
    shortest_aligned_row: int = 128  # in a shorter row, the ragged ends are most of the vectors


@cache
def thresholds_of(target: Target) -> Thresholds:
    if not target.is_gpu:
        return Thresholds(
            cores=8,  # fixed whatever the number of threads, so that a sum has the same bits on any of them
            programs=32,  # four a core even out their different speeds
            tile=4096,  # half of a 32 KiB L1 cache
            thread_words=4096,  # a program is one thread
            resident=1 << 17,  # half of a 1 MiB L2 cache
            beside_totals=1 << 14,  # stays in L2, and spreads each update of the totals over several rows
            segment_bytes=4096,  # a page, at whose end the hardware prefetcher stops
            least_work=1 << 15,  # PyTorch's own grain for waking a thread
            coarse_work=1 << 15,  # a few microseconds
        )
    return Thresholds(
        cores=target.multiprocessors,
        programs=2 * target.multiprocessors,  # of LOOP_WARPS, which all run at once
        tile=4096,  # four warps, each thread with `thread_words`
        thread_words=32,  # leaves as many for arithmetic in the 64 registers that let 32 warps run at once
        # One block with all of a multiprocessor's registers is still faster than a cluster's barriers.
        resident=MULTIPROCESSOR_REGISTERS - MOST_WARPS * WARP_SIZE * _BOOKKEEPING_REGISTERS,
        beside_totals=MULTIPROCESSOR_REGISTERS // 3,  # a third for what is computed from them, a third for the totals
        segment_bytes=256,  # two cache lines
        least_work=1 << 14,  # about a microsecond of one multiprocessor's share of memory bandwidth
        coarse_work=1 << 17,  # about one vector for each thread of one wave
        cluster=target.max_cluster,
        cluster_share=MULTIPROCESSOR_REGISTERS // 4,  # a second block fits, and loads while the first waits for peers
        # A little over what memory delivers in one latency.
        prefetch_bytes=3 << 20 if target.architecture.has_bulk_copies else 0,
    )
