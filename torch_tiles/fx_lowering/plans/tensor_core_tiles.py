"""Chooses the tile of a contraction that runs on the tensor cores, and estimates its time.

Each program loads its columns' weights and its rows' inputs for its part of the depth. Small tiles spread a product
over more multiprocessors, and large ones load less in all. For 128 x 768 x 768, on an H200's 132:

    columns x rows   programs   KB for each   microseconds
       64 x 16          96         120            2.5
       64 x 64          24         192            3.0
       32 x 16         192          72            3.1, in two waves
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_tiles.devices import CACHE_LINE_BYTES, GPU_RATES, SECTOR_BYTES, VECTOR_BYTES, WARP_SIZE, WARPGROUP_RATES
from torch_tiles.devices import TILE_RATES as RATES
from torch_tiles.fx_lowering.plans.extents import Extents
from torch_tiles.fx_lowering.plans.thresholds import thresholds_of
from torch_tiles.runtime import cdiv, next_power_of_2

_MMA_COLUMNS, _MMA_ROWS, _MMA_DEPTH = 16, 8, 16  # of one instruction, with the weights as its first operand
_WGMMA_COLUMNS = 64
_WGMMA_DEPTHS = 64, 128  # `wgmma` reads swizzled rows of the first, and codes need too many registers past the second
_ROW_BLOCKS = 16, 32, 64, 128  # and the instruction's 8, if there are no more rows
_MOST_SLICED_ROWS = 32  # with more, the slices' sums take longer to add than slicing gains
_MOST_PACKED_ROWS = 64  # the sums of more would not fit in registers beside the codes
_MOST_SUMS = 128  # in a thread's registers
_PARTS = 1, 2, 4, 8, 16, 32, 64, 128  # of the depth; the last puts one tile on about every multiprocessor
_FEWEST_STAGES = 3  # one block is in use while two are on their way
_SHARED_SHARE = 0.75  # of a multiprocessor's shared memory, for the stages; the rest sums slices
_SHARED_SHARE_OF_TWO = 0.44  # for each of two programs, so that one's start and end run under the other's loop
# How much longer pieces take to arrive from L2, by their alignment. Under a vector's, they load one element at a time.
_SLOWDOWNS = {CACHE_LINE_BYTES: 1.0, SECTOR_BYTES: 1.6, VECTOR_BYTES: 2.3, 0: 10.0}
_HALF_LINE_SLOWDOWN = 1.16  # from memory


class Tiling(NamedTuple):
    columns: int  # of all the products together
    warps: int
    slices: int  # one is a plain matrix product, which runs as `wgmma` where there is one
    depth_bytes: int  # of a column's weights in each iteration; memory serves shorter pieces than 256 more slowly
    stages: int  # at most; with one, weights go straight to registers
    registers: int | None = None  # of a thread, if more would keep a second program off the multiprocessor
    programs: int = 1  # of packed codes, for each multiprocessor; with under half as many, programs share the depth


# Where the columns are too few for wide tiles, the warps share the depth.
_TILINGS = Tiling(16, 4, 4, 512, 6), Tiling(32, 4, 4, 512, 6), Tiling(64, 4, 1, 256, 6), Tiling(128, 8, 1, 128, 6)
_OF_FEW_ROWS = Tiling(16, 4, 4, 512, 4)  # the inputs cost little, and small programs fit in beside the kernel before
_OF_ONE_ROW_BY_COLUMN = Tiling(32, 4, 4, 512, 6), Tiling(64, 4, 4, 256, 6)  # `wgmma` is slow with one row

# Unpacking sets the pace of packed codes, so theirs are the fastest of sweeps on an H100 and an H200.
_PACKED_TILINGS = {
    # (most rows, enough columns for wide tiles)
    (8, False): Tiling(16, 8, 8, 1024, 1),
    (8, True): Tiling(16, 4, 4, 512, 3),
    (16, False): Tiling(32, 8, 8, 512, 2, registers=128),
    (16, True): Tiling(128, 4, 2, 128, 3),
    (64, False): Tiling(64, 4, 2, 128, 3, programs=2),
    (64, True): Tiling(128, 8, 2, 128, 3),
}
_PACKED_BY_COLUMN = Tiling(128, 8, 2, 128, 4, programs=2)  # the columns are then the piece that memory serves
_PACKED_ACROSS_COLUMNS = Tiling(128, 4, 4, 512, 4, programs=2)


class Tile(NamedTuple):
    """A tiling, fitted to one contraction."""

    tiling: Tiling
    columns: int  # of each product
    rows: int
    depth: int
    parts: int = 1
    stages: int = 1


def choose(launch: Sequence[Extents]) -> list[Tile]:
    """One for each contraction of a launch."""
    if launch[0].packed > 1:
        return [_packed_tile(each, launch) for each in launch]
    return min(_candidates(launch), key=lambda tiles: estimated_time(launch, tiles))


def estimated_time(launch: Sequence[Extents], tiles: Sequence[Tile]) -> float:
    """In microseconds, for weights that are not packed, and not in the cache."""
    cores, pairs = launch[0].target.multiprocessors, list(zip(launch, tiles, strict=True))
    programs = sum(_programs(*pair) for pair in pairs)
    on_a_core = max(_time_on_a_core(*pair, waves=cdiv(programs, cores)) for pair in pairs)
    streaming = max(_iterations(*pair) * _block_bytes(*pair)[0] for pair in pairs) / RATES.program_memory_bytes
    from_memory = sum(extents.weight_bytes for extents in launch) / (GPU_RATES.memory_bytes * cores)
    extents, tile = pairs[0]
    if extents.nest.is_by_column and tile.columns * extents.itemsize < CACHE_LINE_BYTES:
        from_memory *= _HALF_LINE_SLOWDOWN
    # The longest hides the others, unless they are close.
    time = GPU_RATES.launch + (on_a_core**4 + streaming**4 + from_memory**4) ** 0.25
    if tile.parts > 1:
        time += GPU_RATES.launch + tile.parts * extents.width * extents.rows / RATES.partial_sums
    return time


def _time_on_a_core(extents: Extents, tile: Tile, waves: int) -> float:
    nest, is_wgmma = extents.nest, tile.tiling.slices == 1 and extents.target.architecture.has_wgmma
    weights, inputs = _block_bytes(extents, tile)
    loading = weights * _slowdown(extents.weight_alignment) + inputs * _slowdown(extents.input_alignment)
    rates = RATES.wgmma if is_wgmma else RATES.mma
    count = tile.columns * tile.depth * len(nest.terms)
    block = loading / RATES.cache_bytes + count * tile.rows / rates.products
    block += count / rates.converted_weights if extents.is_quantised else 0
    element = tile.tiling.slices * len(nest.products) / RATES.finished_sums
    element += extents.epilogue_instructions / WARPGROUP_RATES.instructions if tile.parts == 1 else 0
    iterations = _iterations(extents, tile)
    latency = RATES.iteration_of_one_row if tile.rows == 1 else RATES.iteration
    return waves * (iterations * block + tile.columns * tile.rows * element) + iterations * latency


def _slowdown(alignment: int) -> float:
    return next(slowdown for least, slowdown in _SLOWDOWNS.items() if alignment >= least)


def _candidates(launch: Sequence[Extents]) -> Iterator[list[Tile]]:
    most = max(map(_whole_rows, launch))
    row_blocks = [rows for rows in _ROW_BLOCKS if rows <= most] or [most]
    for tiling in _tilings(most, any(each.nest.is_by_column for each in launch)):
        for rows in row_blocks:
            tiles = [_fitted(each, tiling, rows) for each in launch]
            if all(_is_sensible(*pair) for pair in zip(launch, tiles, strict=True)):
                most_parts = launch[0].most_parts(tiles[0].depth) if len(launch) == 1 else 1
                for parts in (each for each in _PARTS if each <= most_parts):
                    yield _staged(launch, [tile._replace(parts=parts) for tile in tiles])


def _tilings(rows: int, is_by_column: bool) -> Sequence[Tiling]:
    if not is_by_column:
        return [_OF_FEW_ROWS] if rows <= _MMA_ROWS else _TILINGS
    # Here 16 columns would be a single sector.
    return _OF_ONE_ROW_BY_COLUMN if rows == 1 else [each for each in _TILINGS if each.columns > _MMA_COLUMNS]


def _is_sensible(extents: Extents, tile: Tile) -> bool:
    """Slices with the fewest rows always are."""
    tiling, has_stages = tile.tiling, _stages_that_fit(extents, tile, _SHARED_SHARE) >= _FEWEST_STAGES
    if tiling.slices == 1:
        sums = tile.columns * tile.rows * len(extents.nest.products)
        return has_stages and sums <= _MOST_SUMS * tiling.warps * WARP_SIZE
    return tile.rows <= _ROW_BLOCKS[0] or (tile.rows <= _MOST_SLICED_ROWS and has_stages)


def _staged(launch: Sequence[Extents], tiles: list[Tile]) -> list[Tile]:
    """With the stages, which the tiles of a launch have in common."""
    pairs = list(zip(launch, tiles, strict=True))
    is_one_wave = sum(_programs(*pair) for pair in pairs) <= launch[0].target.multiprocessors
    alone, beside = (
        min(_stages_that_fit(*pair, share) for pair in pairs) for share in (_SHARED_SHARE, _SHARED_SHARE_OF_TWO)
    )
    stages = min(tiles[0].tiling.stages, alone if is_one_wave or beside < _FEWEST_STAGES else beside)
    return [tile._replace(stages=max(1, stages)) for tile in tiles]


def _packed_tile(extents: Extents, launch: Sequence[Extents]) -> Tile:
    width, rows = sum(each.width for each in launch), min(_whole_rows(extents), _MOST_PACKED_ROWS)
    tiling, products = _packed_tiling(extents, width, rows), len(extents.nest.products)
    tile = _fitted(extents, tiling, rows)
    programs = cdiv(width, tile.columns * products) * cdiv(extents.rows, rows)
    wanted = tiling.programs * extents.target.multiprocessors
    parts = extents.parts(programs, wanted, tile.depth) if len(launch) == 1 else 1
    return tile._replace(parts=parts, stages=max(1, min(tiling.stages, _stages_that_fit(extents, tile, _SHARED_SHARE))))


def _packed_tiling(extents: Extents, width: int, rows: int) -> Tiling:
    if extents.nest.is_by_column and extents.packed > extents.terms:
        return _PACKED_ACROSS_COLUMNS
    if extents.nest.is_by_column:
        segment = thresholds_of(extents.target).segment_bytes // extents.itemsize
        return _PACKED_BY_COLUMN._replace(columns=min(_PACKED_BY_COLUMN.columns, segment * len(extents.nest.products)))
    is_wide = width >= _WGMMA_COLUMNS * extents.target.multiprocessors
    return next(each for (most, wide), each in _PACKED_TILINGS.items() if wide == is_wide and rows <= most)


def _whole_rows(extents: Extents) -> int:
    return 1 if extents.rows == 1 else max(_MMA_ROWS, next_power_of_2(extents.rows))


def _fitted(extents: Extents, tiling: Tiling, rows: int) -> Tile:
    least = _MMA_COLUMNS * (tiling.warps if tiling.slices == 1 else 1)
    columns, words = max(least, tiling.columns // len(extents.nest.products)), len(extents.nest.words) or 1
    # With more columns than the tiling has, or with many rows, a shorter block keeps the stages small.
    is_large = columns * words > tiling.columns or rows == _ROW_BLOCKS[-1]
    most = tiling.depth_bytes // extents.itemsize // (2 if is_large else 1)
    if tiling.slices == 1:
        unit, longest = _WGMMA_DEPTHS
        return Tile(tiling, columns, rows, extents.even_block(min(most, longest), unit))
    return Tile(tiling, columns, rows, extents.even_block(most, tiling.slices * _MMA_DEPTH))


def _programs(extents: Extents, tile: Tile) -> int:
    return extents.batch * cdiv(extents.columns, tile.columns) * cdiv(extents.rows, tile.rows) * tile.parts


def _iterations(extents: Extents, tile: Tile) -> int:
    return cdiv(extents.depth, tile.depth * tile.parts)


def _block_bytes(extents: Extents, tile: Tile) -> tuple[int, int]:
    """Of the weights and of the inputs, in one iteration."""
    weights = tile.columns * (len(extents.nest.words) or 1) * extents.itemsize
    return tile.depth * weights, tile.depth * tile.rows * extents.inputs * extents.nest.dtype.itemsize


def _stages_that_fit(extents: Extents, tile: Tile, share: float) -> int:
    return int(extents.target.shared_bytes * share) // sum(_block_bytes(extents, tile))
