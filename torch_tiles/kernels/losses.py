"""Cross-entropy that keeps two numbers for each row: no probabilities, and no fp32 copy of the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import torch_tiles.language as tl
from torch_tiles.kernels.common import check_float, check_shape, row_settings
from torch_tiles.kernels.softmaxes import STREAMED_BLOCK, streamed_max_and_sum
from torch_tiles.runtime import jit


@jit
def cross_entropy_forward(
    x_ptr: Any, target_ptr: Any, loss_ptr: Any, saved_ptr: Any, classes: Any, ignored: Any, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    known = (target >= 0) & (target < classes)
    tl.device_assert(known | (target == ignored), "cross_entropy: a target is out of range")
    top, total = streamed_max_and_sum(x_ptr + row * classes, classes, BLOCK)
    chosen = tl.load(x_ptr + row * classes + target, mask=known).to(tl.float32)
    tl.store(loss_ptr + row, tl.where(target == ignored, 0.0, top - chosen + tl.log(total)))
    # Kept apart: added to a large maximum, the logarithm would be rounded away.
    tl.store(saved_ptr + 2 * row, top)
    tl.store(saved_ptr + 2 * row + 1, tl.log(total))


@jit
def cross_entropy_backward(
    x_ptr: Any,
    target_ptr: Any,
    saved_ptr: Any,
    dloss_ptr: Any,
    dx_ptr: Any,
    classes: Any,
    ignored: Any,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target, top, log_sum = tl.load(target_ptr + row), tl.load(saved_ptr + 2 * row), tl.load(saved_ptr + 2 * row + 1)
    dloss = tl.where(target == ignored, 0.0, tl.load(dloss_ptr + row))
    for start in range(0, classes, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * classes + cols, mask=cols < classes).to(tl.float32)
        dx = (tl.exp(x - top - log_sum) - tl.where(cols == target, 1.0, 0.0)) * dloss
        tl.store(dx_ptr + row * classes + cols, dx, mask=cols < classes)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, ignored: int) -> Tensor:
        rows, classes = x.shape
        loss, saved = x.new_empty(rows, dtype=torch.float32), x.new_empty(rows, 2, dtype=torch.float32)
        settings = row_settings(min(classes, STREAMED_BLOCK))
        cross_entropy_forward[(rows,)](x, target, loss, saved, classes, ignored, **settings)
        ctx.save_for_backward(x, target, saved)
        ctx.ignored = ignored
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None, None]:
        x, target, saved = ctx.saved_tensors
        (rows, classes), dx = x.shape, torch.empty_like(x)
        settings = row_settings(min(classes, STREAMED_BLOCK))
        cross_entropy_backward[(rows,)](x, target, saved, dloss.contiguous(), dx, classes, ctx.ignored, **settings)
        return dx, None, None


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """As `torch.nn.functional.cross_entropy(logits.float(), target)`, for [rows, classes] logits and class indices."""
    check_float("logits", logits)
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape [rows, classes], not {list(logits.shape)}")
    check_shape("target", target, (logits.shape[0],))
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target must hold int32 or int64 class indices, not {target.dtype}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    loss = _CrossEntropy.apply(logits.contiguous(), target.contiguous(), ignore_index)
    if reduction == "none":
        return loss
    return loss.sum() / (target != ignore_index).sum() if reduction == "mean" else loss.sum()
