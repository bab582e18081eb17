"""The layouts of a dot's three operands, and the instruction that they are laid out for.

One `mma.sync.m16n8k16` multiplies 16 x 16 by 16 x 8 in a warp. Lane l holds, with g = l // 4 and t = l % 4:

    a             rows g and g + 8, columns 2t, 2t + 1, 2t + 8 and 2t + 9
    b             column g, rows 2t, 2t + 1, 2t + 8 and 2t + 9
    accumulator   rows g and g + 8, columns 2t and 2t + 1

Other operand widths change only how many neighbours along k fill a 32-bit register. Warps split the rows and the
columns of the result, and further registers repeat the pattern. Blocks of a cluster are replicas.

`wgmma` has the same fragments, with four neighbouring warps under one another and their columns side by side.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

from torch_tiles.codegen.nvptx.layouts.registers import LANE_DIGITS, BlockShape, Digit, Layout, LayoutBuilder
from torch_tiles.devices import CACHE_LINE_BYTES, WARP_SIZE, Architecture
from torch_tiles.ir import DType, Op, Shape, Value, constant_of
from torch_tiles.ir.types import bfloat16, float8e4nv, float8e5, float16, float32, int8, int32, uint8

_MMA_TYPES = {
    float16: "f16",
    bfloat16: "bf16",
    float32: "tf32",
    int8: "s8",
    uint8: "u8",
    float8e4nv: "e4m3",
    float8e5: "e5m2",
}
_FMA_RUN = 4  # columns of fp32, which are one vector

DEPTH_BYTES = 32  # of k, in one instruction
WGMMA_ROWS = 64
WARPGROUP_POSITION = LANE_DIGITS + 2  # the first thread digit that tells warpgroups, of four warps each, apart
_WGMMA_COLUMNS = range(256, 0, -16)


@dataclass(frozen=True)
class DotPlan:
    a: Layout
    b: Layout
    total: Layout
    dtypes: tuple[DType, DType, DType]  # that the three are computed in
    instruction: str | None  # None for plain multiply-adds
    run: int = 1  # neighbours along k that a lane of `mma.sync` holds


def is_zero(value: Value) -> bool:
    """Whether all its bits are known to be."""
    while value.producer is not None and value.producer.opcode in ("cast", "broadcast", "expand_dims"):
        value = value.producer.operands[0]
    number = constant_of(value)
    return number == 0 and math.copysign(1, number) > 0


def _factor_types(op: Op, arch: Architecture) -> tuple[DType, DType]:
    a, b = op.operands[0].dtype, op.operands[1].dtype
    # Where the assembler itself widens an fp8 `mma.sync`, it miscompiles operands that are constant.
    is_native = arch.has_fp8_mma and a in _MMA_TYPES and b in _MMA_TYPES
    return (float16, float16) if a.is_fp8() and b.is_fp8() and not is_native else (a, b)


def runs_on_tensor_cores(op: Op, arch: Architecture) -> bool:
    (a, b), total = _factor_types(op, arch), op.result.dtype
    one_family = a == b or (a.bits == b.bits == 8 and a.is_int() == b.is_int())
    fits = total.bits <= 32 and total.is_int() == a.is_int()
    exact = a == float32 and op.attributes.get("precision") not in ("tf32", "tf32x3")
    return a in _MMA_TYPES and b in _MMA_TYPES and one_family and fits and not exact


def is_split(op: Op) -> bool:
    """Whether each operand is taken as two TF32 terms, and the dot as three products of them."""
    return op.operands[0].dtype == float32 and op.attributes.get("precision") == "tf32x3"


def suits_wgmma(op: Op, cta: BlockShape, arch: Architecture) -> bool:
    """It takes whole instructions only: an element of padding in shared memory would be summed like any other."""
    (a, b, total), shape = op.operands, op.result.shape
    if not arch.has_wgmma or cta.num_warps % 4 or len(shape) != 2 or not runs_on_tensor_cores(op, arch):
        return False
    whole = shape[0] % WGMMA_ROWS == shape[1] % _WGMMA_COLUMNS[-1] == a.shape[1] * a.dtype.itemsize % DEPTH_BYTES == 0
    return (
        whole and a.dtype == b.dtype and a.dtype in _MMA_TYPES and total.dtype in (float32, int32) and not is_split(op)
    )


def _split_among_warpgroups(cta: BlockShape, shape: Shape) -> tuple[list[int], list[int]]:
    """The digits of the warpgroups that go along the rows, and along the columns. Any others are replicas."""
    along: tuple[list[int], list[int]] = ([], [])
    for position in range(WARPGROUP_POSITION, cta.warps.stop):
        for dim, unit in enumerate((WGMMA_ROWS, _WGMMA_COLUMNS[-1])):
            if shape[dim] % (unit * cta.count([*along[dim], position])) == 0:
                along[dim].append(position)
                break
    return along


def wgmma_columns(cta: BlockShape, shape: Shape) -> int:
    """How many columns of a result one `wgmma` makes."""
    share = shape[1] // cta.count(_split_among_warpgroups(cta, shape)[1])
    return next(columns for columns in _WGMMA_COLUMNS if share % columns == 0)


def wgmma_layout(cta: BlockShape, shape: Shape) -> Layout:
    builder, (down, across) = _fragment(cta, shape), _split_among_warpgroups(cta, shape)
    builder.add_threads(0, *range(LANE_DIGITS, WARPGROUP_POSITION), *down)
    builder.add_registers(1, wgmma_columns(cta, shape) // 8)
    builder.add_threads(1, *across)
    return builder.finish([1, 0])


def wgmma_rows_layout(cta: BlockShape, shape: Shape, run: int, itemsize: int) -> Layout | None:
    """For accesses of global memory beside a result. Each warp keeps its rows, so it can convert them part by part."""
    builder, (down, across) = LayoutBuilder(cta, shape), _split_among_warpgroups(cta, shape)
    columns = wgmma_columns(cta, shape)
    # Half a warp's single elements would be at most a sector, and a misaligned one two parts of sectors.
    most = WARP_SIZE if run * itemsize <= 2 else WARP_SIZE // 2
    lanes = math.gcd(columns // run, max(2, CACHE_LINE_BYTES // (run * itemsize)), most)
    if columns % run or lanes == 1:
        return None
    builder.add_registers(1, run)
    builder.add_threads(1, *range(along := lanes.bit_length() - 1))
    builder.add_threads(0, *range(along, LANE_DIGITS))
    builder.add_registers(0, lanes // 2)
    builder.add_threads(0, *range(LANE_DIGITS, WARPGROUP_POSITION), *down)
    builder.add_registers(1, columns // (run * lanes))
    builder.add_threads(1, *across)
    return builder.finish([1, 0])


def plan_wgmma(op: Op, cta: BlockShape) -> DotPlan:
    """An operand in shared memory is its slot, a scalar."""
    (buffer, _), layout, slot = op.attributes["b"], wgmma_layout(cta, op.result.shape), cta.replicated()
    dtype, name = buffer.dtype, _MMA_TYPES[buffer.dtype]
    size = f"m64n{wgmma_columns(cta, op.result.shape)}k{DEPTH_BYTES // dtype.itemsize}"
    a = slot if "a" in op.attributes else _operand_layout(op, 0, layout, 32 // dtype.bits)
    instruction = f"wgmma.mma_async.sync.aligned.{size}.{'s32' if dtype.is_int() else 'f32'}.{name}.{name}"
    return DotPlan(a, slot, layout, (dtype, dtype, op.result.dtype), instruction)


class Split(enum.Enum):
    """How the warps share out a result."""

    ROWS = enum.auto()  # first, so that a following dot or row sum needs no other warp's data
    SQUARE = enum.auto()  # so that each reads the least
    COLUMNS = enum.auto()  # by preference, since warps along the rows each compute all of the second operand


def plan_dot(op: Op, cta: BlockShape, arch: Architecture, split: Split) -> DotPlan:
    if op.opcode == "wgmma":
        return plan_wgmma(op, cta)
    (a, b), total = _factor_types(op, arch), op.result.dtype
    if runs_on_tensor_cores(op, arch):
        name, per_word, dtypes = "s32" if a.is_int() else "f32", 32 // a.bits, (a, b, int32 if a.is_int() else float32)
        instruction = f"mma.sync.aligned.m16n8k{256 // a.bits}.row.col.{name}.{_MMA_TYPES[a]}.{_MMA_TYPES[b]}.{name}"
        layout = _accumulator_layout(cta, op.result.shape, split)
    else:
        wide = float32 if total.is_floating() and total.bits < 32 else total
        layout, per_word, dtypes, instruction = _fma_layout(cta, op.result.shape), None, (wide, wide, wide), None
    left, right = (_operand_layout(op, position, layout, per_word) for position in (0, 1))
    return DotPlan(left, right, layout, dtypes, instruction, per_word or 1)


def with_long_runs(plan: DotPlan, run: int) -> DotPlan:
    """Each lane holds `run` neighbours along k, which take part in several instructions."""

    def lengthened(position: int, layout: Layout) -> Layout:
        k = len(layout.shape) - 1 - position
        outer = [digit for digit in layout.registers if digit.dim != k]
        registers = [Digit(run, k, 1), *outer, Digit(layout.shape[k] // (4 * run), k, 4 * run)]
        return Layout.of(layout.shape, registers, [Digit(2, k, run), Digit(2, k, 2 * run), *layout.threads[2:]])

    return replace(plan, a=lengthened(0, plan.a), b=lengthened(1, plan.b), run=run)


def as_accumulated(plan: DotPlan) -> DotPlan:
    """For a first operand that is another dot's result. With pairs along k, a TF32 one is in its layout already."""
    is_tf32 = plan.instruction is not None and plan.dtypes[0] == float32
    return with_long_runs(plan, 2) if is_tf32 and plan.a.shape[-1] % 8 == 0 else plan


def _fragment(cta: BlockShape, shape: Shape) -> LayoutBuilder:
    """One warp's 16 x 8 accumulators."""
    builder = LayoutBuilder(cta, shape)
    *_, rows, columns = range(len(shape))
    builder.add_registers(columns, 2)
    builder.add_threads(columns, 0, 1)
    builder.add_threads(rows, 2, 3, 4)
    builder.add_registers(rows, 2)
    return builder


def _accumulator_layout(cta: BlockShape, shape: tuple[int, ...], split: Split) -> Layout:
    builder = _fragment(cta, shape)
    *batch, rows, columns = range(len(shape))
    for position in cta.warps:
        height, width = 2 * builder.left(rows), builder.left(columns)  # in eights
        tall = split is Split.ROWS or (height >= width if split is Split.SQUARE else height > 2 * width)
        order = [*batch, rows, columns] if tall else [*batch, columns, rows]
        dim = next((dim for dim in order if builder.left(dim) > 1), rows)
        starts_columns = dim == columns and builder.covered[columns] == 8
        if starts_columns and builder.left(columns) % (2 * cta.count(range(position, cta.warps.stop))) == 0:
            builder.add_registers(columns, 2)  # 16 columns fill whole sectors, if every warp gets that many
        builder.add_threads(dim, position)
    return builder.finish([columns, rows, *batch])


def _fma_layout(cta: BlockShape, shape: tuple[int, ...]) -> Layout:
    """Each thread gets a patch as square as can be, since it reads one row of a and one column of b for each."""
    builder = LayoutBuilder(cta, shape)
    *batch, rows, columns = range(len(shape))
    share = shape[rows] * shape[columns] // cta.block_threads
    run = max(run for run in (1, 2, _FMA_RUN) if run == 1 or run * run <= 2 * share)
    builder.add_registers(columns, run)
    for position in (*cta.lanes, *cta.warps):
        wide = builder.left(columns) > 1 and builder.left(columns) * run >= builder.left(rows)
        order = [columns, rows] if wide else [rows, columns]
        order = [*batch, *order] if position in cta.warps else [*order, *batch]
        builder.add_threads(next((dim for dim in order if builder.left(dim) > 1), rows), position)
    return builder.finish([columns, rows, *batch])


def _operand_layout(op: Op, position: int, total: Layout, per_word: int | None) -> Layout:
    """An operand follows the result along its own outer dimension. Along k it is a fragment, or whole."""
    shape = op.operands[position].shape
    own, k = len(shape) - 2 + position, len(shape) - 1 - position
    outer = [digit for digit in total.registers if digit.dim != k]
    threads = [Digit(digit.size) if digit.dim == k else digit for digit in total.threads]
    if per_word is None:
        return Layout.of(shape, [*outer, Digit(shape[k], k, 1)], threads)
    threads[:5] = [Digit(2, k, per_word), Digit(2, k, 2 * per_word), *(Digit(2, own, 1 << i) for i in range(3))]
    outer = [digit for digit in outer if digit.dim != own or digit.stride > 1]
    steps = Digit(-(-shape[k] // (8 * per_word)), k, 8 * per_word)
    # The instruction wants its registers side by side, in the order that `ldmatrix` then fills them.
    words = [Digit(2, k, 4 * per_word)]
    if position == 0 and (below := next((digit for digit in outer if digit[1:] == (own, 8)), None)):
        words = [Digit(2, own, 8), *words]
        outer = [Digit(digit.size // 2, own, 16) if digit is below else digit for digit in outer]
    return Layout.of(shape, [Digit(per_word, k, 1), *words, *outer, steps], threads)
