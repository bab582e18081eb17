"""Chooses how `matmul_persistent` cuts up a product, from its shape alone, and launches it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.kernels.common import FLAT_BLOCK, device_limits, dot_precision, flat_grid, has_aligned_rows
from torch_tiles.kernels.matmul_persistent import add_parts, matmul_persistent, repack
from torch_tiles.runtime import cdiv

_STEP_BYTES = 128  # of k in one iteration: the widest swizzle
_THINNEST = 33  # rows or columns. The copy engine pads a block more slowly than it loads one
_MOST_STAGES = 8  # more hide nothing
_STAGING_BYTES = 17 * 1024  # kept from the rings, for the mbarriers and the results' way out
_MOST_PARTS = 8
_REPACK_BLOCK = 64

# The model's times, in nanoseconds on an H200. Only their ratios matter.
_STEP_PER_ELEMENT = 0.0208  # of the tile: the tensor cores' work in one iteration
_STEP_PER_EDGE = 1.15  # for each of its rows and columns: the same iteration's loads from L2
_STORE_PER_ELEMENT = 0.036  # the plain epilogue, where nothing hides it
_ACTIVATION_PER_ELEMENT = 0.15
_ADD_PARTS, _ADD_PER_ELEMENT = 2500, 0.0018  # a second kernel, and each fp32 element's way there and back


class Tiling(NamedTuple):
    rows: int
    columns: int
    num_warps: int  # with 4, two consumers take tiles in turn
    slowdown: float = 1.0  # of its iterations, as measured: smaller tiles read shared memory more often
    num_ctas: int = 1
    parts: int = 1


_TILINGS = (
    Tiling(128, 256, 8),
    Tiling(128, 192, 4, 1.02),
    Tiling(128, 160, 4, 1.04),
    Tiling(128, 128, 4, 1.045),
    Tiling(128, 192, 8, 1.02),
    Tiling(128, 160, 8, 1.04),
    Tiling(128, 128, 8, 1.045),
    Tiling(128, 96, 8, 1.15),
    Tiling(128, 64, 8),
    Tiling(64, 128, 4),
    Tiling(64, 64, 4),
)


def _duration(tiling: Tiling, m: int, n: int, steps: int, activates: bool, multiprocessors: int) -> float:
    rows, columns, num_warps, slowdown, _, parts = tiling
    waves, elements = cdiv(cdiv(m, rows) * cdiv(n, columns) * parts, multiprocessors), rows * columns
    products = cdiv(steps, parts) * max(elements * _STEP_PER_ELEMENT * slowdown, (rows + columns) * _STEP_PER_EDGE)
    epilogue = elements * (_ACTIVATION_PER_ELEMENT if activates and parts == 1 else _STORE_PER_ELEMENT)
    adding = _ADD_PARTS + parts * m * n * _ADD_PER_ELEMENT if parts > 1 else 0
    if num_warps > 4:
        return waves * (products + epilogue) + adding
    # One warpgroup takes longer over an epilogue than two, but only its last one shows in full.
    return waves * max(products + epilogue / 3, epilogue) + 1.5 * epilogue + adding


@functools.lru_cache(maxsize=1024)
def choose_tiling(m: int, n: int, steps: int, activates: bool, multiprocessors: int) -> Tiling:
    most_parts = _MOST_PARTS if m * n * _MOST_PARTS < 2**31 else 1
    choices = [tiling._replace(parts=parts) for parts in range(1, most_parts + 1) for tiling in _TILINGS]
    return min(choices, key=lambda tiling: _duration(tiling, m, n, steps, activates, multiprocessors))


def suits(a: Tensor, b: Tensor, y: Tensor) -> bool:
    if not device_limits(a.device)[1] or dot_precision(a.dtype) == "ieee" or not a.shape[1]:
        return False
    is_described = all(has_aligned_rows(each) or has_aligned_rows(each.T) for each in (a, b))
    return is_described and has_aligned_rows(y) and y.shape[0] >= _THINNEST and y.shape[1] >= _THINNEST


def _by_rows(matrix: Tensor) -> Tensor:
    if has_aligned_rows(matrix):
        return matrix
    (m, n), unit = matrix.shape, _STEP_BYTES // matrix.itemsize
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
    (m, k), n, depth = a.shape, b.shape[1], _STEP_BYTES // a.itemsize
    multiprocessors, shared_bytes = device_limits(a.device)[2:]
    activates = activation in ("gelu", "silu")
    rows, columns, num_warps, _, num_ctas, parts = tiling or choose_tiling(
        m, n, cdiv(k, depth), activates, multiprocessors
    )
    sums = y if parts == 1 else y.new_empty(parts, m, n, dtype=torch.float32)
    epilogue = (bias, residual, y, z) if parts == 1 else (None, None, sums, None)
    room = shared_bytes - _STAGING_BYTES - (0 if epilogue[1] is None else rows * columns * y.itemsize // num_ctas)
    edges = max(rows, columns) // num_ctas + min(rows, columns)
    a_transposed, b_transposed = not has_aligned_rows(a), not has_aligned_rows(b) or b.itemsize != 2
    grid = (min(multiprocessors // num_ctas, cdiv(m, rows) * cdiv(n, columns) * parts),)
    matmul_persistent[grid](
        a, b, *epilogue, m, n, k, a.stride(int(a_transposed)), b.stride(int(b_transposed)), parts,
        a_transposed, b_transposed, activation if parts == 1 else None, rows, columns, depth,
        num_warps=num_warps, num_stages=min(_MOST_STAGES, room // (edges * _STEP_BYTES)), num_ctas=num_ctas,
        launch_pdl=True,
    )  # fmt: skip
    if parts > 1:
        add_parts[flat_grid(y)](sums, bias, residual, y, z, m * n, n, activation, parts, FLAT_BLOCK, launch_pdl=True)
