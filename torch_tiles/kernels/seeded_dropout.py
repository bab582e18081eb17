"""Dropout that stores no mask: the backward draws the same one again from the seed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import torch_tiles.language as tl
from torch_tiles.kernels.common import FLAT_BLOCK, check_float, flat_grid
from torch_tiles.runtime import jit


@jit(do_not_specialize=["seed"])
def dropout_kernel(x_ptr: Any, y_ptr: Any, count: Any, p: Any, scale: Any, seed: Any, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count).to(tl.float32)
    tl.store(y_ptr + at, tl.where(tl.rand(seed, at) >= p, x * scale, 0.0), mask=at < count)


def _drop(x: Tensor, p: float, seed: int) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    dropout_kernel[flat_grid(x)](x, y, x.numel(), p, 1 / (1 - p) if p < 1 else 0.0, seed, FLAT_BLOCK)
    return y


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int) -> Tensor:
        ctx.p, ctx.seed = p, seed
        return _drop(x, p, seed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _drop(dy, ctx.p, ctx.seed), None, None


def dropout(x: Tensor, p: float, seed: int) -> Tensor:
    """Zero each element with probability `p` and scale the rest. A seed gives the same mask on every device."""
    check_float("x", x)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
    return _Dropout.apply(x, float(p), seed)
