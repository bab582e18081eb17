"""SwiGLU. The backward works the sigmoid out again, so the forward saves only its inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import torch_tiles.language as tl
from torch_tiles.kernels.common import FLAT_BLOCK, check_float, check_shape, flat_grid
from torch_tiles.runtime import jit


@jit
def swiglu_forward(gate_ptr: Any, up_ptr: Any, y_ptr: Any, count: Any, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, mask=at < count).to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < count).to(tl.float32)
    tl.store(y_ptr + at, gate * tl.sigmoid(gate) * up, mask=at < count)


@jit
def swiglu_backward(
    gate_ptr: Any, up_ptr: Any, dy_ptr: Any, dgate_ptr: Any, dup_ptr: Any, count: Any, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, mask=at < count).to(tl.float32)
    up = tl.load(up_ptr + at, mask=at < count).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=at < count).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dgate_ptr + at, dy * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)), mask=at < count)
    tl.store(dup_ptr + at, dy * gate * sigmoid, mask=at < count)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = torch.empty_like(gate, dtype=torch.promote_types(gate.dtype, up.dtype))
        swiglu_forward[flat_grid(y)](gate, up, y, y.numel(), FLAT_BLOCK)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        swiglu_backward[flat_grid(dy)](gate, up, dy.contiguous(), dgate, dup, dy.numel(), FLAT_BLOCK)
        return dgate, dup


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    check_float("gate", gate)
    check_float("up", up)
    check_shape("up", up, gate.shape)
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())
