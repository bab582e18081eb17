"""Replaces a node of an ATen graph by new ones, each with its fake result."""

from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape
from torch_tiles.runtime import Target
from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals import ops as op_info

aten = torch.ops.aten
HALF_TYPES = (torch.float16, torch.bfloat16)
# What a new node inherits: its source line, and its side of the cut between forward and backward.
INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "custom")


def fake(node: Any) -> torch.Tensor:
    return node.meta["val"]


def hinted_sizes(graph: fx.Graph) -> SizeValues:
    return SizeValues(op_info.size_hints(node.meta.get("val") for node in graph.find_nodes(op="placeholder")))


def plans_for_gpu(tensor: torch.Tensor) -> bool:
    return (tensor.is_cuda or tensor.is_cpu) and Target.for_device(tensor.device).is_gpu


class Editor:
    """Adds nodes before the one that they will replace. They take their source line from it, or from `like`."""

    def __init__(self, node: fx.Node, like: fx.Node | None = None) -> None:
        self.node, self.graph, self._like = node, node.graph, like or node
        self.mode = compilation.fake_mode_of(self._like.meta["val"])

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self.node):
            added = self.graph.call_function(target, args, kwargs)
        added.meta.update({key: self._like.meta[key] for key in INHERITED if key in self._like.meta})
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), fake)
        with compilation.computing_fakes(self.mode):
            added.meta["val"] = target(*fake_args, **fake_kwargs)
        return added

    def size(self, tensor: fx.Node, dim: int) -> int | fx.Node:
        size = as_shape(fake(tensor).shape)[dim]
        return size if type(size) is int else self(aten.sym_size.int, tensor, dim)

    def laid_out_like(self, value: fx.Node, like: torch.Tensor) -> fx.Node:
        """A copy with the dense strides of `like`. It costs nothing where a kernel reads it."""
        if as_shape(fake(value).stride()) == as_shape(like.stride()):
            return value
        last = like.dim() == 4 and as_shape(like.stride())[1] == 1 and as_shape(like.stride())[3] != 1
        return self(aten.clone.default, value, memory_format=torch.channels_last if last else torch.contiguous_format)

    def finish(self, result: fx.Node) -> None:
        self.node.replace_all_uses_with(result)
        self.graph.erase_node(self.node)
