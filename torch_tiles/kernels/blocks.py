"""Pieces that generated kernels call where the language's own differ from PyTorch."""

from typing import Any

import torch_tiles.language as tl
from torch_tiles.language.extra import libdevice
from torch_tiles.runtime import jit

# Powers of a multiplier that does well in the spectral test, as int32.
_LEHMER = tuple((pow(0x915F77F5, power, 2**32) + 2**31) % 2**32 - 2**31 for power in range(1, 5))


@jit
def plus(a: Any, b: Any) -> Any:
    return a + b


@jit
def times(a: Any, b: Any) -> Any:
    return a * b


@jit
def larger(a: Any, b: Any) -> Any:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@jit
def smaller(a: Any, b: Any) -> Any:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@jit
def log_plus(a: Any, b: Any) -> Any:
    """log(exp(a) + exp(b)). The gap between equal infinities would be NaN."""
    return larger(a, b) + libdevice.log1p(tl.exp(tl.where(a == b, 0, -tl.abs(a - b))))


@jit
def fast_tanh(x: Any) -> Any:
    """For 16-bit results. A GPU takes one instruction where `libdevice.tanh` takes about twenty."""
    return tl.extern_elementwise("libdevice", "", [x], {(tl.float32,): ("__nv_fast_tanhf", tl.float32)}, is_pure=True)


@jit
def peak(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    """The maximum, or NaN if there is one."""
    return tl.reduce(x, axis, larger, keep_dims=keep_dims)


@jit
def least(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    """The minimum, or NaN if there is one."""
    return tl.reduce(x, axis, smaller, keep_dims=keep_dims)


@jit
def product(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    return tl.reduce(x, axis, times, keep_dims=keep_dims)


@jit
def log_sum(x: Any, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> Any:
    return tl.reduce(x, axis, log_plus, keep_dims=keep_dims)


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


@jit
def common_divisor(a: Any, b: Any) -> Any:
    a, b = tl.broadcast(tl.abs(a), tl.abs(b))
    while tl.max(tl.ravel((b != 0).to(tl.int32)), 0) > 0:
        a, b = tl.where(b != 0, b, a), a % tl.where(b != 0, b, 1)
    return a


@jit
def random_word(seed: Any, counter: Any) -> Any:
    """32 random bits. Four neighbours share a call of Philox, which is computed once if one thread holds them."""
    first, second, third, fourth = tl.randint4x(seed, counter >> 2)
    even = (counter & 1) == 0
    return tl.where((counter & 2) == 0, tl.where(even, first, second), tl.where(even, third, fourth)).to(tl.int32)


@jit
def random_short(seed: Any, counter: Any) -> Any:
    """16 random bits."""
    word = random_word(seed, counter >> 1)
    return tl.where((counter & 1) == 0, word, word >> 16) & 0xFFFF


@jit
def hashed_word(seed: Any, matrix: Any, row: Any, column: Any) -> Any:
    """32 random bits for a thread that holds too few neighbours to share Philox, from a SplitMix in 32 bits.

    In a dot's result, or its transpose, a thread holds four elements whose rows and columns are 8 apart. They share all
    but the last multiplication, whose factors make them successive outputs of a Lehmer generator.
    """
    key = matrix.to(tl.uint32) * 0x9E3779B9 + (seed >> 32).to(tl.uint32)
    bits = (key * 0x85EBCA6B + seed.to(tl.uint32)) + (row & ~8).to(tl.uint32) * 0xC13FA9A9
    bits += (column & ~8).to(tl.uint32) * 0x91E10DA5
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    is_left = (column & 8) == 0
    upper, lower = tl.where(is_left, _LEHMER[0], _LEHMER[1]), tl.where(is_left, _LEHMER[2], _LEHMER[3])
    return (bits ^ bits >> 15 ^ key).to(tl.int32) * tl.where((row & 8) == 0, upper, lower)


@jit
def _random_pair(seed: Any, pair: Any) -> Any:
    first, second, third, fourth = tl.randint4x(seed, pair >> 1)
    even = (pair & 1) == 0
    return tl.where(even, first, third), tl.where(even, second, fourth)


@jit
def random_long(seed: Any, counter: Any) -> Any:
    low, high = _random_pair(seed, counter)
    return high.to(tl.int64) << 32 | low.to(tl.int64)


@jit
def random_normal(seed: Any, counter: Any) -> Any:
    """Two neighbours are the two coordinates of one point of the Box-Muller transform."""
    radial, angular = _random_pair(seed, counter >> 1)
    radius = tl.sqrt(-2.0 * tl.log((radial.to(tl.float32) + 0.5) * 2.0**-32))
    angle = angular.to(tl.int32).to(tl.float32) * (3.141592653589793 * 2.0**-31)
    return radius * tl.where((counter & 1) == 0, libdevice.fast_cosf(angle), libdevice.fast_sinf(angle))
