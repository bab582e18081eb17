"""A few host instructions, compiled once, that turn one packet of bytes into a kernel launch.

Packing bytes and calling a built-in function of one argument is far cheaper than converting eleven Python arguments.
The stub keeps no state, so any number of threads may call it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32, I64, POINTER, VOID
from torch_tiles.runtime.launch import driver
from torch_tiles.runtime.launch.builtin import Builtin

# Context, function, stream; grid x, y, z; threads, shared bytes, argument count. Each argument follows in 8 bytes.
PACKET_HEADER = "NNN6I"
_HEADER = ll.LiteralStructType([POINTER] * 3 + [I32] * 6)


def _launch(b: Builtin, packet: ll.Value) -> ll.Value:
    """Emit the launch, and give the driver's status."""
    header = b.load(packet, typ=_HEADER, align=1)
    context, function, stream, x, y, z, threads, shared, count = (b.extract_value(header, i) for i in range(9))
    pointers, current, status = b.stack(POINTER, count), b.stack(POINTER), b.stack(I32)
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
    ask_driver("cuLaunchKernel", function, x, y, z, threads, I32(1), I32(1), shared, stream, pointers, POINTER(None))
    with b.if_then(is_pushed):
        b.c("cuCtxPopCurrent", I32, current)
    return b.get(status, 0, I32)


@functools.cache
def launch_stub() -> Callable[[bytes], int]:
    """The stub, as a built-in function that returns the driver's status."""
    b = Builtin()
    packet = b.c("PyBytes_AsString", POINTER, b.get(b.arguments, 0, POINTER))
    thread = b.c("PyEval_SaveThread", POINTER)  # the driver blocks when its queue is full
    status = _launch(b, packet)
    b.c("PyEval_RestoreThread", VOID, thread)
    b.ret(b.c("PyLong_FromLongLong", POINTER, b.sext(status, I64)))
    return b.finish(driver.entry_point)
