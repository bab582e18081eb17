"""The kernels of `matmul`. A program makes one tile of the result."""

from __future__ import annotations

from typing import Any

import torch_tiles.language as tl
from torch_tiles.runtime import jit


@jit
def tile_corner(tile: Any, M: Any, N: Any, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Any:
    """Tiles go through bands of 8 column by column, so that those which run together share data in L2."""
    in_band = 8 * tl.cdiv(N, BLOCK_N)
    top, place = tile // in_band * 8, tile % in_band
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, 8)
    return (top + place % height) * BLOCK_M, place // height * BLOCK_N


@jit
def narrow_gelu(z: Any) -> Any:
    """For results of 16 bits: within 1.1e-5, and within 1e-4 of the value above -3.5, in half the time of `tl.erf`."""
    size = tl.abs(z)
    # A minimax fit of the normal distribution's tail, log2(P(x > size)).
    tail = ((-0.00035567986 * size + 0.0061791825) * size - 0.049469735) * size - 0.46233251
    tail = tl.exp2((tail * size - 1.1501441) * size - 1.0)
    return z * tl.where(z > 0.0, 1.0 - tail, tail)


@jit
def finish(total: Any, bias_ptr: Any, columns: Any, N: Any, ACTIVATION: tl.constexpr, y_ptr: Any) -> Any:
    """The sums with their bias, before and after the activation."""
    z = total if bias_ptr is None else total + tl.load(bias_ptr + columns, mask=columns < N).to(tl.float32)
    if ACTIVATION == "relu":
        y = tl.where(z < 0.0, 0.0, z)
    elif ACTIVATION == "gelu" and y_ptr.dtype.element_ty.primitive_bitwidth == 16:
        y = narrow_gelu(z)
    elif ACTIVATION == "gelu":
        y = 0.5 * z * (1.0 + tl.erf(z * 0.7071067811865476))
    elif ACTIVATION == "silu":
        y = z * tl.sigmoid(z)
    else:
        y = z
    return z, y


@jit
def matmul_forward(
    a_ptr: Any, b_ptr: Any, bias_ptr: Any, residual_ptr: Any, y_ptr: Any, z_ptr: Any, M: Any, N: Any, K: Any,
    a_row: Any, a_column: Any, b_row: Any, b_column: Any,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, WHOLE_K: tl.constexpr, UNITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`z = a @ b + bias` and `y = activation(z) + residual`. The bias, the residual and `z` may be None."""
    # A launch notes only which integers 16 divides. `UNITS` divide these, and so allow wide copies for 1,000 too.
    M, N, K = M // UNITS[0] * UNITS[0], N // UNITS[1] * UNITS[1], K // UNITS[2] * UNITS[2]
    a_row, a_column = a_row // UNITS[3] * UNITS[3], a_column // UNITS[4] * UNITS[4]
    b_row, b_column = b_row // UNITS[5] * UNITS[5], b_column // UNITS[6] * UNITS[6]
    row, column = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    rows, columns = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N)
    inner = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows.to(tl.int64)[:, None] * a_row + inner.to(tl.int64)[None, :] * a_column
    b_ptrs = b_ptr + inner.to(tl.int64)[:, None] * b_row + columns.to(tl.int64)[None, :] * b_column
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        a_mask, b_mask = rows[:, None] < M, columns[None, :] < N
        if not WHOLE_K:
            a_mask, b_mask = a_mask & (inner[None, :] < K - start), b_mask & (inner[:, None] < K - start)
        a = tl.load(a_ptrs, mask=a_mask, other=0.0)
        b = tl.load(b_ptrs, mask=b_mask, other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        a_ptrs += tl.cast(a_column, tl.int64) * BLOCK_K
        b_ptrs += tl.cast(b_row, tl.int64) * BLOCK_K
    z, y = finish(total, bias_ptr, columns, N, ACTIVATION, y_ptr)
    at = rows.to(tl.int64)[:, None] * N + columns[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    if z_ptr is not None:
        tl.store(z_ptr + at, z, mask=inside)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + at, mask=inside)
    tl.store(y_ptr + at, y, mask=inside)


@jit
def activation_backward(
    z_ptr: Any, dy_ptr: Any, dz_ptr: Any, count: Any, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(z_ptr + at, mask=at < count).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=at < count).to(tl.float32)
    if ACTIVATION == "relu":
        dz = tl.where(z <= 0.0, 0.0, dy)
    elif ACTIVATION == "gelu":
        dz = dy * (0.5 + 0.5 * tl.erf(z * 0.7071067811865476) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    else:
        sigmoid = tl.sigmoid(z)
        dz = dy * sigmoid * (1.0 + z * (1.0 - sigmoid))
    tl.store(dz_ptr + at, dz, mask=at < count)
