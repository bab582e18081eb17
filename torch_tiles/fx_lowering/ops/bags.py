"""Embedding bags of one length, as a reduction. PyTorch loops over ragged ones, which no nest can."""

import torch
from torch import fx

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, binary, maximum, where
from torch_tiles.fx_lowering.loops.index import Index, coordinates
from torch_tiles.fx_lowering.loops.sizes import Size, as_shape, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, count, place, reindexed, scalar
from torch_tiles.fx_lowering.ops.indexing import element, gathered
from torch_tiles.fx_lowering.ops.reductions import squeezed

SUM, MEAN, MAX = range(3)


def _common_length(offsets: fx.Node, bags: Size, ids: Size) -> Size:
    """For a matrix of ids, `embedding_bag` makes the offsets with `arange`."""
    if offsets.target is aten.arange.start_step and len(offsets.args) == 3 and ids != 0:
        start, _, length = as_shape(fx.node.map_arg(offsets.args, lambda node: node.meta["val"]))
        if start == 0 and product([bags, length]) == ids:
            return length
    raise Unsupported("the lengths of its bags come from data")


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    cx: Context,
    table: Lazy,
    ids: Lazy,
    offsets: Lazy,
    by_count: bool,
    mode: int,
    sparse: bool,
    weights: Lazy | None,
    ends_with_total: bool,
    padding: Size,
) -> list[Expr]:
    bags, width = as_shape(cx.result[0].shape)
    if mode == MAX or not cx.target.is_gpu:
        raise Unsupported("it takes maxima, or runs on a CPU, where PyTorch's kernel is faster")
    if ends_with_total or ids.rank != 1:
        raise Unsupported("the lengths of its bags come from data")
    length = _common_length(cx.node.args[2], bags, ids.numel)  # type: ignore[arg-type]
    shape = (bags, length, width)
    bag, member, column = coordinates(shape)
    label = ids.at([bag * length + member]).to(torch.int64)
    value = element(table, [gathered(label, table.shape[0]), column])
    value = value if weights is None else value * weights.at([bag * length + member])
    counted, size = TRUE, count(length, torch.int64)
    if padding != -1:
        counted = label.ne(scalar(padding, torch.int64))
        size = cx.reduce("sum", counted.to(torch.int64), (bags, length, 1), [1])
    result = cx.reduce("sum", where(counted, value, 0), shape, [1])
    result = binary("divide", result, maximum(size, 1).to(result.dtype)) if mode == MEAN else result
    sizes = reindexed(size, shape, [*coordinates([bags]), Index(), Index()])
    return [squeezed(result, shape, [1]), place(coordinates(ids.shape)[0] // length), sizes, sizes]
