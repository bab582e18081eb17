"""What the plans of a contraction and their estimates need to know of it, at given sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from torch_tiles.devices import CACHE_LINE_BYTES
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr, postorder
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans.epilogue_costs import pointwise_instructions
from torch_tiles.fx_lowering.plans.footprint import bytes_moved
from torch_tiles.fx_lowering.plans.plan import Dim, Walk
from torch_tiles.fx_lowering.plans.tiler import floor_power_of_2
from torch_tiles.runtime import Target, cdiv, next_power_of_2

MOST_LANE_ROWS = 2  # with more, or more than one for 8-bit weights, lanes need too many instructions


class Extents:
    def __init__(self, nest: Contraction, sizes: SizeValues, target: Target) -> None:
        self.nest, self.sizes, self.target, self.roles = nest, sizes, target, nest.roles
        self.batch, self.rows, self.columns, self.depth, self.inner = map(self._count, nest.roles)
        self.weight_bytes = sum(bytes_moved(load.detail, sizes) for load in nest.weight_loads)
        self.itemsize = (nest.weight_loads[0].dtype if nest.weight_loads else nest.dtype).itemsize
        self.terms = len(nest.terms) // len(nest.products)  # of a product, at each place of the depth
        self.packed, self.is_quantised = nest.codes_per_word, nest.is_quantised
        loads = [expr for expr in postorder([nest.terms[0].operands[0]]) if expr.op == "load"]
        self.inputs = len({term.operands[0] for term in nest.terms})  # that it loads at each place of the depth
        self.weight_alignment, self.input_alignment = self._alignment(nest.weight_loads), self._alignment(loads)
        has_much_work = self.rows > min(MOST_LANE_ROWS, self.itemsize) or self.packed > 1  # for each byte
        # Lanes that take neighbouring columns must share the depth among many programs, and wait for a second kernel.
        is_dense_by_column = nest.is_by_column and self.itemsize == 2
        self.suits_tensor_cores = target.is_gpu and nest.dtype.itemsize == 2 and (has_much_work or is_dense_by_column)

    def _count(self, axes: Iterable[Axis]) -> int:
        return max(1, math.prod(self.sizes(axis.size) for axis in axes))

    @property
    def width(self) -> int:
        """The columns of all its products and batches."""
        return self.batch * self.columns * len(self.nest.products)

    @cached_property
    def epilogue_instructions(self) -> int:
        """For each row and column."""
        each_element = {*self.roles.rows, *self.roles.columns}
        return sum(pointwise_instructions(expr) for expr in self.nest.epilogue if expr.axes >= each_element)

    def _alignment(self, loads: Sequence[Expr]) -> int:
        """In bytes, up to a cache line, of the contiguous pieces that the first load reads. Zero if it has none."""
        if not loads:
            return CACHE_LINE_BYTES
        index, itemsize = loads[0].detail.index, loads[0].dtype.itemsize
        steps = [self.sizes(step) for step in index.terms.values()]
        starts = [self.sizes(index.constant), *(step for step in steps if step != 1)]
        return math.gcd(CACHE_LINE_BYTES, *(start * itemsize for start in starts)) if 1 in steps else 0

    def dims(self, columns: int, rows: int, depth: int, parts: int = 1) -> tuple[Dim, ...]:
        roles = self.roles
        column, loop = Dim("column", roles.columns, columns), Dim("depth", roles.depth, depth, Walk.LOOP, parts)
        first, last = (loop, column) if self.nest.is_by_column and not self.suits_tensor_cores else (column, loop)
        inputs = Dim("row", roles.rows, rows), Dim("element", roles.inner, self.inner, Walk.WHOLE)
        order = (*inputs, first, last) if first is loop else (first, *inputs, last)
        return tuple(dim for dim in (Dim("batch", roles.batch, 1), *order) if dim.axes)

    def most_parts(self, block: int) -> int:
        """Programs that can share the depth. Each keeps two blocks."""
        return max(1, self.depth // (2 * block))

    def parts(self, programs: int, wanted: int, block: int) -> int:
        """Programs to share the depth, if there would be under half as many as wanted."""
        return floor_power_of_2(min(wanted // programs, self.most_parts(block)))

    def even_block(self, most: int, unit: int) -> int:
        """A multiple of `unit`, up to `most`, that divides the depth or else leaves little over."""
        most = max(unit, most // unit * unit)
        if any(type(axis.size) is not int for axis in self.roles.depth):  # few kernels for all its values
            return min(most, next_power_of_2(cdiv(self.depth, unit)) * unit)
        whole = (size for size in range(most, most // 2, -unit) if self.depth % size == 0)
        return next(whole, None) or cdiv(cdiv(self.depth, cdiv(self.depth, most)), unit) * unit
