"""The native entry point, which runs a grid of programs on PyTorch's OpenMP threads.

    i32 launch(grid_x, grid_y, grid_z, threads, *parameters)

returns 0, the number of the assert that failed, or OUT_OF_MEMORY. Each thread has its own scratch memory and takes
runs of programs from one counter, in order: a program may wait for an earlier one, never for a later one.
"""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.cpu.loops import Loops
from torch_tiles.codegen.cpu.scratch import CACHE_LINE
from torch_tiles.codegen.llvm import I8, I32, I64, POINTER, VOID

ENTRY_POINT = "launch"
OUT_OF_MEMORY = -1
_LARGEST_STACK_SCRATCH = 64 * 1024
# Enough to even out threads that start late or are interrupted, and few enough to leave long runs to the prefetcher.
_RUNS_PER_THREAD = 8
# What the threads share starts with the next program, the length of a run and the fault. The arguments follow.
_STATE = (I64, I64, I32)


def emit_entry_point(program: ll.Function, scratch_bytes: int) -> None:
    parameters = [argument.type for argument in program.args[8:]]
    shared_type = ll.LiteralStructType([*_STATE, I32, I32, I32, *parameters])
    worker = _emit_worker(program, shared_type, scratch_bytes)
    function = ll.Function(program.module, ll.FunctionType(I32, [I32] * 4 + parameters), ENTRY_POINT)
    function.attributes.add("nounwind")
    builder = ll.IRBuilder(function.append_basic_block())
    grid, threads, arguments = function.args[:3], function.args[3], function.args[4:]
    shared = builder.alloca(shared_type)
    shared.type = POINTER
    total = _program_count(builder, grid)
    alone = builder.or_(builder.icmp_signed("<=", threads, I32(1)), builder.icmp_signed("<=", total, I64(1)))
    runs = builder.mul(builder.zext(llvm.intrinsic(builder, "smax", threads, I32(1)), I64), I64(_RUNS_PER_THREAD))
    run = builder.select(alone, total, builder.add(builder.udiv(total, runs), I64(1)))
    fields = _fields(builder, shared, shared_type)
    for field, value in zip(fields, [I64(0), run, I32(0), *grid, *arguments], strict=True):
        builder.store(value, field)
    with builder.if_else(alone) as (inline, pooled):
        with inline:
            builder.call(worker, [shared])
        with pooled:
            # Never fewer threads than asked for: libgomp would end the others, and start them again for PyTorch.
            llvm.call(builder, "GOMP_parallel", VOID, worker, shared, threads, I32(0))
    builder.ret(builder.load(fields[2], typ=I32))


def _fields(builder: ll.IRBuilder, shared: ll.Value, shared_type: ll.LiteralStructType) -> list[ll.Value]:
    return [builder.gep(shared, [I32(0), I32(i)], source_etype=shared_type) for i in range(len(shared_type.elements))]


def _program_count(builder: ll.IRBuilder, grid: list[ll.Value]) -> ll.Value:
    x, y, z = (builder.zext(size, I64) for size in grid)
    return builder.mul(builder.mul(x, y), z)


def _emit_worker(program: ll.Function, shared_type: ll.LiteralStructType, scratch_bytes: int) -> ll.Function:
    worker = ll.Function(program.module, ll.FunctionType(VOID, [POINTER]), "worker")
    worker.linkage = "internal"
    worker.attributes.add("nounwind")
    loops = Loops(worker)
    builder = loops.builder
    counter, run_field, fault, *fields = _fields(builder, worker.args[0], shared_type)
    arguments = [builder.load(f, typ=t) for f, t in zip(fields, shared_type.elements[len(_STATE) :], strict=True)]
    run, total = builder.load(run_field, typ=I64), _program_count(builder, arguments[:3])
    on_heap = scratch_bytes > _LARGEST_STACK_SCRATCH
    if on_heap:
        scratch = llvm.call(builder, "aligned_alloc", POINTER, I64(CACHE_LINE), I64(scratch_bytes))
        with builder.if_then(builder.icmp_unsigned("==", scratch, POINTER(None)), likely=False):
            builder.atomic_rmw("xchg", fault, I32(OUT_OF_MEMORY), "monotonic")
            builder.ret_void()
    else:
        scratch = loops.variable(ll.ArrayType(I8, scratch_bytes))
        scratch.align = CACHE_LINE
    take, work, done = (builder.append_basic_block(name) for name in ("take", "work", "finished"))
    builder.branch(take)
    builder.position_at_end(take)
    start = builder.atomic_rmw("add", counter, run, "monotonic")
    builder.cbranch(builder.icmp_unsigned("<", start, total), work, done)
    builder.position_at_end(work)
    with loops.count(start, llvm.intrinsic(builder, "umin", builder.add(start, run), total)) as number:
        healthy = builder.append_basic_block("healthy")
        builder.cbranch(
            builder.icmp_unsigned("==", builder.load_atomic(fault, "monotonic", 4, typ=I32), I32(0)), healthy, done
        )
        builder.position_at_end(healthy)
        width, height = (builder.zext(size, I64) for size in arguments[:2])
        row = builder.udiv(number.value, width)
        ids = builder.urem(number.value, width), builder.urem(row, height), builder.udiv(row, height)
        builder.call(program, [scratch, fault, *(builder.trunc(each, I32) for each in ids), *arguments])
    builder.branch(take)
    builder.position_at_end(done)
    if on_heap:
        llvm.call(builder, "free", VOID, scratch)
    loops.finish()
    return worker
