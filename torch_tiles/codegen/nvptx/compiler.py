"""From a function of the tile IR to PTX: the passes below, then emission of LLVM IR, then LLVM."""

from __future__ import annotations

import functools
import logging
import math
from dataclasses import dataclass, replace

from llvmlite import binding

from torch_tiles import devices
from torch_tiles.codegen import llvm
from torch_tiles.codegen.nvptx import libdevice
from torch_tiles.codegen.nvptx.emit.kernel import emit_kernel
from torch_tiles.codegen.nvptx.layouts.registers import BlockShape
from torch_tiles.codegen.nvptx.layouts.tensor_maps import TensorMap
from torch_tiles.codegen.nvptx.passes.allocate_shared import allocate_shared, plan_exchanges
from torch_tiles.codegen.nvptx.passes.assign_layouts import assign_layouts
from torch_tiles.codegen.nvptx.passes.buffer_lifetimes import free_slots, release_buffers, wait_for_copies
from torch_tiles.codegen.nvptx.passes.carry_offsets import carry_offsets
from torch_tiles.codegen.nvptx.passes.check_limits import check_block_shape, check_registers
from torch_tiles.codegen.nvptx.passes.choose_bulk_copies import choose_bulk_copies, plan_boxes
from torch_tiles.codegen.nvptx.passes.issue_early import issue_early, merge_conversions
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR, analyze_indices
from torch_tiles.codegen.nvptx.passes.load_ahead import load_ahead
from torch_tiles.codegen.nvptx.passes.merge_accesses import merge_accesses
from torch_tiles.codegen.nvptx.passes.merge_reductions import flatten_reductions, merge_reductions
from torch_tiles.codegen.nvptx.passes.pipeline import pipeline_loops
from torch_tiles.codegen.nvptx.passes.place_barriers import drop_final_acquire, merge_fences, place_barriers
from torch_tiles.codegen.nvptx.passes.place_waits import place_waits
from torch_tiles.codegen.nvptx.passes.rewriting import copy_block
from torch_tiles.codegen.nvptx.passes.specialize_warps import specialize_warps
from torch_tiles.codegen.nvptx.passes.split_among_blocks import split_among_blocks
from torch_tiles.codegen.nvptx.passes.stage_bulk_stores import stage_bulk_stores
from torch_tiles.codegen.nvptx.passes.stage_operands import accumulate_in_dots, stage_operands
from torch_tiles.codegen.nvptx.passes.stage_rereads import stage_rereads
from torch_tiles.errors import ResourceError
from torch_tiles.ir import Function
from torch_tiles.stages import Stages

PASSES = (
    split_among_blocks,
    choose_bulk_copies,
    merge_accesses,
    accumulate_in_dots,
    carry_offsets,
    analyze_indices,
    stage_rereads,
    stage_operands,
    pipeline_loops,
    specialize_warps,
    issue_early,
    release_buffers,
    free_slots,
    wait_for_copies,
    place_waits,
    assign_layouts,
    merge_conversions,
    flatten_reductions,
    merge_reductions,
    load_ahead,
    check_registers,
    drop_final_acquire,
    plan_exchanges,
    allocate_shared,
    stage_bulk_stores,
    plan_boxes,
    place_barriers,
    merge_fences,
)
_log = logging.getLogger(__name__)
_TRIPLE = "nvptx64-nvidia-cuda"
_RESERVED_NAMES = ("vprintf", "WARP_SZ", "text", "function_name", "inlined_at")


@dataclass(frozen=True, slots=True)
class PtxKernel:
    name: str
    llvm_ir: str
    ptx: str
    shared_bytes: int  # all of it dynamic
    threads: int  # in a block
    num_ctas: int
    starts_early: bool  # by programmatic dependent launch
    tensor_maps: tuple[TensorMap, ...]  # parameters that follow the function's own
    notes: tuple[str, ...]  # what the kernel asked for and did not get, and why


def compile_function(function: Function, arch: int) -> PtxKernel:
    """`function` has been through `ir.passes.optimize`, and is left as it is. `arch` is 90 for sm_90."""
    stages = Stages(f"{function.name}.sm_{arch}")
    kernel = _run_passes(function, devices.architecture(arch), stages)
    name = llvm.symbol_name(function.name)
    name = f"kernel_{name}" if name in _RESERVED_NAMES else name
    emitted = emit_kernel(kernel, name)
    machine, context = (
        _target_machine(kernel.arch, kernel.uses_wgmma or kernel.cluster > 1 or bool(kernel.made_maps)),
        binding.create_context(),
    )
    source, calls = emitted.builder.module, emitted.arithmetic.library_calls
    source.triple, source.data_layout = _TRIPLE, str(machine.target_data)
    stages.show("emitted", source.__str__, "ll")
    with binding.parse_assembly(str(source), context) as module:
        module.verify()
        if calls:
            libdevice.link(module, calls, _target_machine(kernel.arch, False), context)
            llvm.run_passes(module, machine, "always_inliner", "global_dead_code_eliminate")
        llvm.run_passes(module, machine, "aggressive_dce", "simplify_cfg", "instruction_combine")
        llvm_ir, ptx = str(module), machine.emit_assembly(module)
    stages.show("optimized", lambda: llvm_ir, "ll")
    stages.show("ptx", lambda: ptx, "ptx")
    starts_early = function.options.launch_pdl and kernel.arch.has_dependent_launch
    launch = kernel.shared_bytes, kernel.threads, function.options.num_ctas, starts_early
    return PtxKernel(name, llvm_ir, ptx, *launch, tuple(kernel.tensor_maps), tuple(kernel.notes))


def _run_passes(function: Function, arch: devices.Architecture, stages: Stages) -> KernelIR:
    """If shared memory is short, try again with fewer slots in each ring, and at last with no buffers at all."""
    cta, max_slots = BlockShape(function.options.num_warps, function.options.num_ctas), math.inf
    while True:
        kernel = KernelIR(replace(function, body=copy_block(function.body, {})), cta, arch, max_slots)
        check_block_shape(kernel)
        stages.show("tile_ir", kernel.print)
        try:
            stages.run(PASSES, kernel, KernelIR.print, KernelIR.verify)
            return kernel
        except ResourceError:
            slots = max((buffer.slots for buffer in kernel.buffers), default=0)
            if not 0 < slots <= max_slots:
                raise
            max_slots = slots - 1
            _log.info("%s does not fit shared memory: trying %d slots a buffer", function.name, max_slots)


@functools.cache
def _target() -> binding.Target:
    llvm.initialize()
    # Without this, libdevice's square roots are approximate.
    binding.set_option("torch_tiles", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")
    # Otherwise the parser verifies a module that has line tables, and ends the process if it is broken.
    binding.set_option("torch_tiles", "-disable-auto-upgrade-debug-info")
    return binding.Target.from_triple(_TRIPLE)


@functools.cache
def _target_machine(arch: devices.Architecture, exclusive: bool) -> binding.TargetMachine:
    """With `exclusive`, it has the instructions that no later GPU has, and its code runs on none of those."""
    return _target().create_target_machine(f"{arch}{'a' if exclusive else ''}", f"+ptx{arch.ptx_version}", opt=2)
