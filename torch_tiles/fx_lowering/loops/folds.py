"""Reductions, each described once for a row held whole, a row streamed in a loop, and a row split over programs.

A fold keeps a small state. `step` takes one more element into it, `merge` combines many states by plain
reductions, and `direct` reaches the same state from a whole row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from torch_tiles.fx_lowering.loops.expr import Expr, Folding, binary, call, constant, fma, maximum, position, where
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.sizes import product

State = tuple[Expr, ...]
Axes = tuple[Axis, ...]
PLAIN_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@dataclass(frozen=True)
class Fold:
    initial: Callable[[State], State]  # from the operands
    step: Callable[[State, State], State]
    merge: Callable[[State, Axes], State]
    direct: Callable[[State, Axes], State]
    names: tuple[str, ...]  # of the state's components
    neutral: str | None = None  # the plain fold whose identity, as first operand, leaves the result alone
    ordered: bool = False  # whether steps must come in the order of the axes


def identity(kind: str, dtype: torch.dtype) -> Expr:
    if kind in ("sum", "prod"):
        return constant(kind == "prod", dtype)
    if dtype.is_floating_point:
        return constant(math.inf if kind == "min" else -math.inf, dtype)
    return constant(torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max, dtype)


def reduce(kind: str, operands: State, axes: Axes) -> State:
    state = FOLDS[kind].initial(operands)
    return tuple(Expr("reduce", part.dtype, operands, Folding(kind, axes, i)) for i, part in enumerate(state))


def _over(kind: str, value: Expr, axes: Axes) -> Expr:
    return reduce(kind, (value,), axes)[0] if axes else value


def mean_of(total: Expr, count: Expr) -> Expr:
    """`total / count` by a reciprocal and one correction, a fraction of the cost of a correctly rounded division."""
    if total.dtype != torch.float32 or count.axes or (count.op == "constant" and count.detail == 0):
        return binary("divide", total, count)
    share = count.lift(1 / count.detail) if count.op == "constant" else binary("divide", count.lift(1), count)
    rough = total * share
    if count.op == "constant" and math.log2(count.detail).is_integer():
        return rough
    return where(abs(rough) < math.inf, fma(fma(-rough, count, total), share, rough), rough)


def _plain(kind: str, name: str) -> Fold:
    def whole(state: State, axes: Axes) -> State:
        return (_over(kind, state[0], axes),)

    return Fold(
        initial=lambda operands: (identity(kind, operands[0].dtype),),
        step=lambda state, operands: (binary(PLAIN_OPS[kind], state[0], operands[0]),),
        merge=whole,
        direct=whole,
        names=(name,),
        neutral=kind,
    )


def _arg_step(kind: str, state: State, operands: State) -> State:
    (best, place), (value, here) = state, operands
    better = ~(value <= best if kind == "max" else value >= best)
    if value.dtype.is_floating_point:
        better &= best.eq(best)
    return where(better, value, best), where(better, here, place)


def _arg_merge(kind: str, state: State, axes: Axes) -> State:
    value, place = state
    best = _over(kind, value, axes)
    wins = value.eq(best) | value.ne(value) if value.dtype.is_floating_point else value.eq(best)
    return best, _over("min", where(wins, place, identity("min", place.dtype)), axes)


def _arg(kind: str) -> Fold:
    # A lane that never steps past the identity wins only if the whole row holds it, and then place 0 is right.
    return Fold(
        initial=lambda operands: (identity(kind, operands[0].dtype), constant(0, operands[1].dtype)),
        step=partial(_arg_step, kind),
        merge=partial(_arg_merge, kind),
        direct=partial(_arg_merge, kind),
        names=("best", "place"),
        neutral=kind,
        ordered=True,
    )


def _welford_step(state: State, operands: State) -> State:
    (count, mean, squares), (value,) = state, operands
    count, gap = count + 1, value - mean
    mean = fma(gap, 1 / count, mean)
    return count, mean, fma(gap, value - mean, squares)


def _welford_merge(state: State, axes: Axes) -> State:
    counts, means, squares = state
    count = _over("sum", counts, axes)
    mean = binary("divide", _over("sum", counts * means, axes), maximum(count, 1))
    return count, mean, _over("sum", fma(counts * (means - mean), means - mean, squares), axes)


def _two_pass_moments(operands: State, axes: Axes) -> State:
    (value,) = operands
    count = position(Index((), product(axis.size for axis in axes)), torch.int64).to(value.dtype)
    mean = mean_of(_over("sum", value, axes), count)
    return count, mean, _over("sum", (value - mean) * (value - mean), axes)


def _softmax_step(state: State, operands: State) -> State:
    (peak, total), (value,) = state, operands
    # One exponential serves both cases. Equal infinities would otherwise give NaN.
    scale = call("tl.exp", where(value.eq(peak), 0, -abs(value - peak)))
    return maximum(peak, value), where(value > peak, fma(total, scale, 1), total + scale)


def _softmax_merge(state: State, axes: Axes) -> State:
    peaks, totals = state
    peak = _over("max", peaks, axes)
    return peak, _over("sum", totals * call("tl.exp", where(peaks.eq(peak), 0, peaks - peak)), axes)


def _two_pass_softmax(operands: State, axes: Axes) -> State:
    peak = _over("max", operands[0], axes)
    return peak, _over("sum", call("tl.exp", operands[0] - peak), axes)


FOLDS: dict[str, Fold] = {
    "sum": _plain("sum", "total"),
    "prod": _plain("prod", "product"),
    "max": _plain("max", "peak"),
    "min": _plain("min", "least"),
    "argmax": _arg("max"),
    "argmin": _arg("min"),
    "moments": Fold(
        initial=lambda operands: (constant(0, operands[0].dtype),) * 3,
        step=_welford_step,
        merge=_welford_merge,
        direct=_two_pass_moments,
        names=("count", "mean", "squares"),
    ),
    # (max(x), sum(exp(x - max(x)))). The total means nothing if the maximum is infinite.
    "softmax": Fold(
        initial=lambda operands: (identity("max", operands[0].dtype), constant(0, operands[0].dtype)),
        step=_softmax_step,
        merge=_softmax_merge,
        direct=_two_pass_softmax,
        names=("peak", "total"),
        neutral="max",
    ),
}
