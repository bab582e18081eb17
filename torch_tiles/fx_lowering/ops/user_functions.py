"""A user's `@tt.jit` function as a pointwise op."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from torch_tiles.errors import CompilationError
from torch_tiles.fx_lowering.loops.expr import Expr, compute_dtype
from torch_tiles.fx_lowering.loops.user_function import UserFunction
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, Scalar, operand, scalar


def _refuse(*unused: Any) -> NoReturn:
    raise CompilationError(
        "an op with a pointwise rule was given tensors that kernels cannot read, such as complex ones"
    )


def _broadcast(function: str, tensors: list[torch.Tensor | None], numbers: Any, dtype: torch.dtype) -> torch.Tensor:
    first, *_ = torch.broadcast_tensors(*(tensor for tensor in tensors if tensor is not None))
    return torch.empty_like(first, dtype=dtype)


_library = torch.library.Library("torch_tiles", "FRAGMENT")
# Each None among the tensors stands for the next of the numbers.
_library.define(
    "pointwise(str function, Tensor?[] tensors, Scalar[] numbers, ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pointwise],
)
_library.impl("pointwise", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("torch_tiles::pointwise", _broadcast, lib=_library)


@lowers(torch.ops.torch_tiles.pointwise)
def _pointwise(cx: Context, function: str, tensors: list[Lazy | None], numbers: list[Scalar], _: Any) -> Expr:
    dtype, left = compute_dtype(cx.dtype), iter(numbers)

    def number(value: Scalar) -> Expr:
        if isinstance(value, bool):
            return scalar(value, torch.bool)
        if isinstance(value, int) or (not isinstance(value, float) and value.is_integer):
            return scalar(value, torch.int64)
        return scalar(value, torch.promote_types(dtype, torch.float32))

    operands = tuple(number(next(left)) if each is None else operand(each, each.dtype, cx.shape) for each in tensors)
    return Expr("call", dtype, operands, UserFunction.of(function, dtype))
