"""A nest of large matrix products and their epilogue, which a kernel computes a tile of the result at a time.

for m < 8192, n < 3072, k < 768:
    z = sum over k of x[m, k] * w[n, k] + bias[n]
    saved[m, n] = z;  out[m, n] = gelu(z);  total[n] = sum over m of gelu(z)

Unlike a `Contraction`'s, its operands lie in memory as they are multiplied, and its products may differ in depth.

Where neighbouring columns of one product meet, each *strand* of them is a sum of its own. Here is RoPE, whose heads are
*groups* of columns. The kernel computes both strands in one accumulator, and takes that apart for the epilogue.

for m < 8192, head < 32, n < 32, k < 2048:
    a = sum over k of x[m, k] * w[64 * head + n, k];  b = sum over k of x[m, k] * w[64 * head + 32 + n, k]
    out[m, 64 * head + n] = a * cos[m, n] - b * sin[m, n];  out[m, 64 * head + 32 + n] = b * cos[m, n] + a * sin[m, n]
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.fx_lowering.loops.contraction import terms_of
from torch_tiles.fx_lowering.loops.expr import TRUE, Access, Expr, load, postorder
from torch_tiles.fx_lowering.loops.folds import Axes
from torch_tiles.fx_lowering.loops.index import Axis, Index, flattened
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Store
from torch_tiles.fx_lowering.loops.sizes import Size, exact_quotient, known_nonnegative, product

_TILE_DTYPES = (torch.bool, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32)
_MOST_STACKED_AXES = 3  # the copy engine knows five dimensions


class Matrix(NamedTuple):
    """An access that the copy engine can make: rows of whole 16-byte pieces, each of which starts on one."""

    buffer: Buffer
    offset: Size
    outer: Axes
    inner: Axes
    pitch: Size
    stacked: tuple[tuple[Axis, Size], ...]  # other axes with their strides, along which there are more such matrices

    @staticmethod
    @lru_cache(maxsize=1 << 10)  # each launch with new sizes asks again
    def of(access: Access, outer: Axes, inner: Axes, stacking: Axes) -> Matrix | None:
        buffer, index = access.buffer, access.index
        pitch, width = index.terms.get(outer[-1], 0), product(axis.size for axis in inner)
        stacked = tuple((axis, index.terms[axis]) for axis in stacking if axis in index.terms)
        is_strided = index == flattened(outer) * pitch + flattened(inner) + Index(stacked, index.constant)
        strides = [stride for _, stride in stacked]
        if (
            not is_strided
            or len(stacked) > _MOST_STACKED_AXES
            or not all(map(known_nonnegative, [pitch - width, *strides]))
        ):
            return None
        unit = VECTOR_BYTES // buffer.dtype.itemsize
        is_aligned = all(exact_quotient(size, unit) is not None for size in (index.constant, pitch, width, *strides))
        is_known = buffer.dtype in _TILE_DTYPES
        return Matrix(buffer, index.constant, outer, inner, pitch, stacked) if is_aligned and is_known else None


@dataclass(eq=False)
class TiledProduct(Nest):
    batch: Axes = ()  # a tile has one value of each
    rows: Axes = ()
    groups: Axes = ()  # of the columns. A tile holds whole ones, and its epilogue takes them one after another
    columns: Axes = ()  # of a group, if there are any
    strand: Axis | None = None  # in no expression. It lies within each group, or else between neighbouring columns
    interleaves: bool = False  # the latter

    @property
    def result_axes(self) -> Axes:
        return *self.batch, *self.rows, *self.groups, *self.columns

    @property
    def product_columns(self) -> Axes:
        """In the order that they have in an accumulator."""
        strand = (self.strand,) if self.strand else ()
        return (*self.groups, *self.columns, *strand) if self.interleaves else (*self.groups, *strand, *self.columns)

    @cached_property
    def depths(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in self.result_axes]

    @cached_property
    def products(self) -> list[Expr]:
        """Strands are in order."""
        products = [fold for fold in self.folds if fold.detail.axes[0] in self.depths]
        return sorted(products, key=self._first_weight) if self.strand else products

    def _first_weight(self, fold: Expr) -> Size:
        return self.factors(fold)[0][1].detail.index.constant

    @cached_property
    def totals(self) -> list[Expr]:
        """The epilogue's reductions that take more than a tile. Those over a group do not."""
        return [] if self.groups else [fold for fold in self.folds if fold not in self.products]

    @cached_property
    def epilogue(self) -> list[Expr]:
        return list(postorder((store.value for store in self.stores), set(self.products)))

    @cached_property
    def tile_stores(self) -> list[Store]:
        return [store for store in self.stores if self.fills_tile(frozenset(store.axes))]

    @cached_property
    def tile_loads(self) -> list[Expr]:
        return [expr for expr in self.epilogue if expr.op == "load" and self.fills_tile(expr.axes)]

    @cached_property
    def starts(self) -> dict[Expr, Expr]:
        """For a product that is only added to what an earlier one gave, that sum. The two share an accumulator."""
        found, values = {}, [store.value for store in self.stores]
        for total in (expr for expr in self.epilogue if expr.op == "add" and not self.groups):
            for last, rest in (total.operands, total.operands[::-1]):
                earlier = set(self.products).intersection(postorder([rest]))
                if last in self.products and earlier and {last, *earlier}.isdisjoint(postorder(values, {total})):
                    place = self.depths.index(last.detail.axes[0])
                    if all(self.depths.index(each.detail.axes[0]) < place for each in earlier):
                        found[last] = total
        return found

    @property
    def accumulators(self) -> int:
        return len(self.products) - len(self.starts)

    @property
    def sums_columns(self) -> bool:
        """Whether its totals run down the columns, and not along the rows."""
        return not set(self.columns) <= set(self.totals[0].detail.axes)

    def products_over(self, depth: Axis) -> list[Expr]:
        return [fold for fold in self.products if fold.detail.axes == (depth,)]

    def operands_over(self, depth: Axis) -> list[Expr]:
        pairs = (pair for fold in self.products_over(depth) for pair in self.factors(fold))
        return list(dict.fromkeys(read for pair in pairs for read in pair))

    def is_left(self, operand: Expr) -> bool:
        return not operand.axes.isdisjoint(self.rows)

    def fills_tile(self, axes: frozenset[Axis]) -> bool:
        return not axes.isdisjoint(self.rows) and not axes.isdisjoint(self.columns)

    def factors(self, fold: Expr) -> list[tuple[Expr, Expr]]:
        """The left and the right load of each term."""
        pairs = ([x.operands[0] if x.op == "cast" else x for x in term.operands] for term in terms_of(fold))
        return [(a, b) if self.is_left(a) else (b, a) for a, b in pairs]

    def operand(self, read: Expr) -> Matrix | None:
        """Row-major or column-major. The weights of all strands are one matrix."""
        depth = tuple(axis for axis in self.depths if axis in read.axes)
        if read.op != "load" or read.operands[0] is not TRUE or len(depth) != 1:
            return None
        access, kept = read.detail, self.rows if self.is_left(read) else self.product_columns
        if self.strand and not self.is_left(read):
            first, second = map(self._first_weight, self.products[:2])
            index = Index([*access.index.terms.items(), (self.strand, second - first)], first)
            access = Access(access.buffer, index)
        return Matrix.of(access, kept, depth, self.batch) or Matrix.of(access, depth, kept, self.batch)

    def loaded_tile(self, read: Expr) -> Matrix | None:
        return self._tile(read.detail) if read.operands[0] is TRUE else None

    def stored_tile(self, store: Store) -> Matrix | None:
        matrix = self._tile(Access(store.buffer, store.index)) if self.fills_tile(store.value.axes) else None
        return None if matrix and self.strand in matrix.inner and not self.other_strand(store) else matrix

    def other_strand(self, store: Store) -> Store | None:
        """The store that fills the columns between those of this one."""
        index = store.index + (-1 if store.index.constant % 2 else 1)
        others = (each for each in self.stores if (each.buffer, each.index) == (store.buffer, index))
        return next((each for each in others if self.fills_tile(each.value.axes)), None)

    def _tile(self, access: Access) -> Matrix | None:
        """An access to every other column moves with that to the columns between."""
        columns, index = self.columns, access.index
        if self.strand and self.interleaves and index.terms.get(columns[-1]) == 2 and type(index.constant) is int:
            columns, index = (*columns, self.strand), index - index.constant % 2 + Index.of(self.strand)
        return Matrix.of(Access(access.buffer, index), self.rows, columns, (*self.batch, *self.groups))

    def may_overwrite(self, store: Store, buffer: Buffer) -> bool:
        """The copy engine orders nothing, so a tile can only be replaced by one that is computed from it."""
        return self.stored_tile(store) is not None and load(buffer, store.index) in postorder([store.value])


def leaves_of(roots: Sequence[Expr], known: Collection[Expr]) -> set[Expr]:
    """Those of the known values that computing the roots would read."""
    read = [*roots, *(child for expr in postorder(roots, known) for child in expr.children)]
    return {expr for expr in read if expr in known}
