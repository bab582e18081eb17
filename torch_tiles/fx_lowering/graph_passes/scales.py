"""Moves a constant factor from a large operand of matrix products to their small results.

    (2 * dy) @ b, (2 * dy).T @ h    ->    2 * (dy @ b), 2 * (dy.T @ h)

That is the backward pass of a low-rank adapter, where the scaled copy would cost more than the products. Only powers of
two move, and only in types with fp32's range, so that the results keep their bits.
"""

import math

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import Editor, aten, fake, hinted_sizes
from torch_tiles.fx_lowering.loops.sizes import as_shape, as_size

_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.t.default, aten.permute.default, aten.transpose.int)
_MOST_SHARE = 1 / 8  # of the operand's elements in the results, since each of those may need a kernel of its own
_FEWEST_ELEMENTS = 1 << 22  # a smaller copy takes no longer than the launch that this may add
_MOST_EXPONENT = 8  # a larger factor may be there to keep the product in range


def move_scales(graph: fx.Graph) -> None:
    scalings = [node for node in graph.nodes if node.target in (aten.mul.Tensor, aten.mul.Scalar) and _is_exact(node)]
    if not scalings:
        return
    hinted = hinted_sizes(graph)
    for node in scalings:
        operand, factor = node.args
        elements, products = hinted(as_size(fake(node).numel())), _products_using(node)
        if elements < _FEWEST_ELEMENTS or not products or len(set(products)) < len(products):
            continue
        if sum(hinted(as_size(fake(each).numel())) for each in products) > _MOST_SHARE * elements:
            continue
        for each in products:
            edit = Editor(each)
            edit.finish(edit(aten.mul.Tensor, edit(each.target, *each.args), factor))
        assert isinstance(operand, fx.Node)
        Editor(node).finish(operand)


def _is_exact(scaling: fx.Node) -> bool:
    operand, factor = scaling.args
    if not isinstance(operand, fx.Node) or not isinstance(factor, int | float) or "val" not in scaling.meta:
        return False
    (mantissa, exponent), before, after = math.frexp(factor), fake(operand), fake(scaling)
    is_wide = after.dtype in (torch.bfloat16, torch.float32) and before.dtype == after.dtype
    is_alike = is_wide and as_shape(before.stride()) == as_shape(after.stride())
    return is_alike and abs(mantissa) == 0.5 and abs(exponent) <= _MOST_EXPONENT


def _products_using(node: fx.Node) -> list[fx.Node] | None:
    """Once for each operand that is a view of the node. None if anything else uses it."""
    found = []
    for user in node.users:
        if user.target is aten.mm.default:
            found += [user] * user.args.count(node)
        elif user.target in _VIEWS and (further := _products_using(user)) is not None:
            found += further
        else:
            return None
    return found
