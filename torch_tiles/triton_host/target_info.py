"""`tl.target_info`: the target that a kernel is being compiled for, or on the host the one that it would run on."""

from __future__ import annotations

from torch_tiles.language.context import ACTIVE_BUILDER
from torch_tiles.runtime.target import GPUTarget, default_target


def current_target() -> GPUTarget:
    """The emulator runs a GPU's code, and so counts as "cuda"."""
    kernel = ACTIVE_BUILDER.get(None)
    arch = kernel.arch if kernel else default_target().arch
    return GPUTarget("cuda" if arch else "cpu", arch)


def is_cuda() -> bool:
    return current_target().backend == "cuda"


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return is_cuda() and current_target().arch >= major * 10 + minor


def is_hip() -> bool:
    return current_target().backend == "hip"


is_hip_cdna3 = is_hip_cdna4 = is_hip
