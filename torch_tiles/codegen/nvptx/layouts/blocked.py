"""Chooses the layout for tiles that go to or from global memory: runs along one dimension, lanes side by side.

The candidates differ in how many lanes, warps and blocks go along that dimension; the rest go to the others.
For [8, 768] in runs of 8 on four warps, summed along each row:

    32 lanes and 4 warps along the row    64 registers, a quarter of them padding, and sums cross warps
    32 lanes and 1 warp along the row     48 registers, and sums stay in a warp: this one wins
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, BlockShape, Layout, LayoutBuilder
from torch_tiles.devices import CACHE_LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Architecture
from torch_tiles.ir import Op, Shape
from torch_tiles.ir.types import bfloat16, float16, float32

# Costs, in instructions of one thread.
_ELEMENT = 12
_BROADCAST_ELEMENT = 2
_SHUFFLE = 2
_SHARED_ROUND_TRIP = 8
_BARRIER = 20
_CLUSTER_BARRIER = 200


@dataclass
class Usage:
    """What a kernel does with the tiles of one shape. Weights are relative to its busiest loop."""

    folds: dict[int, float] = field(default_factory=dict)  # reductions and scans, by axis
    broadcasts: dict[Shape, float] = field(default_factory=dict)  # by the shape that widens to this one
    scanned: set[int] = field(default_factory=set)  # axes
    is_accessed: bool = True  # in global memory
    is_resident: bool = False  # the busiest loop works on them in registers, and makes no such access


def widest_access(op: Op, arch: Architecture) -> int:
    """The most bytes that one instruction of a load, store or atomic can take."""
    if op.opcode in ("load", "store"):
        return VECTOR_BYTES
    dtype = op.result.dtype
    if op.attributes.get("kind") != "add" or dtype not in (float16, bfloat16, float32):
        return dtype.itemsize
    if arch.has_vector_atomics:
        return VECTOR_BYTES
    return 2 * dtype.itemsize if dtype == float16 else dtype.itemsize


def blocked_layout(cta: BlockShape, shape: Shape, dim: int, run: int, itemsize: int, usage: Usage) -> Layout:
    """The cheapest layout whose threads hold up to `run` neighbours along `dim`."""
    share = -(-math.prod(shape) // (cta.block_threads * cta.num_ctas))
    run = min(run, 1 << (min(share, shape[dim]) - 1).bit_length())
    candidates = _candidates(cta, shape, dim, run, _fewest_lane_digits(shape, dim, run, itemsize, usage))
    best = min(candidates, key=lambda layout: _cost(cta, layout, dim, usage))
    # With neighbours, a thread scans alone, and loads the rows and columns that are broadcast as vectors.
    axes = set(range(len(shape))) if usage.is_resident else usage.scanned
    for axis in axes - {dim} if usage.is_accessed or not usage.is_resident else axes:
        best = _with_neighbours_along(best, axis)
    return best


def _with_neighbours_along(layout: Layout, axis: int) -> Layout:
    """Memory does not mind which rows a thread takes."""
    held = math.prod(digit.size for digit in layout.registers if digit.dim == axis)
    registers = [digit._replace(stride=1) if digit.dim == axis else digit for digit in layout.registers]
    threads = [digit._replace(stride=digit.stride * held) if digit.dim == axis else digit for digit in layout.threads]
    return Layout.of(layout.shape, registers, threads)


def _fewest_lane_digits(shape: Shape, dim: int, run: int, itemsize: int, usage: Usage) -> int:
    """That go along `dim`, so that an access of a warp uses whole cache lines, or at least sectors."""
    if usage.is_resident and not usage.is_accessed:
        return 0
    # Short rows of an odd length lie side by side, so lanes on different rows still share cache lines.
    is_short = run == 1 and shape[dim] % 2 and shape[dim] * itemsize <= 2 * CACHE_LINE_BYTES
    stretch_bytes = SECTOR_BYTES if is_short or usage.is_resident else CACHE_LINE_BYTES
    return min(LANE_DIGITS, (max(1, stretch_bytes // (run * itemsize)) - 1).bit_length())


def _candidates(cta: BlockShape, shape: Shape, dim: int, run: int, fewest_lane_digits: int) -> Iterator[Layout]:
    others = [other for other in reversed(range(len(shape))) if other != dim and shape[other] > 1]
    lane_choices = [cta.lanes[:count] for count in range(LANE_DIGITS, fewest_lane_digits - 1, -1)]
    choices: list[Sequence[Sequence[int]]] = [lane_choices, _subsets(cta, cta.warps), _subsets(cta, cta.blocks)]
    for groups in itertools.product(*choices) if others else [(cta.lanes, cta.warps, cta.blocks)]:
        builder, along = LayoutBuilder(cta, shape), set(itertools.chain(*groups))
        builder.add_registers(dim, run)
        for position, radix in enumerate(cta.radices):
            open_dims = [other for other in others if builder.left(other) > 1]
            if (position in along and builder.left(dim) > 1) or not open_dims:
                builder.add_threads(dim, position)
            else:
                waste = [-builder.left(other) % radix / builder.left(other) for other in open_dims]
                builder.add_threads(open_dims[waste.index(min(waste))], position)
        yield builder.finish([dim, *others])


def _subsets(cta: BlockShape, positions: range) -> list[tuple[int, ...]]:
    """One subset of the digits for each number of threads they can make, largest first."""
    found: dict[int, tuple[int, ...]] = {}
    for length in range(len(positions) + 1):
        for subset in itertools.combinations(positions, length):
            found.setdefault(cta.count(subset), subset)
    return [found[count] for count in sorted(found, reverse=True)]


def _cost(cta: BlockShape, layout: Layout, dim: int, usage: Usage) -> float:
    # Shorter stretches of memory a warp cut more sectors at their ends.
    lanes_elsewhere = 0 if usage.is_resident else sum(d.dim not in (dim, None) for d in layout.threads[:LANE_DIGITS])
    cost = layout.register_count * (_ELEMENT + lanes_elsewhere / 2)
    for shape, weight in usage.broadcasts.items():
        cost += (weight if usage.is_resident else 1) * _BROADCAST_ELEMENT * layout.narrowed(shape).register_count
    for axis, weight in usage.folds.items():
        positions = layout.positions(axis)
        each = _SHUFFLE * sum(position in cta.lanes for position in positions)
        once = 0
        if any(position not in cta.lanes for position in positions):
            each += _SHARED_ROUND_TRIP
            once = _CLUSTER_BARRIER if max(positions) in cta.blocks else _BARRIER
        cost += weight * (layout.without(axis).register_count * each + once)
    return cost
