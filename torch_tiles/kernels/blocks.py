"""Pieces that generated kernels call where the language's own differ from PyTorch."""

from typing import Any

import torch_tiles.language as tl
from torch_tiles.runtime import jit


@jit
def _larger(a: Any, b: Any) -> Any:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@jit
def _smaller(a: Any, b: Any) -> Any:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@jit
def _times(a: Any, b: Any) -> Any:
    return a * b


@jit
def peak(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    """The maximum, or NaN if there is one."""
    return tl.reduce(x, axis, _larger, keep_dims=keep_dims)


@jit
def least(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    """The minimum, or NaN if there is one."""
    return tl.reduce(x, axis, _smaller, keep_dims=keep_dims)


@jit
def product(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    return tl.reduce(x, axis, _times, keep_dims=keep_dims)


@jit
def integer_power(base: Any, exponent: Any) -> Any:
    """Exact, with wrap-around. A negative exponent gives zero unless the base is 1 or -1."""
    square, bits = tl.broadcast(base, exponent)
    result = tl.zeros_like(square) + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((bits & 1) != 0, result * square, result)
        square *= square
        bits >>= 1
    return tl.where((exponent < 0) & (tl.abs(base) != 1), 0, result)
