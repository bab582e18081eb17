"""Chooses between adding a bias in a matrix product and adding it in the kernel that reads the product."""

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
