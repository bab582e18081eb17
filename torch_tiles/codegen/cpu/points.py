"""Places in a tile, and how views move them.

Dimensions of size 1 are left out everywhere: a [4, 1, 768] tile has the extents (4, 768), and a tile of one element
is a scalar. `expand_dims` therefore moves nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_tiles.codegen.cpu.loops import Index, Loops
from torch_tiles.codegen.llvm import I64
from torch_tiles.ir import Op, Shape, Value

ZERO, ONE = Index(I64(0)), Index(I64(1))


def axes_of(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if size > 1]


def extents_of(value: Value) -> Shape:
    return tuple(size for size in value.shape if size > 1)


@dataclass(frozen=True, slots=True)
class Point:
    """One element, or `lanes` neighbours along `dim` that start at a multiple of the next power of two."""

    coordinates: tuple[Index, ...] = ()
    dim: int | None = None
    lanes: int | None = None

    @property
    def depth(self) -> int:
        return max((index.depth for index in self.coordinates), default=0)

    @property
    def first(self) -> Point:
        return Point(self.coordinates)

    def moved(self, dim: int, index: Index, lanes: int = 1) -> Point:
        coordinates = (*self.coordinates[:dim], index, *self.coordinates[dim + 1 :])
        return Point(coordinates, dim, lanes) if lanes > 1 else Point(coordinates, self.dim, self.lanes)

    def pick(self, dims: Sequence[int]) -> Point:
        """The point that has these of the coordinates, in this order."""
        coordinates = tuple(self.coordinates[dim] for dim in dims)
        return Point(coordinates, dims.index(self.dim), self.lanes) if self.dim in dims else Point(coordinates)


def origin(extents: Shape) -> Point:
    return Point((ZERO,) * len(extents))


def only_relabels(op: Op) -> bool:
    """Whether each result holds the matching operand's elements at the same points."""
    if op.opcode in ("reduce", "scan"):
        return op.operands[0].shape[op.attributes["axis"]] == 1
    if op.opcode == "permute":
        moved = [axis for axis in op.attributes["order"] if op.operands[0].shape[axis] > 1]
        return moved == sorted(moved)
    views = ("hint", "expand_dims", "reshape", "broadcast")
    return op.opcode in views and extents_of(op.operands[0]) == extents_of(op.result)


def viewed(value: Value, point: Point) -> tuple[Value, Point] | None:
    """If the value is a view: the operand and the point that it shows there."""
    op = value.producer
    if op is None or not op.operands:
        return None
    source = op.operands[0]
    if only_relabels(op):
        return op.operands[op.results.index(value)], point
    if op.opcode == "broadcast":
        return source, point.pick([axes_of(value).index(axis) for axis in axes_of(source)])
    if op.opcode == "permute":
        order = op.attributes["order"]
        return source, point.pick([axes_of(value).index(order.index(axis)) for axis in axes_of(source)])
    if op.opcode == "split":
        return source, Point((*point.coordinates, (ZERO, ONE)[op.results.index(value)]), point.dim, point.lanes)
    return None


@dataclass(frozen=True, slots=True)
class Sweep:
    """A way through a tile: vectors of `lanes` along `dim`, with one shorter vector for what is left."""

    extents: Shape
    dim: int | None = None
    lanes: int = 1

    def run(self, loops: Loops, body: Callable[[Point], object], skip: int | None = None) -> None:
        """Emit loops over every dimension but `skip`, the vectors' innermost."""
        order = sorted((dim for dim in range(len(self.extents)) if dim != skip), key=lambda dim: dim == self.dim)
        self._nest(loops, origin(self.extents), order, body)
        loops.forget()

    def _nest(self, loops: Loops, point: Point, order: list[int], body: Callable[[Point], object]) -> None:
        if not order:
            body(point)
            return
        dim, *inner = order
        lanes, whole, left = self.steps(dim)
        if whole:
            with loops.count(0, whole, lanes) as index:
                self._nest(loops, point.moved(dim, index, lanes), inner, body)
        if left:
            self._nest(loops, point.moved(dim, loops.index(whole), left), inner, body)

    def steps(self, dim: int) -> tuple[int, int, int]:
        """Along a dimension: the step, where the whole steps end, and how many elements are left."""
        size, lanes = self.extents[dim], self.lanes if dim == self.dim else 1
        return lanes, size - size % lanes, size % lanes
