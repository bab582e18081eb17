"""Replaces each run of launches in a program by one call. Other steps stay between the runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.execution import native_run
from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import extent
from torch_tiles.fx_lowering.execution.host import write_host
from torch_tiles.fx_lowering.execution.native_host import MOST_RUN_BYTES, Grouped, Host, NativeHost
from torch_tiles.fx_lowering.execution.native_run import Kernels, NativeRun, Temporary
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Origin, Program, Step, buffers_in
from torch_tiles.fx_lowering.loops.sizes import Size
from torch_tiles.torch_internals import compilation, launching

DEVICE_TYPE = "cuda"
_MOST_BYTES_OVER_PEAK = 2 << 20  # the allocator's own step for small tensors


def with_native_runs(program: Program, schedules: Mapping[Nest, Any], in_python: Host) -> Host:
    on_gpu = sum(isinstance(step, Nest) and step.device.type == DEVICE_TYPE for step in program.steps)
    if on_gpu < 2 or launching.tensor_library() is None:
        return in_python
    symbols: dict[Any, tuple[int, int | None]] = {}
    for place, given in enumerate(program.inputs):
        for dim, size in enumerate(given.shape) if isinstance(given, Buffer) and given.plain else [(None, given)]:
            if isinstance(size, sympy.Symbol) and size.is_integer:
                symbols.setdefault(size, (place, dim))

    def write(names: tuple[str, ...]) -> Grouped | None:
        steady = [symbol for symbol in symbols if str(symbol) in names]
        grouped, largest = _Grouping(program, schedules, steady).program_with_runs()
        return Grouped(write_host(grouped, schedules).run, list(map(_code, largest))) if largest else None

    return NativeHost(in_python, {str(symbol): source for symbol, source in symbols.items()}, write, {})


def _bytes(buffer: Buffer) -> Size:
    return extent(buffer.shape, buffer.strides) * buffer.dtype.itemsize


def _code(size: Size) -> native_run.Size:
    return size if type(size) is int else compilation.python_code(size)


def _touched(steps: Iterable[Step]) -> list[Buffer]:
    return [buffer for step in steps for buffer in (*step.reads(), *step.writes())]


class _Memories:
    """A buffer that a kernel overwrites in place, and the one that it becomes, are one memory, named by the first."""

    def __init__(self, program: Program) -> None:
        self.in_place: dict[Buffer, Buffer] = {}
        self.renamed_at: dict[Buffer, int] = {}  # the step at which each of those buffers takes over its memory
        self.first = dict.fromkeys([*buffers_in(program.inputs), *program.constants], -1)
        self.last: dict[Buffer, int] = {}
        seen: set[Buffer] = set()
        for place, step in enumerate(program.steps):
            for buffer in _touched([step]):
                if buffer not in seen and buffer in program.reused and buffer in step.reads():
                    self.in_place[buffer], self.renamed_at[buffer] = program.reused[buffer], place
                seen.add(buffer)
                self.first.setdefault(self.of(buffer), place)
                self.last[self.of(buffer)] = place
        self.last.update(dict.fromkeys(map(self.of, buffers_in(program.outputs)), len(program.steps)))
        self._count_bytes(program)

    def of(self, buffer: Buffer) -> Buffer:
        while buffer in self.in_place:
            buffer = self.in_place[buffer]
        return buffer

    def _count_bytes(self, program: Program) -> None:
        handed_over, hinted, changes = set(program.handed_over), program.hinted(), [0] * (len(program.steps) + 2)
        self._born: dict[int, int] = defaultdict(int)
        self._dying: dict[int, list[tuple[int, int]]] = defaultdict(list)  # each with the step that made it
        for memory, last in self.last.items():
            first = self.first.get(memory, last)
            if not memory.aliases and (first >= 0 or memory in handed_over):
                nbytes = hinted(_bytes(memory))
                self._born[first] += nbytes
                self._dying[last].append((first, nbytes))
                changes[max(first, 0)] += nbytes
                changes[last + 1] -= nbytes
        self._in_use = list(accumulate(changes))
        self._peak = max(self._in_use)

    def end_of_run(self, start: int, limit: int) -> int:
        """As far as it can go without raising the program's peak. What it returns is allocated before it starts."""
        before = self._in_use[start] - self._born[start]
        room = min(MOST_RUN_BYTES, self._peak + _MOST_BYTES_OVER_PEAK - before)
        stop, live, most = start + 1, 0, 0
        for place in range(start, limit):
            live += self._born[place]
            if (most := max(most, live)) > room:
                break
            live -= sum(nbytes for first, nbytes in self._dying[place] if first >= start)
            if most + live <= room:
                stop = place + 1
        return stop


class _Grouping:
    def __init__(self, program: Program, schedules: Mapping[Nest, Any], symbols: list[Any]) -> None:
        self.program, self.schedules, self.symbols = program, schedules, symbols
        self.memories = _Memories(program)
        self.reused = dict(self.memories.in_place)

    def program_with_runs(self) -> tuple[Program, list[Size]]:
        """And the bytes of each run's largest buffer."""
        steps: list[Step] = []
        largest, in_runs, start = [], set(), 0
        for device, alike in groupby(self.program.steps, self._device_if_native):
            limit = start + len(list(alike))
            while start < limit:
                members = self.program.steps[start : self.memories.end_of_run(start, limit) if device else limit]
                if device and len(members) > 1:
                    steps.append(self._run(members, start, device))
                    in_runs.update(_touched(members))
                    made = (each for each in _touched(members) if self.memories.first[self.memories.of(each)] >= start)
                    largest.append(max(map(_bytes, made), key=self.program.hinted(), default=0))
                else:
                    steps += members
                start += len(members)
        # Reuse that is not in place only saves an allocation, which inside a run the arena does.
        between_runs = {new: old for new, old in self.program.reused.items() if in_runs.isdisjoint((new, old))}
        return replace(self.program, steps=steps, reused=between_runs | self.reused), largest

    def _device_if_native(self, step: Step) -> torch.device | None:
        if not isinstance(step, Nest) or step.scalars:
            return None
        buffers = step.buffers
        sizes = [*self.schedules[step].symbols, *(n for buffer in buffers for n in (*buffer.shape, *buffer.strides))]
        is_known = all(size.free_symbols.issubset(self.symbols) for size in sizes if type(size) is not int)
        is_plain = all(buffer.plain and buffer.device == buffers[0].device for buffer in buffers)
        return buffers[0].device if is_known and is_plain and buffers[0].device.type == DEVICE_TYPE else None

    def _run(self, members: list[Any], start: int, device: torch.device) -> Call:
        memories = self.memories
        first, last = memories.first, memories.last
        names = {memories.of(buffer): buffer for buffer in _touched(members)}
        self._skip_names_between(members, start)
        inside = dict.fromkeys(each for each in names if start <= first[each] and last[each] < start + len(members))
        passed = [memory for memory in names if memory not in inside]
        numbers = {memory: number for number, memory in enumerate([*passed, *inside])}
        steps = [
            Kernels(schedule, list(map(str, schedule.symbols)), [numbers[memories.of(each)] for each in nest.buffers])
            for nest in members
            for schedule in [self.schedules[nest]]
        ]
        temporaries = [Temporary(_code(_bytes(each)), first[each] - start, last[each] - start) for each in inside]
        run = NativeRun(device, list(map(str, self.symbols)), steps, temporaries)
        arguments = tuple(self.symbols), *(names[memory] for memory in passed)
        return Call(run, arguments, {}, None, Origin("", "native_run", ""))

    def _skip_names_between(self, members: list[Step], start: int) -> None:
        """A memory is passed under the last name that the run gives it, which takes over from the one it came with."""
        memories = self.memories
        renamed = dict.fromkeys(each for each in _touched(members) if memories.renamed_at.get(each, -1) >= start)
        for buffer in renamed:
            giver = self.reused.pop(buffer)
            if memories.first[memories.of(buffer)] < start:
                self.reused[buffer] = self.reused.pop(giver) if giver in renamed else giver
