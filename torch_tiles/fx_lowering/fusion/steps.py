"""Takes a reduction over several axes in two steps, where the first is then a better kernel than the whole.

sum over (n, p) of x[n, c, p], p short      sum over n, which reads whole rows of memory; then over p
sum over (i, j) of f(x[i, j], peak[i])      sum over j, which fuses with the kernel that finds peak; then over i
"""

from __future__ import annotations

from dataclasses import replace

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.loops.expr import Expr, load
from torch_tiles.fx_lowering.loops.folds import FOLDS, reduce
from torch_tiles.fx_lowering.loops.index import flattened
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Program, Step, Store
from torch_tiles.fx_lowering.loops.sizes import Size, contiguous_strides, product
from torch_tiles.fx_lowering.planning.footprint import Axes, Footprint
from torch_tiles.fx_lowering.planning.planner import repays_a_launch
from torch_tiles.runtime import Target

_SHORT_PIECE_BYTES = 256
_LEAST_FIRST_STEP = 16  # elements; with fewer, the partial results are too large a share of the traffic
_LONGEST_FUSED_ROW = 8192  # a longer row, with all that is kept of each element, would crowd a multiprocessor


def split_reductions(program: Program) -> None:
    hinted, steps = program.hinted(), list[Step]()
    row_lengths: dict[Buffer, Size] = {}  # of the reduction that wrote each buffer
    for step in program.steps:
        parts = [step]
        if isinstance(step, Nest) and step.folds and all(store.value.op == "reduce" for store in step.stores):
            folded = step.folds[0].detail.axes
            if repays_a_launch(hinted(product(axis.size for axis in step.axes)), Target.for_device(step.device)):
                nest = Group.of(0, step).as_nest(step.writes())
                footprint = Footprint.of(nest, hinted)
                first = _along_fused_rows(footprint, row_lengths) or _across_short_pieces(footprint)
                if footprint.count(first) >= _LEAST_FIRST_STEP and len(footprint.folded) == 1:
                    parts = list(_in_two_steps(nest, footprint, first, f"partial{len(steps)}"))
            row_lengths.update(dict.fromkeys(step.writes(), product(axis.size for axis in folded)))
        steps += parts
    program.steps = steps


def _along_fused_rows(footprint: Footprint, row_lengths: dict[Buffer, Size]) -> Axes:
    folded = footprint.folded[0]
    for access in footprint.loads:
        row = tuple(axis for axis in footprint.axes if axis not in access.index.axes)
        is_its_row = set(row) < set(folded) and row_lengths.get(access.buffer) == product(axis.size for axis in row)
        if is_its_row and footprint.count(row) <= _LONGEST_FUSED_ROW:
            return tuple(axis for axis in folded if axis in row)
    return ()


def _across_short_pieces(footprint: Footprint) -> Axes:
    """The folded axes that lie outside a kept one, if those inside it are short."""
    order, folded = footprint.order, footprint.folded[0]
    kept = max((place for place, axis in enumerate(order) if axis not in folded), default=-1)
    piece = order[kept + 1 :]
    is_short = bool(piece) and footprint.count(piece) * footprint.itemsize < _SHORT_PIECE_BYTES
    return tuple(axis for axis in folded if axis not in piece) if is_short else ()


def _in_two_steps(nest: Nest, footprint: Footprint, first: Axes, name: str) -> tuple[Nest, Nest]:
    fold, left = nest.stores[0].value, footprint.others(first)
    shape, index = tuple(axis.size for axis in left), flattened(left)
    state = reduce(fold.detail.kind, fold.operands, first)
    buffers = [
        Buffer(f"{name}_{n}", part.dtype, nest.device, shape, contiguous_strides(shape)) for n, part in enumerate(state)
    ]
    partial = tuple(Store(buffer, index, part, left) for buffer, part in zip(buffers, state, strict=True))
    rest = tuple(axis for axis in fold.detail.axes if axis not in first)
    merged: tuple[Expr, ...] = FOLDS[fold.detail.kind].merge(tuple(load(buffer, index) for buffer in buffers), rest)
    finished = tuple(replace(store, value=merged[store.value.detail.component]) for store in nest.stores)
    return replace(nest, stores=partial), replace(nest, axes=left, stores=finished)
