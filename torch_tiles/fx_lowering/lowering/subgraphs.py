"""Lowers a graph that runs inside another op's kernel, such as `score_mod`, to expressions."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import fx

from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.program import Nest, Step
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.demand import find_demands
from torch_tiles.fx_lowering.lowering.graph import Walker
from torch_tiles.fx_lowering.lowering.registry import Unsupported
from torch_tiles.torch_internals import ops as op_info


class Subgraph(Walker):
    """Gives the value of any node, by the ordinary lowerings.

    The arguments' expressions may vary along `axes`, which are the kernel's. What does cannot be put in memory, so an
    op that needs it there raises Unsupported, as does one that only PyTorch can run.
    """

    def __init__(self, cx: Context, module: fx.GraphModule, arguments: Sequence[Any], axes: Sequence[Axis]) -> None:
        self.module, self.program, self.hinted, self.axes = module, cx.program, cx.program.hinted(), axes
        self.cx = copy.copy(cx)
        self.cx.demands = find_demands(module.graph, self.hinted)
        self.overwrites, self.numbers = {}, {}
        self.values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        self.outputs = op_info.tree_leaves(module.graph.output_node().args)

    def value(self, wanted: fx.Node) -> Any:
        needed, pending = set(), [wanted]
        while pending:
            if (node := pending.pop()) not in needed and node not in self.values:
                needed.add(node)
                pending += node.all_input_nodes
        for node in (node for node in self.module.graph.nodes if node in needed):
            if op_info.is_random(node.target):
                raise Unsupported(f"{node.target} draws random numbers")
            steps, before = self.program.steps, len(self.program.steps)
            self.values[node] = self._visit(node)
            if any(map(self._varies, steps[before:])):
                steps[before:] = [step for step in steps[before:] if not self._varies(step)]
                raise Unsupported(f"{node.target} needs its operand in memory")
        return self.values[wanted]

    def _varies(self, step: Step) -> bool:
        return isinstance(step, Nest) and any(not expr.axes.isdisjoint(self.axes) for expr in step.exprs)

    def _settled(self, value: Any) -> Any:
        return value

    def _call(self, args: Any, kwargs: Any, reason: str) -> Any:
        raise Unsupported(f"{self.cx.node.target} cannot be lowered, as {reason}")
