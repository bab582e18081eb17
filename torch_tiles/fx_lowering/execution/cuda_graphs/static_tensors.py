"""How each input and output of a program reaches a CUDA graph, and whether a graph can and should be made."""

import dataclasses
import itertools
from typing import Any

import sympy

from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import Boundary, extent
from torch_tiles.fx_lowering.execution.cuda_graphs.segments import gives_sizes, is_aten, why_outside_graphs
from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Opaque, Program, View, buffers_in
from torch_tiles.torch_internals.autograd import Role
from torch_tiles.torch_internals.ops import tree_leaves

DEVICE_TYPE = "cuda"
_FEWEST_STEPS = 4  # copying in, replaying and copying out take the host about as long as this many launches
_STEPS_PER_BREAK = 2  # each break adds a copy and a replay
_BYTES_PER_STEP = 2 << 20  # a copy of this size takes the GPU about as long as the gap between two launches


class StaticTensors:
    """Inputs and outputs are named by position."""

    def __init__(self, program: Program, role: Role) -> None:
        self.program = program
        calls = [step for step in program.steps if isinstance(step, Call)]
        self.outside = {call: reason for call in calls if (reason := why_outside_graphs(call))}
        self._captured = [step for step in program.steps if step not in self.outside]
        used = {buffer for step in self._captured for buffer in (*step.reads(), *step.writes())}
        written = set(memories(buffer for step in program.steps for buffer in _changed_by(step)))
        reached = set(memories(buffer for call in calls if _may_reach_beyond(call) for buffer in call.reads()))
        places = {value: place for place, value in enumerate(program.inputs) if isinstance(value, Buffer)}
        fixed = {b for b, place in places.items() if place in role.parameters or place in role.saved_inputs}
        self.numbers = [place for place, value in enumerate(program.inputs) if not isinstance(value, Buffer)]
        self.shaped = [place for b, place in places.items() if gives_sizes(b)]
        self.in_place = [place for b, place in places.items() if b in used and (b in fixed or b in written | reached)]
        self.saved = [place for place in self.in_place if place in role.saved_inputs]
        self.copied_in = sorted({place for b, place in places.items() if b in used}.difference(self.in_place))

        outputs = {place: value.buffer for place, value in enumerate(program.outputs) if isinstance(value, View)}
        made = [place for place, b in outputs.items() if b not in places and b not in program.constants]
        self.passed_through = {place: places[b] for place, b in outputs.items() if b in places}
        self.static_outputs = [place for place in made if place >= len(program.outputs) - role.saved_outputs]
        self.copied_out = [place for place in made if place not in self.static_outputs]
        self.devices = {buffer.device for step in program.all_steps() for buffer in (*step.reads(), *step.writes())}
        self.uses_gpu = any(device.type == DEVICE_TYPE for device in self.devices)
        # Otherwise another recording's temporaries could lie where this one leaves tensors for others to read.
        self.shares_pool = not self.static_outputs and not self.outside

    def boundary(self) -> Boundary:
        known = {**vars(self), "input_count": len(self.program.inputs), "peak_bytes": self.program.peak_bytes}
        return Boundary(**{field.name: known[field.name] for field in dataclasses.fields(Boundary)})

    def why_not_captured(self) -> str | None:
        return self._obstacle() or self.why_not_worthwhile()

    def _obstacle(self) -> str | None:
        """Why the program cannot be captured, though that might pay."""
        program = self.program
        if len(self.devices) != 1 or next(iter(self.devices)).type != DEVICE_TYPE:
            return f"it uses {' and '.join(sorted(map(str, self.devices))) or 'no device'} rather than one GPU"
        if any(isinstance(value, Opaque) for value in program.inputs):
            return "an input is neither a tensor nor a number"
        if not all(buffer.plain for buffer in buffers_in((program.inputs, program.outputs))):
            return "an input or an output is of a kind that kernels do not read"
        for call, reason in self.outside.items():
            if problem := self._why_not_around(call):
                return f"{describe(call, reason)}, and {problem}"
        if any(buffer.aliases for buffer in buffers_in(program.outputs)):
            return "an output is a view that PyTorch makes"
        return None

    def _why_not_around(self, call: Call) -> str | None:
        results, later = list(buffers_in(call.result)), self.program.steps[self.program.steps.index(call) + 1 :]
        if not _symbols_in(call.result) <= _symbols_in(self.program.inputs):
            return "what follows depends on a number from it"
        if any(isinstance(leaf, Opaque) for leaf in tree_leaves((call.args, call.kwargs, call.result))):
            return "passes an object that is neither a tensor nor a number"
        if not all(b.plain for b in (*call.reads(), *results)) or any(0 in b.strides for b in results):
            return "passes a tensor of a kind that is not copied"
        shared = set(memories(buffer for buffer in results if buffer.aliases))
        if shared and any(not shared.isdisjoint(memories(_changed_by(step))) for step in later):
            return "returns a view of what is changed later"
        return None

    def why_not_worthwhile(self) -> str | None:
        program, hinted, steps = self.program, self.program.hinted(), sum(map(_launches, self._captured))
        breaks = sum(outside for outside, _ in itertools.groupby(step in self.outside for step in program.steps))
        if steps < _FEWEST_STEPS + breaks * _STEPS_PER_BREAK:
            return "it has so few launches that a replay would be slower"
        copied = {*(program.inputs[p] for p in self.copied_in), *(program.outputs[p].buffer for p in self.copied_out)}
        copied.update(buffer for call in self.outside for buffer in buffers_in(call.result))
        size = sum(hinted(sympy.sympify(extent(b.shape, b.strides))) * b.dtype.itemsize for b in copied)
        if size > steps * _BYTES_PER_STEP:
            return f"copying {size >> 20} MiB of inputs and outputs would cost more than its launches do"
        return None


def describe(call: Call, reason: str) -> str:
    return f"{call.op_name} {reason}" + (f" ({line})" if (line := call.origin.source_line) else "")


def _may_reach_beyond(step: Nest | Call) -> bool:
    """A user's kernel, or `as_strided`, may reach beyond the elements of its argument."""
    if isinstance(step, Nest):
        return False
    if step.bodies:
        return any(_may_reach_beyond(inner) for body in step.bodies for inner in body.steps)
    return not is_aten(step) or "as_strided" in step.op_name


def _launches(step: Nest | Call) -> int:
    """A loop counts as enough by itself."""
    return _FEWEST_STEPS if isinstance(step, Call) and step.bodies else 1


def _symbols_in(values: Any) -> set[sympy.Symbol]:
    sizes = [*tree_leaves(values), *(size for b in buffers_in(values) for size in (*b.shape, *b.strides))]
    return {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}


def _changed_by(step: Nest | Call) -> list[Buffer]:
    return step.writes() if isinstance(step, Nest) else list(step.mutated)
