"""Loads and stores of one vector. A lane that is masked off touches no memory.

`load(p + i % c, mask=i < n)` becomes

    if the 16 lanes share i // c and agree on i < n:    scalar tests, from `strides`
        one plain vector load if the first lane is on, else `other`
    else:
        a loop over the lanes that are on

and the tests vanish where the index facts prove them. Pointers with no known stride are gathered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.loops import Index
from torch_tiles.codegen.cpu.points import Point
from torch_tiles.codegen.cpu.scratch import CACHE_LINE
from torch_tiles.codegen.cpu.strides import Stride, stride_of
from torch_tiles.codegen.llvm import I1, I32, I64
from torch_tiles.ir import DType, ElementType, Op, Value

if TYPE_CHECKING:
    from torch_tiles.codegen.cpu.tiles import Tiles

Emit = Callable[[], ll.Value | None]


class _WholeStore(ll.StoreInstr):
    """Volatile, or LLVM would make `x = where(c, y, x)` a masked store, which some processors are slow at."""

    def descr(self, buffer: list[str]) -> None:
        super().descr(buffer)
        buffer[-1] = buffer[-1].replace("store", "store volatile", 1)


class Accesses:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.loops, self.builder, self.arithmetic = tiles, tiles.loops, tiles.builder, tiles.arithmetic

    def load(self, op: Op, point: Point) -> ll.Value:
        tiles, builder, dtype = self.tiles, self.builder, op.result.dtype
        pointer = op.operands[0]
        mask, other = op.operands[1:] or (None, None)
        stride = stride_of(tiles, pointer, point)

        def masked_off() -> ll.Value:
            return tiles.lanes_at(other, point) if other else self.arithmetic.constant(0, dtype, point.lanes)

        if point.lanes is None:
            address, volatile = tiles.at(pointer, point), bool(op.attributes.get("volatile"))
            on = tiles.at(mask, point) if mask else None
            return self.loops.choose(on, lambda: self._read_one(address, dtype, volatile), masked_off)
        if stride is None:
            return self.gather(tiles.lanes_at(pointer, point), dtype, self._lanes_on(mask, point), masked_off())

        def some_lanes() -> ll.Value:
            stored = self._to_memory(masked_off(), dtype)
            if stride == Stride(1) and self.arithmetic.host.masks_accesses(dtype.itemsize):
                name = f"llvm.masked.load.{llvm.type_suffix(stored.type)}.p0"
                arguments = tiles.at(pointer, point.first), self._lanes_on(mask, point), stored
                return self._from_memory(llvm.call(builder, name, stored.type, *arguments), dtype)
            staged = self._copy_by_lane(stored, pointer, mask, point, loading=True)
            return self._from_memory(self.loops.read(staged), dtype)

        def all_lanes() -> ll.Value:
            numbers = self.read(tiles.at(pointer, point.first), dtype, stride.step, point.lanes)
            return self._fenced(numbers, dtype) if stride.step == 1 else numbers

        return self._by_mask(stride, mask, point, all_lanes, masked_off, some_lanes)

    def store(self, op: Op, point: Point) -> None:
        tiles, builder, (pointer, value) = self.tiles, self.builder, op.operands[:2]
        mask, dtype = op.operands[2] if len(op.operands) > 2 else None, value.dtype
        numbers, stride = tiles.lanes_at(value, point), stride_of(tiles, pointer, point)

        def masked(kind: str, addresses: ll.Value) -> None:
            stored = self._to_memory(numbers, dtype)
            name = f"llvm.masked.{kind}.{llvm.type_suffix(stored.type)}.{llvm.type_suffix(addresses.type)}"
            llvm.call(builder, name, llvm.VOID, stored, addresses, self._lanes_on(mask, point))

        if stride is None:
            masked("scatter", tiles.lanes_at(pointer, point))
            return

        def some_lanes() -> None:
            if stride == Stride(1) and self.arithmetic.host.masks_accesses(dtype.itemsize):
                # Some processors take dozens of cycles for a masked store, even of nothing.
                any_on = builder.icmp_unsigned("!=", self.bits(self._lanes_on(mask, point)), I64(0))
                self.loops.choose(any_on, lambda: masked("store", tiles.at(pointer, point.first)), lambda: None)
            else:
                self._copy_by_lane(self._to_memory(numbers, dtype), pointer, mask, point, loading=False)

        def all_lanes() -> None:
            self.write(tiles.at(pointer, point.first), dtype, stride.step, numbers)

        self._by_mask(stride, mask, point, all_lanes, lambda: None, some_lanes)

    def prefetch(self, point: Point, pointer: Value, dim: int, ahead: int) -> None:
        here, size = point.coordinates[dim], pointer.dtype.itemsize
        later = self.loops.once((here, ahead), here.depth, lambda: self.builder.add(here.value, I64(ahead)))
        start = self.tiles.at(pointer, point.first.moved(dim, Index(later, here.depth)))
        for offset in range(0, (point.lanes or 1) * size, CACHE_LINE):
            address = self._moved(start, llvm.I8, offset)
            llvm.call(self.builder, "llvm.prefetch.p0", llvm.VOID, address, I32(0), I32(2), I32(1))  # read, to L2, data

    def _by_mask(self, stride: Stride, mask: Value | None, point: Point, on: Emit, off: Emit, mixed: Emit) -> ll.Value:
        guards, first_on = list(stride.guards), None
        if mask is not None:
            if uniform := stride_of(self.tiles, mask, point):
                guards += uniform.guards
                first_on = self.tiles.at(mask, point.first)
            else:
                guards.append(self.all_true(self.tiles.at(mask, point)))
        regular = functools.reduce(self.builder.and_, dict.fromkeys(guards)) if guards else None
        return self.loops.choose(regular, lambda: self.loops.choose(first_on, on, off), mixed, likely=True)

    def _fenced(self, loaded: ll.Value, dtype: DType) -> ll.Value:
        """Or LLVM would make `where(c, x, 0)` a masked load, which cannot start until `c` is known."""
        if dtype.itemsize < 4:  # these are widened first
            return loaded
        floats = self.builder.bitcast(loaded, llvm.shaped_like(loaded, llvm.F32 if dtype.itemsize == 4 else llvm.F64))
        return self.builder.bitcast(llvm.intrinsic(self.builder, "arithmetic.fence", floats), loaded.type)

    def _lanes_on(self, mask: Value | None, point: Point) -> ll.Value:
        return self.tiles.lanes_at(mask, point) if mask else llvm.constant(llvm.vector_of(I1, point.lanes), 1)

    def _copy_by_lane(
        self, stored: ll.Value, pointer: Value, mask: Value | None, point: Point, loading: bool
    ) -> ll.Value:
        """Put a vector on the stack, and copy the lanes that are on between there and their addresses."""
        builder, dim, element = self.builder, point.dim, stored.type.element
        assert dim is not None
        staged = self.loops.variable(stored.type)
        builder.store(stored, staged)

        def copy(lane: ll.Value) -> None:
            index = self.loops.index(builder.add(point.coordinates[dim].value, lane))
            far = self.tiles.at(pointer, point.first.moved(dim, index))
            near = builder.gep(staged, [lane], inbounds=True, source_etype=element)
            source, target = (far, near) if loading else (near, far)
            builder.store(builder.load(source, typ=element, align=1), target, align=1)

        self.loops.for_set_bits(self.bits(self._lanes_on(mask, point)), copy)
        return staged

    def bits(self, flags: ll.Value) -> ll.Value:
        """A vector of i1 as the low bits of an i64."""
        return self.builder.zext(self.builder.bitcast(flags, ll.IntType(flags.type.count)), I64)

    def all_true(self, flags: ll.Value) -> ll.Value:
        lanes = llvm.lanes_of(flags)
        return self.builder.icmp_unsigned("==", self.bits(flags), llvm.constant(I64, 2**lanes - 1)) if lanes else flags

    # Accesses with no decision left to make, to scratch memory too.

    def read(self, address: ll.Value, element: ElementType, step: int, lanes: int | None) -> ll.Value:
        stored = self.arithmetic.stored_type(element)
        if lanes is None or step == 0:
            return self.tiles.spread(self._read_one(address, element), lanes)
        if abs(step) > 1:
            places = (self._moved(address, stored, step * lane) for lane in range(lanes))
            numbers = self.vector_from([self.builder.load(place, typ=stored, align=1) for place in places])
        else:
            lowest = address if step > 0 else self._moved(address, stored, 1 - lanes)
            numbers = self.builder.load(lowest, typ=ll.VectorType(stored, lanes), align=1)
            numbers = numbers if step > 0 else llvm.shuffle(self.builder, numbers, range(lanes)[::-1])
        return self._from_memory(numbers, element)

    def write(self, address: ll.Value, element: ElementType, step: int, numbers: ll.Value) -> None:
        stored, lanes = self._to_memory(numbers, element), llvm.lanes_of(numbers)
        if lanes is None or step == 1:
            self.builder.store(stored, address, align=1).__class__ = _WholeStore
            return
        for lane in range(lanes) if step else [lanes - 1]:
            place = self._moved(address, stored.type.element, step * lane)
            self.builder.store(self.builder.extract_element(stored, I32(lane)), place, align=1)

    def gather(
        self, addresses: ll.Value, element: ElementType, on: ll.Value | None = None, other: ll.Value | None = None
    ) -> ll.Value:
        if (lanes := llvm.lanes_of(addresses)) is None:
            return self._read_one(addresses, element)
        stored = ll.VectorType(self.arithmetic.stored_type(element), lanes)
        on = llvm.constant(ll.VectorType(I1, lanes), 1) if on is None else on
        other = ll.Constant(stored, None) if other is None else self._to_memory(other, element)
        name = f"llvm.masked.gather.{llvm.type_suffix(stored)}.v{lanes}p0"
        return self._from_memory(llvm.call(self.builder, name, stored, addresses, on, other), element)

    def vector_from(self, scalars: Sequence[ll.Value]) -> ll.Value:
        vector = ll.Constant(ll.VectorType(scalars[0].type, len(scalars)), None)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, I32(lane))
        return vector

    def _read_one(self, address: ll.Value, element: ElementType, volatile: bool = False) -> ll.Value:
        stored = self.arithmetic.stored_type(element)
        if volatile:  # atomic, so that a loop which waits for another thread reads anew each time
            return self._from_memory(
                self.builder.load_atomic(address, "acquire", element.itemsize, typ=stored), element
            )
        return self._from_memory(self.builder.load(address, typ=stored, align=1), element)

    def _moved(self, address: ll.Value, stored: ll.Type, count: int) -> ll.Value:
        return self.builder.gep(address, [I64(count)], source_etype=stored)

    def _to_memory(self, numbers: ll.Value, element: ElementType) -> ll.Value:
        return self.arithmetic.to_memory(numbers, element) if isinstance(element, DType) else numbers

    def _from_memory(self, stored: ll.Value, element: ElementType) -> ll.Value:
        return self.arithmetic.from_memory(stored, element) if isinstance(element, DType) else stored
