"""Chooses the tiles of the attention kernels, at the sizes of a launch."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from torch_tiles.fx_lowering.attention.problem import Blocks, Problem
from torch_tiles.fx_lowering.loops.expr import Expr, postorder
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.kernels.flex.parts import FEW_ROWS
from torch_tiles.runtime import Target, cdiv, next_power_of_2

Kernel = Literal["forward", "backward_queries", "backward_keys"]

FEW_QUERIES = 16  # up to this, a tile of one head's queries would be mostly padding
_MMA_SIDE = 16
_MOST_PACKED_ROWS = 64
_MOST_PARTS = 64  # the program that merges them holds them all
_MOST_WIDE_PARTS = 16  # of a full tile, whose sums go through memory in fp32
_FEWEST_STEPS = 8  # of such a part; fewer take less time than its sums
_PROGRAMS_PER_MULTIPROCESSOR = 2  # of a split kernel, so that one's loads hide the other's arithmetic
_FEWEST_SPLIT_KEYS = 1024  # two parts of the fewest steps
_LARGEST_SECTION = 32  # more heads balance no better
_ANY_SECTION = 8  # for symbolic sizes, where each value would be another kernel
_SECTION_PROGRAMS = 4  # for each multiprocessor, at least; else the last section's long tiles start too late
_L2_SHARE = 0.5  # an H100's L2 is two halves, each with a copy of what its multiprocessors read


@dataclass(frozen=True)
class Tiles:
    own: int  # a program's own queries, or its keys in `backward_keys`
    walked: int  # how many of the others it takes at a time
    num_warps: int = 4
    num_stages: int = 2
    section: int = 1
    packed: int = 1
    maxnreg: int | None = None
    parts: int = 0  # if there are any, the forward kernel is the split one


_SQUARE = Tiles(64, 64)  # small enough that programs share a multiprocessor and overlap
# For 16-bit types under `wgmma`, by the widest head that each serves, best first.
_HOPPER: dict[Kernel, dict[int, tuple[Tiles, ...]]] = {
    "forward": {
        64: (Tiles(64, 64, maxnreg=128), _SQUARE),
        128: (Tiles(128, 64, 8, maxnreg=128), Tiles(128, 128, 8), _SQUARE),
        256: (Tiles(128, 64, 8), Tiles(64, 32)),
    },
    "backward_queries": {128: (_SQUARE,), 256: (Tiles(128, 32, 8), _SQUARE)},
    "backward_keys": {64: (Tiles(64, 64, 4, 3), _SQUARE), 128: (_SQUARE,), 256: (Tiles(64, 64, 8),)},
}
_DRAWING_KEYS = Tiles(64, 32, 4, 3)  # with dropout, a square tile's registers leave room for only two programs
# For other tensor cores, whose operands pass through registers.
_MMA = {64: (_SQUARE,), 128: (Tiles(64, 32),), 256: (Tiles(32, 32),)}
_EXACT, _TF32 = Tiles(32, 32, 8, 1), Tiles(64, 32)
_SMALL = (Tiles(32, 32), Tiles(32, 32, 4, 1), Tiles(16, 16, 4, 1))  # where nothing else fits
_CPU_SIDE = 64


def tile_width(size: int) -> int:
    return cdiv(size, _MMA_SIDE) * _MMA_SIDE


def choose_tiles(kernel: Kernel, problem: Problem, blocks: Blocks | None, target: Target, sizes: SizeValues) -> Tiles:
    queries, keys = sizes(problem.axes.query.size), sizes(problem.axes.key.size)
    own, walked = (keys, queries) if kernel == "backward_keys" else (queries, keys)
    if not target.is_gpu:
        # All kernels take as many queries at a time, so that they add up a score in the same order.
        few = min(_CPU_SIDE, next_power_of_2(queries))
        return _within_blocks(Tiles(_CPU_SIDE, few) if kernel == "backward_keys" else Tiles(few, _CPU_SIDE), blocks)
    # Every other tiling is another kernel to compile, which is not worth it for short calls among many lengths.
    may_split = kernel == "forward" and (type(problem.axes.query.size) is int or keys >= _FEWEST_SPLIT_KEYS)
    if may_split and queries <= FEW_QUERIES and (blocks is None or queries <= blocks.own_size):
        return _split(problem, blocks, target, sizes)
    fitting = (
        tiles
        for tiles in _candidates(kernel, problem, target, queries)
        if _within_blocks(tiles, blocks) == tiles and _shared_bytes(kernel, problem, tiles) <= target.shared_bytes
    )
    tiles = next(fitting, _within_blocks(_SMALL[-1], blocks))
    if may_split and (split := _split_for_many(problem, tiles, blocks, target, sizes)):
        return split
    if any(type(size) is not int for size in problem.axes.shape):
        return replace(tiles, section=_ANY_SECTION)
    cached = int(target.l2_bytes * _L2_SHARE) // (walked * _row_bytes(problem))  # heads
    cached = cached // problem.k.shared if kernel == "backward_keys" else cached * problem.k.shared
    balanced = _SECTION_PROGRAMS * target.multiprocessors // cdiv(own, tiles.own)
    pairs = next_power_of_2(sizes(problem.axes.batch.size * problem.axes.head.size))
    return replace(tiles, section=min(_power_of_2_in(max(cached, balanced)), _LARGEST_SECTION, pairs))


def _candidates(kernel: Kernel, problem: Problem, target: Target, queries: int) -> list[Tiles]:
    if problem.dtype.itemsize > 2 and queries <= FEW_ROWS:
        few = next_power_of_2(queries)
        return [Tiles(32, few, 4, 1) if kernel == "backward_keys" else Tiles(few, 32, 4, 1), *_SMALL]
    if problem.dtype.itemsize > 2:
        return [_EXACT if problem.precision == "ieee" or _widest(problem) > 128 else _TF32, *_SMALL]
    table = _HOPPER[kernel] if target.architecture.has_wgmma else _MMA
    found = next(found for widest, found in table.items() if _widest(problem) <= widest)
    if kernel == "backward_keys" and problem.hooks.weight is not None and _widest(problem) <= 64:
        found = (_DRAWING_KEYS, *found) if target.architecture.has_wgmma else found
    # What a hook loads or draws would not fit under a limit on registers.
    is_heavy = problem.hooks.weight is not None or any(problem.axes.key in load.axes for load in _loads(problem))
    return [*(tiles for tiles in found if not (tiles.maxnreg and is_heavy)), *_SMALL]


def _loads(problem: Problem) -> list[Expr]:
    return [expr for expr in postorder(problem.hooks.roots()) if expr.op == "load"]


def _power_of_2_in(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _widest(problem: Problem) -> int:
    return max(problem.k.size, problem.v.size)


def _row_bytes(problem: Problem) -> int:
    """Of a key and its value."""
    return (tile_width(problem.k.size) + tile_width(problem.v.size)) * problem.dtype.itemsize


def _shared_bytes(kernel: Kernel, problem: Problem, tiles: Tiles) -> int:
    """An upper bound. What the hooks load on the way to a dot is pipelined with the dot's operands."""
    query, key = problem.axes.query, problem.axes.key
    loads = _loads(problem)
    per_score = sum(load.dtype.itemsize for load in loads if {query, key} <= load.axes)
    per_position = 8 * (len(loads) + 2)  # with the statistics
    stage = tiles.walked * (_row_bytes(problem) + per_position + tiles.own * per_score)
    own = tiles.own * (
        tile_width(problem.q.size) * problem.dtype.itemsize if kernel == "forward" else _row_bytes(problem)
    )
    return own + tiles.num_stages * stage + tiles.own * tiles.walked * problem.dtype.itemsize


def _within_blocks(tiles: Tiles, blocks: Blocks | None) -> Tiles:
    """No tile may straddle two blocks of a mask."""
    if blocks is None:
        return tiles
    return replace(tiles, own=_divisor(blocks.own_size, tiles.own), walked=_divisor(blocks.size, tiles.walked))


def _divisor(number: int, most: int) -> int:
    return next(size for size in range(min(number, most), 0, -1) if number % size == 0)


def _sharing(problem: Problem, blocks: Blocks | None) -> int:
    """How many heads walk the same keys."""
    return 1 if blocks and blocks.differs_by_head else math.gcd(problem.k.shared, problem.v.shared)


def _parts(programs: int, wanted: int, steps: int) -> int:
    """Into how many each program's walk is cut."""
    if wanted < 2 * programs or steps < 2 * _FEWEST_STEPS:  # so that a package serves all such sizes alike
        return 1
    return min(_power_of_2_in(wanted // programs), _power_of_2_in(steps // _FEWEST_STEPS), _MOST_WIDE_PARTS)


def query_parts(
    problem: Problem, tiles: Tiles, programs: int, blocks: Blocks | None, target: Target, sizes: SizeValues
) -> int:
    """For `backward_keys`, which has few programs if many heads share their keys, or if there are few keys."""
    if not target.is_gpu:
        return 1
    # Under a causal mask the longest walk is twice the mean, so the programs must come in two waves.
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors * (2 if blocks else 1)
    return _parts(programs, wanted, tiles.packed * cdiv(sizes(problem.axes.query.size), tiles.walked))


def _split_for_many(
    problem: Problem, tiles: Tiles, blocks: Blocks | None, target: Target, sizes: SizeValues
) -> Tiles | None:
    """For more than a few queries, if their tiles would leave multiprocessors idle or be mostly padding."""
    batch, heads, queries, keys = map(sizes, problem.axes.shape)
    packed = math.gcd(_sharing(problem, blocks), tiles.own)
    programs = batch * heads // packed * cdiv(queries * packed, tiles.own)
    parts = _parts(programs, _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors, keys // tiles.walked)
    is_sparse = parts > 1 and 2 * programs <= target.multiprocessors
    is_padded = packed > 1 and 2 * queries <= tiles.own
    return replace(tiles, packed=packed, parts=parts) if is_sparse or is_padded else None


def _split(problem: Problem, blocks: Blocks | None, target: Target, sizes: SizeValues) -> Tiles:
    batch, heads, queries, keys = map(sizes, problem.axes.shape)
    queries = queries if type(problem.axes.query.size) is int else next_power_of_2(queries)
    is_half = problem.dtype.itemsize == 2
    packed = _divisor(_sharing(problem, blocks), max(1, (_MOST_PACKED_ROWS if is_half else FEW_ROWS) // queries))
    rows = next_power_of_2(packed * queries)
    walked = 64 if is_half and _row_bytes(problem) <= 512 else 32
    walked = _divisor(blocks.size, walked) if blocks else walked
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors // (batch * heads // packed)
    parts = min(_power_of_2_in(wanted), next_power_of_2(cdiv(keys, walked)), _MOST_PARTS)
    tiles = Tiles(max(rows, _MMA_SIDE) if is_half else rows, walked, num_stages=3, packed=packed, parts=parts)
    stages = (
        n for n in (3, 2) if _shared_bytes("forward", problem, replace(tiles, num_stages=n)) <= target.shared_bytes
    )
    return replace(tiles, num_stages=1 if keys <= parts * walked else next(stages, 1))
