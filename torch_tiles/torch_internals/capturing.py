"""Capturing CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# From a storage's identity to the number of tensors and other holders that it has.
count_holders: Callable[[int], int] = torch._C._storage_Use_Count
copy_all = torch._foreach_copy_


def identity_of(storage: torch.UntypedStorage) -> int:
    return storage._cdata


class Gpu:
    """All that CUDA graphs ask of a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.total_bytes = torch.cuda.get_device_properties(device).total_memory
        self._stream = torch.cuda.Stream(device)  # a pool gives freed memory only to the stream that freed it
        self._streams: dict[int, torch.cuda.Stream] = {}

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def current_stream(self) -> Any:
        """The same object for the same stream."""
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self.device)
        return self._streams[handle]

    def capture(self, run: Callable[[list[Any]], Any], inputs: list[Any], sharing: Any) -> tuple[Any, Any, int]:
        """A graph of `run`, its outputs, and the bytes that it reserved. It shares the pool of the graph `sharing`."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        # cuBLAS's workspace must come from the graph's pool, and must not be left to calls outside the graph.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            graph.capture_begin(pool=None if sharing is None else sharing.pool(), capture_error_mode="thread_local")
            try:
                outputs = run(inputs)
            finally:
                torch._C._cuda_clearCublasWorkspaces()
                graph.capture_end()
        return graph, outputs, max(0, torch.cuda.memory_reserved(self.device) - before)
