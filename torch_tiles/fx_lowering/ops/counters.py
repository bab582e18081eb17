"""Recognises tensors of indices that only count, so that reading by them is a view and not a gather."""

from collections.abc import Sequence

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, postorder
from torch_tiles.fx_lowering.loops.index import Index

_HALVINGS = [2.0**-k for k in range(6)]


def as_index(value: Expr) -> Index | None:
    """What an integer made from `arange` by sums, multiples, or nearest upsampling's arithmetic is as an index."""
    found: dict[Expr, Index | None] = {}
    for expr in postorder([value]):
        parts = [found[operand] for operand in expr.operands]
        match expr.op if expr.dtype in (torch.int32, torch.int64) else None, parts:
            case "index", _:
                found[expr] = expr.detail
            case "constant", _:
                found[expr] = Index((), expr.detail)
            case "add", [Index() as left, Index() as right]:
                found[expr] = left + right
            case "sub", [Index() as left, Index() as right]:
                found[expr] = left - right
            case "cast", [Index() as same] if expr.dtype == torch.int64:
                found[expr] = same
            case "mul", [Index() as left, Index() as right] if not left.terms:
                found[expr] = right * left.constant
            case "mul", [Index() as left, Index() as right] if not right.terms:
                found[expr] = left * right.constant
            case "cast", _:
                found[expr] = _halved_in_floats(expr.operands[0], found)
            case _:
                found[expr] = None
    return found[value]


def _halved_in_floats(scaled: Expr, found: dict[Expr, Index | None]) -> Index | None:
    """The whole part of (i + 0) / 2^k or (i + 0.5) / 2^k, neither of which rounds."""
    if not scaled.dtype.is_floating_point:
        return None
    shifted, scale = scaled.operands if scaled.op == "mul" else (scaled, scaled.lift(1))
    if shifted.op != "add" or not (_is_among(shifted.operands[1], (0, 0.5)) and _is_among(scale, _HALVINGS)):
        return None
    index = found[shifted.operands[0].operands[0]] if shifted.operands[0].op == "cast" else None
    return index // round(1 / scale.detail) if index and index.is_nonnegative() and index.is_below(2**22) else None


def _is_among(value: Expr, numbers: Sequence[float]) -> bool:
    return value.op == "constant" and value.detail in numbers
