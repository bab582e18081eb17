"""The layouts of a dot's three operands, and the instruction that they are laid out for.

One `mma.sync.m16n8k16` multiplies 16 x 16 by 16 x 8 in a warp. Lane l holds, with g = l // 4 and t = l % 4:

    a             rows g and g + 8, columns 2t, 2t + 1, 2t + 8 and 2t + 9
    b             column g, rows 2t, 2t + 1, 2t + 8 and 2t + 9
    accumulator   rows g and g + 8, columns 2t and 2t + 1

Other operand widths change only how many neighbours along k fill a 32-bit register. Warps split the rows and the
columns of the result, and further registers repeat the pattern. Blocks of a cluster are replicas.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch_tiles.codegen.nvptx.layout import Digit, Layout, LayoutBuilder, Team
from torch_tiles.ir import DType, Op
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
_FIRST_FP8_ARCH = 89
_FMA_RUN = 4


@dataclass(frozen=True)
class DotPlan:
    a: Layout
    b: Layout
    total: Layout
    dtypes: tuple[DType, DType, DType]  # that the three are computed in
    instruction: str | None  # None for plain multiply-adds


def plan_dot(op: Op, team: Team, arch: int, whole_rows: bool) -> DotPlan:
    """With `whole_rows`, warps split the rows first, so that a following dot or row sum needs no other warp's data."""
    a, b, total = (operand.dtype for operand in op.operands)
    if a.is_fp8() and b.is_fp8() and (arch < _FIRST_FP8_ARCH or a not in _MMA_TYPES or b not in _MMA_TYPES):
        a = b = float16
    accumulator = int32 if a.is_int() else float32
    one_family = a == b or (a.bits == b.bits == 8 and a.is_int() == b.is_int())
    fits = total.bits <= 32 and total.is_int() == a.is_int()
    exact = a == float32 and op.attributes.get("precision") != "tf32"
    if a not in _MMA_TYPES or b not in _MMA_TYPES or not one_family or not fits or exact:
        wide = float32 if total.is_floating() and total.bits < 32 else total
        layout = _fma_layout(team, op.result.shape)
        return DotPlan(*_operand_layouts(op, layout, None), layout, (wide, wide, wide), None)
    name = "s32" if a.is_int() else "f32"
    instruction = f"mma.sync.aligned.m16n8k{256 // a.bits}.row.col.{name}.{_MMA_TYPES[a]}.{_MMA_TYPES[b]}.{name}"
    layout = _accumulator_layout(team, op.result.shape, whole_rows)
    return DotPlan(*_operand_layouts(op, layout, 32 // a.bits), layout, (a, b, accumulator), instruction)


def _accumulator_layout(team: Team, shape: tuple[int, ...], whole_rows: bool) -> Layout:
    builder = LayoutBuilder(team, shape)
    *batch, rows, columns = range(len(shape))
    builder.add_registers(columns, 2)
    builder.add_threads(columns, 0, 1)
    builder.add_threads(rows, 2, 3, 4)
    builder.add_registers(rows, 2)
    for position in team.warps:
        tall = 2 * builder.left(rows) >= builder.left(columns) or whole_rows
        order = [*batch, rows, columns] if tall else [*batch, columns, rows]
        dim = next((dim for dim in order if builder.left(dim) > 1), rows)
        if (
            dim == columns
            and builder.covered[columns] == 8
            and builder.left(columns) % (2 * team.radices[position]) == 0
        ):
            builder.add_registers(columns, 2)  # 16 columns side by side fill whole sectors
        builder.add_threads(dim, position)
    return builder.finish([columns, rows, *batch])


def _fma_layout(team: Team, shape: tuple[int, ...]) -> Layout:
    """Each thread gets a patch as square as can be, since it reads one row of a and one column of b for each."""
    builder = LayoutBuilder(team, shape)
    *batch, rows, columns = range(len(shape))
    run = _FMA_RUN if shape[rows] * shape[columns] >= _FMA_RUN**2 * team.block_threads else 1
    builder.add_registers(columns, run)
    for position in (*team.lanes, *team.warps):
        wide = builder.left(columns) > 1 and builder.left(columns) * run >= builder.left(rows)
        order = [columns, rows] if wide else [rows, columns]
        order = [*batch, *order] if position in team.warps else [*order, *batch]
        builder.add_threads(next((dim for dim in order if builder.left(dim) > 1), rows), position)
    return builder.finish([columns, rows, *batch])


def _operand_layouts(op: Op, total: Layout, per_word: int | None) -> tuple[Layout, Layout]:
    """Each operand follows the result along its own outer dimension. Along k it is a fragment, or whole."""
    rows, columns = len(total.shape) - 2, len(total.shape) - 1
    depth = op.operands[0].shape[columns]
    layouts = []
    for operand, k in zip(op.operands[:2], (columns, rows), strict=True):
        outer = [digit for digit in total.registers if digit.dim != k]
        threads = [Digit(digit.size) if digit.dim == k else digit for digit in total.threads]
        if per_word is None:
            registers = [*outer, Digit(depth, k, 1)]
        else:
            own = rows + columns - k
            threads[:5] = [Digit(2, k, per_word), Digit(2, k, 2 * per_word), *(Digit(2, own, 1 << i) for i in range(3))]
            outer = [digit for digit in outer if digit.dim != own or digit.stride > 1]
            steps = -(-depth // (8 * per_word))
            registers = [Digit(per_word, k, 1), Digit(2, k, 4 * per_word), *outer, Digit(steps, k, 8 * per_word)]
        layouts.append(Layout.of(operand.shape, registers, threads))
    return layouts[0], layouts[1]
