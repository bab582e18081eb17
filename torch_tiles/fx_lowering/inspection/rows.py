"""What the reports say of each step of a graph. Steps that are alike, as in the layers of a model, share a row."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.execution.launches import PRELUDE, Launch, print_launches
from torch_tiles.fx_lowering.execution.schedule import Schedule
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Program, Step, View
from torch_tiles.fx_lowering.loops.sizes import Shape, SizeValues, as_size
from torch_tiles.fx_lowering.plans.footprint import bytes_moved
from torch_tiles.fx_lowering.plans.plan import Walk
from torch_tiles.runtime import CompiledKernel, Target
from torch_tiles.torch_internals.ops import schema_of, tree_leaves, tree_map

_SHOWN_SHAPES = 2  # on each side of the arrow; the largest tell a kernel from its namesakes
_PRODUCTS = {"mm": "mat2", "addmm": "mat2", "bmm": "mat2", "baddbmm": "batch2"}  # with the name of the right operand
_CONVOLUTIONS = ("convolution", "convolution_backward")
_SHORT_TYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


class Kernel:
    """One fused group of ops. A reduction that is split over programs has a second launch, which finishes it."""

    def __init__(self, name: str, schedule: Schedule, sizes: SizeValues, target: Target) -> None:
        self.name, self.target = name, target
        self._schedule, self._sizes = schedule, sizes

    @property
    def source(self) -> str:
        """A module in the tile language, as planned for the device that the function ran on."""
        return self.source_for(None)

    @property
    def functions(self) -> str:
        """The same without its imports."""
        return self.source.removeprefix(PRELUDE).strip()

    @property
    def plan(self) -> str:
        return "; then ".join(map(_plan_text, self._launches(None)))

    def source_for(self, target: str | None) -> str:
        """As planned for "cpu", "sm_90" and the like."""
        return re.sub(rf"\b{self._schedule.nest.name}\b(?=[(\[])", self.name, print_launches(self._launches(target)))

    def compile(self, target: str | None = None) -> list[CompiledKernel]:
        return [launch.compile(self._parse(target)) for launch in self._launches(target)]

    def ptx(self, target: str = "sm_90") -> str:
        return "\n".join(kernel.ptx for kernel in self.compile(target))

    def _parse(self, target: str | None) -> Target:
        return self.target if target is None else Target.parse(target)

    def _launches(self, target: str | None) -> list[Launch]:
        return self._schedule.launches(self._parse(target), self._sizes)


def _plan_text(launch: Launch) -> str:
    dims = launch.plan.dims
    text = f"{launch.programs} of [{', '.join(str(dim.block) for dim in dims)}]"
    text += "".join(f", looping over {dim.name}s" for dim in dims if dim.walk is Walk.LOOP)
    return text + (f", clusters of {launch.options.num_ctas}" if launch.options.num_ctas > 1 else "")


@dataclass(eq=False)
class Row:
    """Its numbers are those of one step."""

    name: str
    kind: str  # "kernel", "library" or "fallback"
    source_lines: tuple[str, ...]
    shapes: str
    nbytes: int
    flops: int
    dtype: torch.dtype | None  # of the products' operands
    device: torch.device
    kernel: Kernel | None
    steps: list[Step] = field(default_factory=list)

    @staticmethod
    def of(step: Step, name: str, kernel: Kernel | None, program: Program) -> Row:
        sizes = program.hinted()
        read, written, nbytes = _traffic(step, sizes)
        kind = "kernel" if not isinstance(step, Call) else "fallback" if step.reason else "library"
        lines = tuple(dict.fromkeys(origin.source_line for origin in step.origins if origin.source_line))
        shapes = f"{_shapes_text(read, sizes)} → {_shapes_text(written, sizes)}"
        device = next((view.buffer.device for view in (*written, *read)), torch.device("cpu"))
        return Row(name, kind, lines, shapes, nbytes, *_products(step, program), device, kernel)

    @property
    def source_line(self) -> str:
        return self.source_lines[-1] if self.source_lines else ""

    @property
    def plan(self) -> str:
        return self.kernel.plan if self.kernel else ""


def _traffic(step: Step, sizes: SizeValues) -> tuple[list[View], list[View], int]:
    """The tensors that a step reads, those that it writes, and the bytes that must move."""
    if isinstance(step, Call):
        read = [leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, View)]
    else:
        read = [View.of(buffer) for buffer in dict.fromkeys(step.reads())]
    written = [View.of(buffer) for buffer in dict.fromkeys(step.writes())]
    if not isinstance(step, Nest) or step.given:
        return read, written, sum(_bytes_of(view, sizes) for view in (*read, *written))
    nbytes = 0
    for accesses in (step.loads, step.stores):
        moved: dict[Buffer, int] = {}
        for access in accesses:
            moved[access.buffer] = moved.get(access.buffer, 0) + bytes_moved(access, sizes)  # type: ignore[arg-type]
        nbytes += sum(min(count, _bytes_of(View.of(buffer), sizes)) for buffer, count in moved.items())
    return read, written, nbytes


def _bytes_of(view: View, sizes: SizeValues) -> int:
    distinct = (sizes(size) for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
    return math.prod(distinct) * view.buffer.dtype.itemsize


def _shapes_text(views: Sequence[View], sizes: SizeValues) -> str:
    largest = sorted(views, key=lambda view: -_bytes_of(view, sizes))
    texts = list(dict.fromkeys(_tensor_text(view.buffer.dtype, view.shape) for view in largest))
    return " ".join(texts[:_SHOWN_SHAPES]) + (" …" if len(texts) > _SHOWN_SHAPES else "")


def _tensor_text(dtype: torch.dtype, shape: Shape) -> str:
    name = re.sub("|".join(_SHORT_TYPES), lambda word: _SHORT_TYPES[word[0]], str(dtype).removeprefix("torch."))
    return f"{name}[{', '.join(map(str, shape))}]"


def _products(step: Step, program: Program) -> tuple[int, torch.dtype | None]:
    """The operations in a step's products, convolutions and attention, and the type that they multiply."""

    def with_hints(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(list(map(with_hints, value.shape)), dtype=value.dtype, device="meta")
        return program.hinted()(as_size(value)) if isinstance(value, torch.SymInt) else value

    if isinstance(step, Nest) and step.given:
        return step.given.products(program.hinted())
    flops, dtype = 0, None
    for node in (program.nodes[origin.node][0] for origin in step.origins if origin.node in program.nodes):
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        if name in _PRODUCTS or name in _CONVOLUTIONS or name.startswith("_scaled_dot"):
            fakes = fx.node.map_arg((node.args, node.kwargs, node), lambda each: each.meta.get("val"))
            args, kwargs, result = tree_map(with_hints, fakes)
            given = dict(zip((formal.name for formal in schema_of(node.target).arguments), args, strict=False))
            flops, dtype = flops + _flops(name, given | kwargs, result), args[1].dtype
    return flops, dtype


def _flops(name: str, given: dict[str, Any], result: Any) -> int:
    """PyTorch's own counter overlooks groups in a convolution's gradient, and shared heads and causal masks."""
    if name in _PRODUCTS:
        return 2 * result.numel() * given[_PRODUCTS[name]].shape[-2]
    if name in _CONVOLUTIONS:
        image = given["input"] if given["transposed"] else given.get("grad_output", result)
        return 2 * image.numel() * math.prod(given["weight"].shape[1:]) * sum(given.get("output_mask", [True])[:2])
    query, value = given["query"], given["value"]
    forward = 2 * math.prod(query.shape[:-1]) * value.shape[-2] * (query.shape[-1] + value.shape[-1])
    return forward * (5 if "backward" in name else 2) // (4 if given.get("is_causal") else 2)


def size_text(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"
