"""Chooses between adding a bias in a library call and adding it in the kernel that reads the result."""

import operator
from typing import Any

from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import Editor, aten, fake, hinted_sizes, plans_for_gpu
from torch_tiles.fx_lowering.loops.sizes import as_shape
from torch_tiles.fx_lowering.lowering.demand import find_demands

# A smaller product is over before the host has issued it, and the host issues `mm` faster than `addmm`.
_HOST_BOUND_OPERATIONS = 1 << 32


def move_biases(graph: fx.Graph) -> None:
    products = graph.find_nodes(op="call_function", target=aten.addmm.default)
    if not (products := [node for node in products if not node.kwargs and plans_for_gpu(fake(node))]):
        return
    hinted = hinted_sizes(graph)
    demands = find_demands(graph, hinted)
    for node in products:
        bias, left, right = node.args
        (m, k), (_, n) = as_shape(fake(left).shape), as_shape(fake(right).shape)
        # cuBLAS adds one row for free. PyTorch first copies any other bias into the result.
        is_free = fake(bias).dim() == 1 and 2 * hinted(m * k * n) > _HOST_BOUND_OPERATIONS
        if not is_free and not demands[node].memory:
            edit = Editor(node)
            added = edit(aten.add.Tensor, edit(aten.mm.default, left, right), bias)
            edit.finish(edit.laid_out_like(added, fake(node)))


def split_convolution_biases(graph: fx.Graph) -> None:
    """On a GPU, PyTorch adds the bias and sums its gradient in kernels of their own, which could be our neighbours'."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        image, weight, bias, *rest = node.args
        if bias is not None and plans_for_gpu(fake(node)):
            edit = Editor(node)
            for _ in range(fake(node).dim() - 2):
                bias = edit(aten.unsqueeze.default, bias, -1)
            added = edit(aten.add.Tensor, edit(node.target, image, weight, None, *rest), bias)
            edit.finish(edit.laid_out_like(added, fake(node)))
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        wanted: Any = node.args[-1]
        is_unpacked = all(user.target is operator.getitem for user in node.users)
        if wanted[2] and is_unpacked and plans_for_gpu(fake(grad := node.args[0])):
            for user in [user for user in node.users if user.args[1] == 2]:
                edit = Editor(user)
                edit.finish(edit(aten.sum.dim_IntList, grad, [0, *range(2, fake(grad).dim())]))
            node.update_arg(len(node.args) - 1, [*wanted[:2], False])
            node.meta["val"] = (*node.meta["val"][:2], None)
            if not node.users:
                graph.erase_node(node)
