"""Products through tensor descriptors, as they are commonly written. `dot.py` compiles them with both compilers."""

from typing import Any

import torch_tiles.language as tl
from torch_tiles.runtime import jit


@jit
def _product(a: Any, b: Any, y: Any, tile: Any, M: Any, N: Any, K: Any, BM: tl.constexpr, BN: tl.constexpr) -> None:
    band = 8 * tl.cdiv(N, BN)
    height = tl.minimum(tl.cdiv(M, BM) - tile // band * 8, 8)
    row, column = (tile // band * 8 + tile % band % height) * BM, tile % band // height * BN
    total = tl.zeros([BM, BN], tl.float32)
    for k in range(tl.cdiv(K, 64)):
        total = tl.dot(a.load([row, k * 64]), b.load([column, k * 64]).T, total)
    y.store([row, column], total.to(y.dtype))


@jit
def tile_a_program(a: Any, b: Any, y: Any, M: Any, N: Any, K: Any, BM: tl.constexpr, BN: tl.constexpr) -> None:
    """The host makes the descriptors."""
    _product(a, b, y, tl.program_id(0), M, N, K, BM, BN)


@jit
def persistent(
    a_ptr: Any, b_ptr: Any, y_ptr: Any, M: Any, N: Any, K: Any, BM: tl.constexpr, BN: tl.constexpr,
    SPECIALIZE: tl.constexpr,
) -> None:  # fmt: skip
    a = tl.make_tensor_descriptor(a_ptr, [M, K], [K, 1], [BM, 64])
    b = tl.make_tensor_descriptor(b_ptr, [N, K], [K, 1], [BN, 64])
    y = tl.make_tensor_descriptor(y_ptr, [M, N], [N, 1], [BM, BN])
    tiles = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    for tile in tl.range(
        tl.program_id(0), tiles, tl.num_programs(0), flatten=not SPECIALIZE, warp_specialize=SPECIALIZE
    ):
        _product(a, b, y, tile, M, N, K, BM, BN)
