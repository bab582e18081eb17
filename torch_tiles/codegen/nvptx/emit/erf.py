"""The error function in fp32, to 2 ulp, since GELU spends most of its time there.

libdevice selects each coefficient by the argument's size. Evaluating both polynomials is shorter, and it runs on
the multiply-add units, of which a GPU has twice as many as of those that select.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import F32, constant, intrinsic
from torch_tiles.codegen.nvptx.emit import ptx

# Minimax fits, lowest power first. Below the split erf(x) = x + x P(x^2); above it erf(x) = 1 - 2^(x Q(x)).
_SPLIT = 0.9375
_P = (0.12837915, -0.3761248, 0.112816185, -0.02675861, 0.00498077, -0.00059256016)
_Q = (-1.6283151, -0.9162502, -0.1533991, 0.03439511, -0.0053088437, 0.0004789899, -1.753304e-05)


def _polynomial(builder: ll.IRBuilder, coefficients: Sequence[float], x: ll.Value) -> ll.Value:
    total = constant(F32, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = intrinsic(builder, "fma", total, x, constant(F32, coefficient))
    return total


def erf(builder: ll.IRBuilder, x: ll.Value) -> ll.Value:
    size = intrinsic(builder, "fabs", x)
    near = intrinsic(builder, "fma", _polynomial(builder, _P, builder.fmul(x, x)), x, x)
    tail = ptx.compute(builder, "ex2.approx.ftz.f32", F32, builder.fmul(_polynomial(builder, _Q, size), size))
    far = intrinsic(builder, "copysign", builder.fsub(constant(F32, 1), tail), x)
    return builder.select(builder.fcmp_ordered(">=", size, constant(F32, _SPLIT)), far, near)
