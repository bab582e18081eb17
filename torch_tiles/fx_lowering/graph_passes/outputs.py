"""Lets the backward pass recompute a pointwise result that the forward pass returns, rather than read it back.

The partitioner takes the joint graph's output for a backward op that needs memory, and so saves whatever reaches it.
"""

import torch
from torch import fx


def _returned(value: torch.Tensor) -> torch.Tensor:
    return value


def hide_outputs(joint: fx.GraphModule, forward_outputs: int) -> None:
    output = joint.graph.output_node()
    for node in output.all_input_nodes:
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if is_pointwise and node in output.args[0][:forward_outputs]:  # type: ignore[index, operator]
            with joint.graph.inserting_after(node):
                stand_in = joint.graph.call_function(_returned, (node,))
            stand_in.meta.update(node.meta)
            output.replace_input_with(node, stand_in)


def restore_outputs(part: fx.GraphModule) -> None:
    for stand_in in part.graph.find_nodes(op="call_function", target=_returned):
        stand_in.replace_all_uses_with(stand_in.all_input_nodes[0])
        part.graph.erase_node(stand_in)
