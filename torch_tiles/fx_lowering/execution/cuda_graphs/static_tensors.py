"""How each input and output of a program reaches a CUDA graph, and whether a graph can and should be made."""

from typing import Any

import sympy
import torch

from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Opaque, Program, View, buffers_in
from torch_tiles.fx_lowering.loops.sizes import Size
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.autograd import Role

DEVICE_TYPE = "cuda"
_FEWEST_STEPS = 4  # copying in, replaying and copying out take the host about as long as this many launches
_BYTES_PER_STEP = 2 << 20  # a copy of this size takes the GPU about as long as the gap between two launches
_WAITING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)
_WAITING_NAMES = ("linalg", "cholesky", "ctc_loss", "histc", "fused_moving_avg", "index_put")  # which have no such tag


def extent(shape: Any, strides: Any) -> Size:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


class StaticTensors:
    """Inputs and outputs are named by position."""

    def __init__(self, program: Program, role: Role) -> None:
        self.program = program
        calls = [step for step in program.steps if isinstance(step, Call)]
        used = {buffer for step in program.steps for buffer in (*step.reads(), *step.writes())}
        written = set(memories(buffer for step in program.steps for buffer in _changed_by(step)))
        # A user's kernel, or `as_strided`, may reach beyond the elements of its argument.
        reached = set(
            memories(b for call in calls if not _is_aten(call) or "as_strided" in call.op_name for b in call.reads())
        )
        places = {value: place for place, value in enumerate(program.inputs) if isinstance(value, Buffer)}
        fixed = {b for b, place in places.items() if place in role.parameters or place in role.saved_inputs}
        self.numbers = [place for place, value in enumerate(program.inputs) if not isinstance(value, Buffer)]
        self.shaped = [place for b, place in places.items() if any(type(n) is not int for n in (*b.shape, *b.strides))]
        self.in_place = [place for b, place in places.items() if b in used and (b in fixed or b in written | reached)]
        self.saved = [place for place in self.in_place if place in role.saved_inputs]
        self.copied_in = sorted({place for b, place in places.items() if b in used}.difference(self.in_place))

        outputs = {place: value.buffer for place, value in enumerate(program.outputs) if isinstance(value, View)}
        made = [place for place, b in outputs.items() if b not in places and b not in program.constants]
        self.passed_through = {place: places[b] for place, b in outputs.items() if b in places}
        self.static_outputs = [place for place in made if place >= len(program.outputs) - role.saved_outputs]
        self.copied_out = [place for place in made if place not in self.static_outputs]
        self.devices = {buffer.device for buffer in used}

    def why_not_captured(self) -> str | None:
        program, hinted = self.program, self.program.hinted()
        if len(self.devices) != 1 or next(iter(self.devices)).type != DEVICE_TYPE:
            return f"it uses {' and '.join(sorted(map(str, self.devices))) or 'no device'} rather than one GPU"
        if any(isinstance(value, Opaque) for value in program.inputs):
            return "an input is neither a tensor nor a number"
        if not all(buffer.plain for buffer in buffers_in((program.inputs, program.outputs))):
            return "an input or an output is of a kind that kernels do not read"
        for step in program.steps:
            if isinstance(step, Call) and (reason := _why_not_replayable(step)):
                return f"{step.op_name} {reason}" + (f" ({line})" if (line := step.origin.source_line) else "")
        if any(buffer.aliases for buffer in buffers_in(program.outputs)):
            return "an output is a view that PyTorch makes"
        if len(program.steps) < _FEWEST_STEPS:
            return "it has so few launches that a replay would be slower"
        copied = {*(program.inputs[p] for p in self.copied_in), *(program.outputs[p].buffer for p in self.copied_out)}
        size = sum(hinted(sympy.sympify(extent(b.shape, b.strides))) * b.dtype.itemsize for b in copied)
        if size > len(program.steps) * _BYTES_PER_STEP:
            return f"copying {size >> 20} MiB of inputs and outputs would cost more than its launches do"
        return None


def _changed_by(step: Nest | Call) -> list[Buffer]:
    return step.writes() if isinstance(step, Nest) else list(step.mutated)


def _is_aten(call: Call) -> bool:
    return isinstance(call.target, op_info.OpOverload) and call.target.namespace in ("aten", "prims")


def _why_not_replayable(call: Call) -> str | None:
    target: Any = call.target
    if not _is_aten(call) and getattr(target, "namespace", None) != "torch_tiles":
        return "may do more than launch kernels"
    if (
        call.barrier
        or any(tag in target.tags for tag in _WAITING_TAGS)
        or any(n in call.op_name for n in _WAITING_NAMES)
    ):
        return "waits for the GPU"
    names = (argument.name for argument in op_info.schema_of(target).arguments)
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    if "efficient_attention" in call.op_name and given.get("dropout_p"):
        return "keeps its dropout seed on the GPU only while captured, so its two passes could not run apart"
    return None
