"""`matmul` on Hopper: one program a multiprocessor, which takes tiles in turn and loads through descriptors."""

from __future__ import annotations

from typing import Any

import torch_tiles.language as tl
from torch_tiles.kernels.matmul_tiles import finish, tile_corner
from torch_tiles.runtime import jit


@jit
def _describe(ptr: Any, shape: Any, stride: Any, BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr) -> Any:
    """A descriptor's last dimension is contiguous, so a matrix that is stored by columns is described transposed."""
    order: tl.constexpr = -1 if TRANSPOSED else 1
    return tl.make_tensor_descriptor(ptr, shape[::order], [stride, 1], BLOCK[::order])


@jit
def _load(matrix: Any, row: Any, column: Any, TRANSPOSED: tl.constexpr) -> Any:
    return matrix.load([column, row]).T if TRANSPOSED else matrix.load([row, column])


@jit
def matmul_persistent(
    a_ptr: Any, b_ptr: Any, bias_ptr: Any, residual_ptr: Any, y_ptr: Any, z_ptr: Any,
    M: Any, N: Any, K: Any, a_stride: Any, b_stride: Any, parts: Any,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """As `matmul_forward`. With several `parts`, each sums a stretch of K into a matrix of its own, for `add_parts`."""
    a = _describe(a_ptr, (M, K), a_stride, (BLOCK_M, BLOCK_K), A_TRANSPOSED)
    b = _describe(b_ptr, (K, N), b_stride, (BLOCK_K, BLOCK_N), B_TRANSPOSED)
    layout = [parts, M, N], [M.to(tl.int64) * N, N, 1], [1, BLOCK_M, BLOCK_N]
    tiles, stretch = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.cdiv(K, parts * BLOCK_K) * BLOCK_K
    # The next kernel may set itself up while this one runs, as this one did while the one before ran.
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    for work in tl.range(tl.program_id(0), tiles * parts, tl.num_programs(0), warp_specialize=True):
        part = work % parts
        row, column = tile_corner(work // parts, M, N, BLOCK_M, BLOCK_N)
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(part * stretch, tl.minimum(part * stretch + stretch, K), BLOCK_K):
            total = tl.dot(_load(a, row, k, A_TRANSPOSED), _load(b, k, column, B_TRANSPOSED), total)
        z, y = finish(total, bias_ptr, column + tl.arange(0, BLOCK_N), N, ACTIVATION, y_ptr)
        if z_ptr is not None:
            tl.make_tensor_descriptor(z_ptr, *layout).store([part, row, column], z[None, :, :])
        if residual_ptr is not None:
            y += tl.make_tensor_descriptor(residual_ptr, [M, N], [N, 1], [BLOCK_M, BLOCK_N]).load([row, column])
        tl.make_tensor_descriptor(y_ptr, *layout).store([part, row, column], y[None, :, :])


@jit
def add_parts(
    parts_ptr: Any, bias_ptr: Any, residual_ptr: Any, y_ptr: Any, z_ptr: Any, count: Any, N: Any,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + part * count + at, at < count)
    z, y = finish(total, bias_ptr, at % N, N, ACTIVATION, y_ptr)
    if z_ptr is not None:
        tl.store(z_ptr + at, z, at < count)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + at, at < count)
    tl.store(y_ptr + at, y, at < count)


@jit
def repack(
    source_ptr: Any, target_ptr: Any, M: Any, N: Any, row_stride: Any, column_stride: Any, target_stride: Any,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy a matrix into rows of another stride."""
    across = tl.cdiv(N, BLOCK)
    rows = (tl.program_id(0) // across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    inside = (rows < M) & (columns < N)
    tile = tl.load(source_ptr + rows * row_stride + columns * column_stride, inside)
    tl.store(target_ptr + rows * target_stride + columns, tile, inside)
