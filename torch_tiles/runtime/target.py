"""What a kernel is compiled for, and the switch that sends CPU tensors to the emulator."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torch_tiles import devices, settings
from torch_tiles.errors import LaunchError
from torch_tiles.runtime import cuda_driver

_EMULATED_ARCHS = ("sm_80", "sm_90", "sm_100", "sm_120")
_TYPICAL_CORE_L2_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Target:
    kind: Literal["cpu", "cuda", "emulator"]
    arch: int  # 90 for sm_90; 0 for a CPU
    multiprocessors: int  # PyTorch's threads on a CPU
    shared_bytes: int  # the most that one block may use
    l2_bytes: int
    max_cluster: int = 1  # blocks that can run as a cluster, each with a multiprocessor to itself

    @property
    def is_gpu(self) -> bool:
        """Whether its code is PTX. The emulator runs exactly what a GPU would."""
        return self.kind != "cpu"

    @property
    def architecture(self) -> devices.Architecture:
        return devices.architecture(self.arch)

    @staticmethod
    def for_device(device: torch.device) -> Target:
        """The target that runs kernels on this device's tensors right now."""
        if device.type == "cuda":
            return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)
        if device.type == "cpu":
            return emulation.current.target if emulation.current else _cpu_target()
        raise LaunchError(f"kernels run on CUDA and CPU tensors, not on {device}")

    @staticmethod
    def parse(name: str) -> Target:
        """The target called "cpu", or "sm_90" and the like, whether or not this machine has one."""
        if name == "cpu":
            return _cpu_target()
        archs = {str(arch): arch for arch in devices.ARCHITECTURES}
        if name not in archs:
            raise ValueError(f"unknown target {name!r}; the targets are cpu, {', '.join(archs)}")
        arch = archs[name]
        return Target("cuda", arch.number, arch.multiprocessors, arch.shared_bytes, arch.l2_bytes, arch.max_cluster)

    def __str__(self) -> str:
        return {"cpu": "cpu", "cuda": f"sm_{self.arch}", "emulator": f"emulated sm_{self.arch}"}[self.kind]


@dataclass(frozen=True, slots=True)
class GPUTarget:
    """A target as Triton describes it."""

    backend: str
    arch: int
    warp_size: int = devices.WARP_SIZE


def default_device() -> torch.device:
    """Where a kernel runs when no tensor says."""
    return torch.device("cuda" if torch.cuda.is_available() and not emulation.current else "cpu")


def default_target() -> Target:
    return Target.for_device(default_device())


@functools.cache
def _cpu_target() -> Target:
    return Target("cpu", 0, torch.get_num_threads(), 0, _TYPICAL_CORE_L2_BYTES)


@functools.cache
def _gpu_target(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    arch = card.major * 10 + card.minor
    if torch.version.hip or arch < devices.ARCHITECTURES[0].number:
        raise LaunchError(f"cuda:{index} is a {card.name}; kernels need an NVIDIA GPU of sm_80 (Ampere) or newer")
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    cluster = devices.architecture(arch).max_cluster
    if cluster > 1:  # a cut-down card or a MIG slice allows fewer blocks than its architecture
        cluster = min(cluster, 1 << cuda_driver.largest_cluster(index, shared_bytes).bit_length() - 1)
    return Target("cuda", arch, card.multi_processor_count, shared_bytes, card.L2_cache_size, cluster)


@dataclass(frozen=True, slots=True)
class Emulation:
    target: Target
    step_limit: int | None  # None leaves the emulator's default


def _emulation_of(arch: str | int, step_limit: int | None) -> Emulation:
    name = arch if isinstance(arch, str) else f"sm_{arch}"
    if name not in _EMULATED_ARCHS:
        raise ValueError(f"cannot emulate {arch!r}; the emulator runs {', '.join(_EMULATED_ARCHS)}")
    if step_limit is not None and step_limit < 1:
        raise ValueError(f"step_limit must be positive, not {step_limit}")
    return Emulation(dataclasses.replace(Target.parse(name), kind="emulator"), step_limit)


class _EmulationState:
    """One state for the process, not one for each thread: autograd runs backward passes on threads of its own."""

    def __init__(self) -> None:
        arch = settings.emulated_arch()
        self.current = _emulation_of(arch, None) if arch else None
        self.entered: dict[object, Emulation | None] = {"environment": self.current}
        self.unfinished: list[Any] = []  # the emulator's record of the kernels that a dependent launch may overlap


emulation = _EmulationState()


@contextlib.contextmanager
def emulate(arch: str | int = "sm_90", step_limit: int | None = None) -> Iterator[None]:
    """Run kernels on CPU tensors as PTX in the emulator, in every thread, until the block ends.

    A launch that takes more than `step_limit` steps raises KernelFault.
    """
    token = object()  # blocks in different threads may end in any order
    emulation.current = emulation.entered[token] = _emulation_of(arch, step_limit)
    try:
        yield
    finally:
        del emulation.entered[token]
        emulation.unfinished.clear()
        emulation.current = [*emulation.entered.values()][-1]
