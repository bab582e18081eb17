"""A kernel that is ready to launch, and the scheduling of its grid in batches."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

import torch_tiles.emulator.instructions  # noqa: F401  (fills the table)
from torch_tiles import devices
from torch_tiles.emulator.batch import UNSET, Batch
from torch_tiles.emulator.flow import build_blocks
from torch_tiles.emulator.kernel import Dim3
from torch_tiles.emulator.launch import Launch
from torch_tiles.emulator.memory import Buffer
from torch_tiles.emulator.overlap import Touched
from torch_tiles.emulator.parser import parse
from torch_tiles.emulator.pointers import trace_pointers
from torch_tiles.errors import KernelFault, LaunchError

DEFAULT_STEP_LIMIT = 5_000_000
BATCH_THREADS = 8192  # Enough to hide NumPy's cost per call, while a register still fits the cache.
BATCH_SHARED_BYTES = 2**22
MAX_THREADS = 2**31


class Program:
    def __init__(self, ptx: str) -> None:
        self._kernel = parse(ptx)
        named = re.search(r"^\s*\.target\s+sm_(\d+)", ptx, re.MULTILINE)
        self._gpu = devices.architecture(int(named[1]) if named else 90)
        self._written = trace_pointers(self._kernel)
        self._blocks = build_blocks(self._kernel)
        self._registers = [UNSET] * len(self._kernel.slots)
        for slot, bits in self._kernel.constants.items():
            self._registers[slot] = np.array([bits], np.uint64)

    def launch(
        self,
        grid: Dim3,
        arguments: Sequence[bytes],
        buffers: Sequence[Buffer],
        *,
        shared_bytes: int = 0,
        step_limit: int = DEFAULT_STEP_LIMIT,
        unfinished: list[Touched] | None = None,
        starts_early: bool = False,
    ) -> None:
        """Run a grid of blocks. `step_limit` bounds the instructions issued for each batch of them.

        `unfinished` is the stream's record of the kernels that a launch which `starts_early` overlaps. It is updated.
        """
        self._check(grid, arguments)
        earlier = (unfinished or []) if starts_early else []
        launch = Launch(self._kernel, self._written, grid, arguments, buffers, shared_bytes, step_limit, earlier)
        launch.multiprocessors = self._gpu.multiprocessors
        footprint = self._kernel.static_shared_bytes + shared_bytes
        fitting = min(BATCH_THREADS // launch.block_size, BATCH_SHARED_BYTES // max(footprint, 1))
        size = max(1, fitting // launch.cluster_size) * launch.cluster_size
        resident = self._gpu.multiprocessors * max(1, self._gpu.resident_blocks(launch.block_size, footprint))
        unstarted, running = range(math.prod(grid)), dict[Iterator[KernelFault | None], int]()
        with np.errstate(all="ignore"):
            # A batch runs to its end unless it waits for another. Then one more starts, if the GPU has room for it.
            while unstarted or running:
                room = (resident - sum(running.values())) // launch.cluster_size * launch.cluster_size
                if blocks := unstarted[: min(size, room)]:
                    running[Batch(launch, self._blocks, self._registers, blocks).run()] = len(blocks)
                    unstarted = unstarted[len(blocks) :]
                outcomes = [next(batch, False) for batch in running]
                if all(outcomes) and isinstance(outcomes[0], KernelFault):
                    raise outcomes[0]
                pairs = zip(running.items(), outcomes, strict=True)
                running = dict(batch for batch, outcome in pairs if outcome is not False)
        if unfinished is not None:
            unfinished[:] = launch.overlap.unfinished()

    def _check(self, grid: Dim3, arguments: Sequence[bytes]) -> None:
        kernel = self._kernel
        sizes, expected = [len(argument) for argument in arguments], [each.nbytes for each in kernel.parameters]
        if len(sizes) != len(expected) or any(size < needed for size, needed in zip(sizes, expected, strict=True)):
            raise LaunchError(f"{kernel.name} takes arguments of {expected} bytes, not {sizes}")
        if any(blocks < 0 or blocks % cluster for blocks, cluster in zip(grid, kernel.cluster, strict=True)):
            raise LaunchError(f"the grid {grid} of {kernel.name} is not a whole number of {kernel.cluster} clusters")
        if (threads := math.prod(grid) * math.prod(kernel.block)) > MAX_THREADS:
            raise LaunchError(f"{kernel.name} has {threads:,} threads, and the emulator's limit is {MAX_THREADS:,}")
