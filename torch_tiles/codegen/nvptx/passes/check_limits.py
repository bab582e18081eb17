"""Refuses kernels that need more threads or registers than a GPU has, with both amounts."""

from torch_tiles.codegen.nvptx.layouts.mma import wgmma_columns
from torch_tiles.codegen.nvptx.passes.kernel_ir import KernelIR
from torch_tiles.devices import MAX_REGISTERS, MAX_THREADS, MULTIPROCESSOR_REGISTERS
from torch_tiles.errors import CompilationError, ResourceError

MAX_ELEMENTS_PER_THREAD = 2048  # eight times what its registers hold
REGISTERS_BESIDE_WGMMA = 26  # the assembler refuses to work with fewer


def check_block_shape(kernel: KernelIR) -> None:
    cta, arch = kernel.cta, kernel.arch
    if cta.num_warps < 1 or cta.num_ctas < 1:
        raise CompilationError(f"num_warps={cta.num_warps} and num_ctas={cta.num_ctas} must both be at least 1")
    if cta.block_threads > MAX_THREADS:
        message = f"num_warps={cta.num_warps} is {cta.block_threads} threads, and a block has {MAX_THREADS}"
        raise ResourceError(message, hint="lower num_warps")
    if cta.num_ctas > arch.max_cluster:
        message = f"num_ctas={cta.num_ctas} is more blocks than the {arch.max_cluster} a program can have on {arch}"
        raise ResourceError(message, hint="lower num_ctas; clusters need sm_90 or newer")


def check_registers(kernel: KernelIR) -> None:
    """Most tiles may spill, but not the accumulators of one `wgmma` instruction."""
    cta, maxnreg = kernel.cta, kernel.function.options.maxnreg
    share = MULTIPROCESSOR_REGISTERS // kernel.threads // 8 * 8  # they are handed out in eights
    most = (kernel.roles and kernel.roles.consumer_registers) or min(MAX_REGISTERS, share, maxnreg or MAX_REGISTERS)
    for op, value in ((each, result) for each in kernel.body.walk() for result in each.results):
        count, shape = kernel.layouts[value].register_count, list(value.shape)
        if count > MAX_ELEMENTS_PER_THREAD:
            problem = f"a tile of shape {shape} gives each thread {count} elements"
            hint = "use smaller tiles, or raise num_warps"
            raise ResourceError(f"{problem}, and the limit is {MAX_ELEMENTS_PER_THREAD}", op.location, hint)
        if op.opcode == "wgmma" and (needed := count + REGISTERS_BESIDE_WGMMA) > most:
            option, setting = ("maxnreg", maxnreg) if most == maxnreg else ("num_warps", cta.num_warps)
            problem = f"a dot of shape {shape} needs {needed} registers a thread"
            hint = f"use smaller tiles, or raise {option}" if most in (maxnreg, MAX_REGISTERS) else "use smaller tiles"
            problem += f", and with {option}={setting} a thread has {most}"
            if wgmma_columns(cta, value.shape) // 2 + REGISTERS_BESIDE_WGMMA > most:
                raise ResourceError(problem, op.location, hint)
            if (note := f"{problem}, so it spills and is slow; {hint}") not in kernel.notes:
                kernel.notes.append(note)
