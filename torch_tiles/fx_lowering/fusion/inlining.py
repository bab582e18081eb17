"""Replaces a load by what its buffer's writer computes for that element."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Rewriter, guarded
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened, unflattened
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Program, Step, buffers_in
from torch_tiles.fx_lowering.loops.sizes import product


class Dataflow:
    """Who writes and who reads each buffer, as steps are replaced. A step is known by its place."""

    def __init__(self, program: Program) -> None:
        self.hinted = program.hinted()
        self.steps: list[Step | None] = [None] * len(program.steps)
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        self.outputs = set(memories(buffers_in(program.outputs)))
        self._barriers = [n for n, step in enumerate(program.steps) if isinstance(step, Call) and step.barrier]
        for place, step in enumerate(program.steps):
            self.put(place, step)

    def put(self, place: int, step: Step | None) -> None:
        for each, change in ((self.steps[place], set.discard), (step, set.add)):
            for buffer in memories(each.reads()) if each else ():
                change(self.readers[buffer], place)
            for buffer in memories(each.writes()) if each else ():
                change(self.writers[buffer], place)
        self.steps[place] = step

    def points(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.hinted(axis.size) for axis in axes)

    def definition(self, buffer: Buffer) -> tuple[int, Nest] | None:
        """The one nest that fills a buffer, if only the program's own steps can see the buffer."""
        if not buffer.owned or buffer in self.outputs or len(self.writers[buffer]) != 1:
            return None
        (place,) = self.writers[buffer]
        nest = self.steps[place]
        return (place, nest) if isinstance(nest, Nest) and fills_its_buffers(nest) else None

    def may_wait(self, nest: Nest, start: int, end: int) -> bool:
        """Whether a nest would compute the same as a part of the later step at `end`."""
        changes = (place for buffer in memories(nest.reads()) for place in self.writers[buffer])
        return not any(start < place <= end for place in (*changes, *self._barriers))


def _memory_order(index: Index, axes: Iterable[Axis]) -> list[Axis] | None:
    """The axes, outermost first, if the index counts through them without gaps."""
    order: list[Axis] = []
    for _ in (axes := list(axes)):
        step = flattened([probe := Axis(1), *order]).terms[probe]
        order[:0] = [axis for axis in axes if axis not in order and index.terms.get(axis) == step][:1]
    return order if len(order) == len(axes) and index == flattened(order) else None


def fills_its_buffers(nest: Nest) -> bool:
    """Whether it writes each element once, so that an address tells the iteration."""
    return len(set(nest.writes())) == len(nest.stores) > 0 and all(
        store.mask is TRUE
        and not store.combine
        and product(axis.size for axis in store.axes) == product(store.buffer.shape)
        and _memory_order(store.index, store.axes) is not None
        for store in nest.stores
    )


def value_at(writer: Nest, load: Expr, folded: Mapping[Axis, Index]) -> Expr:
    """What `load` reads of a nest that fills its buffers. `folded` gives new names to the axes of its reductions."""
    (store,) = (store for store in writer.stores if store.buffer is load.detail.buffer)
    order = _memory_order(store.index, store.axes)
    assert order is not None
    position = unflattened(load.detail.index, [axis.size for axis in order])
    return guarded(Rewriter({**folded, **dict(zip(order, position, strict=True))})(store.value), load.operands[0])


def loads_of(nest: Nest, buffer: Buffer) -> list[Expr]:
    return [expr for expr in nest.exprs if expr.op == "load" and expr.detail.buffer is buffer]


def inlined(reader: Nest, writer: Nest, folded: Mapping[Axis, Index] | None = None) -> Nest:
    """The reader, computing what it loaded from the writer's buffers."""
    written = set(writer.writes())

    def computed(expr: Expr) -> Expr:
        return value_at(writer, expr, folded or {}) if expr.op == "load" and expr.detail.buffer in written else expr

    nest = reader.rewritten(computed)
    first, second = sorted(
        [writer, reader], key=lambda each: not each.folds or type(each) is Nest
    )  # named after a product
    nest.origins = tuple(dict.fromkeys([*first.origins, *second.origins]))
    return nest
