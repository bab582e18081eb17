"""`tl.dot`."""

from __future__ import annotations

import math

from torch_tiles.errors import CompilationError
from torch_tiles.ir import DType
from torch_tiles.ir.types import float8e4b15, float16, float32, float64, int32
from torch_tiles.language.context import ArgumentError, check_choice
from torch_tiles.language.conversion import check_dtype, convert, to_tensor
from torch_tiles.language.shapes import reshape, zeros
from torch_tiles.language.tile import Operand, Static, emit, tensor

_FULL_PRECISIONS = ("ieee", "tf32x3", "bf16x3", "bf16x6")  # the last three ask for nearly fp32's, and get all of it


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
    check_choice("input_precision", input_precision, (None, "tf32", *_FULL_PRECISIONS))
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
    if acc is None:
        acc = zeros(shape, total_type)
    elif (acc := to_tensor(acc)).shape != shape or acc.dtype != result_type:
        message = f"acc is {acc}, but this product is {result_type}{list(shape)}"
        raise ArgumentError("acc", message, f"start from tl.zeros({list(shape)}, ...) of that type")
    exact = input_precision in _FULL_PRECISIONS or (allow_tf32 is not None and not allow_tf32)
    if a.dtype.is_fp8() and max_num_imprecise_acc is not None:
        a, b = convert(a, float16), convert(b, float16)  # Hopper's fp8 instruction keeps fewer bits of its sums
    operands = map(_one_batch_dimension, (a, b, convert(acc, total_type)))
    total = emit("dot", *operands, precision="ieee" if exact else "tf32")
    return convert(reshape(total, shape), result_type)
