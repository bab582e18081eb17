"""Decides at each call between replaying a recording, making one, and running the program normally."""

import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch

from torch_tiles.fx_lowering.collector import collector_paused
from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import Boundary
from torch_tiles.fx_lowering.execution.cuda_graphs.graph_sequence import Run, Segment
from torch_tiles.fx_lowering.execution.cuda_graphs.recording import Recording
from torch_tiles.runtime.launch.tensor_readers import address_reader
from torch_tiles.torch_internals import capturing

MOST_RECORDINGS = 128  # of one program: one for each size, and for each layer that it serves
MEMORY_SHARE = 1 / 4  # of a device, that all recordings together may hold
_MOST_SIGHTINGS = 4096

_lock = threading.RLock()  # one capture at a time, and no replay before the last one's outputs are copied


class _Device:
    """Recordings that leave nothing behind share one pool of memory, so no two may run at once on any streams."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = capturing.Gpu(device)
        self.recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
        self.stream: Any = None  # of the last replay

    def wait_for_other_streams(self, recording: Recording) -> None:
        stream = self.gpu.current_stream()
        for earlier in (self.stream, recording.stream):
            if earlier is not stream and earlier is not None:
                stream.wait_stream(earlier)
        self.stream = recording.stream = stream


_device_state = cache(_Device)


def _warn(reason: str) -> None:
    warnings.warn(f"torch_tiles runs a graph without CUDA graphs: {reason}", stacklevel=1)


def warn_and_run(reason: str, run: Run, inputs: list[Any]) -> Any:
    _warn(reason)
    return run(inputs)


class CudaGraphRunner:
    """Sizes and addresses that come a second time are rehearsed. The third time captures, and from then on replays."""

    def __init__(self, tensors: Boundary, run: Run, segments: Sequence[Segment]) -> None:
        self.tensors, self.run, self.segments = tensors, run, segments
        self.recordings: dict[Hashable, Recording] = {}
        self._addresses, in_place = address_reader(), set(tensors.in_place)
        self._is_in_place = [place in in_place for place in range(tensors.input_count)]
        self._failed = False
        self._sightings: set[Hashable] = set()
        with _lock:
            self._device = _device_state(*tensors.devices)

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGraphRunner, (self.tensors, self.run, self.segments)  # a copy makes its own recordings

    def __call__(self, inputs: list[Any]) -> Any:
        tensors, device = self.tensors, self._device
        if device.gpu.is_capturing():
            return self.run(inputs)
        key = (
            self._addresses(*compress(inputs, self._is_in_place)),
            *[repr(inputs[place]) for place in tensors.numbers],
            *[(inputs[place].shape, inputs[place].stride()) for place in tensors.shaped],
        )
        with _lock:
            recording = self.recordings.get(key)
            if recording is None and self._should_record(key, inputs):
                recording = self.recordings[key] = Recording(tensors, inputs)
            if recording is not None:
                device.wait_for_other_streams(recording)
                if recording.graphs is None and threading.current_thread() not in recording.rehearsed_by:
                    return recording.rehearse(self.run, inputs)
                if (recording.graphs is not None or self._capture(key, inputs)) and not recording.is_busy():
                    return recording.replay(inputs)
        return self.run(inputs)

    def _should_record(self, key: Hashable, inputs: list[Any]) -> bool:
        if self._failed:
            return False
        if len(self.recordings) >= MOST_RECORDINGS:
            _warn(f"it has been recorded for {MOST_RECORDINGS} other sizes or sets of parameters")
            return False
        if key not in self._sightings:
            if len(self._sightings) >= _MOST_SIGHTINGS:
                self._sightings.clear()
            self._sightings.add(key)
            return False
        saved = [inputs[place].data_ptr() for place in self.tensors.saved]
        if saved and all(each.static_addresses.isdisjoint(saved) for each in self._device.recordings):
            return False  # its forward graph ran normally, so these addresses need not come again
        return self._has_room()

    def _has_room(self) -> bool:
        held = sum(each.reserved_bytes for each in self._device.recordings)
        if not (fits := held + self.tensors.peak_bytes <= MEMORY_SHARE * self._device.gpu.total_bytes):
            _warn(f"recordings may hold only {MEMORY_SHARE:.0%} of the GPU's memory")
        return fits

    def _capture(self, key: Hashable, inputs: list[Any]) -> bool:
        device, recording = self._device, self.recordings[key]
        if not self._has_room():
            del self.recordings[key]
            return False
        sharers = [each.graphs.pool_owner for each in device.recordings if each.graphs and each.tensors.shares_pool]
        sharing = sharers[0] if sharers and self.tensors.shares_pool else None
        try:
            with collector_paused():  # destroying an old CUDA graph would end the capture
                recording.capture(device.gpu, self.segments, inputs, sharing)
        except RuntimeError as error:
            self._failed = True
            del self.recordings[key]
            _warn(f"its capture failed: {error}")
            return False
        device.recordings.add(recording)
        return True
