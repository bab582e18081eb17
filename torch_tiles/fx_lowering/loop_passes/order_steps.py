"""Reorders steps to lower the peak: what only adds memory waits until it is needed, and what frees some goes first."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from torch_tiles.fx_lowering.loops.dependencies import memories, predecessors
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Program, Step, buffers_in
from torch_tiles.fx_lowering.loops.sizes import product

_WORTHWHILE_PEAK = 0.98  # the traced order is kinder to caches, so it stays unless the peak falls below this share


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


def order_for_memory(program: Program) -> None:
    if len(program.steps) < 3:
        return
    lifetimes = Lifetimes(program)
    steps = [program.steps[number] for number in _Orderer(program, lifetimes).run()]
    if max(lifetimes.in_use(steps)) < _WORTHWHILE_PEAK * max(lifetimes.in_use(program.steps)):
        program.steps = steps


class _Orderer:
    def __init__(self, program: Program, lifetimes: Lifetimes) -> None:
        self.lifetimes, self.steps = lifetimes, program.steps
        self.touched = [lifetimes.touched[step] for step in self.steps]
        self.before = predecessors(self.steps)
        self.after: dict[int, list[int]] = defaultdict(list)
        self.waiting_users: dict[Buffer, set[int]] = defaultdict(set)
        for number, buffers in enumerate(self.touched):
            for earlier in self.before[number]:
                self.after[earlier].append(number)
            for buffer in buffers:
                self.waiting_users[buffer].add(number)
        self.first_users = {buffer: min(users) for buffer, users in self.waiting_users.items()}
        self.existing = set(lifetimes.handed_over)
        self.placed: dict[int, None] = {}

    def run(self) -> list[int]:
        numbers = range(len(self.steps))
        for number in sorted(numbers, key=self._can_wait):
            stack = [number]
            while stack:
                if missing := [earlier for earlier in self.before[stack[-1]] if earlier not in self.placed]:
                    stack += sorted(missing, reverse=True)
                else:
                    self._place(stack.pop())
        return list(self.placed)

    def _moves_freely(self, number: int) -> bool:
        return not (isinstance(step := self.steps[number], Call) and (step.ordered or step.barrier))

    def _can_wait(self, number: int) -> bool:
        """Whether its results are larger than all that its waiting could keep alive."""
        lifetimes, balance = self.lifetimes, 0
        for buffer in self.touched[number]:
            if self.first_users[buffer] == number and buffer not in lifetimes.handed_over:
                balance += lifetimes.bytes[buffer]
            elif buffer not in lifetimes.outputs:
                balance -= lifetimes.bytes[buffer]
        return balance > 0 and self._moves_freely(number)

    def _frees_memory_now(self, number: int) -> bool:
        if number in self.placed or not self._moves_freely(number):
            return False
        if any(earlier not in self.placed for earlier in self.before[number]):
            return False
        lifetimes, buffers = self.lifetimes, self.touched[number]
        ending = [b for b in buffers if len(self.waiting_users[b]) == 1 and b not in lifetimes.outputs]
        starting = [b for b in buffers if b not in self.existing]
        return sum(map(lifetimes.bytes.__getitem__, ending)) > sum(map(lifetimes.bytes.__getitem__, starting))

    def _place(self, first: int) -> None:
        candidates = [first]
        while candidates:
            number = candidates.pop()
            if number in self.placed or (number != first and not self._frees_memory_now(number)):
                continue
            self.placed[number] = None
            candidates += reversed(self.after[number])
            for buffer in self.touched[number]:
                self.existing.add(buffer)
                users = self.waiting_users[buffer]
                users.discard(number)
                if len(users) == 1:
                    candidates += users
