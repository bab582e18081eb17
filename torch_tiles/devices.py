"""What is known of each device: the one table that the planner, the code generator and the runtime read."""

from __future__ import annotations

from dataclasses import dataclass

from torch_tiles.errors import CompilationError

WARP_SIZE = 32
WARPGROUP_SIZE = 4 * WARP_SIZE
VECTOR_BYTES = 16  # the widest access of one thread, and so the most alignment that is worth knowing
SECTOR_BYTES = 32  # the least that a GPU's caches move
CACHE_LINE_BYTES = 128
GRID_LIMITS = (2**31 - 1, 65535, 65535)  # kept on the CPU too, so that a launch that works on one target works on all
MAX_THREADS = 1024  # in a block
MAX_REGISTERS = 255  # of a thread
MULTIPROCESSOR_REGISTERS = 65536  # one block may have them all


@dataclass(frozen=True, slots=True)
class Architecture:
    """A GPU's instruction set and limits. Its best-known card stands in for a GPU that this machine lacks."""

    number: int  # 90 for sm_90
    ptx_version: int  # the oldest that has all we emit for it
    shared_bytes: int  # that one block can have
    resident_threads: int  # on a multiprocessor
    max_cluster: int  # blocks, past the portable 8 where a whole card allows it
    multiprocessors: int  # of the best-known card
    l2_bytes: int  # of the same

    @property
    def first_toolkit(self) -> tuple[int, int]:
        """The CUDA release whose assembler first read its PTX."""
        return {80: (12, 0), 84: (12, 4), 86: (12, 8), 87: (12, 8), 88: (12, 9), 90: (13, 0)}[self.ptx_version]

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks a multiprocessor runs at once, registers aside. Each block costs 1 KiB more than it asks."""
        by_memory = (self.shared_bytes + _KIB) // (shared_bytes + _KIB)
        return min(self.resident_threads // threads, by_memory, self.resident_threads // 64)

    @property
    def has_fp8_conversions(self) -> bool:
        return self.number >= 89

    @property
    def has_fp8_mma(self) -> bool:
        """Elsewhere `mma.sync` lacks fp8, or widens it more slowly than we do."""
        return self.number in (89, 120, 121)

    @property
    def has_bf16_arithmetic(self) -> bool:
        """Atomic adds of bf16 came with it."""
        return self.number >= 90

    @property
    def has_vector_atomics(self) -> bool:
        return self.number >= 90

    @property
    def has_bulk_copies(self) -> bool:
        """The tensor memory accelerator (TMA), which also prefetches."""
        return self.number >= 90

    @property
    def has_dependent_launch(self) -> bool:
        """A kernel can start before the one before it in its stream has ended."""
        return self.number >= 90

    @property
    def has_stmatrix(self) -> bool:
        return self.number >= 90

    @property
    def has_wgmma(self) -> bool:
        """Later GPUs dropped the instruction."""
        return self.number == 90

    def __str__(self) -> str:
        return f"sm_{self.number}"


_KIB, _MIB = 1 << 10, 1 << 20
ARCHITECTURES = (
    Architecture(80, 80, 163 * _KIB, 2048, 1, 108, 40 * _MIB),  # A100
    Architecture(86, 80, 99 * _KIB, 1536, 1, 84, 6 * _MIB),  # A40
    Architecture(87, 80, 163 * _KIB, 1536, 1, 16, 4 * _MIB),  # Jetson AGX Orin
    Architecture(89, 84, 99 * _KIB, 1536, 1, 142, 96 * _MIB),  # L40S
    Architecture(90, 84, 227 * _KIB, 2048, 16, 132, 50 * _MIB),  # H100
    Architecture(100, 86, 227 * _KIB, 2048, 16, 148, 126 * _MIB),  # B200
    Architecture(103, 88, 227 * _KIB, 2048, 16, 148, 126 * _MIB),  # B300
    Architecture(110, 90, 227 * _KIB, 1536, 8, 20, 32 * _MIB),  # Jetson AGX Thor
    Architecture(120, 87, 99 * _KIB, 1536, 8, 170, 96 * _MIB),  # RTX 5090
    Architecture(121, 88, 99 * _KIB, 1536, 8, 48, 24 * _MIB),  # GB10
)


def architecture(number: int) -> Architecture:
    """A GPU that is not listed runs the PTX of the newest one before it."""
    older = [each for each in ARCHITECTURES if each.number <= number]
    if not older:
        raise CompilationError(f"sm_{number} is too old: kernels need {ARCHITECTURES[0]} or newer")
    return older[-1]


@dataclass(frozen=True, slots=True)
class Rates:
    """What a multiprocessor or a core does in a microsecond, for estimates of products. Only their ratios decide."""

    memory_bytes: float
    cache_bytes: float  # from L2, where each program finds the inputs
    unpacked_weights: float
    lane_products: float  # multiply-adds of a generated kernel
    tensor_products: float
    library_memory_bytes: float
    library_wide_products: float  # in fp32 or fp64
    library_narrow_products: float
    launch: float  # microseconds from one generated kernel's last load to the next one's first
    library_launch: float  # longer, since nothing overlaps it and it often has a second kernel
    library_issue: float  # the host takes this long to issue the call, so small calls follow no faster


@dataclass(frozen=True, slots=True)
class InstructionRates:
    products: float
    converted_weights: float  # from codes; `wgmma` waits for them, where `mma` runs beside


@dataclass(frozen=True, slots=True)
class TileRates:
    """The same for products of few rows on the tensor cores. A program's time is the sum of what these give."""

    program_memory_bytes: float  # the most that one program's stages can draw
    cache_bytes: float
    mma: InstructionRates
    wgmma: InstructionRates
    finished_sums: float
    partial_sums: float  # that the whole device stores, and then adds in a second kernel
    iteration: float  # microseconds for its barrier
    iteration_of_one_row: float  # whose inputs are too few to be copied ahead


@dataclass(frozen=True, slots=True)
class WarpgroupRates:
    """The same for large products, which run as `wgmma` behind the copy engine."""

    memory_bytes: float
    operand_bytes: float  # from L2
    products: float  # multiply-adds of 16 bits
    instructions: float  # of an epilogue
    tile_bytes: float  # that an epilogue exchanges with the copy engine
    launch: float


GPU_RATES = Rates(32e3, 58e3, 35e3, 120e3, 1.2e6, 30.5e3, 200e3, 2.6e6, 1.5, 2.7, 12)  # measured on an H200
CPU_RATES = Rates(10e3, 40e3, 3e3, 8e3, 0, 10e3, 30e3, 30e3, 3, 5, 0)  # with AVX-512
_MMA_RATES, _WGMMA_RATES = InstructionRates(2.2e6, 117e3), InstructionRates(11e6, 30e3)
TILE_RATES = TileRates(99e3, 158e3, _MMA_RATES, _WGMMA_RATES, 22e3, 770e3, 0.027, 0.22)  # fitted on an H200, to 8%
WARPGROUP_RATES = WarpgroupRates(22e3, 87e3, 3.1e6, 300e3, 65e3, 2.0)  # fitted on an H100
