"""Which steps of a program must come before which, and which steps nothing needs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import sympy

from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Opaque, Program, Step, buffers_in
from torch_tiles.torch_internals.ops import tree_leaves


def memories(buffers: Iterable[Buffer]) -> list[Buffer]:
    return [memory for buffer in buffers for memory in (buffer, *buffer.aliases)]


def _host_values(tree: Any) -> list[Hashable]:
    leaves = tree_leaves(tree)
    symbols = [symbol for leaf in leaves if isinstance(leaf, sympy.Basic) for symbol in leaf.free_symbols]
    return [*symbols, *(leaf for leaf in leaves if isinstance(leaf, Opaque))]


def _read(step: Step) -> list[Hashable]:
    passed = (step.args, step.kwargs) if isinstance(step, Call) else [scalar.detail for scalar in step.scalars]
    return [*memories(step.reads()), *_host_values(passed)]


def _written(step: Step) -> list[Hashable]:
    if isinstance(step, Nest):
        return list(memories(step.writes()))
    effects = ["effects"] if step.ordered else []
    return [*memories(step.mutated), *buffers_in(step.result), *_host_values(step.result), *effects]


def predecessors(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the positions of the earlier steps that it must follow."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    found = []
    for number, step in enumerate(steps):
        read, written = [*_read(step), "order"], _written(step)
        if isinstance(step, Call) and step.barrier:
            written.append("order")
        before = {writer[thing] for thing in (*read, *written) if thing in writer}
        before.update(reader for thing in written for reader in readers.pop(thing, []))
        for thing in read:
            readers[thing].append(number)
        writer.update(dict.fromkeys(written, number))
        found.append(before)
    return found


def remove_dead_steps(program: Program) -> None:
    needed: set[Hashable] = {*memories(buffers_in(program.outputs)), *_host_values(program.outputs), "effects"}
    needed.update(value for value in program.inputs if isinstance(value, Buffer))
    kept: list[Step] = []
    for step in reversed(program.steps):
        if needed.isdisjoint(_written(step)) and not (isinstance(step, Call) and step.barrier):
            continue
        if isinstance(step, Nest):
            stores = tuple(store for store in step.stores if not needed.isdisjoint(memories([store.buffer])))
            step = step if len(stores) == len(step.stores) else replace(step, stores=stores)
        needed.update(_read(step))
        needed.update(step.writes() if isinstance(step, Nest) else ())
        kept.append(step)
    program.steps = kept[::-1]
