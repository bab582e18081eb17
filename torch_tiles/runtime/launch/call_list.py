"""Many launches, issued by one native call.

A list is data, like an object file: an image of 8-byte words, the places in it that hold an address relative to some
base, and where each launch starts. Issuing copies the image, adds the bases, and launches in order, on the current
stream. So it captures nothing, keeps no state, and may run in any number of threads.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32, I64, POINTER, VOID
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.runtime import cuda_driver
from torch_tiles.runtime.launch import stub
from torch_tiles.runtime.launch.builtin import Builtin, symbol_address
from torch_tiles.runtime.launch.tensor_readers import read_property
from torch_tiles.torch_internals.launching import tensor_library

_STREAM, _FIRST_TENSOR = range(2)  # the bases
OTHER_ALIGNMENT = -1  # what `issue` returns, having done nothing, if a tensor is not aligned as was promised


class Address(NamedTuple):
    base: int
    offset: int = 0


def in_tensor(place: int, offset: int = 0) -> Address:
    return Address(_FIRST_TENSOR + place, offset)


class CallList:
    def __init__(self, alignments: Iterable[int]) -> None:
        """For each tensor, the greatest common divisor of its address and 16, or 0 if any will do."""
        self._alignments = list(alignments)
        self._image, self._relocations, self._starts = array("Q"), array("Q"), array("Q")
        self._names: list[str] = []

    def launch(self, packet: bytes, pointers: Sequence[Address], name: str) -> None:
        """`pointers` take the place of the packet's last arguments."""
        start = len(self._image)
        self._image.frombytes(packet)
        first_pointer = len(self._image) - len(pointers)
        for word, address in [(start + stub.STREAM_WORD, Address(_STREAM)), *enumerate(pointers, first_pointer)]:
            self._image[word] = address.offset
            self._relocations.extend((word, address.base))
        self._starts.append(start)
        self._names.append(name)

    def issuer(self) -> Callable[..., int]:
        """`issue(stream, *tensors)` returns 0, OTHER_ALIGNMENT, or an outcome for `error`."""
        counts = array("Q", [len(self._relocations) // 2, len(self._starts), *self._alignments])
        return functools.partial(_issue(), (counts + self._relocations + self._starts).tobytes(), self._image.tobytes())

    def error(self, outcome: int) -> Exception:
        return cuda_driver.failure(outcome & 0xFFFFFFFF, f"launching {self._names[outcome >> 32]}")


@functools.cache
def _issue() -> Callable[..., int]:
    library, b = tensor_library(), Builtin()
    assert library is not None
    index, image = (b.get(b.arguments, place, POINTER) for place in range(2))
    index, tensor_count = b.c("PyBytes_AsString", POINTER, index), b.sub(b.count, I64(3))
    relocation_count, call_count, alignments = b.get(index, 0, I64), b.get(index, 1, I64), b.item(index, 2, I64)
    relocations = b.item(alignments, tensor_count, I64)
    starts = b.item(relocations, b.mul(relocation_count, I64(2)), I64)
    bases, scratch = b.stack(I64, b.count), b.stack(I64)
    with b.loop(tensor_count) as i:
        address = read_property(b, b.get(b.item(b.arguments, 3, POINTER), i, POINTER), "data_ptr", I64, scratch)
        capped, promised = b.or_(address, I64(VECTOR_BYTES)), b.get(alignments, i, I64)
        differs = b.icmp_unsigned("!=", b.and_(capped, b.neg(capped)), promised)
        is_promised = b.icmp_unsigned("!=", promised, I64(0))
        b.leave_if(b.and_(is_promised, differs), lambda: b.c("PyLong_FromLongLong", POINTER, I64(OTHER_ALIGNMENT)))
        b.store(address, b.item(b.item(bases, _FIRST_TENSOR, I64), i, I64))
    original = b.c("PyBytes_AsString", POINTER, image), b.c("PyBytes_Size", I64, image)
    copy = b.c("PyBytes_FromStringAndSize", POINTER, *original)
    b.leave_if(b.icmp_unsigned("==", copy, POINTER(None)), lambda: copy)
    words = b.c("PyBytes_AsString", POINTER, copy)
    b.store(b.c("PyLong_AsLongLong", I64, b.get(b.arguments, 2, POINTER)), b.item(bases, _STREAM, I64))
    thread = b.c("PyEval_SaveThread", POINTER)

    def leave(outcome: ll.Value) -> ll.Value:
        b.c("PyEval_RestoreThread", VOID, thread)
        b.c("Py_DecRef", VOID, copy)
        return b.c("PyLong_FromLongLong", POINTER, outcome)

    with b.loop(relocation_count) as i:
        word, base = (b.get(b.item(relocations, part, I64), b.mul(i, I64(2)), I64) for part in range(2))
        b.store(b.add(b.get(words, word, I64), b.get(bases, base, I64)), b.item(words, word, I64))
    with b.loop(call_count) as i:
        top = b.c("llvm.stacksave.p0", POINTER)
        status = stub.emit_launch(b, b.item(words, b.get(starts, i, I64), I64))
        b.c("llvm.stackrestore.p0", VOID, top)
        failure = b.or_(b.shl(i, I64(32)), b.zext(status, I64))
        b.leave_if(b.icmp_unsigned("!=", status, I32(0)), lambda: leave(failure))
    b.ret(leave(I64(0)))
    return b.finish(
        lambda name: cuda_driver.entry_point(name) if name.startswith("cu") else symbol_address(library, name)
    )
