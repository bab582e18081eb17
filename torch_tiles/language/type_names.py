"""The short names that Triton's signatures and annotations give to types: "i32", "bf16", "*fp32"."""

from __future__ import annotations

from torch_tiles.ir import DType, ElementType, PointerType, types


def _short_name(dtype: DType) -> str:
    return dtype.name.replace("uint", "u").replace("int", "i")


_BY_ATTRIBUTE = {name: dtype for name, dtype in vars(types).items() if isinstance(dtype, DType)}
# Every spelling of each type: the language's, PyTorch's and the short one.
DTYPES_BY_NAME = {
    **_BY_ATTRIBUTE,
    **{_short_name(dtype): dtype for dtype in _BY_ATTRIBUTE.values()},
    "u1": types.int1,
    "float8_e4m3fn": types.float8e4nv,
    "float8_e5m2": types.float8e5,
    "float": types.float32,
}
SHORT_NAMES = {"bool": "i1"} | {name: _short_name(dtype) for name, dtype in DTYPES_BY_NAME.items()}


def str_to_ty(name: str, constant: object = None) -> ElementType:
    """`*` makes a pointer, and `*k` one to constant memory."""
    if (dtype := DTYPES_BY_NAME.get(name.removeprefix("*k").removeprefix("*"))) is None:
        raise ValueError(f'{name!r} names no type; write one such as "*fp32" or "i64"')
    return PointerType(dtype) if name.startswith("*") else dtype
