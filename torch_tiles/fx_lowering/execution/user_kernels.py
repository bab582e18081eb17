"""Compiles a program's launches of `@tt.jit` kernels before it runs, for a file that must carry them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Program, View
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.runtime import Target, graph_op
from torch_tiles.torch_internals.compilation import outside_tracing

_PLAIN_NUMBER = 3  # neither 1 nor a multiple of 16, so a kernel compiled for it serves any 32-bit value


def launch_keys(module: fx.GraphModule) -> set[str]:
    """Those of a traced graph and of the graphs inside it."""
    op = torch.ops.torch_tiles.launch
    graphs = (body.graph for body in module.modules() if isinstance(body, fx.GraphModule))
    return {str(node.args[0]) for graph in graphs for node in graph.nodes if node.target in (op, op.default)}


def user_launches(program: Program) -> Iterator[Call]:
    launch = torch.ops.torch_tiles.launch.default
    return (step for step in program.all_steps() if isinstance(step, Call) and step.target is launch)


def compile_user_kernels(program: Program, other_sizes: Iterable[Mapping[sympy.Symbol, int]] | None = None) -> None:
    """For the traced sizes. Given `other_sizes`, for those too, and in a form that serves any."""
    points = [program.hints, *(other_sizes or ())]
    with outside_tracing():
        for call in user_launches(program):
            for point in points:
                _compile(call, SizeValues(point))
            if other_sizes is not None:
                _compile(call, lambda size: size if type(size) is int else _PLAIN_NUMBER)


def _compile(call: Call, value_of: Any) -> None:
    names = ("key", "written", "read", "integers")
    key, written, read, integers = (*call.args, *(call.kwargs[name] for name in names[len(call.args) :]))[: len(names)]
    memories: dict[Buffer, torch.Tensor] = {}

    def stand_in(view: View) -> torch.Tensor:
        """A kernel is compiled for a tensor's type, its alignment, and what it overlaps."""
        buffer = view.buffer
        memory = memories.setdefault((*buffer.aliases, buffer)[0], torch.zeros(2 * VECTOR_BYTES, dtype=torch.uint8))
        return memory.view(buffer.dtype)[value_of(view.offset) % (VECTOR_BYTES // buffer.dtype.itemsize)]

    site = graph_op.site_of(key)
    devices = [view.buffer.device for view in (*written, *read)]
    # A float argument travels as a tensor on the CPU, wherever the kernel runs.
    target = Target.for_device(next((device for device in devices if device.type != "cpu"), torch.device("cpu")))
    site.compile([*map(stand_in, written)], [*map(stand_in, read)], [*map(value_of, integers)], target)
