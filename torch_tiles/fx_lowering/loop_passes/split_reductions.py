"""Takes a reduction over several axes in two steps, where the first is then a better kernel than the whole.

sum over (n, p) of x[n, c, p], p short      sum over n, which reads whole rows of memory; then over p
sum over (i, j) of f(x[i, j], peak[i])      sum over j, which fuses with the kernel that finds peak; then over i
"""

from dataclasses import replace

from torch_tiles.fx_lowering.fusion.group import Group
from torch_tiles.fx_lowering.loops.folds import FOLDS, reduce
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Program, Step
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues, product
from torch_tiles.fx_lowering.plans.footprint import Axes, Footprint
from torch_tiles.fx_lowering.plans.planned_nest import through_memory
from torch_tiles.fx_lowering.plans.tiler import repays_a_launch
from torch_tiles.runtime import Target

_SHORT_PIECE_BYTES = 256
_LEAST_FIRST_STEP = 16  # elements; with fewer, the partial results are too large a share of the bytes moved
_LONGEST_FUSED_ROW = 8192  # a longer row, with all that is kept of each element, would crowd a multiprocessor


def split_reductions(program: Program) -> None:
    hinted, steps = program.hinted(), list[Step]()
    row_lengths: dict[Buffer, Size] = {}  # of the reduction that wrote each buffer
    for step in program.steps:
        if type(step) is Nest and step.folds and all(store.value.op == "reduce" for store in step.stores):
            steps += _best_steps(step, program.target(step.device), hinted, row_lengths, f"partial{len(steps)}")
            row_lengths.update(dict.fromkeys(step.writes(), product(axis.size for axis in step.folds[0].detail.axes)))
        else:
            steps.append(step)
    program.steps = steps


def _best_steps(
    whole: Nest, target: Target, hinted: SizeValues, row_lengths: dict[Buffer, Size], name: str
) -> list[Nest]:
    if not repays_a_launch(hinted(product(axis.size for axis in whole.axes)), target):
        return [whole]
    nest = Group.of(0, whole).as_nest(whole.writes())
    footprint = Footprint.of(nest, hinted)
    first = _along_fused_rows(footprint, row_lengths) or _across_short_pieces(footprint)
    if footprint.count(first) < _LEAST_FIRST_STEP or len(footprint.folded) != 1:
        return [whole]
    fold, left = nest.stores[0].value, footprint.others(first)
    stores, partial = through_memory(reduce(fold.detail.kind, fold.operands, first), left, nest.device, name)
    merged = FOLDS[fold.detail.kind].merge(partial, tuple(axis for axis in fold.detail.axes if axis not in first))
    finished = tuple(replace(store, value=merged[store.value.detail.component]) for store in nest.stores)
    return [replace(nest, stores=stores), replace(nest, axes=left, stores=finished)]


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
