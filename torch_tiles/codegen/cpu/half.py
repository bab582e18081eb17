"""fp16 to and from fp32 in integer arithmetic, for processors without instructions for it.

LLVM would call functions of a C compiler's run-time library, which a Python process need not have loaded.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen.cpu.real import Real
from torch_tiles.codegen.llvm import F32, I16, I32, constant, intrinsic, shaped_like

_DROPPED_BITS = 13  # of fp32's mantissa
_REBIAS = (127 - 15) << 23
_INFINITY, _NAN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400


def widen(builder: ll.IRBuilder, half: ll.Value) -> ll.Value:
    word = shaped_like(half, I32)
    bits = builder.zext(half, word)
    magnitude = builder.and_(bits, constant(word, 0x7FFF))
    is_finite = builder.icmp_unsigned("<", magnitude, constant(word, _INFINITY))
    rebias = builder.select(is_finite, constant(word, _REBIAS), constant(word, 2 * _REBIAS))
    normal = builder.add(builder.shl(magnitude, constant(word, _DROPPED_BITS)), rebias)
    subnormal = Real(builder, builder.sitofp(magnitude, shaped_like(half, F32))) * 2.0**-24
    is_subnormal = builder.icmp_unsigned("<", magnitude, constant(word, _LEAST_NORMAL))
    sign = builder.shl(builder.xor(bits, magnitude), constant(word, 16))
    return subnormal.from_bits(builder.or_(builder.select(is_subnormal, subnormal.bits(), normal), sign)).value


def narrow(builder: ll.IRBuilder, value: ll.Value) -> ll.Value:
    """To the nearest even."""
    word, x = shaped_like(value, I32), Real(builder, value)
    magnitude = abs(x).bits()
    odd = builder.and_(builder.lshr(magnitude, constant(word, _DROPPED_BITS)), constant(word, 1))
    nudged = builder.add(builder.add(magnitude, constant(word, (1 << _DROPPED_BITS - 1) - 1 - _REBIAS)), odd)
    normal = intrinsic(builder, "umin", builder.lshr(nudged, constant(word, _DROPPED_BITS)), constant(word, _INFINITY))
    # The last place of 0.5 is the least subnormal of fp16, so the addition does the rounding.
    subnormal = builder.sub((abs(x) + 0.5).bits(), x.like(0.5).bits())
    code = builder.select(x.is_nan(), constant(word, _NAN), builder.select(abs(x) < 2.0**-14, subnormal, normal))
    sign = builder.lshr(builder.xor(x.bits(), magnitude), constant(word, 16))
    return builder.trunc(builder.or_(code, sign), shaped_like(value, I16))
