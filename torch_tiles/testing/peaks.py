"""A GPU's peak rates, which libraries feed to the performance models that prune their configurations."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from typing import Any

import torch

from torch_tiles.ir import DType

# Operations of one multiprocessor in a clock, by an operand's bytes. They are an A100's whatever the card, as Triton's
# are, since the libraries' models were fitted to those.
_TENSOR_CORE_OPERATIONS = {4: 1024, 2: 2048, 1: 4096}
_SIMD_OPERATIONS = {4: 128, 2: 256}


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """Whole-number fields of the first GPU from nvidia-smi, such as "clocks.max.sm"."""
    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(command, text=True).split(",")]


def get_dram_gbps(device: int | torch.device | None = None) -> float:
    card: Any = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6  # two transfers a clock, which is in kHz


def get_max_tensorcore_tflops(dtype: torch.dtype | DType, clock_rate: float, device: int | None = None) -> float:
    """`clock_rate` is in kHz."""
    return _tflops(_TENSOR_CORE_OPERATIONS, dtype, clock_rate, device)


def get_max_simd_tflops(dtype: torch.dtype | DType, clock_rate: float, device: int | None = None) -> float:
    """Without tensor cores. `clock_rate` is in kHz."""
    return _tflops(_SIMD_OPERATIONS, dtype, clock_rate, device)


def _tflops(operations: dict[int, int], dtype: torch.dtype | DType, clock_rate: float, device: int | None) -> float:
    if dtype.itemsize not in operations:
        raise ValueError(f"there is no peak rate for {dtype}")
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return multiprocessors * operations[dtype.itemsize] * clock_rate / 1e9
