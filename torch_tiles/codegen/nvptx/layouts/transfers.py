"""Plans how a tile passes through shared memory from one layout to another with few bank conflicts.

The buffer holds the tile densely, with one dimension fastest, and then flips low address bits by higher ones.
Transposing bf16 [64, 64], eight lanes read one column from rows 0, 8, ... 56, which all start in bank 0. With

    address ^= (address >> 10) % 8 * 16

they start in eight different banks, and 16-byte writes stay whole. The plan is the cheapest of a few such choices,
by counting what one warp's first write and first read cost.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, Digit, Layout, power_of_two_in
from torch_tiles.codegen.nvptx.layouts.shared import BANK_ROW_BYTES, Swizzle
from torch_tiles.devices import VECTOR_BYTES, WARP_SIZE
from torch_tiles.ir import Shape

_BANK_BYTES = 4
_SHIFTS = range(7, 14)  # from one row of banks to 64 rows
ROUND_BYTES = 32 * 1024  # a larger exchange goes in rounds where it can, to leave room for more blocks


Instructions = list[tuple[list[int], int]]  # the registers of each, and its offset in bytes before the swizzle


@dataclass(frozen=True)
class Side:
    """The instructions by which one layout writes or reads the buffer."""

    layout: Layout
    threads: tuple[Digit, ...]  # where each thread's address points: under ldmatrix, not at its own elements
    vectors: list[list[int]]  # the registers of each instruction
    size: int  # the bytes at each thread's address
    matrix: str | None = None  # the qualifiers of ldmatrix or stmatrix


@dataclass(frozen=True)
class Transfer:
    window: Shape  # the part of the tile that the buffer holds in one round
    strides: tuple[int, ...]  # in bytes
    size: int
    swizzle: Swizzle
    writer: Side = field(repr=False)
    reader: Side = field(repr=False)

    def weights(self, side: Side) -> list[int]:
        """The bytes that each thread digit moves the address by."""
        return [0 if dim is None else stride * self.strides[dim] for _, dim, stride in side.threads]

    @cached_property
    def rounds(self) -> list[tuple[Instructions, Instructions]]:
        """The writes and the reads of each window of the tile."""
        found: dict[tuple[int, ...], tuple[Instructions, Instructions]] = defaultdict(lambda: ([], []))
        for reads, side in enumerate((self.writer, self.reader)):
            for vector in side.vectors:
                window, inside = zip(*map(divmod, side.layout.offsets[vector[0]], self.window), strict=True)
                found[window][reads].append((vector, sum(map(operator.mul, inside, self.strides))))
        return list(found.values())

    def conflicts(self, side: Side) -> int:
        """The passes over the banks that the side's first instruction takes in warp 0."""
        addresses = [0]
        for weight in self.weights(side)[:LANE_DIGITS]:
            addresses += [address + weight for address in addresses]
        together, passes = min(WARP_SIZE, BANK_ROW_BYTES // side.size), 0
        for first in range(0, WARP_SIZE, together):
            words = {self.swizzle(address) // _BANK_BYTES for address in addresses[first : first + together]}
            passes += max(Counter(word % (BANK_ROW_BYTES // _BANK_BYTES) for word in words).values())
        return passes


def plan_transfer(
    source: Layout, target: Layout, itemsize: int, stmatrix: bool = False, room: int = ROUND_BYTES
) -> Transfer:
    def cost(transfer: Transfer) -> int:
        return sum(len(side.vectors) * (1 + transfer.conflicts(side)) for side in (transfer.writer, transfer.reader))

    return min(_candidates(source, target, itemsize, stmatrix, room), key=cost)


def _candidates(source: Layout, target: Layout, itemsize: int, stmatrix: bool, room: int) -> Iterator[Transfer]:
    window, dims = _window(source, target, itemsize, room), range(len(source.shape))
    digits = (*source.registers, *source.threads, *target.registers, *target.threads)
    for fastest in dict.fromkeys(digit.dim for digit in digits if digit.dim is not None and digit.stride == 1):
        strides, size = [0] * len(window), itemsize
        for dim in (fastest, *(dim for dim in reversed(dims) if dim != fastest)):
            strides[dim], size = size, size * window[dim]
        widest = min(power_of_two_in(window[fastest]) * itemsize, VECTOR_BYTES)
        writer, reader = (plain_side(layout, fastest, itemsize, widest) for layout in (source, target))
        if widest == VECTOR_BYTES and window == target.shape and reader.size < VECTOR_BYTES:
            reader = matrix_side(target, fastest, itemsize) or reader
        if widest == VECTOR_BYTES and stmatrix and writer.size < VECTOR_BYTES:
            writer = _matrix_writer(source, fastest, itemsize, window) or writer
        unit = max(writer.size, reader.size, _BANK_BYTES)
        swizzles = [Swizzle(shift, unit, BANK_ROW_BYTES // unit - 1) for shift in _SHIFTS if size > 1 << shift]
        for swizzle in (Swizzle(), *swizzles):
            yield Transfer(window, tuple(strides), size, swizzle, writer, reader)


def _window(source: Layout, target: Layout, itemsize: int, room: int) -> Shape:
    """Halves a large tile for as long as the register alone tells which half an element is in."""
    window = list(source.shape)

    def separates(layout: Layout, dim: int, size: int) -> bool:
        reach = sum(digit.span - digit.stride for digit in layout.threads if digit.dim == dim)
        return size % layout.run(dim) == 0 and all(at[dim] % size + reach < size for at in layout.offsets)

    for dim in range(len(window)):
        while math.prod(window) * itemsize > room and window[dim] % 2 == 0:
            if not all(separates(layout, dim, window[dim] // 2) for layout in (source, target)):
                break
            window[dim] //= 2
    return tuple(window)


def plain_side(layout: Layout, dim: int, itemsize: int, widest: int = VECTOR_BYTES) -> Side:
    width = min(power_of_two_in(layout.run(dim)), widest // itemsize)
    return Side(layout, layout.threads, list(layout.vectors(dim, width)), width * itemsize)


def writing_side(layout: Layout, fastest: int, itemsize: int, window: Shape) -> Side:
    """The widest instructions that write a buffer with rows of whole vectors, on a GPU that has `stmatrix`."""
    side = plain_side(layout, fastest, itemsize)
    return side if side.size == VECTOR_BYTES else _matrix_writer(layout, fastest, itemsize, window) or side


def _matrix_writer(layout: Layout, fastest: int, itemsize: int, window: Shape) -> Side | None:
    """`stmatrix` is the reverse of `ldmatrix`. All lanes take part, and one instruction must stay in one round."""
    side = matrix_side(layout, fastest, itemsize)
    if side is None or any(digit.dim is None for digit in layout.threads[:LANE_DIGITS]):
        return None
    whole = all(dim is None or window[dim] % (2 * stride) == 0 for _, dim, stride in side.threads[:LANE_DIGITS])
    return side if whole else None


def matrix_side(layout: Layout, fastest: int, itemsize: int) -> Side | None:
    """`ldmatrix` reads 8 rows of 16 bytes and gives lane l word l % 4 of row l // 4, or the same of the transpose.

    Lanes 0 to 7 point at those rows, and each further 8 lanes at the rows of another register.
    """
    per_word, (low, high, *upper) = _BANK_BYTES // itemsize, layout.threads[:LANE_DIGITS]
    dim = low.dim
    if not per_word or dim is None or any(map(layout.has_padding, range(len(layout.shape)))):
        return None
    if (low, high) != (Digit(2, dim, per_word), Digit(2, dim, 2 * per_word)) or layout.run(dim) != per_word:
        return None
    if dim == fastest:
        rows, qualifier = upper, ""
    elif itemsize == 2 and upper == [Digit(2, fastest, stride) for stride in (1, 2, 4)]:
        rows, qualifier = [Digit(2, dim, 1), low, high], ".trans"
    else:
        return None
    words = {layout.offsets[vector[0]]: vector for vector in layout.vectors(dim, per_word)}
    groups = [[at] for at in words]
    halves: list[Digit] = []
    for digit in layout.registers:
        size, stride = digit.size, digit.stride
        while size % 2 == 0 and len(halves) < 2:
            if digit.dim != dim or stride >= per_word:
                halves.append(Digit(2, digit.dim, stride))
            size, stride = size // 2, stride * 2
    for _, along, stride in halves:
        assert along is not None
        firsts = [group for group in groups if group[0][along] // stride % 2 == 0]
        groups = [[*group, *((*at[:along], at[along] + stride, *at[along + 1 :]) for at in group)] for group in firsts]
    threads = (*rows, *halves, *[Digit(2)] * (2 - len(halves)), *layout.threads[LANE_DIGITS:])
    vectors = [[register for at in group for register in words[at]] for group in groups]
    return Side(layout, threads, vectors, VECTOR_BYTES, f".x{1 << len(halves)}{qualifier}")
