"""How much memory is in use at each step of a program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.program import Buffer, Program, Step, buffers_in
from torch_tiles.fx_lowering.loops.sizes import product


class Lifetimes:
    """Counts the memory that a program allocates, and the inputs that are handed over to it."""

    def __init__(self, program: Program) -> None:
        given = {*buffers_in(program.inputs), *program.constants}
        self.handed_over = set(program.handed_over)
        self.outputs = set(memories(buffers_in(program.outputs)))
        self.touched: dict[Step, list[Buffer]] = {
            step: [
                buffer
                for buffer in dict.fromkeys(memories([*step.reads(), *step.writes()]))
                if not buffer.aliases and (buffer not in given or buffer in self.handed_over)
            ]
            for step in program.steps
        }
        hinted = program.hinted()
        self.bytes = {
            buffer: hinted(product(buffer.shape)) * buffer.dtype.itemsize
            for buffers in self.touched.values()
            for buffer in buffers
        }

    def spans(self, steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
        """The first and the last step during which each buffer exists."""
        spans: dict[Buffer, tuple[int, int]] = {}
        for place, step in enumerate(steps):
            for buffer in self.touched[step]:
                first = spans[buffer][0] if buffer in spans else 0 if buffer in self.handed_over else place
                spans[buffer] = first, len(steps) - 1 if buffer in self.outputs else place
        return spans

    def in_use(self, steps: Sequence[Step]) -> list[int]:
        changes = [0] * (len(steps) + 1)
        for buffer, (first, last) in self.spans(steps).items():
            changes[first] += self.bytes[buffer]
            changes[last + 1] -= self.bytes[buffer]
        return list(itertools.accumulate(changes))[:-1]
