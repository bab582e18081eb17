"""Cuts a program at the calls that a CUDA graph cannot hold, so that the rest is captured around them."""

import itertools
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import replace
from typing import Any

from torch_tiles.fx_lowering import control_flow
from torch_tiles.fx_lowering.execution.cuda_graphs.graph_sequence import Run, Segment
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Program, Step, View, buffers_in
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.capturing import waits_for_gpu
from torch_tiles.torch_internals.triton_kernels import TritonLaunch

_FIXED_LOOPS = (control_flow.call, control_flow.scan, control_flow.map_over, control_flow.accumulate)


def is_aten(call: Call) -> bool:
    return isinstance(call.target, op_info.OpOverload) and call.target.namespace in ("aten", "prims")


def why_outside_graphs(call: Call) -> str | None:
    target: Any = call.target
    if isinstance(target, TritonLaunch) or getattr(target, "namespace", None) == "torch_tiles":
        return None
    if target in _FIXED_LOOPS:
        inner = (step for body in call.bodies for step in body.steps if isinstance(step, Call))
        return "has a body that cannot be captured" if any(map(why_outside_graphs, inner)) else None
    if not is_aten(call):
        return "asks the host which way to go" if call.bodies else "may do more than launch kernels"
    if not call.reads() and ("assert" in call.op_name or "constrain" in call.op_name):
        return None  # a check on sizes, and each recording has its own
    if call.barrier or waits_for_gpu(target):
        return "waits for the GPU"
    names = (argument.name for argument in op_info.schema_of(target).arguments)
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    if "efficient_attention" in call.op_name and given.get("dropout_p"):
        return "keeps its dropout seed on the GPU only while captured, so its two passes could not run apart"
    return None


def split_into_segments(program: Program, outside: Collection[Step], write: Callable[[Program], Run]) -> list[Segment]:
    """The last segment returns the program's outputs. It may have no steps."""
    runs = [(inside, list(steps)) for inside, steps in itertools.groupby(program.steps, lambda s: s not in outside)]
    if not runs[-1][0]:
        runs.append((True, []))
    touched, earlier = list[dict[Buffer, None]](), set[Buffer]()
    for _, steps in runs:
        touched.append(dict.fromkeys(_touched(program, steps, earlier)))
        earlier.update(touched[-1])
    touched[-1].update(dict.fromkeys(buffers_in(program.outputs)))
    last_use = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    slots = {value: place for place, value in enumerate(program.inputs) if isinstance(value, Buffer)}
    new_slots, moving, segments = itertools.count(len(program.inputs)), set[Buffer](), []
    sizing = {place: value for place, value in enumerate(program.inputs) if gives_sizes(value)}
    for number, ((inside, steps), buffers) in enumerate(zip(runs, touched, strict=True)):
        given = sizing | {slots[buffer]: buffer for buffer in buffers if buffer in slots}
        made = [b for b in buffers if b not in slots and b not in program.constants and last_use[b] > number]
        slots.update(zip(made, new_slots, strict=False))
        copied = [buffer for buffer in buffers if inside and buffer in moving]
        moving = moving.difference(copied) if inside else moving.union(made)
        outputs = program.outputs if number == len(runs) - 1 else list(map(View.of, made))
        copies = [View.of(replace(buffer, owned=True)) for buffer in copied]
        own = replace(program, inputs=list(given.values()))
        segments.append(
            Segment(
                write(replace(own, steps=steps, outputs=outputs)),
                is_captured=inside and bool(steps),
                inputs=tuple(given),
                outputs=tuple(slots[buffer] for buffer in made),
                ending=tuple(
                    slots[b] for b in buffers if b in slots and last_use[b] == number and slots[b] not in sizing
                ),
                copied_in=tuple(slots[buffer] for buffer in copied),
                allocate_copies=write(replace(own, steps=[], outputs=copies)),
            )
        )
    return segments


def gives_sizes(value: Any) -> bool:
    """Whether an input is a number, or a tensor with a symbol in its layout."""
    return not isinstance(value, Buffer) or any(type(size) is not int for size in (*value.shape, *value.strides))


def _touched(program: Program, steps: list[Step], earlier: Container[Buffer]) -> Iterator[Buffer]:
    """With the buffers whose memory these steps take over."""
    for buffer in (buffer for step in steps for buffer in (*step.reads(), *step.writes())):
        yield buffer
        if buffer in program.reused and buffer not in earlier:
            yield program.reused[buffer]
