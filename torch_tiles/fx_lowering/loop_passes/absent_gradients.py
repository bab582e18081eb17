"""Cuts from a backward program the work for outputs that got no gradient.

Zeros cannot stand in for such a gradient: 0 * inf is NaN, and eager leaves `None` where nothing arrives. So a value is
absent if it depends on gradients, and only on absent ones. It becomes zero just where it meets one that is present.

A custom function may make a gradient from none, as one that injects an auxiliary loss does. A sum with that is present.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any

import torch

from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, constant, postorder
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Origin, Program, Step, View, buffers_in

aten = torch.ops.aten
_ADDING_OPS = (aten.add, aten.sub, aten.cat)  # how autograd joins gradients; PyTorch runs them for complex ones


class _From(Flag):
    """The kinds of gradient that a value depends on."""

    NONE = 0  # it is zero
    OTHER = auto()  # it depends on none, and may not be zero
    ABSENT = auto()
    PRESENT = auto()


def without_gradients(program: Program, gradients: Collection[int], absent: Collection[int]) -> Program:
    """`program` is as lowering left it. `gradients` and `absent` are places among its inputs."""
    sources = {program.inputs[place]: _From.ABSENT if place in absent else _From.PRESENT for place in gradients}
    inputs = [None if place in absent else value for place, value in enumerate(program.inputs)]
    given = set(buffers_in(inputs))
    steps: list[Step] = [_zeros(program.inputs[place]) for place in absent]

    def of(buffers: Iterable[Buffer]) -> _From:
        joined = _joined(sources.get(memory, _From.OTHER) for memory in memories(buffers))
        return joined & ~_From.OTHER or joined

    def add_to(buffer: Buffer, source: _From) -> None:
        sources[buffer] = _of_sum([sources.get(buffer, _From.OTHER if buffer in given else _From.NONE), source])

    for step in program.steps:
        source = of(step.reads())
        if source is _From.ABSENT and not given.isdisjoint(memories(step.writes())) and _changes_memory(step):
            continue  # eager would not have run the backward function that makes this change
        if isinstance(step, Nest) and not step.given:
            found = _sources_in(step, of)
            steps.append(_with_zeros(step, found) if _From.ABSENT in source else step)
            for store in step.stores:
                add_to(store.buffer, found[store.value])
            continue
        if isinstance(step, Call) and getattr(step.target, "overloadpacket", None) in _ADDING_OPS:
            source = _of_sum(of([buffer]) for buffer in step.reads())
        steps += map(_zeros, step.writes()) if source is _From.ABSENT and _only_makes_tensors(step) else [step]
        for buffer in step.writes():
            add_to(buffer, source or _From.OTHER)
    outputs = [None if isinstance(x, View) and of([x.buffer]) is _From.ABSENT else x for x in program.outputs]
    return replace(program, inputs=inputs, steps=steps, outputs=outputs)


def _joined(sources: Iterable[_From]) -> _From:
    return reduce(or_, sources, _From.NONE)


def _of_sum(terms: Iterable[_From]) -> _From:
    joined = _joined(terms)
    return _From.ABSENT | _From.PRESENT if _From.ABSENT | _From.OTHER in joined else joined & ~_From.OTHER or joined


def _of_product(factors: Collection[_From]) -> _From:
    return _joined(factors) & ~_From.OTHER or (_From.OTHER if all(factors) else _From.NONE)


def _changes_memory(step: Step) -> bool:
    return isinstance(step, Nest) or bool(getattr(step, "mutated", ()))


def _only_makes_tensors(step: Step) -> bool:
    if not isinstance(step, Call) or step.mutated:
        return False
    results = step.result if isinstance(step.result, list | tuple) else [step.result]
    return all(result is None or isinstance(result, Buffer) for result in results)


def _sources_in(nest: Nest, of: Callable[[Iterable[Buffer]], _From]) -> dict[Expr, _From]:
    sources: dict[Expr, _From] = {}
    for expr in postorder(root for store in nest.stores for root in store.roots()):
        parts = [sources[child] for child in expr.children]
        gradients = _joined(parts) & ~_From.OTHER
        match expr.detail if expr.op == "call" else expr.op:
            case "constant":  # NaN marks where a derivative is undefined
                sources[expr] = _From.OTHER if abs(expr.detail) > 0 else _From.NONE
            case "load":
                sources[expr] = _of_sum([of([expr.detail.buffer]), gradients])
            case "add" | "sub" | "neg" | "cast":
                sources[expr] = _of_sum(parts)
            case "where":
                sources[expr] = _of_sum([*parts[1:], gradients])
            case "mul":
                sources[expr] = _of_product(parts)
            case "tl.fma":
                sources[expr] = _of_sum([_of_product(parts[:2]), parts[2]])
            case _:
                sources[expr] = gradients or _From.OTHER
    return sources


def _with_zeros(nest: Nest, sources: dict[Expr, _From]) -> Nest:
    rewrite = Rewriter()
    rewrite.done = {expr: constant(0, expr.dtype) for expr, source in sources.items() if source is _From.ABSENT}
    return replace(nest, stores=tuple(store.rewritten(rewrite) for store in nest.stores))


def _zeros(buffer: Buffer) -> Call:
    """Removed as dead unless a library reads it beside a gradient that is present."""
    layout = (buffer.shape, buffer.strides, buffer.dtype, buffer.device)
    return Call(zeros_strided, layout, {}, buffer, Origin(buffer.name, "zeros", ""))


def zeros_strided(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
