"""Ops that make a tensor from numbers, and copies."""

import math
from typing import Any

import torch

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.index import coordinates
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers, prims
from torch_tiles.fx_lowering.lowering.values import Lazy, Scalar, operand, rounded, scalar


def _refuse_pinned(cx: Context) -> None:
    if cx.node.kwargs.get("pin_memory"):
        raise Unsupported("it allocates pinned memory")


def _filled(cx: Context, fill: Lazy | Scalar) -> Expr:
    _refuse_pinned(cx)
    return rounded(operand(fill, cx.dtype, cx.shape), cx.dtype)


def filler(cx: Context, fill: Lazy | Scalar) -> Expr:
    """A value that the user gave. PyTorch gets one that the type cannot hold, to refuse as it does in eager."""
    if isinstance(fill, int | float) and cx.dtype != torch.bool:
        is_float = cx.dtype.is_floating_point
        limits = torch.finfo(cx.dtype) if is_float else torch.iinfo(cx.dtype)
        if not (limits.min <= fill <= limits.max or (is_float and not math.isfinite(fill))):
            raise Unsupported(f"{cx.dtype} cannot hold {fill}")
    return _filled(cx, fill)


@lowers(aten.full.default, aten.full_like, aten.fill.Scalar, aten.fill.Tensor, aten.new_full)
def _full(cx: Context, *args: Any) -> Expr:
    return filler(cx, args[-1])


lowers(aten.scalar_tensor)(_filled)


@lowers(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor.default)
def _zeros(cx: Context, *_: Any) -> Expr:
    return _filled(cx, 0)


@lowers(aten.ones.default, aten.ones_like, aten.new_ones)
def _ones(cx: Context, *_: Any) -> Expr:
    return _filled(cx, 1)


@lowers(aten.empty.memory_format, aten.empty_like, aten.empty_strided, aten.empty_permuted)
@lowers(aten.new_empty, aten.new_empty_strided)
def _empty(cx: Context, *_: Any) -> Lazy:
    _refuse_pinned(cx)
    return cx.empty(cx.result)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(cx: Context, first: Scalar, end: Scalar = None, step: Scalar = 1) -> Expr:
    _refuse_pinned(cx)
    start = 0 if end is None else first
    whole = all(getattr(number, "is_integer", None) is True or isinstance(number, int) for number in (start, step))
    wide = torch.int64 if whole or not cx.dtype.is_floating_point else torch.float64
    return rounded(scalar(coordinates(cx.shape)[0], wide) * scalar(step, wide) + scalar(start, wide), cx.dtype)


@lowers(prims.iota)
def _iota(cx: Context, length: Scalar, start: Scalar, step: Scalar) -> Expr:
    return _arange(cx, start, length, step)


@lowers(aten.lift_fresh_copy)
def _literal(cx: Context, x: Lazy) -> Expr:
    known = cx.program.constants.get(x.view.buffer) if x.view else None
    return scalar(known.item(), cx.dtype) if known is not None and known.numel() == 1 else x.expr


@lowers(aten.detach_copy)
@lowers(aten.clone, aten.conj_physical, aten._conj_physical, aten._to_copy, prims.convert_element_type, aten.alias_copy)
def _convert(cx: Context, x: Lazy, *_: Any) -> Expr:
    _refuse_pinned(cx)
    return operand(x, cx.dtype, x.shape)


@lowers(aten.copy.default)
def _copy(cx: Context, destination: Lazy, source: Lazy, non_blocking: bool) -> Expr:
    return operand(source, cx.dtype, cx.shape)
