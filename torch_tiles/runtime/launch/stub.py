"""A few host instructions, compiled once, that turn one packet of bytes into a kernel launch.

Packing bytes and calling a built-in function of one argument is far cheaper than converting eleven Python arguments.
The stub keeps no state, so any number of threads may call it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I8, I16, I32, I64, POINTER, VOID
from torch_tiles.codegen.nvptx.layouts.tensor_maps import MAX_TENSOR_MAPS, TENSOR_MAP_BYTES
from torch_tiles.runtime import cuda_driver
from torch_tiles.runtime.launch.builtin import Builtin

# Context, function, stream; grid x, y, z; threads, shared bytes; argument count, flags; the function that makes the
# kernel's tensor maps, or 0. Then 8 bytes an argument.
PACKET_HEADER = "NNN5I2HN"
_HEADER = ll.LiteralStructType([POINTER] * 3 + [I32] * 5 + [I16] * 2 + [POINTER])
STREAM_WORD = 2
# Bit n of the flags switches on the launch attribute that the driver numbers n.
COOPERATIVE, DEPENDENT_LAUNCH = 1 << 2, 1 << 6
_FLAGS = (COOPERATIVE, DEPENDENT_LAUNCH)
_ATTRIBUTE = ll.LiteralStructType([I32, I32, I32, ll.ArrayType(I8, 60)])  # CUlaunchAttribute: number, gap, value
_CONFIG = ll.LiteralStructType([I32] * 7 + [POINTER, POINTER, I32])  # CUlaunchConfig


def _record(b: Builtin, type_: ll.LiteralStructType, *fields: ll.Value) -> ll.Value:
    """The first fields as given, and zeros after them."""
    record = ll.Constant(type_, None)
    for place, field in enumerate(fields):
        record = b.insert_value(record, field, place)
    return record


def _config(b: Builtin, geometry: list[ll.Value], stream: ll.Value, flags: ll.Value) -> ll.Value:
    config, attributes, count = b.stack(_CONFIG), b.stack(_ATTRIBUTE, I32(len(_FLAGS))), I32(0)
    for flag in _FLAGS:  # each overwrites the one before, unless that is set
        b.store(
            _record(b, _ATTRIBUTE, I32(flag.bit_length() - 1), I32(0), I32(1)), b.item(attributes, count, _ATTRIBUTE)
        )
        count = b.add(count, b.zext(b.icmp_unsigned("!=", b.and_(flags, I16(flag)), I16(0)), I32))
    b.store(_record(b, _CONFIG, *geometry, stream, attributes, count), config)
    return config


def _add_tensor_maps(b: Builtin, encoder: ll.Value, arguments: ll.Value, pointers: ll.Value, status: ll.Value) -> None:
    one = ll.ArrayType(I8, TENSOR_MAP_BYTES)
    maps = b.stack(one, I32(MAX_TENSOR_MAPS))
    maps.align = TENSOR_MAP_BYTES
    with b.loop(I64(MAX_TENSOR_MAPS)) as i:
        b.store(b.item(maps, i, one), b.item(pointers, i, POINTER))
    with b.if_then(b.icmp_unsigned("==", b.get(status, 0, I32), I32(0))):
        b.store(b.ptrtoint(b.call_built(encoder, maps, arguments), I32), status)


def emit_launch(b: Builtin, packet: ll.Value) -> ll.Value:
    """Emit the launch, and give the driver's status."""
    header = b.load(packet, typ=_HEADER, align=1)
    context, function, stream, x, y, z, threads, shared, count, flags = (b.extract_value(header, i) for i in range(10))
    pointers, current, status = (
        b.stack(POINTER, b.add(b.zext(count, I32), I32(MAX_TENSOR_MAPS))),
        b.stack(POINTER),
        b.stack(I32),
    )
    with b.loop(b.zext(count, I64)) as i:
        b.store(b.item(b.item(packet, 1, _HEADER), i, I64), b.item(pointers, i, POINTER))

    def ask_driver(name: str, *arguments: ll.Value) -> None:
        with b.if_then(b.icmp_unsigned("==", b.get(status, 0, I32), I32(0))):
            b.store(b.c(name, I32, *arguments), status)

    b.store(context, current)
    b.store(b.c("cuCtxGetCurrent", I32, current), status)
    # A new thread has no context, and another device's may be current.
    with b.if_then(is_foreign := b.icmp_unsigned("!=", b.get(current, 0, POINTER), context)):
        ask_driver("cuCtxPushCurrent", context)
    is_pushed = b.and_(is_foreign, b.icmp_unsigned("==", b.get(status, 0, I32), I32(0)))
    encoder = b.extract_value(header, 10)
    with b.if_then(b.icmp_unsigned("!=", encoder, POINTER(None))):
        _add_tensor_maps(b, encoder, b.item(packet, 1, _HEADER), b.item(pointers, b.zext(count, I64), POINTER), status)
    geometry = [x, y, z, threads, I32(1), I32(1), shared]
    with b.if_else(b.icmp_unsigned("==", flags, I16(0))) as (plain, flagged):
        with plain:
            ask_driver("cuLaunchKernel", function, *geometry, stream, pointers, POINTER(None))
        with flagged:
            ask_driver("cuLaunchKernelEx", _config(b, geometry, stream, flags), function, pointers, POINTER(None))
    with b.if_then(is_pushed):
        b.c("cuCtxPopCurrent", I32, current)
    return b.get(status, 0, I32)


@functools.cache
def launch_stub() -> Callable[[bytes], int]:
    """The stub, as a built-in function that returns the driver's status."""
    b = Builtin()
    packet = b.c("PyBytes_AsString", POINTER, b.get(b.arguments, 0, POINTER))
    thread = b.c("PyEval_SaveThread", POINTER)  # the driver blocks when its queue is full
    status = emit_launch(b, packet)
    b.c("PyEval_RestoreThread", VOID, thread)
    b.ret(b.c("PyLong_FromLongLong", POINTER, b.sext(status, I64)))
    return b.finish(cuda_driver.entry_point)
