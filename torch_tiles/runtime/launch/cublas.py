"""Matrix products for a call list, through the cuBLASLt that PyTorch has loaded.

PyTorch describes each product to the library anew and asks it for an algorithm, which doubles the host's time for it.
Here that is done once, with the same question, so the answer and the result's bits are the same.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from typing import Any, NamedTuple

import torch

from torch_tiles.errors import LaunchError
from torch_tiles.runtime.launch.builtin import symbol_address
from torch_tiles.runtime.launch.call_list import STREAM, Address, CallList
from torch_tiles.torch_internals import launching

# The numbers of cublasLt.h and library_types.h.
DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _ADD_BIAS = 3, 4, 7, 8, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _FIRST_ALIGNMENT = 1, 5
_DESCRIPTOR_BYTES, _ALGORITHM_BYTES = 256, 64
_ONE_THEN_ZERO = struct.unpack("Q", struct.pack("2f", 1, 0))  # alpha and beta
_MOST_REMEMBERED = 4096  # products; the layers of a model ask for the same few


class Matrix(NamedTuple):
    """Sizes and strides are (batch, rows, columns)."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int  # of its address, in bytes


class Product:
    """`left @ right + bias`, into a contiguous result."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, left: Matrix, right: Matrix, bias: int | None, allows_tf32: bool
    ) -> None:
        """`bias` is its alignment, if there is one."""
        (batch, rows, _), columns = left.shape, right.shape[2]
        result = Matrix((batch, rows, columns), (rows * columns, columns, 1), 256)
        is_tf32 = dtype == torch.float32 and allows_tf32
        self._descriptor = _made("MatmulDesc", _COMPUTE_TF32 if is_tf32 else _COMPUTE_FP32, DTYPES[torch.float32])
        # The library's matrices are column-major, so it is given the transposed product, right' @ left'.
        self._layouts = [_layout(matrix, dtype) for matrix in (right, left, result)]
        for attribute, matrix in ((_TRANSPOSE_A, right), (_TRANSPOSE_B, left)):
            _set("MatmulDesc", self._descriptor, attribute, ctypes.c_int32(not _is_row_major(matrix)))
        if bias is not None:
            _set("MatmulDesc", self._descriptor, _EPILOGUE, ctypes.c_int32(_ADD_BIAS))
            _set("MatmulDesc", self._descriptor, _BIAS_POINTER, ctypes.c_void_p(bias))
        preference, room = _made("MatmulPreference"), launching.cublas_workspace_bytes(device, bias is not None)
        _set("MatmulPreference", preference, _MOST_WORKSPACE, ctypes.c_uint64(room))
        for place, alignment in enumerate((right.alignment, left.alignment, result.alignment, bias or 256)):
            _set("MatmulPreference", preference, _FIRST_ALIGNMENT + place, ctypes.c_uint32(alignment))
        self._handle, self._answer, found = torch.cuda.current_blas_handle(), _memory(), ctypes.c_int()
        problem = (self._descriptor, *self._layouts, self._layouts[-1], preference)
        _ask("MatmulAlgoGetHeuristic", ctypes.c_void_p(self._handle), *problem, 1, self._answer, ctypes.byref(found))
        if not found.value:
            raise LaunchError(f"cuBLASLt has no algorithm for {left} @ {right}")
        self.workspace_bytes: int = self._answer[_ALGORITHM_BYTES // 8]

    def add_to(
        self, calls: CallList, workspace: Address, result: Address, left: Address, right: Address, *bias: Address
    ) -> None:
        descriptor: int | Address = ctypes.addressof(self._descriptor)
        if bias:  # its address goes into a copy, since other threads may be using the descriptor
            descriptor = calls.data(array("Q", bytes(self._descriptor)))
            calls.call(_address("MatmulDescSetAttribute"), [descriptor, _BIAS_POINTER, calls.data(bias), 8], _failure)
        calls.owners.append(self)
        alpha = calls.data(_ONE_THEN_ZERO)
        beta = Address(alpha.base, alpha.offset + 4)
        of_right, of_left, of_result, algorithm = map(ctypes.addressof, (*self._layouts, self._answer))
        operands = (alpha, right, of_right, left, of_left, beta, result, of_result, result, of_result)
        arguments = [self._handle, descriptor, *operands, algorithm, workspace, self.workspace_bytes, STREAM]
        calls.call(_address("Matmul"), arguments, _failure)


product = functools.lru_cache(_MOST_REMEMBERED)(Product)


def _is_row_major(matrix: Matrix) -> bool:
    return matrix.strides[2] == 1 and (matrix.shape[1] == 1 or matrix.strides[1] >= matrix.shape[2])


def _layout(matrix: Matrix, dtype: torch.dtype) -> Any:
    (batch, rows, columns), (between, down, across) = matrix.shape, matrix.strides
    inner, outer, step = (columns, rows, down) if _is_row_major(matrix) else (rows, columns, across)
    layout = _made("MatrixLayout", DTYPES[dtype], *map(ctypes.c_int64, (inner, outer, step if outer > 1 else inner)))
    if batch > 1:
        _set("MatrixLayout", layout, _BATCH_COUNT, ctypes.c_int32(batch))
        _set("MatrixLayout", layout, _BATCH_STRIDE, ctypes.c_int64(between))
    return layout


def _memory() -> Any:
    return (ctypes.c_uint64 * (_DESCRIPTOR_BYTES // 8))()


def _made(kind: str, *arguments: Any) -> Any:
    """A descriptor in memory of our own, which needs no call to destroy it."""
    _ask(f"{kind}Init_internal", memory := _memory(), ctypes.c_size_t(_DESCRIPTOR_BYTES), *arguments)
    return memory


def _set(kind: str, descriptor: Any, attribute: int, value: Any) -> None:
    _ask(f"{kind}SetAttribute", descriptor, attribute, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value)))


def _ask(name: str, *arguments: Any) -> None:
    if status := _library()[f"cublasLt{name}"](*arguments):
        raise _failure(status)


@functools.cache
def _address(name: str) -> int:
    return symbol_address(_library(), f"cublasLt{name}")


def _library() -> ctypes.CDLL:
    library = launching.tensor_library()
    assert library is not None
    return library


def _failure(status: int) -> LaunchError:
    describe = _library()["cublasLtGetStatusString"]
    describe.restype = ctypes.c_char_p
    return LaunchError(f"a matrix product failed in cuBLASLt: {describe(status).decode()}")
