"""Pads large 16-bit matrix products whose rows do not start on 16 bytes, which cuBLAS runs several times slower."""

import math
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES, Editor, aten, fake, hinted_sizes, plans_for_gpu
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape

_ALIGNED = 8  # elements in 16 bytes
_WHOLE_LINES = 64  # elements in a cache line, to which a long dimension is padded
# The slow path loses as much time on this many operations as a copy takes to move a byte, or to start.
OPERATIONS_PER_BYTE = 128
OPERATIONS_PER_LAUNCH = 1 << 30


def pad_products(graph: fx.Graph) -> None:
    hinted = hinted_sizes(graph)
    for target in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            if fake(node).dtype in HALF_TYPES and plans_for_gpu(fake(node)) and not node.kwargs:
                _pad(node, hinted)


def shortfall(size: Any) -> int:
    if type(size) is not int or size % _ALIGNED == 0:
        return 0
    return -size % (_WHOLE_LINES if size > 16 * _WHOLE_LINES else _ALIGNED)


def _is_column_major(matrix: torch.Tensor) -> bool:
    *_, row_step, column_step = as_shape(matrix.stride())
    return row_step == 1 and column_step != 1


def _pad(node: fx.Node, hinted: SizeValues) -> None:
    *bias, left, right = node.args
    *batch, m, k = as_shape(fake(left).shape)
    n = as_shape(fake(right).shape)[-1]
    # Only a dimension that is contiguous in some matrix sets where rows start.
    left_by_column, right_by_column = _is_column_major(fake(left)), _is_column_major(fake(right))
    more_m, more_n = shortfall(m) if left_by_column else 0, shortfall(n)
    more_k = shortfall(k) if right_by_column or not left_by_column else 0
    matrices = [(m * k, more_m + more_k), (k * n, more_k + more_n), (m * n, more_m + more_n)]
    copies = [size for size, padding in matrices if padding]
    count = math.prod(map(hinted, batch))
    cost = sum(4 * count * hinted(size) * OPERATIONS_PER_BYTE + OPERATIONS_PER_LAUNCH for size in copies)
    if not copies or 2 * count * hinted(m * k * n) < cost:
        return
    edit = Editor(node)
    operands = _padded(edit, left, more_m, more_k), _padded(edit, right, more_k, more_n)
    result = edit(aten.bmm.default if batch else aten.mm.default, *operands)
    for dim, size, more in ((-2, m, more_m), (-1, n, more_n)):
        if more:
            result = edit(aten.slice.Tensor, result, dim, 0, size)
    if bias:
        result = edit(aten.add.Tensor, result, *bias)
    edit.finish(edit(aten.clone.default, result, memory_format=torch.contiguous_format))


def _padded(edit: Editor, matrix: Any, rows: int, columns: int) -> fx.Node:
    """A transposed matrix is padded as it lies, so that both products of a backward pass share one copy."""
    if not rows and not columns:
        return matrix
    if not _is_column_major(fake(matrix)):
        return edit(aten.constant_pad_nd.default, matrix, [0, columns, 0, rows])
    rank = fake(matrix).dim()
    swap = [*range(rank - 2), rank - 1, rank - 2]
    is_swap = matrix.target is aten.t.default or (matrix.target is aten.permute.default and matrix.args[1] == swap)
    source = matrix.args[0] if is_swap else edit(aten.permute.default, matrix, swap)
    return edit(aten.permute.default, edit(aten.constant_pad_nd.default, source, [0, rows, 0, columns]), swap)
