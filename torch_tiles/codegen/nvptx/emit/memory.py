"""Loads and stores of global memory: predicated, as wide as the addresses allow, with one address for a whole run.

Where a mask may change inside a vector, as in `cols < 1001`, the vectors that are all on go first:

    @all_on ld.global.v4.b32 ...          for every vector
    if one of a few is partly on:         few threads come here
        @on ld.global.b16 ...             for each element of those vectors
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir as ll

from torch_tiles.codegen.analysis.facts import UNBOUNDED
from torch_tiles.codegen.llvm import I32, I64
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.convert import define_in_replicas
from torch_tiles.codegen.nvptx.emit.packing import Register, identity, pack, unpack, zero
from torch_tiles.codegen.nvptx.emit.ptx import FALSE, Address, known
from torch_tiles.codegen.nvptx.layouts.registers import power_of_two_in
from torch_tiles.devices import SECTOR_BYTES, VECTOR_BYTES
from torch_tiles.ir import Op, Value
from torch_tiles.ir.ops import ORDERINGS

_LARGEST_IMMEDIATE = 1 << 28  # for one dimension, so that the offsets of several still add up to 32 bits
_ELEMENTS_PER_BRANCH = 16  # each takes a register while it is in flight
_FEW_VECTORS = 4  # the assembler keeps this many loads together by itself


class Footprint:
    """The addresses and predicates of one memory op."""

    def __init__(self, context: Context, pointer: Value, mask: Value | None, widest: int = VECTOR_BYTES) -> None:
        self.context, self.pointer, self.mask = context, pointer, mask
        self.layout = layout = context.layouts[pointer]
        self.itemsize = pointer.dtype.itemsize
        dims, runs = range(len(layout.shape)), context.facts[pointer].runs
        self._steady = [power_of_two_in(layout.shape[d]) if layout.has_padding(d) else UNBOUNDED for d in dims]
        if mask is not None:
            self._steady = [min(self._steady[d], context.facts[mask].constancy(d)) for d in dims]
        self._masks = layout.leaders(self._steady)
        self._predicates: dict[int, ll.Value] = {}
        self.width, self.dim = max(((self._width_along(dim, widest), dim) for dim in dims), default=(1, 0))
        self.vectors = list(layout.vectors(self.dim, self.width))
        near = [abs(runs[d].step) * layout.extent(d) * self.itemsize < _LARGEST_IMMEDIATE for d in dims]
        believed = [near[d] and (pointer not in context.hinted or runs[d].step == 0) for d in dims]
        lengths = [runs[d].length if believed[d] else self.width if d == self.dim else 1 for d in dims]
        self._bases = layout.leaders(lengths)

    def _width_along(self, dim: int, widest: int) -> int:
        aligned = self.context.facts[self.pointer].aligned_run(dim)
        width = min(aligned, power_of_two_in(self.layout.run(dim)), max(1, widest // self.itemsize))
        while self.mask is not None and not self._has_few_edges(self.mask, dim, width):
            width //= 2
        return width

    def _has_few_edges(self, mask: Value, dim: int, width: int) -> bool:
        """Whether the mask is made of comparisons that each change at most once in a vector."""
        facts, op = self.context.facts, mask.producer
        if width == 1 or facts[mask].constancy(dim) >= width:
            return True
        if op is None:
            return False
        if op.opcode in ("and", "or", "broadcast", "expand_dims"):
            return all(self._has_few_edges(operand, _dim_in_operand(op, dim), width) for operand in op.operands)
        ordering = op.opcode in ORDERINGS and op.operands[0].dtype.is_int_signed()
        return ordering and all(facts[operand].runs[dim].length >= width for operand in op.operands)

    def address(self, register: int) -> Address:
        base, offsets = self._bases[register], self.layout.offsets
        steps = zip(self.context.facts[self.pointer].runs, offsets[register], offsets[base], strict=True)
        distance = sum(runs.step * (at - start) for runs, at, start in steps)
        return Address(self.context.registers.get(self.pointer, base), distance * self.itemsize)

    def is_on(self, register: int) -> ll.Value:
        context, leader = self.context, self._masks[register]
        if leader not in self._predicates:
            on = context.thread.holds(self.layout, leader)
            if self.mask is not None and known(on) != 0:
                on = context.arithmetic.all_of(on, context.registers.scalar(self.mask, leader))
            self._predicates[leader] = on
        return self._predicates[leader]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Predicates computed on a path that few threads take do not exist after it."""
        before = dict(self._predicates)
        yield
        self._predicates = before

    def coverage(self, vector: list[int]) -> tuple[ll.Value, ll.Value]:
        """Whether a vector is surely all on, and whether it is not but may be in part."""
        if self.width == 1 or self._steady[self.dim] >= self.width:
            return self.is_on(vector[0]), FALSE
        arithmetic, thread = self.context.arithmetic, self.context.thread
        some, whole = (thread.holds(self.layout, register) for register in (vector[0], vector[-1]))
        if self.mask is not None and known(some) != 0:
            all_on, any_on = self._ends(self.mask, self.dim, vector[0], vector[-1])
            some, whole = arithmetic.all_of(some, any_on), arithmetic.all_of(whole, all_on)
        return whole, arithmetic.all_of(some, arithmetic.negate(whole))

    def _ends(self, mask: Value, dim: int, first: int, last: int) -> tuple[ll.Value, ll.Value]:
        """From a vector's two ends: a condition that implies all of it is on, and one that any being on implies."""
        arithmetic, registers, op = self.context.arithmetic, self.context.registers, mask.producer
        if self.context.facts[mask].constancy(dim) >= self.width:
            return (registers.scalar(mask, first),) * 2
        assert op is not None
        if op.opcode not in ("and", "or", "broadcast", "expand_dims"):
            ends = registers.scalar(mask, first), registers.scalar(mask, last)
            return arithmetic.all_of(*ends), arithmetic.any_of(*ends)
        places = zip(registers.inputs(mask, first), registers.inputs(mask, last), strict=True)
        parts = [self._ends(operand, _dim_in_operand(op, dim), a, b) for (operand, a), (_, b) in places]
        join = arithmetic.any_of if op.opcode == "or" else arithmetic.all_of
        return join(*(part[0] for part in parts)), join(*(part[1] for part in parts))


def _dim_in_operand(op: Op, dim: int) -> int:
    return dim - (op.opcode == "expand_dims" and dim > op.attributes["axis"])


def _instruction(op: Op, read_only: bool = False) -> str:
    name = "ld" if op.opcode == "load" else "st"
    modifier, policy = op.attributes.get("cache_modifier") or "", op.attributes.get("eviction_policy") or ""
    if op.attributes.get("volatile"):
        return f"{name}.volatile.global"
    # PTX takes one hint or the other.
    eviction = f".L1::{policy}" if policy and not modifier else ""
    return f"{name}.global{modifier}{'.nc' if read_only and modifier != '.cv' else ''}{eviction}"


class _Ragged(NamedTuple):
    """A vector that the mask may cut."""

    vector: list[int]
    partial: ll.Value
    words: list[ll.Value]


def _in_groups(footprint: Footprint, ragged: list[_Ragged]) -> Iterator[list[_Ragged]]:
    """Each group gets a branch. Rows tend to be cut at the same column, so those vectors go together."""
    ragged = sorted(ragged, key=lambda each: footprint.layout.offsets[each.vector[0]][footprint.dim])
    count = max(1, _ELEMENTS_PER_BRANCH // footprint.width)
    return (ragged[at : at + count] for at in range(0, len(ragged), count))


@contextmanager
def _rarely(footprint: Footprint, group: Sequence[_Ragged]) -> Iterator[None]:
    context = footprint.context
    any_partial = context.arithmetic.any_of(*(each.partial for each in group))
    with context.builder.if_then(any_partial, likely=False), context.registers.aside(), footprint.aside():
        yield


def _would_serialize(context: Context, load: Op, footprint: Footprint) -> bool:
    """To save registers, the assembler moves each read-only load of a long copy down to the write that takes it."""
    return len(footprint.vectors) > _FEW_VECTORS and any(
        op.operands[1] is load.result if op.opcode == "store" else op.result.shape == load.result.shape
        for op in context.kernel.body.walk()
        if op.opcode in ("store", "atomic")
    )


def _waits(context: Context) -> bool:
    """The assembler moves read-only loads across `griddepcontrol.wait`, in both directions."""
    return context.arch.has_dependent_launch and "gdc_wait" in context.opcodes


def _may_sink(context: Context, load: Op, footprint: Footprint) -> bool:
    """Whether it costs nothing that the assembler moves the load down to its use, as it does with read-only ones."""
    if context.cta.num_ctas > 1:  # the load is meant to overlap the cluster's first barrier
        return False
    if load in context.feeding_dots:  # below the barrier of a staged operand, it would be a second trip to memory
        return False
    return not ("stays" in load.attributes or _would_serialize(context, load, footprint) or _waits(context))


def emit_load(context: Context, op: Op) -> None:
    pointer, mask, other = (*op.operands, None, None)[:3]
    assert pointer is not None
    builder, registers, type_ = context.builder, context.registers, context.type_of(op.result)
    footprint, groups = Footprint(context, pointer, mask), context.kernel.alias_groups[pointer]
    name = _instruction(op, read_only=_may_sink(context, op, footprint) and not groups & context.kernel.written_groups)
    nothing = zero(type_)

    def defaults(vector: list[int]) -> list[Register]:
        return [nothing if other is None else registers.get(other, register) for register in vector]

    def fetch(vector: list[int], when: ll.Value) -> list[ll.Value]:
        size = len(vector) * footprint.itemsize
        if known(when) == 1:
            otherwise = [word(0) for word in ptx.word_types(size, footprint.itemsize)]
        else:
            otherwise = pack(builder, defaults(vector))
        if known(when) == 0:
            return otherwise
        return ptx.load(builder, name, footprint.address(vector[0]), size, otherwise, when)

    issued: dict[Hashable, list[Register]] = {}
    loaded: dict[int, Register] = {}
    ragged = []
    for vector in footprint.vectors:
        whole, partial = footprint.coverage(vector)
        if known(partial) != 0:
            ragged.append(_Ragged(vector, partial, fetch(vector, whole)))
            continue
        base, offset = footprint.address(vector[0])
        key = (id(base), offset, *(() if known(whole) == 1 else (id(whole), *map(identity, defaults(vector)))))
        if key not in issued:
            issued[key] = unpack(builder, fetch(vector, whole), type_, len(vector))
        loaded.update(zip(vector, issued[key], strict=True))
    for group in _in_groups(footprint, ragged):
        before, mended = builder.block, []
        with _rarely(footprint, group):
            singles = [[fetch([r], builder.and_(partial, footprint.is_on(r))) for r in v] for v, partial, _ in group]
            for (_, partial, words), elements in zip(group, singles, strict=True):
                packed = pack(builder, [unpack(builder, element, type_, 1)[0] for element in elements])
                mended.append([builder.select(partial, *pair) for pair in zip(packed, words, strict=True)])
            rare = builder.block
        for (_, _, words), replacements in zip(group, mended, strict=True):
            for index, (word, replacement) in enumerate(zip(words, replacements, strict=True)):
                words[index] = builder.phi(word.type)
                words[index].add_incoming(word, before)
                words[index].add_incoming(replacement, rare)
    for vector, _, words in ragged:
        loaded.update(zip(vector, unpack(builder, words, type_, len(vector)), strict=True))
    define_in_replicas(context, op, loaded)


def emit_store(context: Context, op: Op) -> None:
    pointer, value, *mask = op.operands
    builder, arithmetic, name = context.builder, context.arithmetic, _instruction(op)
    footprint = Footprint(context, pointer, mask[0] if mask else None)
    first = context.thread.is_first(footprint.layout.positions(None))
    ragged = []
    for vector in footprint.vectors:
        whole, partial = footprint.coverage(vector)
        if known(whole) == 0 and known(partial) == 0:
            continue
        words = pack(builder, [context.registers.get(value, register) for register in vector])
        size = len(vector) * footprint.itemsize
        ptx.store(builder, name, footprint.address(vector[0]), size, words, arithmetic.all_of(first, whole))
        if known(partial) != 0:
            ragged.append(_Ragged(vector, arithmetic.all_of(first, partial), words))
    for group in _in_groups(footprint, ragged):
        with _rarely(footprint, group):
            for vector, partial, words in group:
                elements = unpack(builder, words, context.type_of(value), len(vector))
                for register, element in zip(vector, elements, strict=True):
                    when, word = arithmetic.all_of(partial, footprint.is_on(register)), pack(builder, [element])
                    ptx.store(builder, name, footprint.address(register), footprint.itemsize, word, when)


def emit_prefetch(context: Context, op: Op) -> None:
    """The first thread of each block asks the copy engine to bring the block's share into L2, in whole vectors."""
    if not context.arch.has_bulk_copies:
        return
    builder, thread, cta, index = context.builder, context.thread, context.cta, context.arithmetic.index
    pointer, count = (context.registers.scalar(operand) for operand in op.operands)
    share = index("div", index("mul", count, op.operands[0].dtype.itemsize), cta.num_ctas)
    share = builder.and_(share, I32(-VECTOR_BYTES))
    start = builder.and_(builder.ptrtoint(pointer, I64), I64(-VECTOR_BYTES))
    start = builder.add(start, builder.sext(index("mul", thread.number(cta.blocks), share), I64))
    when = context.arithmetic.all_of(thread.is_first(range(cta.blocks.start)), index("gt", share, 0))
    ptx.guarded(builder, "cp.async.bulk.prefetch.L2.global [$0], $1;", [start, share], when)


def emit_prefetch_onward(context: Context, op: Op) -> None:
    """A prefetch never faults, so it needs no mask. It is slow for each lane, so one asks for each sector."""
    builder, (present, following) = context.builder, (Footprint(context, pointer, None) for pointer in op.operands)
    runs, digits = context.facts[present.pointer].runs, enumerate(present.layout.threads)
    beside = [
        p for p, d in digits if d.dim is None or 0 < runs[d.dim].step * d.stride * present.itemsize < SECTOR_BYTES
    ]
    asks, asked = context.thread.is_first(beside), set()
    for first, *_ in present.vectors:
        (here, offset), (there, _) = present.address(first), following.address(first)
        if (id(here), offset // SECTOR_BYTES) not in asked:
            asked.add((id(here), offset // SECTOR_BYTES))
            start = builder.ptrtoint(here, I64)
            distance = builder.mul(builder.sub(builder.ptrtoint(there, I64), start), I64(op.attributes["steps"]))
            ptx.guarded(builder, f"prefetch.global.L2 [$0+{offset}];", [builder.add(start, distance)], asks)


def emit_gdc_wait(context: Context, op: Op) -> None:
    if context.arch.has_dependent_launch:
        ptx.effect(context.builder, "griddepcontrol.wait;")


def emit_gdc_launch_dependents(context: Context, op: Op) -> None:
    if context.arch.has_dependent_launch:
        ptx.effect(context.builder, "griddepcontrol.launch_dependents;")
