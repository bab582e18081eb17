"""Runs PTX text on the host, and checks it for faults that a GPU would let pass."""

from torch_tiles.emulator.memory import Buffer
from torch_tiles.emulator.program import DEFAULT_STEP_LIMIT, Program
from torch_tiles.emulator.tensor_maps import encode_tensor_map

__all__ = ["DEFAULT_STEP_LIMIT", "Buffer", "Program", "encode_tensor_map"]
