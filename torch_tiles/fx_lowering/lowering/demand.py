"""Looks ahead at how each value is used, and decides between recomputing it and storing it."""

import operator
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import fx

from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.sizes import Shape, SizeValues, as_shape, product
from torch_tiles.fx_lowering.lowering.registry import KERNEL_RULES, LOWERINGS, SIZE_QUERIES, VIEWS, aten, is_view

# Costs count simple instructions for each element.
_CALL_COST = 8
_LARGEST_EXPRESSION = 160  # keeps each rewrite of an expression, and so lowering as a whole, linear
_LARGEST_SHARED_EXPRESSION = 64
_CAT_COST = 128  # every element of a `cat` computes every piece; below this, writing the pieces out first is slower
_MOST_READS = 16
_LARGEST_INDEX = 48  # terms; each reshape of a transposed value can double them


@dataclass
class Demand:
    """What the users of a node, and of its views, ask of it."""

    memory: bool = False  # PyTorch or the caller reads it
    escapes: bool = False  # it is, or shares memory with, an output
    uses: int = 0
    widest: int = 0  # the most elements that any user computes, `cat` aside
    longest_cat: int = 0


def find_demands(graph: fx.Graph, hinted: SizeValues) -> dict[fx.Node, Demand]:
    demands: dict[fx.Node, Demand] = defaultdict(Demand)
    for node in reversed(graph.nodes):
        own, meta = demands[node], node.meta.get("val")
        if isinstance(meta, torch.SymInt) and node.target in SIZE_QUERIES:
            continue
        for source in node.all_input_nodes:
            demand = demands[source]
            if is_view(node.target) or node.target is operator.getitem:
                demand.memory |= own.memory or not (node.target in VIEWS or node.target is operator.getitem)
                demand.escapes |= own.escapes
                demand.uses += own.uses
                demand.widest = max(demand.widest, own.widest)
                demand.longest_cat = max(demand.longest_cat, own.longest_cat)
                continue
            demand.uses += 1
            is_lowered = node.target in LOWERINGS or node.target in KERNEL_RULES
            demand.memory |= not is_lowered and node.target is not aten.copy_.default
            demand.escapes |= node.op == "output"
            if node.target in LOWERINGS and isinstance(meta, torch.Tensor):
                numel = hinted(product(as_shape(meta.shape)))
                if node.target is aten.cat.default:
                    demand.longest_cat = max(demand.longest_cat, numel)
                else:
                    demand.widest = max(demand.widest, numel)
    return demands


def cost(exprs: list[Expr]) -> int:
    costly = ("call", "div", "divide")
    return sum(_CALL_COST if expr.op in costly else expr.op not in ("constant", "cast") for expr in exprs)


def worth_storing(exprs: list[Expr], shape: Shape, dtype: torch.dtype, demand: Demand, hinted: SizeValues) -> bool:
    """Storing is the safe choice: if fusion then puts all users in the writer's kernel, the buffer disappears."""
    loads = [expr for expr in exprs if expr.op == "load"]
    if demand.memory or len(exprs) > _LARGEST_EXPRESSION or len(loads) > _MOST_READS:
        return True
    if any(expr.index and sum(1 for _ in expr.index.atoms()) > _LARGEST_INDEX for expr in exprs):
        return True
    numel, work = hinted(product(shape)), cost(exprs)
    widest = max(demand.widest, demand.longest_cat if work * demand.longest_cat > _CAT_COST * numel else 0)
    if widest >= 4 * numel and shape and (len(loads) > 1 or work > _CALL_COST):
        return True
    if demand.uses < 2:
        return False
    read = {load.detail.buffer: hinted(product(a.size for a in load.axes)) * load.dtype.itemsize for load in loads}
    return work > _LARGEST_SHARED_EXPRESSION or sum(read.values()) > 1.5 * numel * dtype.itemsize
