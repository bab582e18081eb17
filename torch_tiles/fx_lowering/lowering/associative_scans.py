"""`associative_scan` as a scan in the loop IR, where its body works element by element."""

from collections.abc import Sequence
from typing import Any

from torch_tiles.fx_lowering.loops.expr import TRUE, Combiner, Expr, Folding, Rewriter, load
from torch_tiles.fx_lowering.loops.index import axes_of, coordinates, strided
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Program, Store, View
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported
from torch_tiles.fx_lowering.lowering.values import Lazy, converted, loaded, rounded, steps

_NOT_POINTWISE = "its body does not work element by element on tensors of one shape"


def scan_in_kernel(cx: Context, body: Program, sequences: Sequence[Lazy], constants: Sequence[Any]) -> list[Lazy]:
    """The scan runs along the first dimension. `body` is lowered, but not yet fused."""
    shape, count = sequences[0].shape, len(sequences)
    if any(x.shape != shape or x.device != sequences[0].device for x in sequences):
        raise Unsupported(_NOT_POINTWISE)
    cx.device, results = sequences[0].device, list(map(cx.empty, cx.result))
    reader = _BodyReader(cx, body, count, constants)
    combined = [reader.value_of(output) for output in body.outputs]
    # What else the body reads rides along, the same at every step.
    passed = [Combiner.later(count + place, each.dtype) for place, each in enumerate(reader.constants)]
    operands = (*(rounded(x.expr, x.dtype) for x in sequences), *reader.constants)
    combiner, axes = Combiner((*combined, *passed)), tuple(axis for axis in axes_of(shape) if axis.size != 1)
    stores = []
    for place, view in enumerate(map(cx.stored, results)):
        value = operands[place]
        if shape[0] != 1:
            value = Expr("scan", value.dtype, operands, Folding("custom", axes[:1], place, combiner))
        index = strided(coordinates(shape), view.strides)
        stores.append(Store(view.buffer, index, converted(value, view.buffer.dtype), axes))
    if 0 not in shape:
        cx.program.steps.append(Nest(cx.device, axes, tuple(stores), cx.origins))
    return results


class _BodyReader:
    """Follows a body's nests, to find each result as an expression of the two elements that are combined."""

    def __init__(self, cx: Context, body: Program, count: int, constants: Sequence[Any]) -> None:
        self.constants: list[Expr] = []
        self._count, self._rewrite = count, Rewriter(visit=self._visit)
        self._outer = {
            own: cx.stored(x) for own, x in zip(body.inputs[2 * count :], constants, strict=True) if isinstance(x, Lazy)
        }
        self._values: dict[Expr, Expr] = {}  # of loads
        for place, buffer in enumerate(body.inputs[: 2 * count]):
            element = loaded(View.of(buffer))
            variable = (Combiner.earlier if place < count else Combiner.later)(place % count, element.dtype)
            self._values[_load_of(buffer)] = variable.to(buffer.dtype)
        for step in body.steps:
            if not isinstance(step, Nest) or step.folds or any(s.mask is not TRUE or s.combine for s in step.stores):
                raise Unsupported(_NOT_POINTWISE)
            self._values |= {load(store.buffer, store.index): self._rewrite(store.value) for store in step.stores}

    def value_of(self, output: View) -> Expr:
        return self._rewrite(loaded(output))

    def _visit(self, expr: Expr) -> Expr:
        if expr in self._values:
            return self._values[expr]
        if expr.op == "checked" or (expr.index is not None and any(child is not TRUE for child in expr.children)):
            raise Unsupported(_NOT_POINTWISE)
        if expr.op == "load":
            own, view = expr.detail.buffer, self._outer.get(expr.detail.buffer)
            if view is None or steps(view.shape, view.strides) != steps(own.shape, own.strides):
                raise Unsupported(_NOT_POINTWISE)
            expr = load(view.buffer, expr.detail.index + view.offset)
        elif expr.op != "scalar" and expr.index is None:
            return expr
        if expr not in self.constants:
            self.constants.append(expr)
        return Combiner.later(self._count + self.constants.index(expr), expr.dtype)


def _load_of(buffer: Buffer) -> Expr:
    return load(buffer, strided(coordinates(buffer.shape), buffer.strides))
