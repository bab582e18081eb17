"""Chooses how `matmul_persistent` cuts up a product, from its shape alone, and launches it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.kernels.common import FLAT_BLOCK, device_limits, dot_precision, flat_grid, has_aligned_rows
from torch_tiles.kernels.matmul_persistent import add_parts, matmul_persistent, repack
from torch_tiles.runtime import cdiv

STEP_BYTES = 128  # of k in one iteration: a cache line, and the widest swizzle
_THINNEST = 33  # rows or columns. The copy engine pads a block more slowly than it loads one
_FEWEST_STAGES, _MOST_STAGES = 4, 8  # fewer leave the tensor cores waiting, and more hide nothing
_STAGING_BYTES = 17 * 1024  # kept from the rings, for the mbarriers and the results' way out
_MOST_PARTS = 8
_REPACK_BLOCK = 64

# The model's times in nanoseconds, fitted to a dozen tilings of 54 products on an H100. Only their ratios matter.
_STEP_PER_ELEMENT, _STEP_PER_EDGE = 0.0147, 0.21  # an iteration's products: a block's tile, and its rows plus columns
_INTAKE_PER_EDGE = 0.96  # the most that one multiprocessor takes in
_L2_PER_EDGE = 0.99  # the same, when all draw on L2 at once
_STORE_PER_ELEMENT, _ACTIVATION_PER_ELEMENT = 0.08, 0.16  # an epilogue, where nothing hides it
_HIDDEN = 0.4  # the share of the stores that a second consumer hides
_MEMORY_PER_EDGE = 0.05  # an iteration's bytes of one row of an operand, from DRAM
_ADD_PARTS, _ADD_PER_ELEMENT = 3060, 0.0019  # a second kernel, and each fp32 element's way there and back


class Tiling(NamedTuple):
    rows: int
    columns: int
    num_warps: int  # with 4, two consumers take tiles in turn
    num_ctas: int = 1  # that share the rows
    parts: int = 1


class Product(NamedTuple):
    m: int
    n: int
    steps: int
    activates: bool = False
    straddles: bool = False  # its operands' rows start inside cache lines, so a step reads two for one
    residual_bytes: int = 0  # of an element


_TILINGS = (
    *(Tiling(128 * ctas, *tile, ctas) for tile in ((256, 8), (192, 4), (192, 8)) for ctas in (1, 2)),
    *(Tiling(*tile) for tile in ((192, 192, 12), (128, 128, 4), (128, 128, 8), (128, 64, 8))),
    *(Tiling(64, columns, 4) for columns in (192, 128, 64)),
)


def _stages(tiling: Tiling, product: Product, shared_bytes: int) -> int:
    rows, columns = tiling.rows // tiling.num_ctas, tiling.columns
    room = shared_bytes - _STAGING_BYTES - rows * columns * product.residual_bytes
    return min(_MOST_STAGES, room // ((rows + columns) * STEP_BYTES))


def _duration(tiling: Tiling, product: Product, multiprocessors: int) -> float:
    (rows, columns, num_warps, num_ctas, parts), (m, n, steps, activates, straddles, _) = tiling, product
    blocks = cdiv(m, rows) * cdiv(n, columns) * parts * num_ctas
    waves, elements, edges = cdiv(blocks, multiprocessors), rows * columns // num_ctas, rows // num_ctas + columns
    alone = max(elements * _STEP_PER_ELEMENT + edges * _STEP_PER_EDGE, edges * _INTAKE_PER_EDGE)
    crowded = (rows + columns) / num_ctas * (1 + straddles) * _L2_PER_EDGE * blocks / (waves * multiprocessors)
    products = cdiv(steps, parts) * (alone**3 + crowded**3) ** (1 / 3)  # a soft maximum: the two overlap in part
    stores, activation = elements * _STORE_PER_ELEMENT, elements * _ACTIVATION_PER_ELEMENT * (activates and parts == 1)
    adding = _ADD_PARTS + parts * m * n * _ADD_PER_ELEMENT if parts > 1 else 0
    if parts > 1:  # or else they would seem to speed up a product that only waits for memory
        products = max(products, (m + n) * steps * _MEMORY_PER_EDGE / waves)
    if num_warps > 4:
        return waves * (products + stores + activation) + adding
    # Only the last epilogue shows in full, and one warpgroup takes a little longer over it than two.
    steady = max(products + stores * (1 - _HIDDEN), stores + activation)
    return waves * steady + 1.1 * (stores * _HIDDEN + activation) + adding


@functools.lru_cache(maxsize=1024)
def choose_tiling(product: Product, multiprocessors: int, shared_bytes: int) -> Tiling:
    # Parts need 32-bit indices, and gain nothing once there are tiles for several waves.
    most_parts = _MOST_PARTS if product.m * product.n < 4 * multiprocessors * 128 * 256 else 1
    fitting = [each for each in _TILINGS if each.num_ctas <= multiprocessors]
    fitting = [each for each in fitting if _stages(each, product, shared_bytes) >= _FEWEST_STAGES]
    choices = [tiling._replace(parts=parts) for parts in range(1, most_parts + 1) for tiling in fitting]
    return min(choices, key=lambda tiling: _duration(tiling, product, multiprocessors))


def suits(a: Tensor, b: Tensor, y: Tensor) -> bool:
    if not device_limits(a.device)[1] or dot_precision(a.dtype) == "ieee" or not a.shape[1]:
        return False
    is_described = all(has_aligned_rows(each) or has_aligned_rows(each.T) for each in (a, b))
    return is_described and has_aligned_rows(y) and y.shape[0] >= _THINNEST and y.shape[1] >= _THINNEST


def _by_rows(matrix: Tensor) -> Tensor:
    if has_aligned_rows(matrix):
        return matrix
    (m, n), unit = matrix.shape, STEP_BYTES // matrix.itemsize
    copy = matrix.new_empty(m, cdiv(n, unit) * unit)
    grid = (cdiv(m, _REPACK_BLOCK) * cdiv(n, _REPACK_BLOCK),)
    repack[grid](matrix, copy, m, n, *matrix.stride(), copy.stride(0), _REPACK_BLOCK)
    return copy[:, :n]


def launch(
    a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, z: Tensor | None,
    activation: str | None, tiling: Tiling | None = None,
) -> None:  # fmt: skip
    if a.itemsize != 2:  # the tensor cores transpose no other types, and a copy is faster than the threads
        a, b = _by_rows(a), _by_rows(b.T).T
    (m, k), n, depth = a.shape, b.shape[1], STEP_BYTES // a.itemsize
    multiprocessors, shared_bytes = device_limits(a.device)[2:]
    a_transposed, b_transposed = not has_aligned_rows(a), not has_aligned_rows(b) or b.itemsize != 2
    strides = a.stride(int(a_transposed)), b.stride(int(b_transposed))
    straddles, residual_bytes = any(stride % depth for stride in strides), 0 if residual is None else y.itemsize
    product = Product(m, n, cdiv(k, depth), activation in ("gelu", "silu"), straddles, residual_bytes)
    rows, columns, num_warps, num_ctas, parts = tiling = tiling or choose_tiling(product, multiprocessors, shared_bytes)
    sums = y if parts == 1 else y.new_empty(parts, m, n, dtype=torch.float32)
    epilogue = (bias, residual, y, z) if parts == 1 else (None, None, sums, None)
    grid = (min(multiprocessors // num_ctas, cdiv(m, rows) * cdiv(n, columns) * parts),)
    matmul_persistent[grid](
        a, b, *epilogue, m, n, k, *strides, parts,
        a_transposed, b_transposed, activation if parts == 1 else None, rows, columns, depth,
        num_warps=num_warps, num_stages=_stages(tiling, product, shared_bytes), num_ctas=num_ctas, launch_pdl=True,
    )  # fmt: skip
    if parts > 1:
        add_parts[flat_grid(y)](sums, bias, residual, y, z, m * n, n, activation, parts, FLAT_BLOCK, launch_pdl=True)
