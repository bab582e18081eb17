"""`tl.dot`, and `tl.dot_scaled`, which widens and scales microscaled (MX) tiles for it."""

from __future__ import annotations

import math

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType
from torch_tiles.ir.types import (
    bfloat16,
    float8e4b15,
    float8e4nv,
    float8e5,
    float16,
    float32,
    float64,
    int8,
    int32,
    uint8,
    uint16,
)
from torch_tiles.language.arithmetic import maximum, where
from torch_tiles.language.context import ArgumentError, builder, check_choice
from torch_tiles.language.conversion import cast, check_dtype, convert, stretch, to_tensor
from torch_tiles.language.shapes import expand_dims, interleave, reshape, trans, zeros
from torch_tiles.language.tile import Operand, Static, emit, tensor

_BFLOAT16_TERMS = {"bf16x3": 2, "bf16x6": 3}  # that each fp32 operand is split into
_PRECISIONS = ("tf32", "tf32x3", *_BFLOAT16_TERMS, "ieee")
# How each format is stored. A byte holds two e2m1 numbers, the first in its low half.
_STORAGE = {"e2m1": uint8, "e4m3": float8e4nv, "e5m2": float8e5, "bf16": bfloat16, "fp16": float16}
# The elements that share a scale: 32 in the MX formats, whose scale is a bare exponent (e8m0), and 16 in NVFP4.
_GROUP_SIZES = {uint8: 32, int8: 32, float8e4nv: 16}
_E8M0_NAN = 255
_E8M0_SMALLEST_AS_BFLOAT16_BITS = 0x0040  # 2^-127 is subnormal there


def _result_shape(a: tensor, b: tensor) -> tuple[int, ...]:
    shapes = f"dot cannot multiply shapes {list(a.shape)} and {list(b.shape)}"
    if len(a.shape) != len(b.shape) or len(a.shape) < 2:
        raise CompilationError(shapes, hint="pass two matrices or two batches of them; x[:, None] makes a matrix")
    if a.shape[:-2] != b.shape[:-2]:
        raise CompilationError(shapes, hint="give both one batch size, with tl.broadcast_to")
    if a.shape[-1] != b.shape[-2]:
        raise CompilationError(shapes, hint="they must be [M, K] and [K, N]; tl.trans swaps a tile's dimensions")
    return (*a.shape[:-1], b.shape[-1])


def _accumulator_type(dtype: DType) -> DType:
    if dtype.is_floating():
        return float64 if dtype == float64 else float32
    if dtype.bits != 8:
        raise CompilationError(f"dot is not defined on {dtype}", hint="cast both to int8, uint8 or a float type")
    return int32


def _one_batch_dimension(x: tensor) -> tensor:
    return reshape(x, math.prod(x.shape[:-2]), *x.shape[-2:]) if len(x.shape) > 3 else x


def _bfloat16_terms(x: tensor, count: int) -> list[tensor]:
    """Each holds the next 8 bits of x."""
    first = convert(x, bfloat16)
    return [first] if count == 1 else [first, *_bfloat16_terms(x - convert(first, float32), count - 1)]


def _dot_of_terms(a: tensor, b: tensor, count: int) -> tensor:
    """The products of terms, smallest first, leaving out those below the last term's precision."""
    left, right, corrections = _bfloat16_terms(a, count), _bfloat16_terms(b, count), None
    for order in range(count - 1, 0, -1):
        for i in range(order + 1):
            corrections = dot(left[i], right[order - i], corrections)
    # An infinite operand's later terms are inf - inf.
    return dot(left[0], right[0], where(corrections == corrections, corrections, 0.0))


def dot(
    input: Operand,
    other: Operand,
    acc: Operand = None,
    input_precision: Static = None,
    allow_tf32: Static = None,
    max_num_imprecise_acc: Static = None,
    out_dtype: Static = float32,
) -> tensor:
    """`acc + input @ other`, for matrices or batches of them. fp32 uses TF32 unless `input_precision="ieee"`."""
    a, b = to_tensor(input), to_tensor(other)
    shape = _result_shape(a, b)
    check_dtype("out_dtype", out_dtype)
    input_precision = input_precision.lower() if isinstance(input_precision, str) else input_precision
    check_choice("input_precision", input_precision, (None, *_PRECISIONS))
    if input_precision is not None and allow_tf32 is not None:
        raise ArgumentError("allow_tf32", "input_precision and allow_tf32 are both given", "keep input_precision")
    if a.dtype.is_fp8() and b.dtype.is_fp8() and (a.dtype != b.dtype or a.dtype == float8e4b15):
        a, b = convert(a, float16), convert(b, float16)
    if a.dtype != b.dtype:
        raise CompilationError(f"dot needs one dtype, not {a.dtype} and {b.dtype}", hint="cast one side with .to()")
    total_type = result_type = _accumulator_type(a.dtype)
    if total_type == float32 and out_dtype not in (float16, float32):
        raise ArgumentError("out_dtype", f"dot cannot give {out_dtype}", "take fp32 and cast it with .to()")
    if a.dtype == float16 or a.dtype.is_fp8():
        result_type = out_dtype
    if acc is not None and ((acc := to_tensor(acc)).shape != shape or acc.dtype != result_type):
        message = f"acc is {acc}, but this product is {result_type}{list(shape)}"
        raise ArgumentError("acc", message, f"start from tl.zeros({list(shape)}, ...) of that type")
    precision = input_precision or ("tf32" if allow_tf32 is None or allow_tf32 else "ieee")
    if terms := _BFLOAT16_TERMS.get(precision):
        if a.dtype == float32 and builder().arch:  # on a CPU the exact product is the faster one
            return _dot_of_terms(a, b, terms) if acc is None else _dot_of_terms(a, b, terms) + acc
        precision = "ieee"
    if a.dtype.is_fp8() and max_num_imprecise_acc is not None:
        a, b = convert(a, float16), convert(b, float16)  # Hopper's fp8 instruction keeps fewer bits of its sums
    operands = map(_one_batch_dimension, (a, b, zeros(shape, total_type) if acc is None else convert(acc, total_type)))
    total = emit("dot", *operands, precision=precision)
    return convert(reshape(total, shape), result_type)


def _decode_e2m1(codes: tensor, dtype: DType) -> tensor:
    """The exponent and mantissa move to the low end of the wider exponent, and a product corrects the bias."""
    bits = ((codes & 0x8) << 12) | ((codes & 0x7) << (dtype.fp_mantissa_width - 1))
    return cast(bits, dtype, bitcast=True) * 2.0 ** (dtype.exponent_bias - 1)


def _widen(side: str, tile: tensor, format: str, packed_last: bool, dtype: DType) -> tensor:
    """`packed_last` says which of the two matrix dimensions a packed format is packed along."""
    storage = _STORAGE[format]
    if tile.dtype != storage and not (tile.dtype.is_int() and tile.dtype.bits == storage.bits):
        hint = f"pass {storage}, or its bits as uint{storage.bits}"
        raise ArgumentError(side, f"{side} holds {tile.dtype}, which is not the format {format!r}", hint)
    tile = cast(tile, storage, bitcast=True)
    if format != "e2m1":
        return convert(tile, dtype)
    codes = convert(tile if packed_last else trans(tile), uint16)
    numbers = interleave(_decode_e2m1(codes, dtype), _decode_e2m1(codes >> 4, dtype))
    return numbers if packed_last else trans(numbers)


def _decode_scales(scales: tensor, fast_math: bool) -> tensor:
    if scales.dtype.is_fp8():
        return convert(scales, bfloat16)
    exponents = convert(cast(scales, uint8, bitcast=True), uint16)
    bits = maximum(exponents << bfloat16.fp_mantissa_width, _E8M0_SMALLEST_AS_BFLOAT16_BITS)
    powers = cast(bits, bfloat16, bitcast=True)
    return powers if fast_math else where(exponents == _E8M0_NAN, math.nan, powers)


def _scale(parameter: str, tile: tensor, scales: Operand, k_is_last: bool, fast_math: bool) -> tensor:
    if scales is None:
        return tile
    scales = to_tensor(scales)
    if (group := _GROUP_SIZES.get(scales.dtype)) is None:
        hint = "pass e8m0 exponents as uint8, or tl.float8e4nv"
        raise ArgumentError(parameter, f"{parameter} cannot hold {scales.dtype}", hint)
    *batch, lines, k = tile.shape if k_is_last else (*tile.shape[:-2], *tile.shape[:-3:-1])
    if k % group or scales.shape != (*batch, lines, k // group):
        message = f"{parameter} has shape {list(scales.shape)}, but {lines} lines of {k} need a scale for each {group}"
        raise ArgumentError(parameter, message, f"make it [{lines}, K // {group}] on either side")
    factors = expand_dims(_decode_scales(scales, fast_math), -1)
    factors = reshape(stretch(factors, (*scales.shape, group)), *batch, lines, k)
    # fp16 meets bf16 in fp32, so a scale outside fp16's range is still right where the product is inside it.
    return convert(tile * (factors if k_is_last else trans(factors)), tile.dtype)


def dot_scaled(
    lhs: Operand,
    lhs_scale: Operand,
    lhs_format: Static,
    rhs: Operand,
    rhs_scale: Operand,
    rhs_format: Static,
    acc: Operand = None,
    fast_math: Static = False,
    lhs_k_pack: Static = True,
    rhs_k_pack: Static = True,
    out_dtype: Static = float32,
) -> tensor:
    """`acc + (lhs * lhs_scale) @ (rhs * rhs_scale)`, where each scale serves a group of elements along K."""
    lhs, rhs = to_tensor(lhs), to_tensor(rhs)
    for side, format, k_pack in (("lhs", lhs_format, lhs_k_pack), ("rhs", rhs_format, rhs_k_pack)):
        check_choice(f"{side}_format", format, _STORAGE)
        if format != "e2m1" and not k_pack:
            raise ArgumentError(f"{side}_k_pack", f"{format} is not packed", f"leave {side}_k_pack out")
    if min(len(lhs.shape), len(rhs.shape)) < 2:
        message = f"dot_scaled cannot multiply shapes {list(lhs.shape)} and {list(rhs.shape)}"
        raise CompilationError(message, hint="pass two matrices or two batches of them")
    if out_dtype != float32:
        raise ArgumentError("out_dtype", f"dot_scaled cannot give {out_dtype}", "take fp32 and cast it with .to()")
    dtype = float16 if "fp16" in (lhs_format, rhs_format) else bfloat16
    lhs = _scale("lhs_scale", _widen("lhs", lhs, lhs_format, lhs_k_pack, dtype), lhs_scale, True, fast_math)
    rhs = _scale("rhs_scale", _widen("rhs", rhs, rhs_format, not rhs_k_pack, dtype), rhs_scale, False, fast_math)
    return dot(lhs, rhs, acc)
