"""CUDA graphs, with calls that no graph can hold in between.

    graph 0     norm, product, RoPE         its results stay where they were captured
    call        a custom attention op       runs as usual, on those results
    graph 1     product, residual, MLP      reads a copy of what the call returned

Most programs are one graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiles.torch_internals import capturing
from torch_tiles.torch_internals.hosting import reinterpret_tensor as reinterpret

Run = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Segment:
    """Consecutive steps of a program. Values pass between segments in numbered slots, the program's inputs first."""

    run: Run
    inputs: tuple[int, ...]
    is_captured: bool = True
    outputs: tuple[int, ...] = ()  # the last segment returns the program's instead
    ending: tuple[int, ...] = ()  # inputs that no later segment needs
    copied_in: tuple[int, ...] = ()  # inputs that an earlier call made, and that so lie elsewhere each time
    allocate_copies: Run = list  # takes the inputs, and looks only at those that give sizes


class GraphSequence:
    def __init__(self, gpu: capturing.Gpu, segments: Sequence[Segment], inputs: list[Any], sharing: Any) -> None:
        """Captures, and runs nothing. The graphs share the memory pool of the graph `sharing`, or one of their own."""
        self.reserved_bytes, self.pool_owner = 0, sharing
        self.exposed: list[torch.Tensor] = []  # static tensors that the calls get to see, and might keep
        self._steps: list[tuple[Segment, Any, dict[int, torch.Tensor]]] = []
        static = dict(enumerate(inputs))
        for segment in segments:
            if segment.is_captured or segment is segments[-1]:
                self.outputs = self._capture(gpu, segment, static)
            else:
                given = {slot: static[slot] for slot in segment.inputs if slot >= len(inputs) and slot in static}
                self.exposed += given.values()
                self._steps.append((segment, None, given))

    def _capture(self, gpu: capturing.Gpu, segment: Segment, static: dict[int, Any]) -> Any:
        copies: dict[int, torch.Tensor] = {}
        if segment.copied_in:
            with torch.inference_mode(False):  # later calls may come from outside it
                allocated = segment.allocate_copies(list(map(static.get, segment.inputs)))
            static.update(copies := dict(zip(segment.copied_in, allocated, strict=True)))
            self.reserved_bytes += sum(copy.nbytes for copy in allocated)
        # What is freed during the capture serves the graph's later allocations.
        arguments = [static.pop(slot) if slot in segment.ending else static[slot] for slot in segment.inputs]
        if segment.is_captured:
            graph, outputs, reserved = gpu.capture(segment.run, arguments, self.pool_owner)
            self.reserved_bytes, self.pool_owner = self.reserved_bytes + reserved, graph
        else:
            graph, outputs = None, segment.run(arguments)
        static.update(zip(segment.outputs, outputs, strict=False))
        self._steps.append((segment, graph, copies))
        return outputs

    def replay(self, inputs: list[Any]) -> None:
        moving = dict(enumerate(inputs)) if len(self._steps) > 1 else {}
        for segment, graph, static in self._steps:
            for slot in segment.copied_in:
                static[slot].copy_(moving.pop(slot))
            if graph is not None:
                graph.replay()
            elif segment is not self._steps[-1][0]:
                arguments = [_alias(static[slot]) if slot in static else moving[slot] for slot in segment.inputs]
                for slot in segment.ending:
                    moving.pop(slot, None)
                moving.update(zip(segment.outputs, segment.run(arguments), strict=True))


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """One more holder of the memory, which so shows whether a call has kept it."""
    return reinterpret(tensor, tensor.shape, tensor.stride(), 0)
