"""A nest of large matrix products and their epilogue, which a kernel computes a tile of the result at a time.

for m < 8192, n < 3072, k < 768:
    z = sum over k of x[m, k] * w[n, k] + bias[n]
    saved[m, n] = z;  out[m, n] = gelu(z);  total[n] = sum over m of gelu(z)

Unlike a `Contraction`'s, its operands lie in memory as they are multiplied, and its products may differ in depth.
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
from torch_tiles.fx_lowering.loops.index import Axis, flattened
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Store
from torch_tiles.fx_lowering.loops.sizes import Size, exact_quotient, known_nonnegative, product

_TILE_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32)


class Matrix(NamedTuple):
    """An access that the copy engine can make: rows of whole 16-byte pieces, each of which starts on one."""

    buffer: Buffer
    offset: Size
    outer: Axes
    inner: Axes
    pitch: Size

    @staticmethod
    @lru_cache(maxsize=1 << 10)  # each launch with new sizes asks again
    def of(access: Access, outer: Axes, inner: Axes) -> Matrix | None:
        buffer, index = access.buffer, access.index
        pitch, width = index.terms.get(outer[-1], 0), product(axis.size for axis in inner)
        is_strided = index == flattened(outer) * pitch + flattened(inner) + index.constant
        if not is_strided or not known_nonnegative(pitch - width):
            return None
        unit = VECTOR_BYTES // buffer.dtype.itemsize
        is_aligned = all(exact_quotient(size, unit) is not None for size in (index.constant, pitch, width))
        is_known = buffer.dtype in _TILE_DTYPES
        return Matrix(buffer, index.constant, outer, inner, pitch) if is_aligned and is_known else None


@dataclass(eq=False)
class TiledProduct(Nest):
    rows: Axes = ()
    columns: Axes = ()

    @cached_property
    def depths(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in (*self.rows, *self.columns)]

    @cached_property
    def products(self) -> list[Expr]:
        return [fold for fold in self.folds if fold.detail.axes[0] in self.depths]

    @cached_property
    def totals(self) -> list[Expr]:
        """The epilogue's own reductions, over the rows or over the columns."""
        return [fold for fold in self.folds if fold not in self.products]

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
        for total in (expr for expr in self.epilogue if expr.op == "add"):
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
        return self.rows[0] in self.totals[0].detail.axes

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
        pairs = ([widened.operands[0] for widened in term.operands] for term in terms_of(fold))
        return [(a, b) if self.is_left(a) else (b, a) for a, b in pairs]

    def operand(self, read: Expr) -> Matrix | None:
        """Row-major or column-major."""
        kept = self.rows if self.is_left(read) else self.columns
        depth = tuple(axis for axis in self.depths if axis in read.axes)
        if read.op != "load" or read.operands[0] is not TRUE or len(depth) != 1:
            return None
        return Matrix.of(read.detail, kept, depth) or Matrix.of(read.detail, depth, kept)

    def loaded_tile(self, read: Expr) -> Matrix | None:
        return Matrix.of(read.detail, self.rows, self.columns) if read.operands[0] is TRUE else None

    def stored_tile(self, store: Store) -> Matrix | None:
        is_whole = self.fills_tile(store.value.axes)
        return Matrix.of(Access(store.buffer, store.index), self.rows, self.columns) if is_whole else None

    def may_overwrite(self, store: Store, buffer: Buffer) -> bool:
        """The copy engine orders nothing, so a tile can only be replaced by one that is computed from it."""
        return self.stored_tile(store) is not None and load(buffer, store.index) in postorder([store.value])


def leaves_of(roots: Sequence[Expr], known: Collection[Expr]) -> set[Expr]:
    """Those of the known values that computing the roots would read."""
    read = [*roots, *(child for expr in postorder(roots, known) for child in expr.children)]
    return {expr for expr in read if expr in known}
