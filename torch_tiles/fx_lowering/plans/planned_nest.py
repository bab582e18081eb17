"""Rewrites a nest to suit its plan: compound reductions are spelt out, and split ones get a finishing nest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr, call, constant, load, position, postorder, where
from torch_tiles.fx_lowering.loops.folds import FOLDS, PLAIN_OPS, State, reduce
from torch_tiles.fx_lowering.loops.index import Axis, Index, Quotient, flattened
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Origin, Store
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_size, contiguous_strides, product
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.torch_internals.ops import floor_divide

_NARROW_LIMIT = 2**31 - 2**26  # leaves room for the lanes of a last, partly idle round of blocks
AnyNest = TypeVar("AnyNest", bound=Nest)


@dataclass(frozen=True)
class PlannedNest:
    nest: Nest
    part: Axis | None = None  # which of the programs sharing the looped dimension this is
    head: Axis | None = None  # by how many elements the row's tile starts early
    prepare: tuple[Nest, ...] = ()  # make the shifted copies, and clear the slots
    finish: Nest | None = None  # merges the parts
    workspace: tuple[Buffer, ...] = ()
    slots: Mapping[Expr, Buffer] = field(default_factory=dict)  # through which each scan is chained


def needs_wide_indices(nest: Nest, sizes: SizeValues) -> bool:
    def reach(index: Index) -> int:
        total = abs(sizes(index.constant))
        for atom, coefficient in index.terms.items():
            top = (
                reach(atom.numerator) // max(1, sizes(atom.divisor))
                if isinstance(atom, Quotient)
                else sizes(atom.size) - 1
            )
            total += abs(sizes(coefficient)) * max(top, 1)
        return total

    indices = {flattened(nest.axes), *(expr.index for expr in nest.exprs if expr.index is not None)}
    indices |= {atom.numerator for index in indices for atom in index.atoms() if isinstance(atom, Quotient)}
    return any(reach(index) >= _NARROW_LIMIT for index in indices)


def _folds_over(expr: Expr, dim: Dim | None) -> bool:
    return expr.op == "reduce" and dim is not None and set(expr.detail.axes) == set(dim.axes)


def halves(nest: Nest, column: tuple[Axis, ...]) -> list[Nest]:
    """A nest that reduces both rows and columns, as one nest for each."""
    by_column = tuple(store for store in nest.stores if column[0] not in store.axes)
    return [replace(nest, stores=by_column), replace(nest, stores=tuple(s for s in nest.stores if s not in by_column))]


def apply_plan(nest: Nest, plan: Plan) -> PlannedNest:
    looped = plan.looped

    def spelt_out(expr: Expr) -> Expr:
        if expr.op != "reduce" or expr.detail.kind in PLAIN_OPS or _folds_over(expr, looped):
            return expr
        return FOLDS[expr.detail.kind].direct(expr.operands, expr.detail.axes)[expr.detail.component]

    def narrowed(expr: Expr) -> Expr:
        """The place that an arg-reduction tracks fits in 32 bits whenever indices do."""
        if expr.op != "reduce" or expr.operands[-1].op != "index" or len(expr.operands) != 2:
            return expr
        value, place = expr.operands
        state = reduce(expr.detail.kind, (value, position(place.detail, torch.int32)), expr.detail.axes)
        return state[expr.detail.component].to(expr.dtype)

    if not plan.wide and any(narrowed(fold) is not fold for fold in nest.folds):
        nest = nest.rewritten(narrowed)
    if any(spelt_out(fold) is not fold for fold in nest.folds):
        nest = nest.rewritten(spelt_out)
    if not looped:
        nest = _with_exponentials_shared(nest)
    planned = _split(nest, plan, looped) if looped and looped.parts > 1 else PlannedNest(nest)
    planned = _with_shifted_copies(planned, plan.dims[-1]) if plan.dims else planned
    return _with_slots(planned, plan.chained) if plan.chained else planned


def _with_slots(planned: PlannedNest, dim: Dim) -> PlannedNest:
    """Each scan gets zeroed memory of [block][row][word]."""
    nest, blocks = planned.nest, as_size(floor_divide(dim.size + dim.slack + dim.block - 1, dim.block))
    slots, clearing = {}, list(planned.prepare)
    for scan in nest.folds:
        shape = (blocks, product(axis.size for axis in nest.axes if axis not in dim.axes), scan.dtype.itemsize // 4)
        slots[scan] = Buffer("slots", torch.int64, nest.device, shape, contiguous_strides(shape))
        word = Axis(product(shape))
        zeros = Store(slots[scan], Index.of(word), constant(0, torch.int64), (word,))
        clearing.append(Nest(nest.device, (word,), (zeros,), (Origin("", "clear", ""),)))
    return replace(planned, prepare=tuple(clearing), workspace=(*planned.workspace, *slots.values()), slots=slots)


def _with_shifted_copies(planned: PlannedNest, row: Dim) -> PlannedNest:
    """Copy h of a shared vector starts h elements past a boundary, just as a row with that head does."""
    if row.alignment is None or not row.alignment.shifted:
        return planned
    nest, head = planned.nest, Axis(row.alignment.vector)
    pitch = as_size(head.size * ((row.size + 2 * head.size) // head.size))
    index, shape = flattened(row.axes) + Index.of(head) * (pitch + 1), (head.size, pitch)
    copies = {a: Buffer("shifted", a.buffer.dtype, nest.device, shape, (pitch, 1)) for a in row.alignment.shifted}
    stores = tuple(Store(copy, index, load(a.buffer, a.index), (head, *row.axes)) for a, copy in copies.items())

    def from_copy(expr: Expr) -> Expr:
        return load(copies[expr.detail], index, *expr.operands) if expr.op == "load" and expr.detail in copies else expr

    prepare = Nest(nest.device, (head, *row.axes), stores, (Origin("", "shift", ""),))
    workspace = (*planned.workspace, *copies.values())
    return replace(planned, nest=nest.rewritten(from_copy), head=head, prepare=(prepare,), workspace=workspace)


def with_online_softmax(nest: AnyNest) -> AnyNest:
    """Find max(x) and sum(exp(x - max(x))) in one pass over a streamed row, however the program spelt them."""

    def paired(total: Expr) -> Expr:
        if (found := _softmax_parts(total)) is None:
            return total
        value, shift, plain_peak = found
        peak, online = reduce("softmax", (value,), total.detail.axes)
        peaks[plain_peak] = peak
        return where(abs(peak).eq(math.inf), math.nan if shift is plain_peak else call("tl.exp", peak), online)

    if not any(_softmax_parts(fold) for fold in nest.folds):
        return nest
    peaks: dict[Expr, Expr] = {}
    return nest.rewritten(paired).rewritten(lambda expr: peaks.get(expr, expr))


def _with_exponentials_shared(nest: Nest) -> Nest:
    """exp(x - log(total)) as exp(x) / total, for a softmax's total: a loss and its gradient in one kernel."""
    powers = {expr for expr in nest.exprs if expr.op == "call" and expr.detail == "tl.exp"}

    def shared(expr: Expr) -> Expr:
        if expr not in powers or expr.operands[0].op != "sub":
            return expr
        value, log = expr.operands[0].operands
        if log.op != "call" or log.detail != "libdevice.log":
            return expr
        (total,), power = log.operands, call("tl.exp", value)
        fold = total.operands[2] if total.op == "where" and total.operands[1] is total.lift(math.nan) else total
        return power * (1 / total) if _softmax_parts(fold) and fold.operands == (power,) else expr

    return nest.rewritten(shared) if any(shared(each) is not each for each in powers) else nest


def _softmax_parts(total: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The value, what is subtracted from it, and its maximum. `logsumexp` subtracts 0 in place of an infinite one."""
    if total.op != "reduce" or total.detail.kind != "sum":
        return None
    (power,) = total.operands
    if power.detail != "tl.exp" or power.operands[0].op != "sub":
        return None
    value, shift = power.operands[0].operands
    peak = shift.operands[2] if shift.op == "where" else shift
    is_peak = peak.op == "reduce" and peak.detail.kind == "max" and peak.operands == (value,)
    if not is_peak or set(peak.detail.axes) != set(total.detail.axes):
        return None
    if shift not in (peak, where(abs(peak).eq(math.inf), 0, peak)):
        return None
    return None if any(expr.op == "reduce" for expr in postorder([value])) else (value, shift, peak)


def through_memory(
    state: State, axes: tuple[Axis, ...], device: torch.device, name: str
) -> tuple[tuple[Store, ...], State]:
    """The stores that put a fold's partial results in new buffers, and the loads that read them back."""
    shape, index = tuple(axis.size for axis in axes), flattened(axes)
    stores = tuple(
        Store(Buffer(f"{name}_{n}", value.dtype, device, shape, contiguous_strides(shape)), index, value, axes)
        for n, value in enumerate(state)
    )
    return stores, tuple(load(store.buffer, index) for store in stores)


def _split(nest: Nest, plan: Plan, looped: Dim) -> PlannedNest:
    part = Axis(looped.parts)
    kept = [axis for dim in plan.dims if dim is not looped for axis in dim.axes]
    if isinstance(nest, Contraction):  # its tile is the result's transpose, which the finish would have to undo
        kept.sort(key=nest.axes.index)
    axes = (part, *kept)
    partial_stores: list[Store] = []
    merged: dict[tuple[str, State], State] = {}

    def from_parts(expr: Expr) -> Expr:
        if not _folds_over(expr, looped):
            return expr
        kind = expr.detail.kind
        if (kind, expr.operands) not in merged:
            stores, partial = through_memory(
                reduce(kind, expr.operands, expr.detail.axes), axes, nest.device, "partial"
            )
            partial_stores.extend(stores)
            merged[kind, expr.operands] = FOLDS[kind].merge(partial, (part,))
        return merged[kind, expr.operands][expr.detail.component]

    early = tuple(store for store in nest.stores if looped.axes[0] in store.axes)
    late = tuple(store for store in nest.stores if store not in early)
    finish = Nest(nest.device, axes, late, (Origin("", "finish", ""), *nest.origins)).rewritten(from_parts)
    first = replace(nest, stores=(*early, *partial_stores))
    return PlannedNest(first, part, finish=finish, workspace=tuple(store.buffer for store in partial_stores))
