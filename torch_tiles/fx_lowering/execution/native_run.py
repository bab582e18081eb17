"""Consecutive launches of a program, issued by one native call.

What is made and used up inside the run lies in one allocation, its arena. This file is all that a run needs when it is
called, and so works on plain data: a size is a number or Python code, and a memory is its place in a list.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.fx_lowering.execution.sequence import MOST_REMEMBERED_SIZES, Bound, evaluate
from torch_tiles.runtime.launch.call_list import OTHER_ALIGNMENT, CallList, in_tensor
from torch_tiles.torch_internals import hosting, launching

Size = int | str
_ALIGNMENT = 256  # of each temporary, so that none shares a cache line with another


class Kernels(NamedTuple):
    """The launches of one nest."""

    schedule: Any  # has `bound(key)`
    symbols: list[str]
    memories: list[int]

    def bound(self, values: dict[str, int], alignments: list[int]) -> Bound:
        is_misaligned = any(alignments[memory] < VECTOR_BYTES for memory in self.memories)
        return self.schedule.bound((None, is_misaligned, *(values[name] for name in self.symbols)))


class Temporary(NamedTuple):
    nbytes: Size
    first: int  # step
    last: int


@dataclass(eq=False)
class NativeRun:
    """Memories are numbered: first the tensors that it is called with, then its temporaries."""

    device: torch.device
    symbols: list[str]
    steps: list[Kernels]
    temporaries: list[Temporary]

    def __post_init__(self) -> None:
        self._ready: dict[Any, Callable[..., None]] = {}

    def __reduce__(self) -> Any:
        return NativeRun, (self.device, self.symbols, self.steps, self.temporaries)

    def __call__(self, sizes: tuple[int, ...], *tensors: torch.Tensor) -> None:
        if hosting.current_device_getter()() != self.device.index:
            with torch.cuda.device(self.device):
                return self(sizes, *tensors)
        return (self._ready.get(sizes) or self._prepare(sizes, tensors))(tensors)

    def _prepare(self, sizes: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> Callable[..., None]:
        """Nothing guards where an input starts, so each way of aligning the tensors has a list of its own."""
        alignments = tuple(math.gcd(tensor.data_ptr(), VECTOR_BYTES) for tensor in tensors)
        if len(self._ready) >= MOST_REMEMBERED_SIZES:
            self._ready.clear()
        if (key := (sizes, alignments)) not in self._ready:
            self._ready[key] = self._function(sizes, [*alignments, *[VECTOR_BYTES] * len(self.temporaries)])
        run = self._ready[sizes] = self._ready[key]
        return run

    def _function(self, sizes: tuple[int, ...], alignments: list[int]) -> Callable[..., None]:
        values, given = dict(zip(self.symbols, sizes, strict=True)), len(alignments) - len(self.temporaries)
        bound = [step.bound(values, alignments) for step in self.steps]
        pieces = [each._replace(nbytes=evaluate(each.nbytes, values)) for each in self.temporaries]
        for place, (_, workspaces) in enumerate(bound):
            pieces += [Temporary(math.prod(shape) * dtype.itemsize, place, place) for shape, dtype in workspaces]
        offsets, arena_bytes = lay_out(pieces)
        addresses = [*(in_tensor(1 + place) for place in range(given)), *(in_tensor(0, at) for at in offsets)]
        calls, spare = CallList([0, *alignments[:given]]), iter(addresses[len(alignments) :])
        for step, (launches, workspaces) in zip(self.steps, bound, strict=True):
            known = [*(addresses[memory] for memory in step.memories), *(next(spare) for _ in workspaces)]
            for kernel, numbers, places in launches:
                pointers = known if places is None else [known[place] for place in places]
                if packet := kernel.packet(self.device, *numbers, *[0] * len(pointers)):
                    calls.launch(packet, pointers, kernel.name)
        issue, current_stream, index = calls.issuer(), launching.current_stream_getter(), self.device.index
        empty, layout = hosting.EMPTY_STRIDED[self.device.type], ((arena_bytes,), (1,), torch.uint8)

        def run(tensors: Sequence[torch.Tensor]) -> None:
            outcome = issue(current_stream(index), empty(*layout) if arena_bytes else tensors[0], *tensors)
            if outcome == OTHER_ALIGNMENT:
                self._prepare(sizes, tensors)(tensors)
            elif outcome:
                raise calls.error(outcome)

        return run


def lay_out(pieces: Sequence[Any]) -> tuple[list[int], int]:
    """Offsets for temporaries, such that no two that live at once overlap, and the bytes that they take."""
    offsets, end = [0] * len(pieces), 0
    live: list[tuple[int, int, int]] = []  # start, stop, last step
    for place in sorted(range(len(pieces)), key=lambda place: (pieces[place].first, -pieces[place].nbytes)):
        nbytes, first, last = pieces[place]
        live, start = sorted(each for each in live if each[2] >= first), 0
        for other_start, other_stop, _ in live:
            if start + nbytes <= other_start:
                break
            start = max(start, other_stop)
        stop = start + nbytes + -nbytes % _ALIGNMENT
        live.append((start, stop, last))
        offsets[place], end = start, max(end, stop)
    return offsets, end
