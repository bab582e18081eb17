"""Counter-based random numbers: Philox (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from __future__ import annotations

import math

from torch_tiles.errors import CompilationError
from torch_tiles.ir.types import float32, int32, int64, uint32, uint64
from torch_tiles.language.arithmetic import maximum, where
from torch_tiles.language.constants import static_int
from torch_tiles.language.conversion import broadcast_all, convert, to_tensor
from torch_tiles.language.elementary import cos, log, sin, sqrt, umulhi
from torch_tiles.language.tile import Operand, Static, tensor

Tiles = tuple[tensor, ...]

ROUNDS = 10
# By word width: the two multipliers, and the two steps of the key.
_PHILOX_CONSTANTS = {
    32: (0xD2511F53, 0xCD9E8D57, 0x9E3779B9, 0xBB67AE85),
    64: (0xD2E7470EE14C6C93, 0xCA5A826395121157, 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B),
}
# The largest fp32 factors that keep every non-negative integer of the width below 1.
_UNIFORM_SCALES = {32: 4.6566127342e-10, 64: 1.0842020432385337e-19}


def _integer(role: str, value: Operand) -> tensor:
    if not (value := to_tensor(value)).dtype.is_int():
        raise CompilationError(f"{role} must be an integer, not {value.dtype}", hint="cast it with .to(tl.int32)")
    return value


def philox_impl(
    c0: Operand, c1: Operand, c2: Operand, c3: Operand, k0: Operand, k1: Operand, n_rounds: Static = ROUNDS
) -> Tiles:
    """Four random words from a counter of four words and a key of two. The words are as wide as `c0`."""
    word = uint64 if _integer("the counter", c0).dtype.bits == 64 else uint32
    multiplier_0, multiplier_2, step_0, step_1 = _PHILOX_CONSTANTS[word.bits]
    c0, c1, c2, c3, k0, k1 = (convert(value, word) for value in (c0, c1, c2, c3, k0, k1))
    for _ in range(static_int("n_rounds", n_rounds)):
        high_0, high_2 = umulhi(c0, multiplier_0), umulhi(c2, multiplier_2)
        c0, c1, c2, c3 = high_2 ^ c1 ^ k0, c2 * multiplier_2, high_0 ^ c3 ^ k1, c0 * multiplier_0
        k0, k1 = k0 + step_0, k1 + step_1
    return tuple(broadcast_all(c0, c1, c2, c3))


def philox(seed: Operand, c0: Operand, c1: Operand, c2: Operand, c3: Operand, n_rounds: Static = ROUNDS) -> Tiles:
    """`philox_impl` keyed by a 64-bit seed."""
    seed, c0 = convert(_integer("the seed", seed), uint64), _integer("the counter", c0)
    return philox_impl(c0, c1, c2, c3, seed, 0 if c0.dtype.bits == 64 else seed >> 32, n_rounds)


def randint4x(seed: Operand, offset: Operand, n_rounds: Static = ROUNDS) -> Tiles:
    """Four tiles of random uint32 for each offset."""
    offset = _integer("the offset", offset)
    return philox(seed, convert(offset, uint32), offset >> 32 if offset.dtype.bits == 64 else 0, 0, 0, n_rounds)


def randint(seed: Operand, offset: Operand, n_rounds: Static = ROUNDS) -> tensor:
    """A random uint32 for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Operand) -> tensor:
    """Random 32- or 64-bit words as fp32 in [0, 1)."""
    x = _integer("a random word", x)
    x = convert(x, int64 if x.dtype.bits == 64 else int32)
    return convert(where(x < 0, ~x, x), float32) * _UNIFORM_SCALES[x.dtype.bits]


uint32_to_uniform_float = uint_to_uniform_float


def rand(seed: Operand, offset: Operand, n_rounds: Static = ROUNDS) -> tensor:
    """A uniform fp32 in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


def rand4x(seed: Operand, offsets: Operand, n_rounds: Static = ROUNDS) -> Tiles:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def pair_uniform_to_normal(u1: Operand, u2: Operand) -> Tiles:
    """Two standard normal values from two uniform ones, by the Box-Muller transform."""
    radius, angle = sqrt(-2.0 * log(maximum(u1, 1.0e-7))), math.tau * u2
    return radius * cos(angle), radius * sin(angle)


def randn(seed: Operand, offset: Operand, n_rounds: Static = ROUNDS) -> tensor:
    """A standard normal fp32 for each offset."""
    return pair_uniform_to_normal(*rand4x(seed, offset, n_rounds)[:2])[0]


def randn4x(seed: Operand, offset: Operand, n_rounds: Static = ROUNDS) -> Tiles:
    u1, u2, u3, u4 = rand4x(seed, offset, n_rounds)
    return (*pair_uniform_to_normal(u1, u2), *pair_uniform_to_normal(u3, u4))
