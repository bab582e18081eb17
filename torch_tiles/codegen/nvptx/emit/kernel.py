"""Builds a kernel's LLVM module: the entry point, and each op through the emitter for its opcode."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.nvptx.emit import buffers, ptx
from torch_tiles.codegen.nvptx.emit.atomics import emit_atomic
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.control_flow import emit_for, emit_if, emit_while
from torch_tiles.codegen.nvptx.emit.convert import emit_convert, emit_gather
from torch_tiles.codegen.nvptx.emit.debugging import emit_assert, emit_print
from torch_tiles.codegen.nvptx.emit.dot import emit_dot
from torch_tiles.codegen.nvptx.emit.inline_asm import emit_inline_asm
from torch_tiles.codegen.nvptx.emit.memory import emit_load, emit_store
from torch_tiles.codegen.nvptx.emit.packing import from_bits
from torch_tiles.codegen.nvptx.emit.prefetch import emit_prefetch
from torch_tiles.codegen.nvptx.emit.reduce import emit_reduce
from torch_tiles.codegen.nvptx.emit.scan import emit_scan
from torch_tiles.codegen.nvptx.emit.wgmma import emit_wait_dots, emit_wgmma
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.passes.assign_layouts import LaidOut
from torch_tiles.codegen.nvptx.passes.place_barriers import BLOCK, CLUSTER
from torch_tiles.ir import DType, Function, Op

_EMITTERS: dict[str, Callable[[Context, Op], None]] = {
    "load": emit_load,
    "store": emit_store,
    "prefetch": emit_prefetch,
    "atomic": emit_atomic,
    "atomic_cas": emit_atomic,
    "convert": emit_convert,
    "gather": emit_gather,
    "reduce": emit_reduce,
    "scan": emit_scan,
    "dot": emit_dot,
    "wgmma": emit_wgmma,
    "wait_dots": emit_wait_dots,
    "allocate": buffers.emit_allocate,
    "release": buffers.emit_release,
    "copy": buffers.emit_copy,
    "commit_copies": buffers.emit_commit_copies,
    "wait_copies": buffers.emit_wait_copies,
    "write_shared": buffers.emit_write_shared,
    "read_shared": buffers.emit_read_shared,
    "for": emit_for,
    "while": emit_while,
    "if": emit_if,
    "inline_asm": emit_inline_asm,
    "assert": emit_assert,
    "print": emit_print,
    "barrier": lambda context, op: context.barriers.emit(CLUSTER if context.cta.num_ctas > 1 else BLOCK),
}


def _emit_op(context: Context, op: Op) -> None:
    registers = context.registers
    if op.opcode in _EMITTERS:
        shared, size, grown_at = context.shared, context.shared.size, context.shared.grown_at
        _EMITTERS[op.opcode](context, op)
        if shared.size > size and shared.grown_at is grown_at:  # else an op in its regions did it
            shared.grown_at = op.location
    elif op.opcode in ("program_id", "num_programs"):
        registers.define(op.result, [getattr(context.thread, op.opcode)(op.attributes["axis"])])
    else:
        registers.defer(op)
        if op.opcode == "extern" and not op.attributes.get("pure", True):
            registers.all(op.result)


def emit_kernel(function: Function, code: LaidOut, name: str, cta: BlockShape, arch: int) -> Context:
    """The context, whose builder holds the finished module."""
    kernel = _declare(function, name, cta)
    entry, start = kernel.append_basic_block("entry"), kernel.append_basic_block("start")
    context = Context(function, code, cta, arch, entry, _emit_op)
    builder = context.builder
    builder.position_at_end(start)
    for value, argument in zip(code.body.arguments, kernel.args, strict=True):
        type_ = context.type_of(value)
        context.registers.define(value, [argument if argument.type == type_ else from_bits(builder, argument, type_)])
    context.emit_block(code.body)
    context.shared.finish()
    context.barriers.finish()
    builder.ret_void()
    builder.position_at_end(entry)
    builder.branch(start)
    return context


def _declare(function: Function, name: str, cta: BlockShape) -> ll.Function:
    elements = [parameter.type for parameter in function.parameters]
    types = [llvm.memory_type(e) if isinstance(e, DType) else ptx.GLOBAL_POINTER for e in elements]
    kernel = ll.Function(ll.Module(name), ll.FunctionType(llvm.VOID, types), name)
    kernel.calling_convention = "ptx_kernel"
    ptx.add_attributes(kernel, "nounwind", f'"nvvm.reqntid"="{cta.block_threads}"')
    if cta.num_ctas > 1:
        ptx.add_attributes(kernel, f'"nvvm.cluster_dim"="{cta.num_ctas},1,1"')
    if function.options.maxnreg is not None:
        ptx.add_attributes(kernel, f'"nvvm.maxnreg"="{function.options.maxnreg}"')
    return kernel
