"""What the passes that replace the library's matrix products share: a call as a nest, and the record of who won."""

from __future__ import annotations

import torch

from torch_tiles.fx_lowering.fusion.inlining import Dataflow
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr, compute_dtype, load
from torch_tiles.fx_lowering.loops.folds import reduce
from torch_tiles.fx_lowering.loops.index import Axis, Index, strided
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Program, Store, View

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def record_choice(program: Program, call: Call, verdict: str) -> None:
    """For `tt.explain`. A later pass may overrule it."""
    shapes = " by ".join(str(list(view.shape)) for view in call.args[-2:])
    program.products[call.result.name] = f"{call.op_name} of {shapes}: {verdict}"


def as_contraction(call: Call, flow: Dataflow) -> Contraction | None:
    *bias, left, right = call.args
    result: Buffer = call.result
    buffers, sizes = [result, *call.reads()], (*left.shape, *right.shape)
    if any(not each.plain or (each.dtype, each.device) != (result.dtype, result.device) for each in buffers):
        return None
    if result.dtype not in _DTYPES or any(type(n) not in (int, float) for n in call.kwargs.values()) or 0 in sizes:
        return None
    *batch, m, k = map(Axis, left.shape)
    n = [Axis(size) for size in right.shape[1:][-1:]]  # none for a vector
    kept, wide = [*batch, m, *n], compute_dtype(result.dtype)

    def address(view: View, axes: list[Axis]) -> Index:
        pairs = zip(axes[len(axes) - len(view.shape) :], view.shape, strict=True)
        return strided([Index() if size == 1 else Index.of(axis) for axis, size in pairs], view.strides, view.offset)

    def element(view: View, axes: list[Axis]) -> Expr:
        return load(view.buffer, address(view, axes)).to(wide)

    operands = sorted(
        [element(left, [*batch, m, k]), element(right, [*batch, k, *n])], key=lambda x: flow.points(x.axes)
    )
    value = reduce("sum", (Expr("mul", wide, tuple(operands)),), (k,))[0] * call.kwargs.get("alpha", 1)
    if bias and (beta := call.kwargs.get("beta", 1)) != 0:  # a bias times zero passes on no NaN
        value += element(bias[0], kept) * beta
    axes = tuple(axis for axis in kept if axis.size != 1)
    store = Store(result, address(View.of(result), kept), value.to(result.dtype), axes)
    nest = Contraction(result.device, (*axes, k), (store,), (call.origin,), dtype=result.dtype)
    return nest if nest.is_regular else None


def take_over(call: Call) -> None:
    """A kernel will write its result. Another version of a backward graph may keep the call, which rebinds it."""
    call.result.owned = True
