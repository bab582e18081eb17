"""Products that no tensor core takes: exact fp32, and fp64."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from llvmlite import ir as ll

from torch_tiles.codegen import llvm
from torch_tiles.codegen.nvptx.emit.context import Context
from torch_tiles.codegen.nvptx.emit.packing import Register, scalar
from torch_tiles.codegen.nvptx.layouts.registers import Offsets
from torch_tiles.ir import Op

Elements = Callable[[Offsets], Register | None]  # None for one that the layout lacks


def accumulate(context: Context, op: Op, a: Elements, b: Elements, sums: dict[Offsets, ll.Value]) -> None:
    builder = context.builder
    for k, at in itertools.product(range(op.operands[0].shape[-1]), sums):
        x, y, total = scalar(builder, a((*at[:-1], k))), scalar(builder, b((*at[:-2], k, at[-1]))), sums[at]
        is_integer = isinstance(total.type, ll.IntType)
        sums[at] = builder.add(builder.mul(x, y), total) if is_integer else llvm.intrinsic(builder, "fma", x, y, total)
