"""A compiled kernel under the names that Triton gives its parts."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

from torch_tiles.errors import LaunchError
from torch_tiles.language.missing import absent_attribute
from torch_tiles.runtime.arguments import flattened, tensors_among
from torch_tiles.runtime.grid import checked_grid
from torch_tiles.runtime.target import GPUTarget, default_device

# The one tile IR stands for both of Triton's.
_STAGES = {"ttir": "ir", "ttgir": "ir", "llir": "llvm_ir"}
_GPU_STAGES = {**_STAGES, "ptx": "ptx", "cubin": "binary"}
_REGISTER_BYTES = 4


class _Stages(Mapping[str, Any]):
    """Reads each stage when it is asked for, since the last has to wait for the assembler."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._attributes = kernel, _GPU_STAGES if kernel.target.is_gpu else _STAGES

    def __getitem__(self, stage: str) -> Any:
        return getattr(self._kernel, self._attributes[stage])

    def __iter__(self) -> Iterator[str]:
        return iter(self._attributes)

    def __len__(self) -> int:
        return len(self._attributes)


class TritonKernel:
    """The base class of CompiledKernel, whose attributes it reads."""

    run, function, packed_metadata, launch_metadata = (
        absent_attribute(name, "launch it as compiled[grid](...)")
        for name in ("run", "function", "packed_metadata", "launch_metadata")
    )

    @property
    def asm(self) -> Mapping[str, Any]:
        return _Stages(self)

    @property
    def n_regs(self: Any) -> int:
        return self.registers

    @property
    def n_spills(self: Any) -> int:
        return self.spills // _REGISTER_BYTES

    @property
    def hash(self: Any) -> str:
        return hashlib.sha256(f"{self.target} {self.options} {self.ir}".encode()).hexdigest()

    @property
    def metadata(self: Any) -> SimpleNamespace:
        is_gpu = self.target.is_gpu
        return SimpleNamespace(
            name=self.name,
            hash=self.hash,
            shared=self.shared_bytes if is_gpu else 0,
            target=GPUTarget("cuda" if is_gpu else "cpu", self.target.arch),
            **asdict(self.options),
        )

    def _init_handles(self: Any) -> None:
        """Load the code. Private in Triton too, but programs call it before they read `n_regs`."""
        if self.target.kind == "cuda":
            self.launcher(default_device())

    def __getitem__(self: Any, grid: Any) -> Callable[..., None]:
        """Launch this very code. As in Triton, nothing checks that the arguments are like those it was made for."""

        def launch(*arguments: Any) -> None:
            values = flattened(dict(zip(self.arg_names, arguments, strict=False)))
            if absent := [parameter.name for parameter in self.parameters if parameter.name not in values]:
                raise LaunchError(f"{self.name}: argument {absent[0]!r} is missing")
            device = next((tensor.device for tensor in tensors_among(values).values()), default_device())
            self.launcher(device)(*checked_grid(grid), *(values[parameter.name] for parameter in self.parameters))

        return launch
