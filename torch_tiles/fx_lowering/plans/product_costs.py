"""Estimates how long a matrix product takes as a generated kernel, and as a library call."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torch_tiles.devices import CPU_RATES, GPU_RATES, VECTOR_BYTES, Rates
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Access
from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans import contraction, tensor_core_tiles
from torch_tiles.fx_lowering.plans.contraction import MOST_ROWS
from torch_tiles.fx_lowering.plans.extents import MOST_LANE_ROWS, Extents
from torch_tiles.fx_lowering.plans.footprint import bytes_moved
from torch_tiles.kernels.common import dot_precision
from torch_tiles.runtime import Target

_FEWEST_WEIGHTS = 1 << 16  # a smaller product would not repay the time to compile its kernel
_SHORTEST_DEPTH = 64  # with less, a program spends longer on its sums' ends than on their terms
_LONGEST_HELD_ROW = 8192  # of the inputs: 64 registers for each thread of four warps
_RAGGED_SLOWDOWN = 3  # weights that load one by one take eight times the instructions, and no pipeline
_MOST_DENSE_ROWS = 64  # with more, we gain only the microsecond by which the library is slower to start
_LONGEST_WITH_MANY_ROWS = 4  # microseconds; after that its faster loop makes up for it
# However few the columns, one of the library's programs on a GPU must step through the depth. These are the depth that
# it takes in a microsecond, and the most that it is given.
_LIBRARY_DEPTHS = 1100, 3072
_LIBRARY_WIDE_DEPTHS = 150, 1024  # without the tensor cores
_CPU_CORES = 8  # whatever the threads, so that bits never change


def _rates(target: Target) -> tuple[Rates, int]:
    """With the number of cores."""
    return (GPU_RATES, target.multiprocessors) if target.is_gpu else (CPU_RATES, _CPU_CORES)


def may_use_tensor_cores(dtype: torch.dtype) -> bool:
    """fp32 may as TF32, if PyTorch's settings allow it."""
    return dtype in (torch.float16, torch.bfloat16) or (dtype == torch.float32 and dot_precision(dtype) == "tf32")


def why_not_generated(nest: Contraction, hinted: SizeValues, target: Target) -> str | None:
    extents = Extents(nest, hinted, target)
    if extents.rows > MOST_ROWS:
        return f"it has more than {MOST_ROWS} rows"
    if extents.depth < _SHORTEST_DEPTH:
        return "it is small"
    return None


def is_small(nest: Contraction, hinted: SizeValues) -> bool:
    return math.prod(hinted(axis.size) for axis in (*nest.roles.columns, *nest.roles.depth)) < _FEWEST_WEIGHTS


def why_not_dense(nest: Contraction, is_among_many: bool, hinted: SizeValues, target: Target) -> str | None:
    """Here a generated kernel wins only if the library would need the weights widened in memory first."""
    if any(type(axis.size) is not int for axis in nest.roles.rows):
        return "another call may have many rows"
    has_many_rows = target.is_gpu and Extents(nest, hinted, target).rows > _MOST_DENSE_ROWS
    longest = GPU_RATES.library_issue if is_among_many else _LONGEST_WITH_MANY_ROWS
    if has_many_rows and generated_time(nest, hinted, target) > longest:
        return f"with more than {_MOST_DENSE_ROWS} rows it is as fast on weights this large"
    return None


def may_compute_inputs(nest: Contraction, hinted: SizeValues, target: Target) -> bool:
    """Whether each program can afford to compute the inputs, with a whole row in its registers for a norm."""
    extents = Extents(nest, hinted, target)
    is_static = all(type(axis.size) is int for axis in nest.axes)
    is_short = extents.rows <= MOST_LANE_ROWS and extents.depth * extents.terms <= _LONGEST_HELD_ROW
    # On the tensor cores eight lanes would repeat the arithmetic, and by column each part of the depth the whole norm.
    return target.is_gpu and is_static and is_short and not extents.suits_tensor_cores and not nest.is_by_column


def generated_time(nest: Contraction, hinted: SizeValues, target: Target) -> float:
    """In microseconds, for a contraction whose codes are unrolled."""
    extents, (rates, cores) = Extents(nest, hinted, target), _rates(target)
    if extents.suits_tensor_cores and extents.packed == 1:
        return tensor_core_tiles.estimated_time([extents], tensor_core_tiles.choose([extents]))
    plan = contraction.plan(nest, hinted, target)
    blocks = {dim.name: dim.block for dim in plan.dims}
    row_blocks, column_blocks = (
        math.ceil(extents.rows / blocks.get("row", 1)),
        math.ceil(extents.columns / blocks["column"]),
    )
    depth = extents.depth * extents.terms
    weights = extents.width * depth * row_blocks
    cached = (
        extents.weight_bytes * row_blocks + extents.batch * column_blocks * extents.rows * depth * nest.dtype.itemsize
    )
    multiplying = weights * blocks.get("row", 1) / (rates.tensor_products if plan.slices else rates.lane_products)
    unpacking = weights / rates.unpacked_weights if extents.packed > 1 else 0
    on_each_core = max(cached / rates.cache_bytes, multiplying + unpacking)
    busy = min(cores, plan.programs(hinted))
    launches = 2 if plan.looped and plan.looped.parts > 1 else 1
    # Half of the cores can still take all that memory gives.
    from_memory = extents.weight_bytes / rates.memory_bytes / min(cores, 2 * busy)
    slowdown = _RAGGED_SLOWDOWN if target.is_gpu and extents.weight_alignment < VECTOR_BYTES else 1
    return launches * rates.launch + max(from_memory, on_each_core / busy) * slowdown


def library_time(
    nest: Contraction, before: Sequence[Nest], after: int, is_among_many: bool, hinted: SizeValues, target: Target
) -> float:
    """With the nests `before` it that store its weights, and a number of small kernels `after` it."""
    extents, (rates, cores) = Extents(nest, hinted, target), _rates(target)
    products = extents.batch * extents.rows * extents.columns * extents.depth
    is_narrow = may_use_tensor_cores(nest.dtype) if target.is_gpu else nest.dtype.itemsize == 2
    rate = rates.library_narrow_products * 2 / nest.dtype.itemsize if is_narrow else rates.library_wide_products
    work = max(extents.weight_bytes / rates.library_memory_bytes, products / rate) / cores
    if target.is_gpu:
        depth_rate, longest = _LIBRARY_DEPTHS if is_narrow or extents.rows == 1 else _LIBRARY_WIDE_DEPTHS
        work = max(work, min(extents.depth, longest) / depth_rate)
    call = rates.library_launch + work
    if is_among_many and target.is_gpu:  # the next kernel cannot start early either, and the host may fall behind
        call = max(call + rates.launch, rates.library_issue)
    accesses = [a for each in before for a in (*each.loads, *(Access(s.buffer, s.index) for s in each.stores))]
    stored = sum(bytes_moved(access, hinted) for access in accesses) / rates.memory_bytes
    return call + (len(before) + after) * rates.launch + stored / cores
