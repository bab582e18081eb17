"""Scaled dot-product attention, in memory that is linear in the lengths."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_tiles.kernels import attention_tiles
from torch_tiles.kernels.attention_persistent import attention_persistent
from torch_tiles.kernels.common import (
    MAX_HEAD_SIZE,
    check_float,
    check_shape,
    device_limits,
    dot_precision,
    has_aligned_rows,
    whole_on_hopper,
)
from torch_tiles.runtime import cdiv, next_power_of_2

_NARROWEST = 16
# In keys that a query sees on average. Below these, programs that share a multiprocessor overlap better.
_SHORTEST_PERSISTENT, _SHORTEST_NARROW = 128, 1000
_SHORTEST_FOR_THREE_GROUPS = 1536  # whose taller tiles compute more that a causal mask hides


class Tiling(NamedTuple):
    queries: int
    keys: int
    num_warps: int
    num_stages: int


_SQUARE = Tiling(64, 64, 4, 2)  # small enough that programs share a multiprocessor and overlap
# By kernel and by the bytes in a row of a tile.
_HOPPER = {
    "attention_forward": {128: _SQUARE, 256: Tiling(128, 128, 8, 2), 512: Tiling(128, 64, 8, 2)},
    "attention_backward_queries": {128: _SQUARE, 256: _SQUARE, 512: _SQUARE},
    "attention_backward_keys": {128: Tiling(64, 64, 4, 3), 256: _SQUARE, 512: Tiling(64, 64, 8, 2)},
}
# Elsewhere the operands pass through registers too. These spill none, and fit the smallest shared memory.
_OTHER_GPUS = {
    "attention_forward": {128: _SQUARE},
    "attention_backward_queries": {128: _SQUARE, 256: Tiling(64, 32, 4, 2), 512: Tiling(32, 32, 8, 2)},
    "attention_backward_keys": {128: _SQUARE, 256: Tiling(32, 64, 8, 2), 512: Tiling(32, 16, 8, 2)},
}


def choose_tiling(kernel: str, q: Tensor) -> Tiling:
    row_bytes = max(128, next_power_of_2(q.shape[-1]) * q.dtype.itemsize)
    is_gpu, has_wgmma, *_ = device_limits(q.device)
    table = (_HOPPER if has_wgmma else _OTHER_GPUS)[kernel]
    if is_gpu and q.dtype.itemsize == 2 and row_bytes in table:
        return table[row_bytes]
    # These fit the smallest shared memory.
    size = min(64, 16384 // row_bytes) if q.dtype.itemsize == 2 else min(32, 16384 // row_bytes)
    return Tiling(size, size, 4, 2 if row_bytes < 256 else 1)


def launch_arguments(
    kernel: str, tensors: tuple[Tensor, ...], causal: bool, scale: float, tiling: Tiling
) -> tuple[tuple[int, int, int], tuple[Any, ...], dict[str, int]]:
    """The grid, the arguments and the keywords of a kernel, whose tensors start with q, k and v."""
    q, k, v = tensors[:3]
    (batch, heads, queries, size), (_, shared_heads, keys, _) = q.shape, k.shape
    grid = (cdiv(queries, tiling.queries), heads, batch)
    edges = [True if causal or keys % tiling.keys else False]  # noqa: SIM210  (a plain bool for symbolic sizes too)
    if kernel == "attention_backward_keys":
        grid, edges = (cdiv(keys, tiling.keys), shared_heads, batch), []
    numbers = (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], queries, keys, scale * math.log2(math.e))
    width = max(_NARROWEST, next_power_of_2(size))
    constants = (heads // shared_heads, causal, dot_precision(q.dtype), size, width, tiling.queries, tiling.keys)
    return (
        grid,
        (*tensors, *numbers, *constants, *edges),
        {"num_warps": tiling.num_warps, "num_stages": tiling.num_stages},
    )


def _launch(kernel: str, tensors: tuple[Tensor, ...], causal: bool, scale: float) -> None:
    grid, arguments, keywords = launch_arguments(kernel, tensors, causal, scale, choose_tiling(kernel, tensors[0]))
    getattr(attention_tiles, kernel)[grid](*arguments, **keywords)


def persistent_tiling(q: Tensor, keys: int, causal: bool) -> Tiling | None:
    """None where the plain kernel is as fast."""
    (batch, heads, queries, size), (_, has_wgmma, multiprocessors, _) = q.shape, device_limits(q.device)
    seen = min(queries, keys) // 2 if causal else keys
    if not has_wgmma or q.itemsize != 2 or min(queries, seen) < _SHORTEST_PERSISTENT:
        return None
    if size > 128:
        return Tiling(128, 64, 8, 2)
    if size > 64:
        is_sparse = 2 * batch * heads * cdiv(queries, 128 * (1 + causal)) <= multiprocessors
        return _SQUARE if is_sparse else Tiling(128, 128, 8, 2)
    if seen < _SHORTEST_NARROW:
        return None
    # Narrow heads leave the exponentials most of the work, and a third warpgroup keeps more of them going.
    pads_little = cdiv(queries, 192) * 192 <= 1.1 * cdiv(queries, 128) * 128
    return Tiling(192, 128, 12, 3) if pads_little and seen >= _SHORTEST_FOR_THREE_GROUPS else Tiling(128, 192, 8, 3)


def launch_persistent(tensors: tuple[Tensor, ...], causal: bool, scale: float, tiling: Tiling) -> None:
    """The tensors are q, k, v, the result and the logarithms of the sums."""
    (batch, heads, queries, size), (_, shared_heads, keys, _) = tensors[0].shape, tensors[1].shape
    work = batch * heads * cdiv(cdiv(queries, tiling.queries), 1 + causal)
    attention_persistent[(min(work, device_limits(tensors[0].device)[2]),)](
        *tensors, *(each.stride()[:3] for each in tensors[:4]), batch, heads, queries, keys, scale * math.log2(math.e),
        heads // shared_heads, causal, size, cdiv(size, _NARROWEST) * _NARROWEST, tiling.queries, tiling.keys,
        causal or keys % tiling.keys > 0, num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=True,
    )  # fmt: skip


def _allocate(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


@whole_on_hopper("attend(Tensor q, Tensor k, Tensor v, bool causal, float scale) -> (Tensor, Tensor)", _allocate)
def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, log = _allocate(q, k, v, causal, scale)
    if (tiling := persistent_tiling(q, k.shape[2], causal)) and all(map(has_aligned_rows, (q, k, v, out))):
        launch_persistent((q, k, v, out, log), causal, scale, tiling)
    else:
        _launch("attention_forward", (q, k, v, out, log), causal, scale)
    return out, log


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
        out, log = _attend(q, k, v, causal, scale)
        ctx.save_for_backward(q, k, v, out, log)
        ctx.settings = causal, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, log), dout = ctx.saved_tensors, dout.contiguous()
        dq, dk, dv, offset = (each.new_empty(each.shape) for each in (q, k, v, log))
        _launch("attention_backward_queries", (q, k, v, out, log, dout, offset, dq), *ctx.settings)
        _launch("attention_backward_keys", (q, k, v, log, dout, offset, dk, dv), *ctx.settings)
        return dq, dk, dv, None, None


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v` for tensors of `[batch, heads, length, head size]`.

    Neighbouring heads of `q` share a head of `k` and `v` if those have fewer. With `causal`, query i sees keys 0 to i.
    """
    check_float("q", q)
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(f"k and v must be {q.dtype} like q, not {k.dtype} and {v.dtype}")
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"q and k must be [batch, heads, length, head size], not {list(q.shape)} and {list(k.shape)}")
    check_shape("k", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    check_shape("v", v, k.shape)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1] or k.shape[2] == 0:
        raise ValueError(f"k must have a key, and heads that divide q's {q.shape[1]}; its shape is {list(k.shape)}")
    if not 0 < q.shape[3] <= MAX_HEAD_SIZE:
        raise ValueError(f"the head size must be from 1 to {MAX_HEAD_SIZE}, not {q.shape[3]}")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    # Views, since Dynamo refuses to pass one tensor to a Function twice.
    q, k, v = (each.view_as(each) if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
    return _Attention.apply(q, k, v, bool(causal), float(scale))
