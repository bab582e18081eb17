"""Built-in functions that read many tensors in one call, through PyTorch's C interface."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I1, I8, I32, I64, POINTER, VOID
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.runtime.launch.builtin import Builtin, symbol_address
from torch_tiles.torch_internals.launching import CLASS_OFFSET, TENSOR_HANDLE_OFFSET, negation_bit, tensor_library

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # the usual multiplier of a hash, as a signed word


def _python_object(value: object) -> ll.Value:
    return I64(id(value)).inttoptr(POINTER)


def read_property(b: Builtin, tensor: ll.Value, what: str, type_: ll.Type, scratch: ll.Value) -> ll.Value:
    """A property of a tensor's Python object, or zero if it has none."""
    b.store(type_(None), scratch)
    b.c(f"aoti_torch_get_{what}", I32, b.item(tensor, TENSOR_HANDLE_OFFSET), scratch)
    return b.get(scratch, 0, type_)


@functools.cache
def fingerprinter() -> Callable[..., tuple[Any, ...] | None]:
    """`fingerprint(written, x, y, out) -> (description, address of x, address of y, address of out)`.

    `written` has a byte for each tensor. The description has four: dtype, device type, device index, and two bits for
    whether it is aligned and whether it overlaps another where that matters. None means that Python must look instead.
    """
    if (library := tensor_library()) is None or (negation := negation_bit()) is None:
        return lambda *unread: None
    b = Builtin()
    count, scratch, is_shared = b.sub(b.count, I64(1)), b.stack(I64), b.stack(I1)
    addresses, starts, ends, description = (b.stack(type_, count) for type_ in (I64, I64, I64, I32))

    def none() -> ll.Value:
        b.c("Py_IncRef", VOID, _python_object(None))
        return _python_object(None)

    with b.loop(count) as i:
        tensor = b.get(b.item(b.arguments, 1, POINTER), i, POINTER)
        kind = b.get(b.item(tensor, CLASS_OFFSET), 0, POINTER)
        differs = (b.icmp_unsigned("!=", kind, _python_object(plain)) for plain in (torch.Tensor, torch.nn.Parameter))
        b.leave_if(b.and_(*differs), none)
        keys = b.get(b.item(b.get(b.item(tensor, TENSOR_HANDLE_OFFSET), 0, POINTER), negation.offset), 0, I64)
        b.leave_if(b.icmp_unsigned("!=", b.and_(keys, I64(negation.mask)), I64(0)), none)
        address = read_property(b, tensor, "data_ptr", I64, scratch)
        b.leave_if(b.icmp_unsigned("==", address, I64(0)), none)
        codes = [read_property(b, tensor, what, I32, scratch) for what in ("dtype", "device_type", "device_index")]
        itemsize = b.c("aoti_torch_dtype_element_size", I64, codes[0])
        start = b.sub(address, b.mul(read_property(b, tensor, "storage_offset", I64, scratch), itemsize))
        end = b.add(start, read_property(b, tensor, "storage_size", I64, scratch))
        for value, values in ((address, addresses), (start, starts), (end, ends)):
            b.store(value, b.item(values, i, I64))
        for place, code in enumerate(codes):
            b.store(b.trunc(code, I8), b.item(b.item(description, i, I32), place))
    written = b.c("PyBytes_AsString", POINTER, b.get(b.arguments, 0, POINTER))
    result = b.c("PyTuple_New", POINTER, b.count)
    b.leave_if(b.icmp_unsigned("==", result, POINTER(None)), lambda: result)
    with b.loop(count) as i:
        b.store(I1(0), is_shared)
        with b.loop(count) as j:
            meet = (b.icmp_unsigned("<", b.get(starts, m, I64), b.get(ends, n, I64)) for m, n in ((i, j), (j, i)))
            is_written = b.trunc(b.or_(b.get(written, i, I8), b.get(written, j, I8)), I1)
            with b.if_then(b.and_(b.and_(*meet), b.and_(is_written, b.icmp_unsigned("!=", i, j)))):
                b.store(I1(1), is_shared)
        address = b.get(addresses, i, I64)
        is_aligned = b.icmp_unsigned("==", b.urem(address, I64(VECTOR_BYTES)), I64(0))
        placement = b.or_(b.zext(is_aligned, I8), b.select(b.get(is_shared, 0, I1), I8(2), I8(0)))
        b.store(placement, b.item(b.item(description, i, I32), 3))
        b.c("PyTuple_SetItem", I32, result, b.add(i, I64(1)), b.c("PyLong_FromLongLong", POINTER, address))
    text = b.c("PyBytes_FromStringAndSize", POINTER, description, b.mul(count, I64(4)))
    b.c("PyTuple_SetItem", I32, result, I64(0), text)
    b.ret(result)
    return b.finish(functools.partial(symbol_address, library))


@functools.cache
def address_reader() -> Callable[..., bytes]:
    """A function that gives eight bytes for each argument: its `data_ptr()`, or zero if it is no tensor."""
    if (library := tensor_library()) is None:
        return lambda *values: bytes(array.array("Q", [x.data_ptr() if torch.is_tensor(x) else 0 for x in values]))
    b = Builtin()
    result = b.c("PyBytes_FromStringAndSize", POINTER, POINTER(None), b.mul(b.count, I64(8)))
    b.leave_if(b.icmp_unsigned("==", result, POINTER(None)), lambda: result)
    words = b.c("PyBytes_AsString", POINTER, result)
    with b.loop(b.count) as i:
        value, word = b.get(b.arguments, i, POINTER), b.item(words, i, I64)
        b.store(I64(0), word)
        kind = b.get(b.item(value, CLASS_OFFSET), 0, POINTER)
        with b.if_then(b.trunc(b.c("PyType_IsSubtype", I32, kind, _python_object(torch.Tensor)), I1)):
            read_property(b, value, "data_ptr", I64, word)
    b.ret(result)
    return b.finish(functools.partial(symbol_address, library))


@functools.cache
def placement_digester() -> Callable[..., int]:
    """A function that hashes the address, dtype, sizes and strides of each argument, all of which are tensors."""
    if (library := tensor_library()) is None:
        return lambda *tensors: hash(tuple((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors))
    b = Builtin()
    digest, scratch = b.stack(I64), b.stack(I64)
    b.store(I64(0), digest)

    def mix(word: ll.Value) -> None:
        product = b.mul(b.xor(b.get(digest, 0, I64), word), I64(_GOLDEN_RATIO))
        b.store(b.xor(product, b.lshr(product, I64(32))), digest)

    with b.loop(b.count) as i:
        tensor = b.get(b.arguments, i, POINTER)
        mix(read_property(b, tensor, "data_ptr", I64, scratch))
        mix(b.zext(read_property(b, tensor, "dtype", I32, scratch), I64))
        sizes, strides = (read_property(b, tensor, what, POINTER, scratch) for what in ("sizes", "strides"))
        with b.loop(read_property(b, tensor, "dim", I64, scratch)) as dim:
            mix(b.get(sizes, dim, I64))
            mix(b.get(strides, dim, I64))
    b.ret(b.c("PyLong_FromLongLong", POINTER, b.get(digest, 0, I64)))
    return b.finish(functools.partial(symbol_address, library))
