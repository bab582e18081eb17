"""Layouts: which thread holds which element of a tile, and in which register.

Each hardware index (register, lane, warp, block of the cluster) is written in digits, least significant first.
A digit moves along one dimension by its stride, or along none: threads that differ only there are replicas.
A [4, 768] tile on four warps, with runs of 8 elements:

    registers   8 along dim 1 by 1, then 3 along dim 1 by 256
    lanes       2 x 2 x 2 x 2 x 2 along dim 1 by 8, 16, 32, 64, 128
    warps       2 x 2 along dim 0 by 1, 2

So register 10 of lane 3 in warp 2 holds element [2, 2 + 3 * 8 + 256]. The digits of a dimension form one number
system. It may count past the dimension's end, and what lies there is padding: computed, but never used.

Thread digits are the prime factors of 32, of the warps and of the blocks, so all layouts of a kernel have the same
ones and differ only in where they point.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch_tiles.devices import WARP_SIZE
from torch_tiles.ir import Shape

LANE_DIGITS = 5

Offsets = tuple[int, ...]


class Digit(NamedTuple):
    size: int
    dim: int | None = None
    stride: int = 0

    @property
    def span(self) -> int:
        return self.size * self.stride


def prime_factors(number: int) -> list[int]:
    factors, prime = [], 2
    while number > 1:
        if number % prime:
            prime += 1
        else:
            factors.append(prime)
            number //= prime
    return factors


def power_of_two_in(number: int) -> int:
    return number & -number


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


@dataclass(frozen=True)
class BlockShape:
    """The threads that run one program. A position names a thread digit: the lanes', the warps', then the blocks'."""

    num_warps: int
    num_ctas: int = 1

    @property
    def block_threads(self) -> int:
        return WARP_SIZE * self.num_warps

    @cached_property
    def radices(self) -> tuple[int, ...]:
        return (*[2] * LANE_DIGITS, *prime_factors(self.num_warps), *prime_factors(self.num_ctas))

    @property
    def lanes(self) -> range:
        return range(LANE_DIGITS)

    @cached_property
    def warps(self) -> range:
        return range(LANE_DIGITS, LANE_DIGITS + len(prime_factors(self.num_warps)))

    @property
    def blocks(self) -> range:
        return range(self.warps.stop, len(self.radices))

    def weight(self, position: int) -> int:
        """What one step of a digit adds to the thread's index in its block, or to the block's in its cluster."""
        return math.prod(self.radices[self.warps.stop if position in self.blocks else 0 : position])

    def count(self, positions: Sequence[int]) -> int:
        return math.prod(self.radices[position] for position in positions)

    def replicated(self, shape: Shape = ()) -> Layout:
        """Every thread holds the one element."""
        return Layout(shape, (), tuple(Digit(radix) for radix in self.radices))


@dataclass(frozen=True)
class Layout:
    shape: Shape
    registers: tuple[Digit, ...]
    threads: tuple[Digit, ...]

    @staticmethod
    def of(shape: Shape, registers: Sequence[Digit], threads: Sequence[Digit]) -> Layout:
        """The layout in its one spelling: no digit lies wholly in the padding, and neighbours that can merge have."""

        def moves(digit: Digit) -> bool:
            return digit.dim is not None and digit.size > 1 and digit.stride < shape[digit.dim]

        merged: list[Digit] = []
        for digit in filter(moves, registers):
            if merged and merged[-1].dim == digit.dim and merged[-1].span == digit.stride:
                merged[-1] = merged[-1]._replace(size=merged[-1].size * digit.size)
            else:
                merged.append(digit)
        return Layout(shape, tuple(merged), tuple(digit if moves(digit) else Digit(digit.size) for digit in threads))

    def __str__(self) -> str:
        def spelt(digits: Sequence[Digit]) -> str:
            return ", ".join(f"{n} replicas" if dim is None else f"{n} along {dim} by {by}" for n, dim, by in digits)

        lanes, warps = spelt(self.threads[:LANE_DIGITS]), spelt(self.threads[LANE_DIGITS:])
        return f"{list(self.shape)}; registers {spelt(self.registers)}; lanes {lanes}; warps and blocks {warps}"

    @cached_property
    def offsets(self) -> list[Offsets]:
        """For each register, its element's coordinates less those of the thread's first."""
        offsets = [(0,) * len(self.shape)]
        for size, dim, stride in self.registers:
            assert dim is not None
            offsets = [(*o[:dim], o[dim] + step * stride, *o[dim + 1 :]) for step in range(size) for o in offsets]
        return offsets

    @cached_property
    def register_at(self) -> dict[Offsets, int]:
        return {offsets: register for register, offsets in enumerate(self.offsets)}

    @property
    def register_count(self) -> int:
        return math.prod(digit.size for digit in self.registers)

    def positions(self, dim: int | None) -> list[int]:
        """The thread digits that move along a dimension, shortest stride first; with None, those of replicas."""
        return sorted((p for p, d in enumerate(self.threads) if d.dim == dim), key=lambda p: self.threads[p].stride)

    def extent(self, dim: int) -> int:
        """How far the digits count along a dimension, padding included."""
        return math.prod(digit.size for digit in (*self.registers, *self.threads) if digit.dim == dim)

    def levels(self, dim: int) -> list[int | list[int]]:
        """A dimension's digits, shortest stride first: a number of registers, or positions of lanes or of warps."""
        digits = [(digit.stride, "registers", digit.size) for digit in self.registers if digit.dim == dim]
        digits += [(self.threads[p].stride, "lanes" if p < LANE_DIGITS else "warps", p) for p in self.positions(dim)]
        levels: list[int | list[int]] = []
        for kind, alike in itertools.groupby(sorted(digits), key=lambda digit: digit[1]):
            numbers = [number for _, _, number in alike]
            levels += numbers if kind == "registers" else [numbers]
        return levels

    def has_padding(self, dim: int) -> bool:
        return self.extent(dim) > self.shape[dim]

    def run(self, dim: int) -> int:
        """How many neighbours along a dimension one thread holds."""
        run = 1
        for digit in sorted((digit for digit in self.registers if digit.dim == dim), key=lambda digit: digit.stride):
            if digit.stride == run:
                run *= digit.size
        return run

    def vectors(self, dim: int, width: int) -> Iterator[list[int]]:
        """The registers in groups of `width` neighbours along a dimension. The width must divide the run."""
        for register, at in enumerate(self.offsets):
            if width == 1:
                yield [register]
            elif at[dim] % width == 0:
                yield [self.register_at[(*at[:dim], at[dim] + step, *at[dim + 1 :])] for step in range(width)]

    def leaders(self, lengths: Sequence[int]) -> list[int]:
        """For each register, the thread's first that lies in the same aligned run of every dimension."""
        found, weight = [0], 1
        for size, dim, stride in self.registers:
            assert dim is not None
            steps, uneven = divmod(lengths[dim], stride)
            within = size if lengths[dim] >= self.extent(dim) else 1 if uneven else math.gcd(size, steps)
            found = [leader + (step - step % within) * weight for step in range(size) for leader in found]
            weight *= size
        return found

    def butterfly(self, dim: int, xor: int) -> tuple[int, list[int]] | None:
        """How to reach the element whose coordinate differs by the bits of `xor`, if each is a bit of one digit.

        The bits to flip in a register's offset, and the thread digits to flip.
        """
        in_registers, positions = 0, []
        for bit in (1 << place for place in range(xor.bit_length()) if xor >> place & 1):
            if any(d.dim == dim and bit % d.stride == d.span % (2 * bit) == 0 for d in self.registers):
                in_registers |= bit
            elif Digit(2, dim, bit) in self.threads:
                positions.append(self.threads.index(Digit(2, dim, bit)))
            else:
                return None
        return in_registers, positions

    def _relabel(self, shape: Shape, rename: Callable[[int], int | None]) -> Layout:
        def renamed(digits: Sequence[Digit]) -> list[Digit]:
            return [digit if digit.dim is None else digit._replace(dim=rename(digit.dim)) for digit in digits]

        return Layout.of(shape, renamed(self.registers), renamed(self.threads))

    def narrowed(self, shape: Shape) -> Layout:
        """The layout of a tile that broadcasts to this one with no data moving."""
        return self._relabel(shape, lambda dim: dim if shape else None)

    def without(self, axis: int) -> Layout:
        """What a reduction leaves: the threads along the axis become replicas."""
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return self._relabel(shape, lambda dim: None if dim == axis else dim - (dim > axis))

    def scattered(self, positions: Sequence[int]) -> Layout:
        """Each of these lane digits, which are replicas, takes half of the registers instead, while they halve."""
        registers, threads = list(self.registers), list(self.threads)
        for position in positions:
            if even := [place for place, digit in enumerate(registers) if digit.size % 2 == 0]:
                size, dim, stride = registers[place := max(even, key=lambda place: registers[place].stride)]
                threads[position], registers[place] = Digit(2, dim, stride), Digit(size // 2, dim, 2 * stride)
        return Layout.of(self.shape, registers, threads)

    def with_axis(self, axis: int, size: int = 1) -> Layout:
        """With a new dimension, which each thread holds whole."""
        wider = self._relabel((*self.shape[:axis], size, *self.shape[axis:]), lambda dim: dim + (dim >= axis))
        return Layout.of(wider.shape, (Digit(size, axis, 1), *wider.registers), wider.threads)

    def permuted(self, order: Sequence[int]) -> Layout:
        return self._relabel(tuple(self.shape[dim] for dim in order), list(order).index)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same registers seen as another shape, unless a digit would straddle two of its dimensions."""
        before, after = row_major_strides(self.shape), row_major_strides(shape)
        if any(self.has_padding(dim) and math.prod(self.shape[:dim]) > 1 for dim in range(len(self.shape))):
            return None

        def pieces(digit: Digit) -> list[Digit] | None:
            if digit.dim is None:
                return [digit]
            size, stride, found = digit.size, digit.stride * before[digit.dim], []
            while size > 1:
                dim = next(dim for dim, unit in enumerate(after) if unit <= stride)
                outermost = math.prod(shape[:dim]) == 1
                room, uneven = (size, 0) if outermost else divmod(after[dim] * shape[dim], stride)
                part = min(size, room)
                if uneven or stride % after[dim] or size % part or room % part:
                    return None
                found.append(Digit(part, dim, stride // after[dim]))
                size, stride = size // part, stride * part
            return found

        registers, threads = [pieces(d) for d in self.registers], [pieces(d) for d in self.threads]
        if None in registers or None in threads:
            return None
        flat = [[piece for digit in digits for piece in digit or ()] for digits in (registers, threads)]
        return Layout.of(shape, *flat)


class LayoutBuilder:
    """Hands out digits so that each continues its dimension's number system."""

    def __init__(self, cta: BlockShape, shape: Shape) -> None:
        self.cta, self.shape = cta, shape
        self.covered = [1] * len(shape)
        self.registers: list[Digit] = []
        self.threads = [Digit(radix) for radix in cta.radices]

    def left(self, dim: int) -> int:
        """How many more steps the dimension needs."""
        return -(-self.shape[dim] // self.covered[dim])

    def add_registers(self, dim: int, size: int) -> None:
        self.registers.append(Digit(size, dim, self.covered[dim]))
        self.covered[dim] *= size

    def add_threads(self, dim: int, *positions: int) -> None:
        for position in positions:
            self.threads[position] = Digit(self.cta.radices[position], dim, self.covered[dim])
            self.covered[dim] *= self.cta.radices[position]

    def finish(self, order: Sequence[int]) -> Layout:
        """Registers take what is left. As the outermost digits, they keep the padding out of all but the last few."""
        for dim in order:
            self.add_registers(dim, self.left(dim))
        return Layout.of(self.shape, self.registers, self.threads)
