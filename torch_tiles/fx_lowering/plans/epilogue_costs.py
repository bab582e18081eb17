"""The tilings of a large product, and how long each takes, as against the library followed by a separate kernel.

The numbers were fitted on an H100, to products like those of `benchmarks.epilogues`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_tiles.devices import CACHE_LINE_BYTES, SECTOR_BYTES, WARP_SIZE
from torch_tiles.devices import WARPGROUP_RATES as RATES
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Access, Expr, postorder
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues, product
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct, leaves_of
from torch_tiles.fx_lowering.plans.footprint import bytes_moved
from torch_tiles.runtime import Target, cdiv, next_power_of_2

_LIBRARY_OVERHEAD = 100  # the library starts and ends a tile in the time of this much depth
_CACHED_SPEEDUP = 1.3  # of a separate kernel whose tensors stay in L2
_FOLD_SLOWDOWN = 1.15  # of a separate kernel that also reduces
_INTERFERENCE = 0.35  # the share of an epilogue's time that is not hidden under the other consumer's products
_EXPOSED_LOADS = 0.5  # the share of the time that its own tiles take from memory, for which an epilogue waits
_STREAMING_LOSS = 0.15  # where a narrow product waits for its operands' memory, the library's loop is faster by this
_SPLIT_LINES_SLOWDOWN = 1.3  # where an operand's rows do not start on cache lines
_SPLIT_SECTORS_SLOWDOWN = 1.9  # and where they do not even start on sectors
_POINTER_ACCESS_BYTES = 30  # what an element costs that the threads access themselves, in short and scattered pieces
_ROW_STORE_BYTES = 10  # and one of 16 bits that they store along rows which are only misaligned
_INSTRUCTIONS = {"div": 3, "divide": 10, "quotient": 20, "rem": 20, "bitcast": 0}
_FUNCTION_INSTRUCTIONS = {"tl.fma": 1, "tl.exp": 4, "tl.exp2": 3, "blocks.fast_tanh": 3}
_OTHER_FUNCTION_INSTRUCTIONS = 25
_ROW_FOLD_INSTRUCTIONS = 3  # along a row, where most of it stays in a thread
_ROW_SOFTMAX_INSTRUCTIONS = 4  # for each of its two results
_COLUMN_FOLD_INSTRUCTIONS = 11  # down a column, across lanes and warps
_RANDOM_INSTRUCTIONS = 400  # each element runs all of Philox, whose result a separate kernel shares among eight

# A kernel must gain more than the estimates may be off by, and enough to repay the second that compiling it takes.
_LEAST_GAIN_SHARE, _LEAST_GAIN = 0.07, 4.0
_LARGEST_ERROR = 1.5  # of the ratio of two estimates
_FEWEST_ELEMENTS = 1 << 20  # of a result; with fewer no epilogue can gain that
_MOST_EXPRESSIONS = 150  # each is repeated for every element that a thread holds
_MOST_BUFFERS = 12  # each may need a tensor map, and its tile room in shared memory

_SHORTEST_BLOCK = 16  # of the depth: one instruction's
_NARROWEST_PIECE = 32  # columns
_PIECES = (1, 2, 4, 8)  # a tile can only be halved
_FEWEST_STAGES, _MOST_STAGES = 3, 6
_RESERVED_SHARED_BYTES = 18 << 10  # for barriers, and for results on their way out
_TILE_REGISTERS = 200  # of a consumer's 232; the rest hold addresses and what is being computed


class Shape(NamedTuple):
    rows: int
    columns: int  # of all the accumulators together
    warps: int  # with four, two consumers take the tiles in turn, and one's epilogue runs under the other's products


# The small ones serve a graph with dynamic sizes when it is called with few rows. Clusters of two gain under 3%.
SHAPES = [
    Shape(128, 256, 8),
    Shape(128, 192, 4),
    Shape(128, 128, 4),
    Shape(128, 192, 8),
    Shape(128, 128, 8),
    Shape(64, 128, 4),
    Shape(64, 64, 4),
]


class Tiling(NamedTuple):
    rows: int
    columns: int  # of each accumulator
    warps: int
    depths: tuple[int, ...]  # a block of each of the nest's
    stages: int
    pieces: int  # ranges of columns, which the epilogue takes one after another so as to need fewer registers

    @property
    def takes_turns(self) -> bool:
        return self.warps == 4

    @property
    def elements_in_thread(self) -> int:
        """Of each accumulator."""
        return self.rows * self.columns // (self.warps * WARP_SIZE)


def is_worth_trying(nest: Contraction, hinted: SizeValues) -> bool:
    return hinted(product(axis.size for axis in nest.stores[0].axes)) >= _FEWEST_ELEMENTS


def is_clear_gain(fused: float, separate: float) -> bool:
    return separate - fused >= max(_LEAST_GAIN, _LEAST_GAIN_SHARE * separate)


def may_gain(fused: float, separate: float) -> bool:
    """Whether timing them could overturn the estimates."""
    return fused <= _LARGEST_ERROR * separate


def is_random(expr: Expr) -> bool:
    return expr.op == "call" and expr.detail.startswith("blocks.random")


def pointwise_instructions(expr: Expr) -> int:
    if is_random(expr):
        return _RANDOM_INSTRUCTIONS
    if expr.op == "call":
        return _FUNCTION_INSTRUCTIONS.get(expr.detail, _OTHER_FUNCTION_INSTRUCTIONS)
    return _INSTRUCTIONS.get(expr.op, 1)


def fits(nest: TiledProduct, target: Target) -> bool:
    is_short = len(nest.exprs) <= _MOST_EXPRESSIONS and len(nest.buffers) <= _MOST_BUFFERS
    return is_short and any(_tilings(nest, target))


def ranked_tilings(nest: TiledProduct, sizes: SizeValues, target: Target) -> list[Tiling]:
    """The fastest first."""
    return sorted(_tilings(nest, target), key=lambda tiling: _time(nest, tiling, sizes, target))


def fused_time(nest: TiledProduct, hinted: SizeValues, target: Target) -> float:
    """In microseconds."""
    arithmetic = min(_time(nest, tiling, hinted, target) for tiling in _tilings(nest, target))
    bandwidth = RATES.memory_bytes * target.multiprocessors
    waits = _EXPOSED_LOADS * sum(bytes_moved(load.detail, hinted) for load in nest.tile_loads) / bandwidth
    operands = {load.detail for depth in nest.depths for load in nest.operands_over(depth)}
    moved = _bytes_moved(nest, hinted) + _STREAMING_LOSS * sum(bytes_moved(access, hinted) for access in operands)
    return RATES.launch + max(arithmetic + waits, moved / bandwidth)


def separate_time(
    products: Sequence[Contraction], kernels: Sequence[Nest], hinted: SizeValues, target: Target
) -> float:
    """The library is taken to fill the device whatever the sizes, so that doubt counts in its favour."""
    moved = sum(_bytes_moved(nest, hinted) * (_FOLD_SLOWDOWN if nest.folds else 1) for nest in kernels)
    work = moved / RATES.memory_bytes / (_CACHED_SPEEDUP if moved < target.l2_bytes else 1)
    for nest in products:
        *kept, depth = (hinted(axis.size) for axis in nest.axes)
        arithmetic = product(kept) * (depth + _LIBRARY_OVERHEAD) * nest.dtype.itemsize / 2 / RATES.products
        work += max(arithmetic, _bytes_moved(nest, hinted) / RATES.memory_bytes)
    return RATES.launch * (len(products) + len(kernels)) + work / target.multiprocessors


def _bytes_moved(nest: Nest, sizes: SizeValues) -> int:
    """What is read twice comes from memory once."""
    total = 0
    for accesses in (nest.loads, [Access(store.buffer, store.index) for store in nest.stores]):
        for buffer in dict.fromkeys(access.buffer for access in accesses):
            moved = sum(bytes_moved(access, sizes) for access in accesses if access.buffer is buffer)
            total += min(moved, sizes(product(buffer.shape)) * buffer.dtype.itemsize)
    return total


def _tilings(nest: TiledProduct, target: Target) -> Iterator[Tiling]:
    """Those that fit registers and shared memory."""
    depths, held = tuple(_block_of(nest, depth) for depth in nest.depths), _most_bytes_held(nest)
    loaded = sum(load.dtype.itemsize for load in nest.tile_loads if nest.loaded_tile(load))
    for rows, together, warps in SHAPES:
        columns, counts = _columns_and_pieces(nest, together)
        if not columns:
            continue
        once, rings = rows * columns * loaded, {}
        for depth, block in zip(nest.depths, depths, strict=True):
            step = block * _operand_bytes(nest, depth, rows, columns)
            if is_one_block(depth, block):
                once += step
            else:  # loops whose operands are alike share a ring
                rings[block, _layouts(nest, depth)] = step
        room = target.shared_bytes - _RESERVED_SHARED_BYTES - once
        stages = min(_MOST_STAGES, room // max(1, sum(rings.values())))
        elements = rows * columns // (warps * WARP_SIZE)
        spare = _TILE_REGISTERS - elements * nest.accumulators
        beside = elements * (held / 4 - nest.accumulators)
        pieces = next((count for count in counts if beside / count <= spare), None)
        if pieces and stages >= _FEWEST_STAGES:
            yield Tiling(rows, columns, warps, depths, stages, pieces)


def _columns_and_pieces(nest: TiledProduct, together: int) -> tuple[int, list[int]]:
    """The widest accumulators that have this many columns together, and the numbers of pieces that they allow."""
    most = together // nest.accumulators
    if not nest.groups:
        columns = most // _NARROWEST_PIECE * _NARROWEST_PIECE
        return columns, [count for count in _PIECES if columns % (count * _NARROWEST_PIECE) == 0]
    groups, width = (product(axis.size for axis in axes) for axes in (nest.groups, nest.columns))
    count = max((count for count in _PIECES if groups % count == 0 and count * width <= most), default=0)
    return count * width, [count]


def is_one_block(depth: Axis, block: int) -> bool:
    return type(depth.size) is int and depth.size <= block


def _block_of(nest: TiledProduct, depth: Axis) -> int:
    """A line of each operand, or less if several terms share an accumulator and so the room for a stage."""
    terms = max(len(nest.factors(fold)) for fold in nest.products_over(depth))
    block = CACHE_LINE_BYTES // _itemsize(nest, depth) // next_power_of_2(terms)
    return max(_SHORTEST_BLOCK, next_power_of_2(depth.size) if is_one_block(depth, block) else block)


def _itemsize(nest: TiledProduct, depth: Axis) -> int:
    return nest.operands_over(depth)[0].dtype.itemsize


def _layouts(nest: TiledProduct, depth: Axis) -> tuple[tuple[bool, bool], ...]:
    """For each operand, whether it is on the left, and whether it is contiguous along the depth."""
    return tuple((nest.is_left(load), load.detail.index.terms[depth] == 1) for load in nest.operands_over(depth))


def _operand_bytes(nest: TiledProduct, depth: Axis, rows: int, columns: int) -> int:
    """That a tile loads for each step along the depth."""
    return sum((rows if nest.is_left(load) else columns) * load.dtype.itemsize for load in nest.operands_over(depth))


def _most_bytes_held(nest: TiledProduct) -> int:
    """For each element. Stores are computed one after another, and what a later one needs stays in registers."""
    done, most = {nest.starts.get(fold, fold) for fold in nest.products}, 0
    values = [store.value for store in nest.stores]
    for number, value in enumerate(values):
        done.update([expr for expr in postorder([value], done) if expr in nest.tile_loads])
        needed = leaves_of(values[number:], done)
        most = max(most, sum(max(2, expr.dtype.itemsize) for expr in needed if nest.fills_tile(expr.axes)))
        done.update(list(postorder([value], done)))
    return most


def _time(nest: TiledProduct, tiling: Tiling, sizes: SizeValues, target: Target) -> float:
    sides = (nest.batch, nest.rows, (*nest.groups, *nest.columns))
    batch, rows, columns = (sizes(product(axis.size for axis in side)) for side in sides)
    tiles = batch * cdiv(rows, tiling.rows) * cdiv(columns, tiling.columns)
    waves = cdiv(tiles, target.multiprocessors)
    products = sum(_products_time(nest, tiling, *each, sizes) for each in zip(nest.depths, tiling.depths, strict=True))
    # A table that many tiles read, such as RoPE's, comes from L2 as the operands do.
    shared = sum(load.dtype.itemsize for load in nest.tile_loads if load.axes != set(nest.result_axes))
    products += tiling.rows * tiling.columns * shared / RATES.operand_bytes
    epilogue = tiling.rows * tiling.columns * _element_time(nest)
    if not tiling.takes_turns:
        return waves * (products + epilogue)
    # Half the warps take twice as long over an epilogue, and nothing hides the last.
    return waves * (max(products, products / 2 + epilogue) + _INTERFERENCE * epilogue) + epilogue


def _products_time(nest: TiledProduct, tiling: Tiling, depth: Axis, block: int, sizes: SizeValues) -> float:
    terms = sum(len(nest.factors(fold)) for fold in nest.products_over(depth))
    loading = _operand_bytes(nest, depth, tiling.rows, tiling.columns) / RATES.operand_bytes
    multiplying = terms * tiling.rows * tiling.columns * _itemsize(nest, depth) / 2 / RATES.products
    step = max(multiplying, loading)
    matrices = filter(None, map(nest.operand, nest.operands_over(depth)))
    alignment = math.gcd(*(sizes(matrix.pitch) * matrix.buffer.dtype.itemsize for matrix in matrices))
    if alignment % CACHE_LINE_BYTES:
        step *= _SPLIT_SECTORS_SLOWDOWN if alignment % SECTOR_BYTES else _SPLIT_LINES_SLOWDOWN
    return cdiv(sizes(depth.size), block) * block * step


def _element_time(nest: TiledProduct) -> float:
    """Of the epilogue."""

    def instructions(expr: Expr) -> int:
        if expr.op == "reduce" and nest.columns[-1] not in expr.detail.axes:
            return _COLUMN_FOLD_INSTRUCTIONS
        if expr.op == "reduce":
            return _ROW_SOFTMAX_INSTRUCTIONS if expr.detail.kind == "softmax" else _ROW_FOLD_INSTRUCTIONS
        return pointwise_instructions(expr)

    work = (e for e in nest.epilogue if e.op != "load" and (nest.fills_tile(e.axes) or e.op == "reduce"))
    moved = sum(load.dtype.itemsize if nest.loaded_tile(load) else _POINTER_ACCESS_BYTES for load in nest.tile_loads)
    for store in nest.tile_stores:
        is_in_rows = store.index.terms.get(nest.columns[-1]) == 1 and store.buffer.dtype.itemsize == 2
        by_threads = _ROW_STORE_BYTES if is_in_rows else _POINTER_ACCESS_BYTES
        moved += store.buffer.dtype.itemsize if nest.stored_tile(store) else by_threads
    return sum(map(instructions, work)) / RATES.instructions + moved / RATES.tile_bytes
