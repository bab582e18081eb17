"""The addresses of many tensors in one call. Asking each of a model's parameters is much of a replayed step."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch_tiles.runtime.launch.builtin import CLASS_OFFSET, POSITIONAL_ARGUMENTS, compile_builtin
from torch_tiles.runtime.launch.fingerprint import tensor_symbol
from torch_tiles.torch_internals.launching import TENSOR_HANDLE_OFFSET

_SOURCE = f"""
define ptr @method(ptr %self, ptr %arguments, i64 %count) {{
entry:
  %length = mul i64 %count, 8
  %result = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %length)
  %has.failed = icmp eq ptr %result, null
  br i1 %has.failed, label %done, label %begin

begin:
  %words = call ptr @PyBytes_AsString(ptr %result)
  br label %test

test:
  %i = phi i64 [0, %begin], [%next, %take], [%next, %read]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %take, label %done

take:
  %next = add i64 %i, 1
  %word = getelementptr i64, ptr %words, i64 %i
  store i64 0, ptr %word
  %object.slot = getelementptr ptr, ptr %arguments, i64 %i
  %object = load ptr, ptr %object.slot
  %class.slot = getelementptr i8, ptr %object, i64 {CLASS_OFFSET}
  %class = load ptr, ptr %class.slot
  %answer = call i32 @PyType_IsSubtype(ptr %class, ptr @Tensor)
  %is.tensor = icmp ne i32 %answer, 0
  br i1 %is.tensor, label %read, label %test

read:
  %handle = getelementptr i8, ptr %object, i64 {TENSOR_HANDLE_OFFSET}
  call i32 @aoti_torch_get_data_ptr(ptr %handle, ptr %word)
  br label %test

done:
  ret ptr %result
}}
"""


@functools.cache
def address_reader() -> Callable[..., bytes]:
    """A function that gives eight bytes for each argument: its `data_ptr()`, or zero if it has none."""
    return compile_builtin(_SOURCE, POSITIONAL_ARGUMENTS, tensor_symbol)
