"""Random and edge-case operands, as the bits of each PTX type."""

import functools
import zlib

import numpy as np

from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.kernel import TYPES, UNSIGNED

LANES = 2048
CROSSED = 32  # This many edge cases of the first operand meet each of the second's.


def _integer_edges(bits):
    top = 2 ** (bits - 1)
    edges = [0, 1, 2, 3, 7, 8, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 127, 128, 255, 256, 257, 0x8001, 2**24 + 1]
    edges += [top - 1, top, top + 1, top // 2, -1, -2, -3, -128, -129]
    ties = [(2**precision + odd) << shift for precision in (8, 11, 24, 53) for odd in (1, 3) for shift in (0, 4, 9)]
    edges += [sign * (tie + nudge) for tie in [*ties, 65520, 2**31, 2**32] for nudge in (-1, 0, 1) for sign in (1, -1)]
    return np.array([edge % 2**bits for edge in edges], np.uint64)


def _bits(values, name):
    with np.errstate(all="ignore"):
        stored = FORMATS[name].encode(np.array(values, np.float64))
    return stored.view(UNSIGNED[stored.itemsize]).astype(np.uint64)


def _float_edges(name):
    kind, sign = FORMATS[name], np.uint64(2 ** (8 * TYPES[name].itemsize - 1))
    step, small = 2.0 ** (1 - kind.precision), kind.smallest_normal
    magnitudes = [0, 1, 0.5, 2, 3, 1 + step, 1 - step / 2, step / 2, small, small * step, small * (1 - step)]
    crossed = _bits([*magnitudes, small * (1 + step), kind.largest, kind.largest / 3, np.inf], name)
    quiet, signalling = crossed[-1] | np.uint64(2 ** (kind.precision - 2)), crossed[-1] | np.uint64(1)
    # Where a conversion to an integer or a narrower float ties, overflows or underflows.
    points = [1.5, 2.5, 127.5, 255.5, 32767.5, 65535.5, 2.0**31, 2.0**32, 2.0**63, 2.0**64]
    for other in FORMATS.values():
        half = 2.0**-other.precision
        points += [1 + half, 1 + 3 * half, other.largest, other.largest * (1 + half / (2 - 2 * half))]
        points += [other.smallest_normal * factor for factor in (half, 3 * half, 1 - half, 1 - half / 2)]
    near = (_bits(points, name)[:, None].astype(np.int64) + np.array([-1, 0, 1])).ravel().astype(np.uint64) % sign
    return np.concatenate([crossed, crossed | sign, [quiet, signalling | sign], near, near | sign])


def _random(name, generator):
    bits = 8 * TYPES[name].itemsize
    uniform = generator.integers(0, 2**bits, LANES, np.uint64)
    if name in FORMATS:
        ordinary = _bits(generator.standard_normal(LANES) * 2.0 ** generator.integers(-4, 8, LANES), name)
    else:
        ordinary = uniform >> generator.integers(0, bits, LANES, np.uint64)
    return np.where(generator.random(LANES) < 0.5, uniform, ordinary)


def _exact_terms(name, generator):
    """Multiples of a half, whose sums of products are exact in any order."""
    size = TYPES[name].itemsize
    parts = _bits(generator.integers(-4, 5, LANES * 4 // size) / 2, name).astype(UNSIGNED[size]).view(np.uint32)
    ignored = generator.integers(0, 2**13, LANES, np.uint32) if name == "tf32" else np.uint32(0)
    return np.where(parts, parts | ignored, 0).astype(np.uint64)


@functools.cache
def operand(name, position):
    """Give the values of an instruction's operand of this type and position, one for each lane."""
    generator = np.random.default_rng([zlib.crc32(name.encode()), position])
    if name == "pred":
        return generator.integers(0, 2, LANES, np.uint64)
    if name.startswith("exact_"):
        return _exact_terms(name.removeprefix("exact_"), generator)
    if name in ("e4m3x2", "e5m2x2"):
        return np.arange(LANES, dtype=np.uint64) * 0x125 % 2**16
    if name.endswith("x2"):
        half = operand(name.removesuffix("x2"), position)
        return half | np.roll(half, 77) << np.uint64(16)
    edges = _float_edges(name) if name in FORMATS else _integer_edges(8 * TYPES[name].itemsize)
    values, lanes = _random(name, generator), np.arange(CROSSED**2)
    choices = [lanes % CROSSED, lanes // CROSSED][position] if position < 2 else generator.permutation(lanes) % CROSSED
    values[lanes] = edges[choices]
    if position == 0:
        values[lanes.size : lanes.size + edges.size] = edges
    return values
