"""What a device likes a program to hold. The planner's rules are the same everywhere; these numbers differ."""

from __future__ import annotations

from dataclasses import dataclass

from torch_tiles.runtime import Target

WARP = 32
VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that a GPU's caches move


@dataclass(frozen=True)
class Budget:
    """Tile sizes count 32-bit words of live data."""

    is_gpu: bool
    cores: int
    programs: int  # that keep the device busy when each runs a long loop
    tile: int  # for work that passes through once
    thread_words: int  # that a thread likes to hold
    resident: int  # the most that one block keeps on chip
    cluster: int  # the most blocks that can share a row
    cluster_share: int  # what each of them likes to hold
    segment_bytes: int  # a contiguous piece that memory serves at full speed; an eighth is the least it transfers
    least_work: int  # elements below which another program, or a second kernel, costs more than it gains
    prefetch_bytes: int = 0  # how far ahead of its loads a large kernel prefetches


def budget_of(target: Target) -> Budget:
    if target.kind == "cpu":
        return Budget(
            is_gpu=False,
            cores=8,  # fixed whatever the number of threads, so that a sum has the same bits on any of them
            programs=32,
            tile=4096,
            thread_words=4096,
            resident=1 << 17,
            cluster=1,
            cluster_share=0,
            segment_bytes=4096,
            least_work=1 << 15,
        )
    return Budget(
        is_gpu=True,
        cores=target.multiprocessors,
        programs=2 * target.multiprocessors,  # of 8 warps, which all run at once with up to 128 registers a thread
        tile=4096,
        thread_words=32,
        resident=512 * 104,  # all of a multiprocessor's registers, which is still faster than a cluster's barriers
        cluster=16 if target.arch in (90, 100) else 1,
        cluster_share=256 * 64,  # leaves room for a second block, which loads while the first waits for its peers
        segment_bytes=256,
        least_work=1 << 14,
        prefetch_bytes=(3 << 20) * (target.arch >= 90),  # a little over what memory delivers in one latency
    )
