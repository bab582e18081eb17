"""What a device likes a program to hold. The planner's rules are the same everywhere; these numbers differ."""

from __future__ import annotations

from dataclasses import dataclass

from torch_tiles.runtime import Target

WARP = 32
VECTOR_BYTES = 16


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
    segment_bytes: int  # a contiguous piece that memory serves at full speed
    least_work: int  # elements below which another program, or a second kernel, costs more than it gains


def budget_of(target: Target) -> Budget:
    if target.kind == "cpu":
        # Fixed whatever the number of threads, so that a sum has the same bits on any of them.
        return Budget(
            False,
            8,
            32,
            tile=4096,
            thread_words=4096,
            resident=1 << 17,
            cluster=1,
            segment_bytes=4096,
            least_work=1 << 15,
        )
    return Budget(
        True,
        cores=target.multiprocessors,
        programs=4 * target.multiprocessors,
        tile=4096,
        thread_words=32,
        resident=256 * 64,  # leaves room for three blocks on a multiprocessor, so one loads while others compute
        cluster=16 if target.arch in (90, 100) else 1,
        segment_bytes=256,
        least_work=1 << 14,
    )
