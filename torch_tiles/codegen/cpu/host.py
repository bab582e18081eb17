"""The processor that kernels are compiled for, and the native functions that they may call."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from llvmlite import binding

from torch_tiles.codegen import llvm


@dataclass(frozen=True, slots=True)
class Host:
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """The 32-bit numbers in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    @property
    def converts_fp16(self) -> bool:
        return self.has("f16c") or self.triple.startswith("aarch64")

    def masks_accesses(self, itemsize: int) -> bool:
        """Whether one instruction loads or stores some lanes of a vector."""
        return self.has("avx512bw") or (itemsize >= 4 and self.has("avx2"))

    def target_machine(self) -> binding.TargetMachine:
        llvm.initialize()
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def this_host() -> Host:
    return Host(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


@functools.cache
def host_key() -> str:
    """Everything about this machine that object code depends on. PyTorch's build decides which maths it calls."""
    host = this_host()
    features = ",".join(sorted(feature[1:] for feature in host.features.split(",") if feature.startswith("+")))
    return f"{host.triple} {host.cpu} {features} torch-{torch.__version__}"


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))


def address_of(symbol: str) -> int | None:
    """A function of libtorch_cpu (SLEEF) or of a library that it loaded (OpenMP, libm, libc)."""
    function = getattr(_torch_library(), symbol, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value
