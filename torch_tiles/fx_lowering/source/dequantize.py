"""Rewrites what computes a product's weights, so that a GPU spends one or two instructions on each.

A GPU converts an integer to a float at an eighth of the rate at which it multiplies. But 128 + n in bf16 is
0x4300 | n, so a code's bits can be masked into a float. And 16-bit arithmetic takes two elements at a time:

    bf16((float(w >> 4) - 8) * float(scale))    ->    (with_bits(w, shift 4, mask 15, 0x4300) - 136) * scale
"""

from __future__ import annotations

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, binary, constant, fma
from torch_tiles.fx_lowering.source.bit_fields import field_of, is_integer

# For each float, the power of two at which its last place counts ones: its exponent, and its bits.
_ONES = {torch.bfloat16: (7, 0x4300), torch.float16: (10, 0x6400), torch.float32: (23, 0x4B000000)}


def _holds(dtype: torch.dtype, number: float) -> bool:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item() == number


def _minus(value: Expr, number: float) -> Expr:
    """`value` is exact, so two subtractions may be one."""
    if (
        value.op == "sub"
        and (first := value.operands[1]).op == "constant"
        and _holds(value.dtype, first.detail + number)
    ):
        value, number = value.operands[0], first.detail + number
    return value - number if number else value


def _less_zero_point(difference: Expr, dtype: torch.dtype) -> Expr | None:
    """A difference of two integers of few bits as a float, exactly."""
    (code, zero), exact = map(field_of, difference.operands), 2 << _ONES[dtype][0]
    low, high, limits = code.low - zero.high, code.high - zero.low, torch.iinfo(difference.dtype)
    if low < max(limits.min, -exact) or high > min(limits.max, exact):
        return None
    first, second = (_as_float(operand, dtype) for operand in difference.operands)
    if first is None or second is None:
        return None
    # (128 + n) - 128 - z as (128 + n) - (z + 128), since z serves a whole group
    if _is_code(first) and zero.high + (base := first.operands[1].detail) <= exact:
        return first.operands[0] - _minus(second, -base)
    return first - second


def _as_float(code: Expr, dtype: torch.dtype) -> Expr | None:
    """An integer of few bits as a float, exactly."""
    if code.op == "sub" and field_of(code).word is code and (result := _less_zero_point(code, dtype)) is not None:
        return result
    (word, shift, bits, signed, offset), (places, pattern) = field_of(code), _ONES[dtype]
    half = 1 << bits - 1

    def with_bits(mask: int, pattern: int) -> Expr:
        return Expr("with_bits", dtype, (word,), (shift, mask, pattern))

    if bits <= places and abs(offset) <= half:  # flipping the sign bit adds half the range
        return _minus(with_bits(2 * half - 1, pattern | half * signed), (1 << places) + half * signed - offset)
    if bits == places + 1 and abs(offset + (0 if signed else half)) <= half:
        # The top bit lands in the exponent, where it turns 128 into 256.
        centred = with_bits(half - 1, pattern) - with_bits(half, pattern | half * (not signed))
        return _minus(centred, -offset - (0 if signed else half))
    return None


def _exact(value: Expr, dtype: torch.dtype) -> Expr | None:
    """An fp32 value in a 16-bit type, if that is known to hold it."""
    if value.op == "constant":
        return constant(value.detail, dtype) if _holds(dtype, value.detail) else None
    if value.op != "cast":
        return None
    (source,) = value.operands
    if source.dtype == dtype:
        return narrowed(source)
    if source.dtype.is_floating_point:
        return source.to(dtype) if source.dtype.itemsize == 1 else None
    return _as_float(source, dtype) if is_integer(source) else None


def _rounded_once(value: Expr, dtype: torch.dtype) -> Expr | None:
    """The same as rounding the fp32 result."""
    if value.op not in ("add", "sub", "mul"):
        return _exact(value, dtype)
    a, b = (_exact(operand, dtype) for operand in value.operands)
    if a is None or b is None:
        return None
    if value.op != "mul" and b.op == "constant" and any(part.op == "with_bits" for part in a.operands[:1]):
        return _minus(a, b.detail if value.op == "sub" else -b.detail)
    return binary(value.op, a, b)


def narrowed(weight: Expr) -> Expr:
    """A 16-bit weight, computed in its own type as eager does, where no rounding comes before a subtraction."""
    if weight.op != "cast" or weight.operands[0].dtype != torch.float32:
        return with_fast_conversions(weight)
    (value,), dtype = weight.operands, weight.dtype
    if (result := _rounded_once(value, dtype)) is not None:
        return result
    if value.op == "mul":
        a, b = (_rounded_once(operand, dtype) for operand in value.operands)
        if a is not None and b is not None:
            return _times(b, a) if b.op == "sub" else _times(a, b)
    if value.op in ("add", "sub") and (scaled := value.operands[0]).op == "mul":
        a, b = (_exact_or_code(operand, dtype) for operand in scaled.operands)
        if a is not None and b is not None and (c := _exact(value.operands[1], dtype)) is not None:
            return fma(a, b, c if value.op == "add" else -c)
    return with_fast_conversions(weight)


def _times(a: Expr, b: Expr) -> Expr:
    """(n - 7.5) * b as (n - 8) * b + b / 2, since 8 merges into the conversion and b serves a whole group."""
    if a.op != "sub" or a.operands[1].op != "constant" or a.operands[1].detail % 1 != 0.5 or b.axes >= a.axes:
        return a * b
    code, zero = a.operands
    if not _is_code(code) or a.dtype != torch.bfloat16:  # halving a subnormal fp16 would round
        return a * b
    return fma(_minus(code, zero.detail + 0.5), b, b * 0.5)


def _is_code(value: Expr) -> bool:
    """Whether it is a masked code less one constant, which is exact."""
    return value.op == "sub" and [operand.op for operand in value.operands] == ["with_bits", "constant"]


def _is_small_integer(value: Expr) -> bool:
    """Whether an fp32 value is a code less an integer, and so near zero that 16 bits hold it."""

    def is_raised(part: Expr) -> bool:
        """An integer from 0 to 256, plus the power of two that `with_bits` adds."""
        if part.op == "constant":
            return part.detail - (1 << _ONES[torch.float32][0]) in range(257)
        if _is_code(part):
            return part.operands[1].detail == -1 and is_raised(part.operands[0])  # GPTQ stores its zeros less one
        return part.op == "with_bits" and part.detail[1] < 256

    return value.op == "sub" and all(map(is_raised, value.operands))


def _exact_or_code(value: Expr, dtype: torch.dtype) -> Expr | None:
    result = _rounded_once(value, dtype)
    return result if result is not None and _is_code(result) else _exact(value, dtype)


def with_fast_conversions(weight: Expr) -> Expr:
    """The same value, still computed in fp32."""

    def visit(expr: Expr) -> Expr:
        if expr.op == "sub" and _is_code(expr.operands[0]) and expr.operands[1].op == "constant":
            return _minus(expr.operands[0], expr.operands[1].detail)
        if expr.op != "cast" or expr.dtype != torch.float32:
            return expr
        (source,) = expr.operands
        if is_integer(source):
            return expr if (fast := _as_float(source, torch.float32)) is None else fast
        inner = source.operands[0] if source.op == "cast" else source
        return inner if source.dtype.itemsize == 2 and _is_small_integer(inner) else expr  # which needs no rounding

    return Rewriter(visit=visit)(weight)
