"""Products by `mma.sync`, a warp at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import F32, I32
from torch_tiles.codegen.nvptx.emit import ptx
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.dots.multiply_add import Elements
from torch_tiles.codegen.nvptx.emit.packing import Register, pack, scalar, zero
from torch_tiles.codegen.nvptx.layouts.mma import is_split
from torch_tiles.codegen.nvptx.layouts.registers import Offsets
from torch_tiles.ir import Op

_MMA_ROWS, _MMA_COLUMNS, _MMA_DEPTH_BITS = 16, 8, 256


def accumulate(context: Context, op: Op, a: Elements, b: Elements, sums: dict[Offsets, ll.Value]) -> None:
    (_three_products if is_split(op) else _tensor_cores)(context, op, a, b, sums)


def _three_products(context: Context, op: Op, a: Elements, b: Elements, sums: dict[Offsets, ll.Value]) -> None:
    """The product of the two low terms is too small to matter."""
    builder = context.builder

    def terms(elements: Elements) -> tuple[Elements, Elements]:
        @functools.cache
        def high(at: Offsets) -> Register | None:
            x = elements(at)
            return x and builder.bitcast(ptx.compute(builder, "cvt.rna.tf32.f32", I32, x), F32)

        return high, lambda at: elements(at) and builder.fsub(elements(at), high(at))

    (a_high, a_low), (b_high, b_low), small = terms(a), terms(b), dict.fromkeys(sums, zero(F32))
    _tensor_cores(context, op, a_low, b_high, small)
    _tensor_cores(context, op, a_high, b_low, small)
    _tensor_cores(context, op, a_high, b_high, sums)
    for at, correction in small.items():  # NaN for an infinite operand, whose low term is inf - inf
        is_number = builder.fcmp_ordered("ord", correction, correction)
        sums[at] = builder.select(is_number, builder.fadd(sums[at], correction), sums[at])


def _tensor_cores(context: Context, op: Op, a: Elements, b: Elements, sums: dict[Offsets, ll.Value]) -> None:
    builder, arithmetic, plan = context.builder, context.arithmetic, context.kernel.dots[op]
    depth, step = op.operands[0].shape[-1], _MMA_DEPTH_BITS // plan.dtypes[0].bits
    per_word, words = step // 8, {}
    nothing = zero(arithmetic.type_of(plan.dtypes[2]))

    def word(operand: int, elements: Elements, outer: Sequence[int], k: int) -> ll.Value:
        """One register of a fragment. What lies past the end of k counts as zero; other padding only feeds padding."""
        if (key := (operand, *outer, k)) not in words:
            empty, found = zero(arithmetic.type_of(plan.dtypes[operand])), []
            for at in range(k, k + per_word):
                element = elements((*outer[:-1], at, outer[-1]) if operand else (*outer, at)) or empty
                inside = arithmetic.index("lt", context.thread.number(range(2), plan.run), depth - at)
                is_inside = ptx.known(inside)
                found.append(element if is_inside else arithmetic.choose(inside, scalar(builder, element), empty))
            (words[key],) = pack(builder, found)
        return words[key]

    corners = [at for at in sums if at[-2] % _MMA_ROWS == 0 and at[-1] % _MMA_COLUMNS == 0]
    text = f"{plan.instruction} {ptx.braces(0, 4)}, {ptx.braces(4, 4)}, {ptx.braces(8, 2)}, {ptx.braces(10, 4)};"
    # The first lane's words along k, in order. An instruction takes two.
    firsts = [k for k in range(0, -(-depth // step) * step, per_word) if k % (4 * plan.run) < plan.run]
    for halves, (*batch, row, column) in itertools.product(zip(firsts[::2], firsts[1::2], strict=True), corners):
        rows = (row, row + _MMA_ROWS // 2)
        places = [(*batch, r, c) for r in rows for c in (column, column + 1)]
        operands = [word(0, a, (*batch, r), half) for half in halves for r in rows]
        operands += [word(1, b, (*batch, column), half) for half in halves]
        operands += [sums.get(at, nothing) for at in places]
        results = ptx.assembly(builder, text, [nothing.type] * 4, operands, pure=False)
        sums.update((at, result) for at, result in zip(places, results, strict=True) if at in sums)
