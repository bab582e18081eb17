"""Builds a kernel's LLVM module: the entry point, and each op through the emitter for its opcode."""

from __future__ import annotations

from types import ModuleType

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.nvptx.emit import (
    atomics,
    buffers,
    control_flow,
    convert,
    debugging,
    inline_asm,
    memory,
    ptx,
    reduce,
    scan,
)
from torch_tiles.codegen.nvptx.emit.asynchronous import maps, rings, roles, stores
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.dots import in_registers, wgmma
from torch_tiles.codegen.nvptx.emit.packing import from_bits
from torch_tiles.codegen.nvptx.layouts.tensor_maps import TENSOR_MAP_BYTES
from torch_tiles.codegen.nvptx.passes.allocate_shared import Barrier
from torch_tiles.codegen.nvptx.passes.check_limits import REGISTERS_BESIDE_WGMMA
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.codegen.nvptx.passes.rewriting import within
from torch_tiles.devices import MULTIPROCESSOR_REGISTERS, WARPGROUP_SIZE
from torch_tiles.ir import OPS, DType, Op

# An op's emitter is the function `emit_<opcode>` of one of these files. Any other op is computed on demand.
_FILES: tuple[ModuleType, ...] = (atomics, buffers, control_flow, convert, debugging, inline_asm, memory, reduce, scan)
_FILES += (in_registers, wgmma, maps, rings, roles, stores)
_EMITTERS = {opcode: emit for file in _FILES for opcode in OPS if (emit := getattr(file, f"emit_{opcode}", None))}
_AMPLE_REGISTERS = 168  # of a thread: the last step in occupancy before the most, and more than most kernels take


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
    declared = _declare(kernel, name)
    if _has_registers_to_spare(kernel):
        ptx.add_attributes(declared, '"nvvm.minctasm"="1"')
    entry, start = declared.append_basic_block("entry"), declared.append_basic_block("start")
    context = Context(kernel, entry, _emit_op)
    builder = context.builder
    builder.position_at_end(start)
    for value, argument in zip(kernel.body.arguments, declared.args, strict=False):
        type_ = context.type_of(value)
        context.registers.define(value, [argument if argument.type == type_ else from_bits(builder, argument, type_)])
    context.emit_block(kernel.body)
    stores.finish(context)
    context.shared.finish()
    builder.ret_void()
    builder.position_at_end(entry)
    builder.branch(start)
    return context


def _has_registers_to_spare(kernel: KernelIR) -> bool:
    """The assembler cannot see dynamic shared memory, and would save registers for blocks that do not fit anyway.

    A kernel that waits for another wants all its early loads in flight.
    """
    blocks = kernel.arch.shared_bytes // max(1, kernel.shared_bytes)
    is_limited = blocks * kernel.threads * _AMPLE_REGISTERS <= MULTIPROCESSOR_REGISTERS
    return is_limited or _is_wide_product(kernel) or any(op.opcode == "gdc_wait" for op in kernel.body.walk())


def _is_wide_product(kernel: KernelIR) -> bool:
    """One `wgmma` in a loop, whose accumulators rule out a third block. Saving registers only lengthens that loop."""
    if kernel.roles or kernel.threads != 2 * WARPGROUP_SIZE or len(kernel.dots) != 1 or not kernel.uses_wgmma:
        return False
    (dot,) = kernel.dots
    registers = kernel.layouts[dot.result].register_count + REGISTERS_BESIDE_WGMMA
    is_looped = any(dot in within(loop) for loop in kernel.body.walk() if loop.opcode == "for")
    return is_looped and 3 * kernel.threads * registers > MULTIPROCESSOR_REGISTERS


def _declare(kernel: KernelIR, name: str) -> ll.Function:
    elements = [parameter.type for parameter in kernel.function.parameters]
    types = [llvm.memory_type(e) if isinstance(e, DType) else ptx.GLOBAL_POINTER for e in elements]
    types += [llvm.POINTER] * len(kernel.tensor_maps)
    declared = ll.Function(ll.Module(name), ll.FunctionType(llvm.VOID, types), name)
    declared.calling_convention = "ptx_kernel"
    for argument in declared.args[len(elements) :]:
        argument.attributes = _TensorMapAttributes()
    ptx.add_attributes(declared, "nounwind", f'"nvvm.reqntid"="{kernel.threads}"')
    if (blocks := kernel.cta.num_ctas * kernel.cluster) > 1:
        ptx.add_attributes(declared, f'"nvvm.cluster_dim"="{blocks},1,1"')
    if registers := (kernel.roles and kernel.roles.launch_registers) or kernel.function.options.maxnreg:
        ptx.add_attributes(declared, f'"nvvm.maxnreg"="{registers}"')
    return declared


class _TensorMapAttributes(tuple[str, ...]):
    """Passed by value, and read where it lies. llvmlite has no words for that."""

    def _to_list(self, type_: ll.Type) -> list[str]:
        return [f'byval([{TENSOR_MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"']

    def __bool__(self) -> bool:
        return True
