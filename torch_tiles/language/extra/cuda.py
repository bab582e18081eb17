"""Functions that exist only in PTX: on a GPU, or under `tt.emulate()`."""

from __future__ import annotations

import sys

from torch_tiles.errors import CompilationError
from torch_tiles.ir.types import float8e4b15, float16, float32, int32, int64
from torch_tiles.language.context import ArgumentError, builder, check_choice
from torch_tiles.language.conversion import E4B15_LARGEST_AS_FLOAT16_BITS, convert, to_tensor
from torch_tiles.language.external import inline_asm_elementwise
from torch_tiles.language.extra import libdevice
from torch_tiles.language.tile import Operand, Static, emit_all, tensor

# Ported kernels also write `from ...extra.cuda.libdevice import tanh`.
sys.modules[f"{__name__}.libdevice"] = libdevice

_WARP_SIZE = 32

# Each code goes to the high byte of a half. Its sign stays there and the rest moves down one bit.
_DECODE_FOUR = """{
.reg .b32 pair<2>, sign<2>;
prmt.b32 pair0, $2, 0, 0x1404;
prmt.b32 pair1, $2, 0, 0x3424;
and.b32 sign0, pair0, 0x80008000;
and.b32 sign1, pair1, 0x80008000;
xor.b32 pair0, pair0, sign0;
xor.b32 pair1, pair1, sign1;
shr.u32 pair0, pair0, 1;
shr.u32 pair1, pair1, 1;
or.b32 $0, pair0, sign0;
or.b32 $1, pair1, sign1;
}"""

# Each magnitude is limited, doubled and given half a step, which leaves its rounded code in the high byte.
_ENCODE_FOUR = """{{
.reg .b32 pair<2>, limit, signs;
.reg .b16 part<4>;
and.b32 pair0, $1, 0x7fff7fff;
and.b32 pair1, $2, 0x7fff7fff;
{limit}
mad.lo.u32 pair0, pair0, 2, 0x00800080;
mad.lo.u32 pair1, pair1, 2, 0x00800080;
prmt.b32 pair0, pair0, pair1, 0x7531;
prmt.b32 signs, $1, $2, 0x7531;
and.b32 signs, signs, 0x80808080;
or.b32 $0, pair0, signs;
}}"""
_LIMIT_PAIRS = f"""mov.b32 limit, {E4B15_LARGEST_AS_FLOAT16_BITS * 0x10001:#x};
min.f16x2 pair0, pair0, limit;
min.f16x2 pair1, pair1, limit;"""
_LIMIT_SINGLY = "\n".join(
    [
        "mov.b32 {part0, part1}, pair0;",
        "mov.b32 {part2, part3}, pair1;",
        *(f"min.u16 part{i}, part{i}, {E4B15_LARGEST_AS_FLOAT16_BITS:#x};" for i in range(4)),
        "mov.b32 pair0, {part0, part1};",
        "mov.b32 pair1, {part2, part3};",
    ]
)


def globaltimer() -> tensor:
    """The GPU's clock in nanoseconds, as int64."""
    return inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", (), int64, is_pure=False, pack=1)


def smid() -> tensor:
    """The number of the multiprocessor that runs this program."""
    return inline_asm_elementwise("mov.u32 $0, %smid;", "=r", (), int32, is_pure=True, pack=1)


def prefetch(pointer: Operand, count: Operand) -> None:
    """Start bringing `count` elements into L2. It does nothing if count is below one, or before sm_90, or on a CPU."""
    start, length = to_tensor(pointer), to_tensor(count)
    if start.shape or not start.dtype.is_ptr():
        raise ArgumentError(
            "pointer", f"expected one pointer, not {start.type}", "pass the address of the first element"
        )
    if length.shape or length.dtype.is_ptr() or not length.dtype.is_int():
        raise ArgumentError("count", f"expected one integer, not {length.type}", "pass the number of elements")
    emit_all("prefetch", start, convert(length, int32))


def gdc_wait() -> None:
    """Wait until the kernel before this one has ended and its writes can be seen. See the launch option launch_pdl."""
    emit_all("gdc_wait")


def gdc_launch_dependents() -> None:
    """Let the next kernel start, if it has launch_pdl, once every program of this one has come here or ended."""
    emit_all("gdc_launch_dependents")


def num_warps() -> int:
    return builder().function.options.num_warps


def num_threads() -> int:
    return num_warps() * _WARP_SIZE


def _of_type(arg: Operand, dtype: Static) -> tensor:
    if (arg := to_tensor(arg)).dtype != dtype:
        raise ArgumentError("arg", f"expected {dtype}, not {arg.dtype}", "convert other types with .to()")
    return arg


def convert_fp8e4b15_to_float16(arg: Operand) -> tensor:
    return inline_asm_elementwise(_DECODE_FOUR, "=r,=r,r", [_of_type(arg, float8e4b15)], float16, True, pack=4)


def convert_float16_to_fp8e4b15(arg: Operand, has_minx2: Static = True) -> tensor:
    """Saturates at 1.75 and rounds ties away from zero. `has_minx2` allows sm_80's packed minimum."""
    asm = _ENCODE_FOUR.format(limit=_LIMIT_PAIRS if has_minx2 else _LIMIT_SINGLY)
    return inline_asm_elementwise(asm, "=r,r,r", [_of_type(arg, float16)], float8e4b15, True, pack=4)


def convert_custom_float8(
    arg: Operand, dst_ty: Static, fp_downcast_rounding: Static = None, has_minx2: Static = True
) -> tensor:
    """From fp8e4b15 to fp16 or fp32, or from those to fp8e4b15."""
    check_choice("fp_downcast_rounding", fp_downcast_rounding, (None, "rtne"))
    arg = to_tensor(arg)
    if arg.dtype == float8e4b15 and dst_ty in (float16, float32):
        return convert(convert_fp8e4b15_to_float16(arg), dst_ty)
    if dst_ty == float8e4b15 and arg.dtype in (float16, float32):
        return convert_float16_to_fp8e4b15(convert(arg, float16, "rtz"), has_minx2)
    message = f"convert_custom_float8 cannot convert {arg.dtype} to {dst_ty}"
    raise CompilationError(
        message, hint="one side must be fp8e4b15 and the other fp16 or fp32; .to() converts the rest"
    )


def convert_custom_float8_sm80(arg: Operand, dst_ty: Static, fp_downcast_rounding: Static = None) -> tensor:
    return convert_custom_float8(arg, dst_ty, fp_downcast_rounding, has_minx2=True)


def convert_custom_float8_sm70(arg: Operand, dst_ty: Static, fp_downcast_rounding: Static = None) -> tensor:
    return convert_custom_float8(arg, dst_ty, fp_downcast_rounding, has_minx2=False)
