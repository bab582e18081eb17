"""Copies ops into a graph for one chunk, in which each tensor is [rows, columns], [rows, 1], [1, columns] or 0-d.

A view that keeps the rows in order and the columns whole is then no op at all. Copying goes from a result back to the
product, and says at each node where the columns lie and which rows are meant; it fails where that does not add up.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.chunking.builder import Builder
from torch_tiles.fx_lowering.graph_passes.chunking.linearity import ZEROS
from torch_tiles.fx_lowering.graph_passes.chunking.wide import (
    PRODUCTS,
    REDUCTIONS,
    NotByRows,
    Wide,
    Window,
    shape_of,
    sliced,
    without,
)
from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES, aten, fake, plans_for_gpu
from torch_tiles.fx_lowering.graph_passes.padding import shortfall
from torch_tiles.fx_lowering.loops.sizes import Shape, as_shape, as_size, product
from torch_tiles.fx_lowering.lowering.values import symbols_in
from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals.compilation import fake_mode_with_size

_RESHAPES = (
    *(aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.detach, aten.alias, aten.clone),
    *(aten.select, aten.select_backward, aten.slice, aten.slice_backward, aten.expand),  # where they keep every element
)
_PERMUTATIONS = (aten.t, aten.transpose, aten.permute)
# Ops along one dimension, with the place of the argument that names it.
_ALONG = {aten._softmax: 1, aten._log_softmax: 1, aten._softmax_backward_data: 2, aten._log_softmax_backward_data: 2}
_UNTAGGED_POINTWISE = (aten._to_copy, aten.masked_fill, aten.where)


class Body:
    """`produced` holds the nodes that depend on the loop's results. `outside` gives the node to read for any other."""

    def __init__(
        self, wide: Wide, edit: Builder, produced: Container[fx.Node], outside: Callable[[fx.Node], fx.Node]
    ) -> None:
        self.wide, self.edit, self.produced, self.outside = wide, edit, produced, outside
        self.graph = fx.Graph()
        taken = symbols_in([node.meta.get("val") for node in edit.graph.nodes])
        self.mode, self.rows = fake_mode_with_size(wide.chunk_rows, taken)
        self.by_row: dict[fx.Node, fx.Node] = {}  # for each tensor that is cut into chunks, its placeholder
        self.shared: dict[fx.Node, fx.Node] = {}
        self._copies: dict[Any, fx.Node] = {}
        self._origin = wide.product
        is_for_tensor_cores = fake(wide.product).dtype in HALF_TYPES and plans_for_gpu(fake(wide.product))
        self.padding = shortfall(wide.columns) if is_for_tensor_cores else 0  # columns

    def add(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), fake)
        with compilation.computing_fakes(self.mode):
            node.meta.update(val=target(*fake_args, **fake_kwargs), stack_trace=self._origin.meta.get("stack_trace"))
        return node

    def value(self, node: fx.Node, column: int | None, window: Window | None) -> fx.Node:
        """`column` counts from the right, and is None for a tensor with one element for each row."""
        shape = shape_of(node)
        rows = product(window.kept) if window else self.wide.rows
        has_columns = column is None or shape[column] == self.wide.columns
        if not has_columns or not self.wide.same((product(without(shape, column)),), (rows,)):
            raise NotByRows(f"{node.name} mixes rows with columns")
        if (key := (node, column, window)) not in self._copies:
            outer, self._origin = self._origin, node
            is_inside = column is not None or node in self.produced
            copy = self._copy(node, column, window) if is_inside else None
            self._copies[key] = copy or self.row_input(node, shape, column, window)
            self._origin = outer
        return self._copies[key]

    def _copy(self, node: fx.Node, column: int | None, window: Window | None) -> fx.Node | None:
        op, shape = getattr(node.target, "overloadpacket", None), shape_of(node)
        if op is None or node.target is aten.view.dtype:
            return None
        source: Any = node.args[0]
        if op in ZEROS:
            return self._zeros(node, column)
        if op in _RESHAPES and as_size(product(shape_of(source))) == as_size(product(shape)):
            return self.value(source, _column_in(shape_of(source), shape, column), window)
        if op in _PERMUTATIONS:
            return self.value(source, _column_before(node, column), window)
        if op is aten.expand:
            operand = self._operand(source, shape, column, window)
            return self.add(aten.expand.default, operand, self._shape(column))
        if _is_pointwise(node):
            return self._like(node, lambda operand: self._operand(operand, shape, column, window))
        return self._along_row(node, window) if column is None else self._wide(node, op, column, window)

    def _along_row(self, node: fx.Node, window: Window | None) -> fx.Node | None:
        if node.target not in (*REDUCTIONS, aten.gather.default) or len(node.args) < 2:
            return None
        source, dims, *rest = node.args
        if (column := column_named(source, dims)) is None:
            return None
        values = self.value(source, column, window)  # type: ignore[arg-type]
        if node.target is not aten.gather.default:
            return self.add(node.target, values, 1 if isinstance(dims, int) else [1], True, **node.kwargs)
        return self._picked(values, self._is_chosen(rest[0], shape_of(source), column, window), {})

    def _wide(self, node: fx.Node, op: Any, column: int, window: Window | None) -> fx.Node | None:
        args: Any = node.args
        shape = shape_of(node)
        if node.target in PRODUCTS and column == -1 and not node.kwargs and window is None:
            return self._product(*args)
        if op in _ALONG and column_named(node, args[_ALONG[op]]) == column:
            tensors = [self.value(each, column, window) for each in args[: _ALONG[op]]]
            return self.add(node.target, *tensors, 1, *args[_ALONG[op] + 1 :])
        if (
            op is aten.scatter_add
            and column_named(node, args[1]) == column
            and self.wide.same(*map(shape_of, args[2:4]))
        ):
            amounts = self._or_zero(self._is_chosen(args[2], shape, column, window), self.value(args[3], None, window))
            is_zero = getattr(args[0].target, "overloadpacket", None) in ZEROS
            return amounts if is_zero else self.add(aten.add.Tensor, self.value(args[0], column, window), amounts)
        if op is aten.slice and window == sliced(shape_of(args[0]), shape, column, *args[1:]):
            return self.value(args[0], column, None)
        if op is aten.slice_backward and window is None:
            window = sliced(shape, shape_of(args[0]), column, *args[2:])
            ones = self.edit(
                aten.ones.default, self.edit.sizes(window.kept), dtype=torch.bool, device=fake(node).device
            )
            inside = self.row_input(ones, window.kept, None, window)
            return self._or_zero(inside, self.value(args[0], column, window))
        return None

    def _product(self, *args: Any) -> fx.Node:
        *bias, left, right = args
        shape, operands = (self.wide.rows, self.wide.columns), (self.matrix_by_row(left), self.weight(right, 1))
        added = [self._operand(each, shape, -1, None) for each in bias]
        if not self.padding:
            return self.add(aten.addmm.default if bias else aten.mm.default, *added, *operands)
        result = self.add(aten.slice.Tensor, self.add(aten.mm.default, *operands), 1, 0, self.wide.columns)
        return self.add(aten.add.Tensor, result, *added) if bias else result

    def _is_chosen(self, index: Any, shape: Shape, column: int, window: Window | None) -> fx.Node:
        """True in each row's column `index`."""
        one_column = tuple(1 if place == column % len(shape) else size for place, size in enumerate(shape))
        if not self.wide.same(shape_of(index), one_column):
            raise NotByRows("more than one column is picked from each row")
        edit, columns = self.edit, self.wide.columns
        small = {"dtype": torch.int32, "device": fake(index).device}
        # Gathered from a range, the index is the same, and faults if it is outside.
        flat = edit.reshaped(self.readable(index), [-1])
        checked = edit(aten.gather.default, edit(aten.arange.default, columns, **small), 0, flat)
        places = self.add(aten.view.default, self.add(aten.arange.default, columns, **small), [1, -1])
        return self.add(aten.eq.Tensor, places, self.row_input(checked, shape_of(checked), None, window))

    def _picked(self, node: fx.Node, chosen: fx.Node, done: dict[fx.Node, fx.Node]) -> fx.Node:
        """The chosen element of each row of a tensor of the body.

        Pointwise ops are redone on that element, so that it waits for no other reduction. What is under them is picked
        by a sum, which reads the row as its neighbours do, and so still lets the gradient overwrite the logits.
        """
        if not fake(node).dim() or fake(node).shape[-1] == 1:
            return node
        if node not in done and _is_pointwise(node):
            done[node] = self._like(node, lambda operand: self._picked(operand, chosen, done))
        elif node not in done:
            done[node] = self.add(aten.sum.dim_IntList, self._or_zero(chosen, node), [1], True, dtype=fake(node).dtype)
        return done[node]

    def _like(self, node: fx.Node, operand_for: Callable[[fx.Node], fx.Node]) -> fx.Node:
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), operand_for)
        return self.add(node.target, *arguments[0], **arguments[1])

    def contiguous(self, node: fx.Node) -> fx.Node:
        return (
            node
            if fake(node).is_contiguous()
            else self.add(aten.clone.default, node, memory_format=torch.contiguous_format)
        )

    def _or_zero(self, condition: fx.Node, values: fx.Node) -> fx.Node:
        zero = self.add(aten.scalar_tensor.default, 0, dtype=fake(values).dtype, device=fake(values).device)
        return self.add(aten.where.self, condition, values, zero)

    def _zeros(self, node: fx.Node, column: int | None) -> fx.Node:
        return self.add(aten.zeros.default, self._shape(column), dtype=fake(node).dtype, device=fake(node).device)

    def _shape(self, column: int | None) -> list[Any]:
        any_rows = next(iter(self.by_row.values()), None) or self.matrix_by_row(self.wide.product.args[-2])
        return [self.add(aten.sym_size.int, any_rows, 0), 1 if column is None else self.wide.columns]

    def _operand(self, node: fx.Node, shape: Shape, column: int | None, window: Window | None) -> fx.Node:
        """What `node` gives when it is broadcast to `shape`."""
        if not isinstance(fake(node), torch.Tensor):
            raise NotByRows(f"{node.name} is a symbolic number")
        own = (1,) * (len(shape) - fake(node).dim()) + shape_of(node)
        own_column = column if column is not None and own[column] != 1 else None
        if all(size == 1 for size in without(own, column)):
            return self.shared_input(node, [1, -1] if fake(node).dim() else None)
        if self.wide.same(without(own, column), without(shape, column)):
            return self.value(node, own_column, window)
        spread = tuple(own[place] if place - len(shape) == column else size for place, size in enumerate(shape))
        return self.row_input(node, spread, own_column, window)

    def readable(self, node: Any) -> fx.Node:
        if node in self.produced or node in self.wide.nodes:
            raise NotByRows(f"{node.name} is not computed row by row")
        return self.outside(node)

    def row_input(self, node: fx.Node, shape: Shape, column: int | None, window: Window | None) -> fx.Node:
        """`node`, broadcast to `shape`. Rows outside the window get zeros."""
        edit, width = self.edit, 1 if column is None else self.wide.columns
        tensor = edit(aten.expand.default, self.readable(node), edit.sizes(shape))
        if column is not None:
            tensor = edit(aten.permute.default, tensor, [*without(tuple(range(len(shape))), column), column])
        if window:
            part = edit.reshaped(tensor, [*edit.sizes(window.kept), width])
            whole = [*edit.sizes(window.rows), width]
            tensor = edit(aten.slice_backward.default, part, whole, window.dim, window.start, window.stop, 1)
        return self._placeholder(self.by_row, edit.reshaped(tensor, [-1, width]))

    def matrix_by_row(self, node: Any) -> fx.Node:
        if type(shape_of(node)[1]) is not int:
            raise NotByRows(f"the width of {node.name} is symbolic")
        if node not in self._copies:
            self._copies[node] = self._placeholder(self.by_row, self.edit.contiguous(self.readable(node)))
        return self._copies[node]

    def weight(self, node: Any, dim: int) -> fx.Node:
        """A matrix with the logits' columns along `dim`. It is padded once, for all chunks and both its products."""
        if node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0]):
            return self.add(aten.t.default, self.weight(node.args[0], 1 - dim))
        if self.padding and (node, dim) not in self._copies:
            amounts = [0, self.padding * dim, 0, self.padding * (1 - dim)]
            self._copies[node, dim] = self.edit(aten.constant_pad_nd.default, self.readable(node), amounts)
        return self.shared_input(self._copies.get((node, dim), node))

    def padded(self, node: fx.Node, column: int) -> fx.Node:
        """A wide operand of a product."""
        values = self.value(node, column, None)
        if self.padding and values not in self._copies:
            self._copies[values] = self.add(aten.constant_pad_nd.default, values, [0, self.padding])
        return self._copies.get(values, values)

    def shared_input(self, node: Any, shape: list[int] | None = None) -> fx.Node:
        if any(type(size) is not int for size in (*shape_of(node), *as_shape(fake(node).stride()))):
            raise NotByRows(f"the size of {node.name} is symbolic")
        outer = self.readable(node)
        placeholder = self.shared.get(outer) or self._placeholder(self.shared, outer)
        return self.add(aten.view.default, placeholder, shape) if shape else placeholder

    def _placeholder(self, inputs: dict[fx.Node, fx.Node], outer: fx.Node) -> fx.Node:
        like, shape = fake(outer), shape_of(outer)
        earlier = [*self.by_row.values(), *(self.shared.values() if inputs is self.shared else ())]
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before():
            inputs[outer] = node = self.graph.placeholder(outer.name)
        with compilation.computing_fakes(self.mode):
            if inputs is self.by_row:
                node.meta["val"] = torch.empty(self.rows, shape[1], dtype=like.dtype, device=like.device)
            else:
                node.meta["val"] = torch.empty_strided(
                    shape, as_shape(like.stride()), dtype=like.dtype, device=like.device
                )
        return node


def _is_pointwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or getattr(node.target, "overloadpacket", None) in _UNTAGGED_POINTWISE


def column_named(node: Any, dims: Any) -> int | None:
    """Counted from the right, if `dims` names one dimension."""
    dims = [dims] if isinstance(dims, int) else dims or []
    return dims[0] % fake(node).dim() - fake(node).dim() if len(dims) == 1 else None


def _column_in(source: Shape, shape: Shape, column: int | None) -> int | None:
    """Where the columns of `shape` were before a reshape."""
    if column is None:
        return None
    for place in range(-len(source), 0):
        if source[place] == shape[column] and as_size(product(source[:place])) == as_size(product(shape[:column])):
            return place
    raise NotByRows("a reshape mixes rows with columns")


def _column_before(node: fx.Node, column: int | None) -> int | None:
    """Where the columns were before a permutation, which must keep the rows in order."""
    shape, args = shape_of(node), node.args
    order: Any = list(range(len(shape)))
    if node.target is aten.permute.default:
        order = [dim % len(shape) for dim in args[1]]  # type: ignore[union-attr, operator]
    else:
        first, second = args[1:] or (0, -1)
        order[first], order[second] = order[second], order[first]
    rows = [dim for dim, size in zip(without(tuple(order), column), without(shape, column), strict=True) if size != 1]
    if rows != sorted(rows):
        raise NotByRows(f"{node.name} reorders the rows")
    return None if column is None else order[column] - len(shape)
