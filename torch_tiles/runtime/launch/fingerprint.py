"""All that a launch must know about its tensors, read in one call through PyTorch's C interface.

    fingerprint(written, x, y, out) -> (description, address of x, address of y, address of out)

`written` has a byte for each tensor. The description has four: its dtype, its device's type and index, and whether it
is aligned and whether it is distinct, as `aliasing.distinct_parameters` has it. The result is None unless each is a
plain tensor or parameter with an address. Asking for the same from Python takes five calls a tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_tiles.runtime.arguments import ALIGNMENT
from torch_tiles.runtime.launch.builtin import CLASS_OFFSET, POSITIONAL_ARGUMENTS, compile_builtin, symbol_address
from torch_tiles.torch_internals.launching import TENSOR_HANDLE_OFFSET, tensor_library

_SOURCE = f"""
%Tensor = type {{ i64, i64, i64, i32, i32, i32 }}  ; address, storage's start and end, dtype, device's type and index

define internal i1 @read(ptr %object, ptr %out) {{
entry:
  %offset.slot = alloca i64
  %class.slot = getelementptr i8, ptr %object, i64 {CLASS_OFFSET}
  %class = load ptr, ptr %class.slot
  %is.tensor = icmp eq ptr %class, @Tensor
  %is.parameter = icmp eq ptr %class, @Parameter
  %is.plain = or i1 %is.tensor, %is.parameter
  br i1 %is.plain, label %point, label %refuse

point:
  %handle = getelementptr i8, ptr %object, i64 {TENSOR_HANDLE_OFFSET}
  store i64 0, ptr %out
  call i32 @aoti_torch_get_data_ptr(ptr %handle, ptr %out)  ; on failure it leaves the zero
  %address = load i64, ptr %out
  %is.null = icmp eq i64 %address, 0
  br i1 %is.null, label %refuse, label %describe

describe:
  %start.slot = getelementptr %Tensor, ptr %out, i32 0, i32 1
  %end.slot = getelementptr %Tensor, ptr %out, i32 0, i32 2
  %dtype.slot = getelementptr %Tensor, ptr %out, i32 0, i32 3
  %kind.slot = getelementptr %Tensor, ptr %out, i32 0, i32 4
  %index.slot = getelementptr %Tensor, ptr %out, i32 0, i32 5
  call i32 @aoti_torch_get_dtype(ptr %handle, ptr %dtype.slot)
  call i32 @aoti_torch_get_device_type(ptr %handle, ptr %kind.slot)
  call i32 @aoti_torch_get_device_index(ptr %handle, ptr %index.slot)
  %offset.status = call i32 @aoti_torch_get_storage_offset(ptr %handle, ptr %offset.slot)
  %size.status = call i32 @aoti_torch_get_storage_size(ptr %handle, ptr %end.slot)
  %dtype = load i32, ptr %dtype.slot
  %itemsize = call i64 @aoti_torch_dtype_element_size(i32 %dtype)
  %offset = load i64, ptr %offset.slot
  %size = load i64, ptr %end.slot
  %skipped = mul i64 %offset, %itemsize
  %start = sub i64 %address, %skipped
  %end = add i64 %start, %size
  store i64 %start, ptr %start.slot
  store i64 %end, ptr %end.slot
  %status = or i32 %offset.status, %size.status
  %succeeded = icmp eq i32 %status, 0
  ret i1 %succeeded

refuse:
  ret i1 false
}}

; Whether another tensor overlaps the i-th, and one of the two is written.
define internal i1 @conflicts(ptr %tensors, ptr %written, i64 %count, i64 %i, i64 %start, i64 %end) {{
entry:
  %mine.slot = getelementptr i8, ptr %written, i64 %i
  %mine = load i8, ptr %mine.slot
  br label %compare

compare:
  %j = phi i64 [0, %entry], [%next, %compare]
  %before = phi i1 [false, %entry], [%found, %compare]
  %other.slot = getelementptr %Tensor, ptr %tensors, i64 %j
  %other = load %Tensor, ptr %other.slot
  %other.start = extractvalue %Tensor %other, 1
  %other.end = extractvalue %Tensor %other, 2
  %theirs.slot = getelementptr i8, ptr %written, i64 %j
  %theirs = load i8, ptr %theirs.slot
  %either = or i8 %mine, %theirs
  %is.written = icmp ne i8 %either, 0
  %is.another = icmp ne i64 %i, %j
  %below = icmp ult i64 %start, %other.end
  %above = icmp ult i64 %other.start, %end
  %overlaps = and i1 %below, %above
  %matters = and i1 %is.written, %is.another
  %conflict = and i1 %overlaps, %matters
  %found = or i1 %before, %conflict
  %next = add i64 %j, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %compare, label %done

done:
  ret i1 %found
}}

define ptr @method(ptr %self, ptr %arguments, i64 %argument.count) {{
entry:
  %count = sub i64 %argument.count, 1
  %tensors = alloca %Tensor, i64 %count
  %description = alloca [4 x i8], i64 %count
  br label %take

take:
  %k = phi i64 [0, %entry], [%k.next, %taken]
  %k.next = add i64 %k, 1
  %object.slot = getelementptr ptr, ptr %arguments, i64 %k.next
  %object = load ptr, ptr %object.slot
  %out = getelementptr %Tensor, ptr %tensors, i64 %k
  %is.read = call i1 @read(ptr %object, ptr %out)
  br i1 %is.read, label %taken, label %refuse

taken:
  %k.more = icmp ult i64 %k.next, %count
  br i1 %k.more, label %take, label %allocate

allocate:
  %flags = load ptr, ptr %arguments
  %written = call ptr @PyBytes_AsString(ptr %flags)
  %result = call ptr @PyTuple_New(i64 %argument.count)
  %has.failed = icmp eq ptr %result, null
  br i1 %has.failed, label %done, label %report

report:
  %i = phi i64 [0, %allocate], [%i.next, %report]
  %i.next = add i64 %i, 1
  %tensor.slot = getelementptr %Tensor, ptr %tensors, i64 %i
  %tensor = load %Tensor, ptr %tensor.slot
  %address = extractvalue %Tensor %tensor, 0
  %start = extractvalue %Tensor %tensor, 1
  %end = extractvalue %Tensor %tensor, 2
  %dtype = extractvalue %Tensor %tensor, 3
  %kind = extractvalue %Tensor %tensor, 4
  %index = extractvalue %Tensor %tensor, 5
  %remainder = and i64 %address, {ALIGNMENT - 1}
  %is.aligned = icmp eq i64 %remainder, 0
  %is.shared = call i1 @conflicts(ptr %tensors, ptr %written, i64 %count, i64 %i, i64 %start, i64 %end)
  %aligned = zext i1 %is.aligned to i32
  %shared = select i1 %is.shared, i32 2, i32 0
  %placement = or i32 %aligned, %shared
  %one = insertelement <4 x i32> poison, i32 %dtype, i32 0
  %two = insertelement <4 x i32> %one, i32 %kind, i32 1
  %three = insertelement <4 x i32> %two, i32 %index, i32 2
  %four = insertelement <4 x i32> %three, i32 %placement, i32 3
  %bytes = trunc <4 x i32> %four to <4 x i8>
  %bytes.slot = getelementptr [4 x i8], ptr %description, i64 %i
  store <4 x i8> %bytes, ptr %bytes.slot, align 1
  %number = call ptr @PyLong_FromLongLong(i64 %address)
  call i32 @PyTuple_SetItem(ptr %result, i64 %i.next, ptr %number)
  %i.more = icmp ult i64 %i.next, %count
  br i1 %i.more, label %report, label %finish

finish:
  %length = mul i64 %count, 4
  %text = call ptr @PyBytes_FromStringAndSize(ptr %description, i64 %length)
  call i32 @PyTuple_SetItem(ptr %result, i64 0, ptr %text)
  br label %done

done:
  ret ptr %result

refuse:
  call void @Py_IncRef(ptr @None)
  ret ptr @None
}}
"""
_OBJECTS = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter, "None": None}


def tensor_symbol(name: str) -> int:
    """The address of a name in a built-in function that reads tensors."""
    return id(_OBJECTS[name]) if name in _OBJECTS else symbol_address(tensor_library(), name)


@functools.cache
def fingerprinter() -> Callable[..., tuple[Any, ...] | None]:
    """The function `fingerprint`, which must be given at least one tensor."""
    return compile_builtin(_SOURCE, POSITIONAL_ARGUMENTS, tensor_symbol)
