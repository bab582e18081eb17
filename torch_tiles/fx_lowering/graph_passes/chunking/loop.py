"""One loop over chunks of rows: its body, the node that runs it, and its results in the shapes of what they replace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.chunking.body import Body, column_named
from torch_tiles.fx_lowering.graph_passes.chunking.builder import Builder, descendants
from torch_tiles.fx_lowering.graph_passes.chunking.wide import NotByRows, Wide, Window, shape_of
from torch_tiles.fx_lowering.graph_passes.editing import aten, fake
from torch_tiles.fx_lowering.loops.sizes import as_size
from torch_tiles.fx_lowering.lowering.row_chunks import over_row_chunks
from torch_tiles.torch_internals import compilation

Finish = Callable[[Builder, fx.Node], fx.Node]


class Loop:
    """Computes `ends`. With a `factor`, those that depend on it are computed as if it were 1, and scaled afterwards."""

    def __init__(self, wide: Wide, ends: Sequence[fx.Node], edit: Builder, factor: fx.Node | None = None) -> None:
        self.wide, self.edit, self.factor = wide, edit, factor
        self.scaled = descendants([factor] if factor else [])
        self._unscaled: dict[fx.Node, fx.Node] = {}
        produced = descendants(ends, stop=[factor, *wide.size_queries])
        self.body = Body(wide, edit, produced, self._with_factor_of_one)
        # For each end: what the body returns for it, and how the loop's result becomes it.
        self.by_row: dict[fx.Node, tuple[list[fx.Node], Finish]] = {}
        self.summed: dict[fx.Node, tuple[list[fx.Node], Finish]] = {}
        for end in ends:
            self._add_product(end) if end.target is aten.mm.default else self._add_reduction(end)

    def _with_factor_of_one(self, node: fx.Node) -> fx.Node:
        if node in self.scaled and node not in self._unscaled:
            if node is self.factor:
                copy = self.edit(aten.ones.default, [], dtype=fake(node).dtype, device=fake(node).device)
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._with_factor_of_one)
                copy = self.edit(node.target, *args, **kwargs)
            self._unscaled[node] = copy
        return self._unscaled.get(node, node)

    def _add_reduction(self, end: fx.Node) -> None:
        source, dims = end.all_input_nodes[0], end.args[1] if len(end.args) > 1 else None
        shape, window = shape_of(source), self.wide.window_of(source)
        if (column := column_named(source, dims)) is not None and shape[column] == self.wide.columns:
            self.by_row[end] = [self.body.value(end, None, window)], lambda edit, rows: _within(edit, rows, window)
        elif end.target is aten.sum.dim_IntList and window is None and self._leaves_only_columns(source, dims):
            values = self.body.value(source, self.wide.column_of(source), None)
            dtype = torch.promote_types(fake(end).dtype, torch.float32)
            self.summed[end] = [self.body.add(aten.sum.dim_IntList, values, [0], dtype=dtype)], lambda _, total: total
        else:
            raise NotByRows(f"{end.name} reduces over several rows")

    def _leaves_only_columns(self, source: fx.Node, dims: Any) -> bool:
        shape = shape_of(source)
        summed = {dim % len(shape) for dim in dims or range(len(shape))}
        kept = [dim - len(shape) for dim, size in enumerate(shape) if dim not in summed and size != 1]
        return kept == [self.wide.column_of(source)]

    def _add_product(self, end: fx.Node) -> None:
        left: Any
        right: Any
        (left, right), body, columns = end.args, self.body, self.wide.columns
        if left in self.wide.nodes and shape_of(left)[1] == columns:
            product = body.add(aten.mm.default, body.padded(left, -1), body.weight(right, 0))
            self.by_row[end] = [product], lambda _, rows: rows
            return
        # The sum is over the rows, and the gradient of the logits may be either operand.
        is_left = left in self.wide.nodes
        gradient = body.padded(left, -2) if is_left else body.padded(right, -1)
        other = body.matrix_by_row(right if is_left else self.edit(aten.t.default, body.readable(left)))
        operands = [gradient, other] if is_left else [other, gradient]
        self.summed[end] = operands, lambda edit, total: edit(aten.slice.Tensor, total, int(not is_left), 0, columns)

    def finish(self) -> None:
        body, edit, results = self.body, self.edit, self.by_row | self.summed
        body.graph.output([body.contiguous(node) for nodes, _ in results.values() for node in nodes])
        counts = [len(nodes) for nodes, _ in self.summed.values()]
        name = f"chunk_{next(iter(results)).name}"
        setattr(edit.graph.owning_module, name, fx.GraphModule({}, body.graph))
        with edit.graph.inserting_before(edit.node):
            arguments = edit.graph.get_attr(name), self.wide.chunk_rows, list(body.by_row), list(body.shared), counts
            loop = edit.graph.call_function(over_row_chunks, arguments)
        loop.meta = {**edit.node.meta, "val": self._fake_results()}
        loop.meta.pop("tensor_meta", None)
        for place, (end, (_, finish)) in enumerate(results.items()):
            value = edit(operator.getitem, loop, place)
            after = Builder(end)
            value = after.reshaped(finish(after, value), after.sizes(shape_of(end)))
            if end in self.scaled:
                # A mean over no labels has an infinite factor, which eager never applies to an ignored row.
                is_zero = after(aten.eq.Scalar, value, 0)
                value = after(aten.masked_fill.Scalar, after(aten.mul.Tensor, value, self.factor), is_zero, 0)
            end.replace_all_uses_with(after(aten._to_copy.default, value, dtype=fake(end).dtype))
        for query in self.wide.size_queries:
            size: Any = Builder(self.wide.product).size_from_inputs(as_size(fake(query)))
            query.replace_all_uses_with(size)

    def _fake_results(self) -> list[torch.Tensor]:
        rows, device = fake(self.wide.product).shape[0], fake(self.wide.product).device
        layouts = [((rows, shape_of(node)[1]), fake(node).dtype) for (node,), _ in self.by_row.values()]
        for nodes, _ in self.summed.values():
            dtype = torch.promote_types(fake(nodes[0]).dtype, torch.float32)
            layouts.append((tuple(shape_of(node)[-1] for node in nodes), dtype))
        with compilation.computing_fakes(self.edit.mode):
            return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]


def _within(edit: Builder, rows: fx.Node, window: Window | None) -> fx.Node:
    if window is None:
        return rows
    shaped = edit(aten.view.default, rows, edit.sizes(window.rows))
    return edit(aten.slice.Tensor, shaped, window.dim, window.start, window.stop)
