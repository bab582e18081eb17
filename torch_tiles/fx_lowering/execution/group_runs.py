"""Replaces each run of launches and matrix products in a program by one call. Other steps stay between the runs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.execution import native_run
from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import extent
from torch_tiles.fx_lowering.execution.host import write_host
from torch_tiles.fx_lowering.execution.native_host import MOST_RUN_BYTES, Grouped, Host, NativeHost
from torch_tiles.fx_lowering.execution.native_run import Kernels, NativeRun, Operand, Product, Temporary
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Origin, Program, Step, View, buffers_in
from torch_tiles.fx_lowering.loops.sizes import Size, contiguous_strides, known_nonnegative
from torch_tiles.runtime.launch import cublas
from torch_tiles.torch_internals import compilation, launching

aten = torch.ops.aten
DEVICE_TYPE = "cuda"
_MOST_BYTES_OVER_PEAK = 2 << 20  # the allocator's own step for small tensors


def with_native_runs(program: Program, schedules: Mapping[Nest, Any], in_python: Host) -> Host:
    on_gpu = sum(buffer.device.type == DEVICE_TYPE for step in program.steps for buffer in step.writes()[:1])
    if on_gpu < 2 or launching.tensor_library() is None:
        return in_python
    symbols: dict[Any, tuple[int, int | None]] = {}
    for place, given in enumerate(program.inputs):
        for dim, size in enumerate(given.shape) if isinstance(given, Buffer) and given.plain else [(None, given)]:
            if isinstance(size, sympy.Symbol) and size.is_integer:
                symbols.setdefault(size, (place, dim))

    def write(settings: launching.CublasSettings, names: tuple[str, ...]) -> Grouped | None:
        steady = [symbol for symbol in symbols if str(symbol) in names]
        grouped, largest = _Grouping(program, schedules, settings, steady).program_with_runs()
        return Grouped(write_host(grouped, schedules).run, list(map(_code, largest))) if largest else None

    return NativeHost(in_python, {str(symbol): source for symbol, source in symbols.items()}, write, {})


def _bytes(buffer: Buffer) -> Size:
    return extent(buffer.shape, buffer.strides) * buffer.dtype.itemsize


def _code(size: Size) -> native_run.Size:
    return size if type(size) is int else compilation.python_code(size)


def _needs_no_copy(view: View) -> bool:
    """Whether a matrix's rows or its columns are contiguous, and do not overlap."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    by_rows = across == 1 and (rows == 1 or known_nonnegative(down - columns))
    return by_rows or (down == 1 and (columns == 1 or known_nonnegative(across - rows)))


def _operands_of_product(call: Call) -> list[View] | None:
    """The result, both matrices and any bias, if PyTorch would hand just these to cuBLAS."""
    if call.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default) or call.kwargs:
        return None
    *bias, left, right = call.args
    result = View.of(call.result)
    if call.result.dtype not in cublas.DTYPES or 0 in (*left.shape, *right.shape):
        return None
    if result.strides != contiguous_strides(result.shape) or not (_needs_no_copy(left) and _needs_no_copy(right)):
        return None
    if bias and ((bias[0].shape, bias[0].strides) != (right.shape[1:], (1,)) or 1 in right.shape):
        return None
    return [result, left, right, *bias]


class _Grouping:
    """A buffer that a kernel overwrites in place, and the one that it becomes, are one memory, named by the first."""

    def __init__(
        self, program: Program, schedules: Mapping[Nest, Any], settings: launching.CublasSettings, symbols: list[Any]
    ) -> None:
        self.program, self.schedules, self.settings, self.symbols = program, schedules, settings, symbols
        first_uses = {b: place for place, step in [*enumerate(program.steps)][::-1] for b in step.writes()}
        # Other reuse only saves allocations, which an arena does better.
        self.renamed_at = {
            b: first_uses[b] for b in program.reused if b in first_uses and b in program.steps[first_uses[b]].reads()
        }
        self.in_place = {buffer: program.reused[buffer] for buffer in self.renamed_at}
        self.given = {*buffers_in(program.inputs), *program.constants}
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        for place, step in enumerate(program.steps):
            for buffer in (*step.reads(), *step.writes()):
                self.first.setdefault(self.memory(buffer), -1 if self.memory(buffer) in self.given else place)
                self.last[self.memory(buffer)] = place
        self.last.update(dict.fromkeys(map(self.memory, buffers_in(program.outputs)), len(program.steps)))
        handed_over = set(program.handed_over)
        hinted, changes = program.hinted(), [0] * (len(program.steps) + 2)
        self.born: dict[int, int] = defaultdict(int)  # bytes, at each step
        self.dying: dict[int, list[tuple[int, int]]] = defaultdict(list)  # with the step that made each
        for memory, first in self.first.items():
            if not memory.aliases and (first >= 0 or memory in handed_over):
                nbytes = hinted(_bytes(memory))
                self.born[first] += nbytes
                self.dying[self.last[memory]].append((first, nbytes))
                changes[max(first, 0)] += nbytes
                changes[self.last[memory] + 1] -= nbytes
        self.in_use = list(accumulate(changes))
        self.peak = max(self.in_use)

    def memory(self, buffer: Buffer) -> Buffer:
        while buffer in self.in_place:
            buffer = self.in_place[buffer]
        return buffer

    def program_with_runs(self) -> tuple[Program, list[Size]]:
        """And the bytes of each run's largest buffer."""
        steps: list[Step] = []
        reused, largest, start = dict(self.in_place), [], 0
        devices = list(map(self._device_if_native, self.program.steps))
        while start < len(devices):
            members = self.program.steps[start : (stop := self._end_of_run(start, devices))]
            if len(members) > 1 or (devices[start] and isinstance(members[0], Call)):
                call, nbytes = self._run(members, start, reused)
                members = [call]
                largest.append(nbytes)
            steps += members
            start = stop
        return replace(self.program, steps=steps, reused=reused), largest

    def _device_if_native(self, step: Step) -> torch.device | None:
        buffers = [*step.reads(), *step.writes()]
        sizes: list[Any] = [size for buffer in buffers for size in (*buffer.shape, *buffer.strides)]
        if isinstance(step, Nest) and not step.scalars:
            sizes += self.schedules[step].symbols
        elif isinstance(step, Call) and self.settings.is_usual and (operands := _operands_of_product(step)):
            sizes += [size for view in operands for size in (*view.shape, *view.strides, view.offset)]
        else:
            return None
        is_known = all(size.free_symbols.issubset(self.symbols) for size in sizes if type(size) is not int)
        is_plain = all(buffer.plain and buffer.device == buffers[0].device for buffer in buffers)
        return buffers[0].device if is_known and is_plain and buffers[0].device.type == DEVICE_TYPE else None

    def _end_of_run(self, start: int, devices: list[torch.device | None]) -> int:
        """As far as it can go without raising the program's peak of memory. What it returns is allocated first."""
        before = self.in_use[start] - self.born[start]
        room = min(MOST_RUN_BYTES, self.peak + _MOST_BYTES_OVER_PEAK - before)
        stop, live, most = start + 1, 0, 0
        for place in range(start, len(devices)):
            live += self.born[place]
            if devices[place] is None or devices[place] != devices[start] or (most := max(most, live)) > room:
                break
            live -= sum(nbytes for first, nbytes in self.dying[place] if first >= start)
            if most + live <= room:
                stop = place + 1
        return stop

    def _run(self, members: list[Step], start: int, reused: dict[Buffer, Buffer]) -> tuple[Call, Size]:
        """A memory is passed under the last name that the run gives it, so `reused` loses the names between."""
        names: dict[Buffer, Buffer] = {}
        for buffer in (buffer for step in members for buffer in (*step.reads(), *step.writes())):
            names[self.memory(buffer)] = buffer
        for buffer in dict.fromkeys(
            b for step in members for b in step.writes() if self.renamed_at.get(b, -1) >= start
        ):
            giver = reused.pop(buffer)
            if self.first[self.memory(buffer)] < start:
                reused[buffer] = reused.pop(giver) if self.renamed_at.get(giver, -1) >= start else giver
        made = [memory for memory in names if self.first[memory] >= start]
        inside = dict.fromkeys(memory for memory in made if self.last[memory] < start + len(members))
        passed = [memory for memory in names if memory not in inside]
        numbers = {memory: number for number, memory in enumerate([*passed, *inside])}
        run = NativeRun(
            next(iter(names)).device,
            list(map(str, self.symbols)),
            [self._step(step, lambda buffer: numbers[self.memory(buffer)]) for step in members],
            [Temporary(_code(_bytes(each)), self.first[each] - start, self.last[each] - start) for each in inside],
        )
        call = Call(
            run, (tuple(self.symbols), *(names[each] for each in passed)), {}, None, Origin("", "native_run", "")
        )
        return call, max([0, *map(_bytes, made)], key=self.program.hinted())

    def _step(self, step: Step, number: Callable[[Buffer], int]) -> Kernels | Product:
        if isinstance(step, Nest):
            schedule = self.schedules[step]
            return Kernels(schedule, list(map(str, schedule.symbols)), list(map(number, step.buffers)))
        operands = []
        for view in _operands_of_product(step) or ():
            missing = 3 - len(view.shape)
            shape, strides = (1,) * missing + view.shape, (0,) * missing + view.strides
            operands.append(
                Operand(number(view.buffer), (*map(_code, shape),), (*map(_code, strides),), _code(view.offset))
            )
        return Product(step.result.dtype, operands)
