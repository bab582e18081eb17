"""The tensors that are computed from a product and are as wide as it, and the ops at which they end."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import aten, fake, hinted_sizes
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_shape, as_size, product
from torch_tiles.torch_internals.compilation import guard_equal

PRODUCTS = (aten.mm.default, aten.addmm.default)
NLL_FORWARD = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
NLL_BACKWARD = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
TOTALS = {aten.sum.default: aten.sum.dim_IntList, aten.mean.default: aten.mean.dim}
REDUCTIONS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
    *(aten.argmax.default, aten.argmin.default),
)
_ENDS = (*REDUCTIONS, *TOTALS, *NLL_FORWARD, aten.gather.default)


class NotByRows(Exception):
    """Why rows cannot be taken a chunk at a time."""


@dataclass(frozen=True)
class Window:
    """Some of the rows, as in `logits[:, :-1]`: a slice along one dimension of the shape that the rows have."""

    rows: Shape
    kept: Shape
    dim: int
    start: Any
    stop: Any


def shape_of(node: Any) -> Shape:
    return as_shape(fake(node).shape)


def without(shape: Shape, dim: int | None) -> Shape:
    return shape if dim is None else tuple(size for place, size in enumerate(shape) if place != dim % len(shape))


class Wide:
    def __init__(self, root: fx.Node, chunk_rows: int) -> None:
        self.product, self.chunk_rows = root, chunk_rows
        self.rows, self.columns = shape_of(root)
        self._hinted = hinted_sizes(root.graph)
        self.nodes: dict[fx.Node, None] = {root: None}
        self.ends: list[fx.Node] = []
        self.size_queries: list[fx.Node] = []
        for node in root.graph.nodes:
            if not any(source in self.nodes for source in node.all_input_nodes):
                continue
            if isinstance(value := node.meta.get("val"), torch.SymInt):
                self.size_queries.append(node)
            elif node.target in (*_ENDS, *PRODUCTS) or node.op == "output" or not isinstance(value, torch.Tensor):
                self.ends.append(node)
            else:
                self.nodes[node] = None

    def check_ends(self, in_backward: Container[fx.Node]) -> None:
        """A product in the forward pass makes this a hidden layer, whose memory is not worth a second product."""
        for node in self.ends:
            if node.target not in _ENDS and not (node.target is aten.mm.default and node in in_backward):
                raise NotByRows(f"{node.name} needs all of it")

    def same(self, first: Shape, second: Shape) -> bool:
        """Sizes may be spelt with other symbols: the labels' and the inputs' are related only by a guard."""

        def equal(a: Size, b: Size) -> bool:
            a, b = as_size(a), as_size(b)
            return a == b or (self._hinted(a) == self._hinted(b) and guard_equal(fake(self.product), a, b))

        return len(first) == len(second) and all(map(equal, first, second))

    def column_of(self, node: fx.Node) -> int:
        """A guess, counted from the right, which following the node back to the product then checks."""
        shape = shape_of(node)
        if self.columns not in shape:
            raise NotByRows(f"{node.name} splits its columns")
        return -1 - shape[::-1].index(self.columns)

    def window_of(self, node: fx.Node) -> Window | None:
        """Which rows a wide tensor has. It is also only a guess."""
        while as_size(product(shape_of(node))) != as_size(self.rows * self.columns):
            if node.target is aten.slice.Tensor and shape_of(node) != shape_of(node.args[0]):
                return sliced(shape_of(node.args[0]), shape_of(node), self.column_of(node), *node.args[1:])
            node = next(source for source in node.all_input_nodes if source in self.nodes)
        return None


def sliced(whole: Shape, part: Shape, column: int, dim: Any, start: Any, stop: Any, step: Any = 1) -> Window:
    dim, column = dim % len(whole), column % len(whole)
    if dim == column or step != 1:
        raise NotByRows("it is sliced along its columns, or with a step")
    return Window(without(whole, column), without(part, column), dim - (column < dim), start, stop)
