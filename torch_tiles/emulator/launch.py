"""What all batches of one launch share: the grid, global memory and the order of accesses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torch_tiles.emulator.kernel import WARP, Array, Dim3, Fault, Instruction, Kernel
from torch_tiles.emulator.memory import Buffer, GlobalMemory
from torch_tiles.emulator.ordering import Ordering
from torch_tiles.emulator.overlap import Overlap, Touched
from torch_tiles.errors import KernelFault


def _coordinates(index: Array, shape: Dim3) -> tuple[Array, Array, Array]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class Launch:
    """Threads are numbered across the grid, by cluster, then by block, then by thread."""

    multiprocessors: int

    def __init__(
        self, kernel: Kernel, written: set[int] | None, grid: Dim3, arguments: Sequence[bytes],
        buffers: Sequence[Buffer], shared_bytes: int, step_limit: int, earlier: Sequence[Touched],
    ) -> None:  # fmt: skip
        self.kernel, self.grid, self.shared_bytes, self.step_limit = kernel, grid, shared_bytes, step_limit
        self.block_size, self.cluster_size = math.prod(kernel.block), math.prod(kernel.cluster)
        x, y, z = (blocks // cluster for blocks, cluster in zip(grid, kernel.cluster, strict=True))
        self.clusters = (x, y, z)
        self.parameters = b"".join(
            argument[: parameter.nbytes] for parameter, argument in zip(kernel.parameters, arguments, strict=True)
        )
        self.ordering = Ordering(math.prod(grid), self.block_size, self.cluster_size)
        self.overlap = Overlap(kernel.name, earlier, math.prod(grid) * self.block_size)
        self.memory = GlobalMemory(kernel, arguments, buffers, written, self.ordering, self.overlap)

    def special_register(self, register: str, threads: Array) -> Array:
        name, _, axis = register[1:].partition(".")
        kernel, blocks = self.kernel, threads // self.block_size
        if axis:
            index = "xyz".index(axis)
            sizes = {"ntid": kernel.block, "nctaid": self.grid, "nclusterid": self.clusters}
            if shape := (sizes | {"cluster_nctaid": kernel.cluster}).get(name):
                return np.array([shape[index]])
            if name == "tid":
                return _coordinates(threads % self.block_size, kernel.block)[index]
            cluster = _coordinates(blocks // self.cluster_size, self.clusters)[index]
            inner = _coordinates(blocks % self.cluster_size, kernel.cluster)[index]
            return {"clusterid": cluster, "cluster_ctaid": inner}.get(name, cluster * kernel.cluster[index] + inner)
        bit = 1 << threads % WARP
        values = {
            "laneid": threads % WARP,
            "warpid": threads % self.block_size // WARP,
            "nwarpid": 64,
            "smid": blocks % self.multiprocessors,
            "nsmid": self.multiprocessors,
            "cluster_ctarank": blocks % self.cluster_size,
            "cluster_nctarank": self.cluster_size,
            "dynamic_smem_size": self.shared_bytes,
            "lanemask_eq": bit,
            "lanemask_lt": bit - 1,
            "lanemask_le": 2 * bit - 1,
            "lanemask_gt": 2**WARP - 2 * bit,
            "lanemask_ge": 2**WARP - bit,
        }
        return np.atleast_1d(values.get(name, 0))  # Timers get their values as they are read.

    def describe(self, thread: int) -> str:
        """Name a thread as the language would, where a program is a whole cluster."""
        block, index = divmod(int(thread), self.block_size)
        cluster, rank = divmod(block, self.cluster_size)
        program = tuple(int(value) for value in _coordinates(np.array(cluster), self.clusters))
        return f"program {program}, " + (f"block {rank}, " if self.cluster_size > 1 else "") + f"thread {index}"

    def describe_earlier(self, kind: str, thread: int, time: int) -> str:
        return f"the {kind} was by {self.describe(thread)}\n  {self.kernel.describe(self.ordering.sites[time])}"

    def error(self, fault: Fault, instruction: Instruction) -> KernelFault:
        lines = [fault.message, f"in kernel {self.kernel.name}, {self.describe(fault.thread)}"]
        return KernelFault("\n  ".join(filter(None, [*lines, self.kernel.describe(instruction), fault.detail])))
