"""From a function of the tile IR to PTX."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import binding

from torch_tiles.codegen import llvm
from torch_tiles.codegen.nvptx import libdevice, targets
from torch_tiles.codegen.nvptx.emit.kernel import emit_kernel
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.passes.assign_layouts import LaidOut, assign_layouts
from torch_tiles.codegen.nvptx.passes.merge_accesses import merge_accesses
from torch_tiles.codegen.nvptx.passes.merge_reductions import merge_reductions
from torch_tiles.errors import CompilationError, ResourceError
from torch_tiles.ir import Function

MAX_ELEMENTS_PER_THREAD = 2048  # eight times what its registers hold
_REGISTERS_BESIDE_WGMMA = 26  # the assembler refuses to work with fewer
_RESERVED_NAMES = ("vprintf", "WARP_SZ", "text", "function_name", "inlined_at")


@dataclass(frozen=True, slots=True)
class PtxKernel:
    name: str
    llvm_ir: str
    ptx: str
    shared_bytes: int  # all of it dynamic
    threads: int  # in a block
    num_ctas: int


def compile_function(function: Function, arch: int) -> PtxKernel:
    """`function` has been through `ir.passes.optimize`, and is left as it is. `arch` is 90 for sm_90."""
    target, cta = targets.architecture(arch), BlockShape(function.options.num_warps, function.options.num_ctas)
    _check_block_shape(cta, arch)
    name = llvm.symbol_name(function.name)
    name = f"kernel_{name}" if name in _RESERVED_NAMES else name

    code = assign_layouts(merge_accesses(function), cta, target.number)
    merge_reductions(code, code.body)
    _check_tiles(code)
    _check_accumulators(code, cta, function.options.maxnreg)
    emitted = emit_kernel(function, code, name, cta, target.number)
    if emitted.shared.size > target.shared_bytes:
        message = f"{name} needs {emitted.shared.size} bytes of shared memory, and sm_{arch} has {target.shared_bytes}"
        pipelined = any(op.attributes.get("pipelined") for op in code.body.walk())
        hint = "lower num_stages, or use smaller tiles" if pipelined else "use smaller tiles"
        raise ResourceError(message, emitted.shared.grown_at, hint)

    machine, context = targets.target_machine(target, code.uses_wgmma), binding.create_context()
    source, calls = emitted.builder.module, emitted.arithmetic.library_calls
    source.triple, source.data_layout = targets.TRIPLE, str(machine.target_data)
    with binding.parse_assembly(str(source), context) as module:
        module.verify()
        if calls:
            libdevice.link(module, calls, target, context)
            targets.run_passes(module, machine, "always_inliner", "global_dead_code_eliminate")
        targets.run_passes(module, machine, "aggressive_dce", "simplify_cfg", "instruction_combine")
        llvm_ir, ptx = str(module), machine.emit_assembly(module)
    return PtxKernel(name, llvm_ir, ptx, emitted.shared.size, cta.block_threads, cta.num_ctas)


def _check_block_shape(cta: BlockShape, arch: int) -> None:
    if cta.num_warps < 1 or cta.num_ctas < 1:
        raise CompilationError(f"num_warps={cta.num_warps} and num_ctas={cta.num_ctas} must both be at least 1")
    if cta.block_threads > targets.MAX_THREADS:
        message = f"num_warps={cta.num_warps} is {cta.block_threads} threads, and a block has {targets.MAX_THREADS}"
        raise ResourceError(message, hint="lower num_warps")
    most = targets.MAX_CLUSTER if arch >= targets.FIRST_CLUSTER_ARCH else 1
    if cta.num_ctas > most:
        message = f"num_ctas={cta.num_ctas} asks for more blocks than the {most} that a program can have on sm_{arch}"
        raise ResourceError(message, hint=f"lower num_ctas; clusters need sm_{targets.FIRST_CLUSTER_ARCH} or newer")


def _check_accumulators(code: LaidOut, cta: BlockShape, maxnreg: int | None) -> None:
    """Those of a `wgmma` cannot spill while it runs."""
    shared_out = targets.BLOCK_REGISTERS // cta.block_threads // 8 * 8
    most = min(targets.MAX_REGISTERS, shared_out, maxnreg or targets.MAX_REGISTERS)
    for op, plan in code.dots.items():
        if op.opcode == "wgmma" and (needed := plan.total.register_count + _REGISTERS_BESIDE_WGMMA) > most:
            limit = f"maxnreg={maxnreg}" if most == maxnreg else f"num_warps={cta.num_warps}"
            message = (
                f"a dot of shape {list(op.result.shape)} needs {needed} registers a thread, "
                f"and with {limit} a thread has {most}"
            )
            other = "maxnreg" if most == maxnreg else "num_warps" if most == targets.MAX_REGISTERS else None
            raise ResourceError(message, op.location, "use smaller tiles" + (f", or raise {other}" if other else ""))


def _check_tiles(code: LaidOut) -> None:
    for op in code.body.walk():
        for value in op.results:
            if (count := code.layouts[value].register_count) > MAX_ELEMENTS_PER_THREAD:
                message = (
                    f"a tile of shape {list(value.shape)} gives each thread {count} elements, "
                    f"and the limit is {MAX_ELEMENTS_PER_THREAD}"
                )
                raise ResourceError(message, op.location, "use smaller tiles, or raise num_warps")
