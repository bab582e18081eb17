"""A few host instructions, compiled once, that turn one packet of bytes into a kernel launch.

Packing bytes and calling a built-in function of one argument is far cheaper than converting eleven Python arguments.
The stub keeps no state, so any number of threads may call it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch_tiles.runtime.launch import driver
from torch_tiles.runtime.launch.builtin import ONE_ARGUMENT, compile_builtin

# Context, function, stream; grid x, y, z; threads, shared bytes, argument count. Each argument follows in 8 bytes.
PACKET_HEADER = "NNN6I"

_SOURCE = """
%Packet = type { ptr, ptr, ptr, i32, i32, i32, i32, i32, i32, [0 x i64] }

; The driver blocks when its queue is full, so other Python threads may run meanwhile.
define ptr @method(ptr %self, ptr %bytes) {
  %packet = call ptr @PyBytes_AsString(ptr %bytes)
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @launch(ptr %packet)
  call void @PyEval_RestoreThread(ptr %thread)
  %wide = sext i32 %status to i64
  %result = call ptr @PyLong_FromLongLong(i64 %wide)
  ret ptr %result
}

define internal i32 @launch(ptr %packet) {
entry:
  %header = load %Packet, ptr %packet, align 1
  %context = extractvalue %Packet %header, 0
  %function = extractvalue %Packet %header, 1
  %stream = extractvalue %Packet %header, 2
  %x = extractvalue %Packet %header, 3
  %y = extractvalue %Packet %header, 4
  %z = extractvalue %Packet %header, 5
  %threads = extractvalue %Packet %header, 6
  %shared = extractvalue %Packet %header, 7
  %count = extractvalue %Packet %header, 8
  %slots = add i32 %count, 1
  %arguments = alloca ptr, i32 %slots
  %current.slot = alloca ptr
  br label %point

point:
  %i = phi i32 [0, %entry], [%next, %point]
  %argument = getelementptr %Packet, ptr %packet, i32 0, i32 9, i32 %i
  %slot = getelementptr ptr, ptr %arguments, i32 %i
  store ptr %argument, ptr %slot
  %next = add i32 %i, 1
  %more = icmp ult i32 %next, %count
  br i1 %more, label %point, label %ask

ask:
  %asked = call i32 @cuCtxGetCurrent(ptr %current.slot)
  %ask.failed = icmp ne i32 %asked, 0
  br i1 %ask.failed, label %done, label %compare

compare:  ; a new thread has no context, and another device's may be current
  %current = load ptr, ptr %current.slot
  %foreign = icmp ne ptr %current, %context
  br i1 %foreign, label %push, label %start

push:
  %pushed = call i32 @cuCtxPushCurrent(ptr %context)
  %push.failed = icmp ne i32 %pushed, 0
  br i1 %push.failed, label %done, label %start

start:
  %started = call i32 @cuLaunchKernel(ptr %function, i32 %x, i32 %y, i32 %z, i32 %threads, i32 1, i32 1,
                                      i32 %shared, ptr %stream, ptr %arguments, ptr null)
  br i1 %foreign, label %pop, label %done

pop:
  %popped = call i32 @cuCtxPopCurrent(ptr %current.slot)
  %start.failed = icmp ne i32 %started, 0
  %first.failure = select i1 %start.failed, i32 %started, i32 %popped
  br label %done

done:
  %status = phi i32 [%asked, %ask], [%pushed, %push], [%started, %start], [%first.failure, %pop]
  ret i32 %status
}
"""


@functools.cache
def launch_stub() -> Callable[[bytes], int]:
    """The stub, as a built-in function that returns the driver's status."""
    return compile_builtin(_SOURCE, ONE_ARGUMENT, driver.entry_point)
