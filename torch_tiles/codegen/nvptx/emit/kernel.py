"""Builds a kernel's LLVM module: the entry point, and each op through the emitter for its opcode."""

from __future__ import annotations

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.nvptx.emit import (
    atomics,
    buffers,
    control_flow,
    convert,
    debugging,
    dot,
    inline_asm,
    memory,
    ptx,
    reduce,
    scan,
    wgmma,
)
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import from_bits
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.passes.allocate_shared import Barrier
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.ir import OPS, DType, Function, Op

# An op's emitter is the function `emit_<opcode>` of one of these files. Any other op is computed on demand.
_FILES = (atomics, buffers, control_flow, convert, debugging, dot, inline_asm, memory, reduce, scan, wgmma)
_EMITTERS = {opcode: emit for file in _FILES for opcode in OPS if (emit := getattr(file, f"emit_{opcode}", None))}


def _emit_op(context: Context, op: Op) -> None:
    registers = context.registers
    if op.opcode in _EMITTERS:
        _EMITTERS[op.opcode](context, op)
    elif op.opcode == "barrier":
        context.shared.barrier(Barrier(**op.attributes))
    elif op.opcode in ("program_id", "num_programs"):
        registers.define(op.result, [getattr(context.thread, op.opcode)(op.attributes["axis"])])
    elif op.results:
        registers.defer(op)
        if op.opcode == "extern" and not op.attributes.get("pure", True):
            registers.all(op.result)


def emit_kernel(kernel: KernelIR, name: str) -> Context:
    """The context, whose builder holds the finished module."""
    declared = _declare(kernel.function, name, kernel.cta)
    entry, start = declared.append_basic_block("entry"), declared.append_basic_block("start")
    context = Context(kernel, entry, _emit_op)
    builder = context.builder
    builder.position_at_end(start)
    for value, argument in zip(kernel.body.arguments, declared.args, strict=True):
        type_ = context.type_of(value)
        context.registers.define(value, [argument if argument.type == type_ else from_bits(builder, argument, type_)])
    context.emit_block(kernel.body)
    context.shared.finish()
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
