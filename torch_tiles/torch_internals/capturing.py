"""Capturing CUDA graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

# From a storage's identity to the number of tensors and other holders that it has.
count_holders: Callable[[int], int] = torch._C._storage_Use_Count
copy_all = torch._foreach_copy_
_WAITING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)
# These have no such tag.
_WAITING_NAMES = (
    *("linalg", "cholesky", "ctc_loss", "histc", "fused_moving_avg", "index_put", "isin", "sparse_mask"),
    *("space.Tensor", "space.Scalar_Tensor", "masked_fill.Tensor", "masked_scatter", "segment_reduce", "normal.Tensor"),
)


def waits_for_gpu(op: Any) -> bool:
    """Whether an ATen op may copy a value to the host, which ends a capture with an error."""
    return any(tag in op.tags for tag in _WAITING_TAGS) or any(name in str(op) for name in _WAITING_NAMES)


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
            pool = torch.cuda.graph_pool_handle() if sharing is None else sharing.pool()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = run(inputs)
            finally:
                torch._C._cuda_clearCublasWorkspaces()
                self._end_capture(graph, pool)
        return graph, outputs, max(0, torch.cuda.memory_reserved(self.device) - before)

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """After a failure PyTorch leaves its allocator and its generator as if the capture went on."""
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # some versions have done this already
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
            mended = torch.cuda.CUDAGraph()  # a capture that ends well resets the generator
            mended.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            mended.capture_end()
            raise
