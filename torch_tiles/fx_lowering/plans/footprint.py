"""What the planner knows of a nest: its loops and how it walks memory, at given sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch_tiles.fx_lowering.loops.expr import Access, Expr
from torch_tiles.fx_lowering.loops.folds import FOLDS, PLAIN_OPS
from torch_tiles.fx_lowering.loops.index import Axis, Gathered, Index, Quotient
from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_size

Axes = tuple[Axis, ...]
_MINOR_SHARE = 8  # an access with under this fraction of the largest one's bytes comes from cache, whatever its order
_MOST_LIGHT_VALUES = 16
_FAR = 1 << 40  # the stride of an axis that picks a gathered row


def bytes_moved(access: Access, sizes: SizeValues) -> int:
    return math.prod(sizes(axis.size) for axis in access.index.axes) * access.buffer.dtype.itemsize


def runs_on(index: Index, outer: Axis, inner: Axis) -> bool:
    """Whether the index treats two axes as one longer axis."""
    tangled = any(not isinstance(atom, Axis) and {outer, inner} & Index.of(atom).axes for atom in index.terms)
    return not tangled and index.terms.get(outer, 0) == as_size(index.terms.get(inner, 0) * inner.size)


def _is_light(nest: Nest) -> bool:
    values = [expr for expr in nest.exprs if expr.op != "index"]
    is_few = len(values) <= _MOST_LIGHT_VALUES and len(nest.loads) <= 2 and len(nest.folds) <= 1
    return is_few and all(value.op != "call" and value.dtype.itemsize <= 4 for value in values)


@dataclass(eq=False)
class Footprint:
    axes: Axes
    loads: list[Access]
    stores: list[Access]
    folded: list[Axes]  # each set of axes that is reduced or scanned: none, one, or rows and columns
    revisits: bool  # some work on each element needs a reduction's result
    scans: bool
    reduces: bool
    sizes: SizeValues
    fixed_order: Axes = ()  # of the folded axes, if it matters
    is_light: bool = False  # so little is held for each element that a larger tile fits on the chip
    guarded: frozenset[Access] = frozenset()
    is_plain: bool = False  # every fold is a reduction whose state is its result
    sorts: bool = False
    has_identities: bool = True  # which lanes before a row's start hold, and a chained scan starts from

    @staticmethod
    def of(nest: Nest, sizes: SizeValues) -> Footprint:
        folded = list({frozenset(fold.detail.axes): fold.detail.axes for fold in nest.folds}.values())
        ordered = [fold.detail.axes for fold in nest.folds if fold.op == "scan" or FOLDS[fold.detail.kind].ordered]
        late: set[Expr] = set()
        for expr in nest.exprs:
            if expr.op == "reduce" or not late.isdisjoint(expr.children):
                late.add(expr)
        per_element = [root for store in nest.stores if len(store.axes) == len(nest.axes) for root in store.roots()]
        revisits = not late.isdisjoint([*per_element, *(child for fold in nest.folds for child in fold.children)])
        stores = [Access(store.buffer, store.index) for store in nest.stores]
        scans, reduces = (any(fold.op == op for fold in nest.folds) for op in ("scan", "reduce"))
        fixed_order = ordered[0] if ordered else ()
        is_plain = not scans and all(fold.detail.kind in PLAIN_OPS for fold in nest.folds)
        facts = (revisits, scans, reduces, sizes, fixed_order, _is_light(nest), nest.guarded, is_plain)
        has_identities = not any(fold.detail.combiner for fold in nest.folds)
        return Footprint(nest.axes, nest.loads, stores, folded, *facts, has_identities=has_identities, sorts=nest.sorts)

    def count(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.sizes(axis.size) for axis in axes)

    @cached_property
    def major(self) -> list[Access]:
        """The accesses that decide the speed, the largest first."""
        ranked = sorted([*self.stores, *self.loads], key=lambda access: -bytes_moved(access, self.sizes))
        least = bytes_moved(ranked[0], self.sizes) / _MINOR_SHARE if ranked else 0
        return [access for access in ranked if bytes_moved(access, self.sizes) >= least]

    def strides(self, index: Index) -> dict[Axis, float]:
        """Roughly how far each axis moves the index."""
        found: dict[Axis, float] = {}
        for atom, coefficient in index.terms.items():
            if isinstance(atom, Gathered):
                inner = dict.fromkeys(atom.value.axes, float(_FAR))
            elif isinstance(atom, Quotient):
                inner = {
                    a: max(1, s / max(1, self.sizes(atom.divisor))) for a, s in self.strides(atom.numerator).items()
                }
            else:
                inner = {atom: 1}
            for axis, stride in inner.items():
                found[axis] = min(found.get(axis, math.inf), stride * abs(self.sizes(coefficient)))
        return found

    def ordered_by(self, accesses: Sequence[Access]) -> Axes:
        """The axes, outermost first, in the memory order of the first access that has them all."""
        fullest = max(accesses, key=lambda access: len(access.index.axes), default=None)
        strides = self.strides(fullest.index) if fullest else {}
        return tuple(sorted(self.axes, key=lambda axis: -strides.get(axis, math.inf)))

    @cached_property
    def order(self) -> Axes:
        order = self.ordered_by(self.major)
        fixed = iter(self.fixed_order)
        return tuple(next(fixed) if axis in self.fixed_order else axis for axis in order)

    def fastest(self, access: Access) -> Axis | None:
        """The axis along which the access is contiguous."""
        return next((axis for axis in self.axes if access.index.terms.get(axis) in (1, -1)), None)

    @cached_property
    def row_axes(self) -> Axes:
        """The folded axes, outermost first. Of rows and columns, those that are contiguous."""
        axes = max(self.folded, key=lambda axes: self.order[-1] in axes)
        return tuple(axis for axis in self.order if axis in axes)

    @property
    def folds_rows(self) -> bool:
        """Whether a reduction runs along contiguous memory."""
        return self.order[-1] in self.row_axes

    @cached_property
    def column_axes(self) -> Axes:
        """Of rows and columns, the other folded axes."""
        return tuple(axis for axis in self.others(self.row_axes) if any(axis in axes for axes in self.folded))

    def others(self, axes: Axes) -> Axes:
        return tuple(axis for axis in self.order if axis not in axes)

    def innermost_run(self, order: Axes, accesses: Iterable[Access]) -> Axes:
        """The longest tail of `order` that all the accesses treat as one axis."""
        indices = [access.index for access in accesses]
        joins = (
            all(runs_on(index, outer, inner) for index in indices) for inner, outer in itertools.pairwise(order[::-1])
        )
        return order[max(0, len(order) - 1 - len(list(itertools.takewhile(bool, joins)))) :]

    @cached_property
    def itemsize(self) -> int:
        """Of the narrowest major access, masks aside."""
        return min((max(2, access.buffer.dtype.itemsize) for access in self.major), default=4)

    @cached_property
    def live_words(self) -> int:
        """32-bit registers that each element of a tile occupies until the last reduction."""
        full = [access for access in self.loads if access in self.major and access.buffer.dtype.itemsize > 1]
        return max(1, sum(max(1, access.buffer.dtype.itemsize // 4) for access in full))

    def is_one_stretch(self, axes: Axes) -> bool:
        """Whether the major accesses reach these axes from one address each, with no arithmetic for each vector."""
        along = [access for access in self.major if not access.index.axes.isdisjoint(axes)]
        return len(self.innermost_run(axes, along)) == len(axes) and all(self.fastest(a) is axes[-1] for a in along)
