"""Joins accesses of neighbouring elements, such as the even and the odd ones of a row, into accesses of wider words.

    even = load(x + 2 * i)            word = load(bitcast(x + 2 * i, *uint32))        contiguous, so it gets vectors
    odd = load(x + 2 * i + 1)    ->   even, odd = low(word), high(word)

Loads happen where the first was, and stores where the last was.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from torch_tiles.codegen.analysis.facts import Facts, analyze
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import Writer, blocks_of, replace_uses
from torch_tiles.ir import Block, DType, Effect, Op, PointerType, Value, constant_of, effect_of
from torch_tiles.ir.ops import MASK_POSITION
from torch_tiles.ir.provenance import alias_groups
from torch_tiles.ir.types import uint8, uint16, uint32, uint64

_UNSIGNED = {dtype.itemsize: dtype for dtype in (uint64, uint32, uint16, uint8)}


@dataclass(frozen=True)
class _OffsetAccess:
    """A load or store at `base + index + constant`."""

    op: Op
    base: Value
    index: Value
    constant: int

    @property
    def family(self) -> Hashable:
        """Equal for accesses that differ only in the constant and in what they store."""
        masking = self.op.operands[MASK_POSITION[self.op.opcode] :]
        return self.op.opcode, self.base, self.index, *masking, *self.op.attributes.items()


def merge_accesses(kernel: KernelIR) -> None:
    function = kernel.function
    places = {(access.family, access.constant) for op in function.body.walk() if (access := _as_access(op))}
    if not any((family, constant + 1) in places for family, constant in places):
        return
    facts, groups = analyze(function), alias_groups(function)
    joined = [
        (block, word)
        for block in blocks_of(function.body)
        for streak in _streaks(block, groups)
        for word in _mergeable(streak, facts)
    ]
    for block, word in joined:
        _join(block, word)


def _as_access(op: Op) -> _OffsetAccess | None:
    if op.opcode not in ("load", "store") or effect_of(op) & Effect.OTHER:
        return None
    pointer, after = _less_constants(op.operands[0], "offset")
    if not pointer.shape or pointer.dtype.is_bool() or not pointer.producer or pointer.producer.opcode != "offset":
        return None
    base, count = pointer.producer.operands
    index, before = _less_constants(count, "add")
    may_wrap = index.dtype.bits < 32 or index.dtype.is_int_unsigned()
    return None if may_wrap else _OffsetAccess(op, base, index, before + after)


def _less_constants(value: Value, opcode: str) -> tuple[Value, int]:
    total = 0
    while (op := value.producer) and op.opcode == opcode and isinstance(step := constant_of(op.operands[1]), int):
        value, total = op.operands[0], total + step
    return value, total


def _streaks(block: Block, groups: dict[Value, frozenset[int]]) -> Iterator[list[_OffsetAccess]]:
    """Accesses of one family, with nothing between them that they could not pass."""

    def may_pass(op: Op, other: Op) -> bool:
        if other.opcode not in ("load", "store") or effect_of(other) & Effect.OTHER:
            return False
        return op.opcode == other.opcode == "load" or groups[op.operands[0]].isdisjoint(groups[other.operands[0]])

    growing: dict[Hashable, list[_OffsetAccess]] = {}
    for op in filter(effect_of, block.ops):
        access = _as_access(op)
        for family, streak in list(growing.items()):
            if not (access and access.family == family) and not may_pass(streak[0].op, op):
                yield growing.pop(family)
        if access:
            growing.setdefault(access.family, []).append(access)
    yield from growing.values()


def _mergeable(streak: list[_OffsetAccess], facts: Facts) -> Iterator[list[_OffsetAccess]]:
    """Those that make up aligned words, lowest address first. Stores may overlap, so they keep their order."""
    if streak[0].op.opcode == "load":
        streak = sorted(streak, key=lambda access: access.constant)
    itemsize, at = streak[0].base.dtype.itemsize, 0
    while at < len(streak):
        for count in (size // itemsize for size in _UNSIGNED if size > itemsize):
            word = sorted(streak[at : at + count], key=lambda access: access.constant)
            is_whole = [access.constant - word[0].constant for access in word] == list(range(count))
            if is_whole and facts[word[0].op.operands[0]].divisor >= count:
                yield word
                at += count
                break
        else:
            at += 1


def _join(block: Block, word: Sequence[_OffsetAccess]) -> None:
    ops = [access.op for access in word]
    lowest = _as_access(ops[0])  # afresh: its index may come from loads that have been joined since
    assert lowest is not None
    is_load = lowest.op.opcode == "load"
    anchor = (min if is_load else max)(ops, key=block.ops.index)
    parts = _Parts(anchor, lowest.base.dtype, len(word))
    index = parts.value("add", lowest.index, parts.filled(lowest.constant, lowest.index.dtype))
    pointer = parts.value("bitcast", parts.value("offset", lowest.base, index), to=PointerType(parts.wide))
    if is_load:
        masking = [anchor.operands[1], parts.joined([anchor.operands[2]] * len(word))] if anchor.operands[1:] else []
        loaded = parts.value("load", pointer, *masking, **anchor.attributes)
        replace_uses(block.ops, {op.result: parts.taken(loaded, place) for place, op in enumerate(ops)})
    else:
        stored = parts.joined([op.operands[1] for op in ops])
        parts.op("store", pointer, stored, *anchor.operands[2:], **anchor.attributes)
    at = block.ops.index(anchor)
    block.ops = [op for op in (*block.ops[:at], *parts.ops, *block.ops[at:]) if op not in ops]


class _Parts(Writer):
    """Puts elements into words, and takes them out."""

    def __init__(self, access: Op, dtype: DType, count: int) -> None:
        super().__init__({}, access.location)
        self.shape, self.dtype = access.operands[0].shape, dtype
        self.narrow, self.wide = _UNSIGNED[dtype.itemsize], _UNSIGNED[dtype.itemsize * count]

    def filled(self, number: int, dtype: DType) -> Value:
        return self.value("broadcast", self.constant(number, dtype), shape=self.shape)

    def joined(self, elements: Sequence[Value]) -> Value:
        widened = [self.value("cast", self.value("bitcast", each, to=self.narrow), to=self.wide) for each in elements]
        placed = [self._shifted("shl", each, place) for place, each in enumerate(widened)]
        return reduce(lambda low, high: self.value("or", low, high), placed)

    def taken(self, word: Value, place: int) -> Value:
        bits = self.value("cast", self._shifted("shr", word, place), to=self.narrow)
        return self.value("bitcast", bits, to=self.dtype)

    def _shifted(self, opcode: str, word: Value, places: int) -> Value:
        return self.value(opcode, word, self.filled(places * self.narrow.bits, self.wide))
