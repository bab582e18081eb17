"""PyTorch's min-cut partitioner, and the limits that can be put on it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from torch_tiles.torch_internals import ops, patches

saving_all = partitioners.default_partition


def min_cut(fusible: Iterable[Any], recomputable: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """Partition a joint graph, given which ops this backend fuses and which it recomputes."""

    def extend(theirs: Any) -> Any:
        fused = theirs.fusible_ops | type(theirs.fusible_ops)(op.overloadpacket for op in fusible)
        return replace(theirs, fusible_ops=fused, recomputable_ops=theirs.recomputable_ops | type(fused)(recomputable))

    # Its search for common subexpressions would import Inductor's lowerings.
    with patches.applied("settings", {"cse": False}), patches.applied("partitioning", extend):
        return partitioners.min_cut_rematerialization_partition(*args, **kwargs)


def is_backward(node: fx.Node) -> bool:
    return partitioners._has_tag_is_backward(node)


def forbid_recomputing(node: fx.Node) -> None:
    """Whatever the memory budget, the backward pass gets this node's results from the forward pass."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for result in [node] if isinstance(node.meta.get("val"), torch.Tensor) else node.users:
        result.meta[patches.NEVER_RECOMPUTED] = True


def would_draw_again(node: fx.Node) -> bool:
    """Whether recomputing the node gives other random numbers. Checkpointing replays those of PyTorch's own ops."""
    is_replayed = partitioners.must_recompute(node) and ops.is_random(node.target) and node.target.namespace == "aten"  # type: ignore[union-attr]
    return _draws(node) and not is_replayed and not is_backward(node)


def _draws(node: Any) -> bool:
    if ops.is_random(node.target):  # attention has the tag even without dropout
        given = dict(zip((formal.name for formal in node.target._schema.arguments), node.args, strict=False))
        return "_scaled_dot" not in node.target.name() or (given | node.kwargs).get("dropout_p", 0) != 0
    names = (each.target for each in node.all_input_nodes if each.op == "get_attr")
    bodies = (getattr(node.graph.owning_module, name, None) for name in names)
    return any(_draws(inner) for body in bodies if isinstance(body, fx.GraphModule) for inner in body.graph.nodes)


def changed_inputs(joint: fx.Graph, forward_outputs: int) -> list[fx.Node]:
    """The inputs that the forward pass writes, itself or through AOTAutograd's wrapper."""
    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inside = [copy.args[0] for copy in copies if not partitioners._must_be_in_backward(copy)]
    outputs = joint.output_node().meta.get("desc", [])[:forward_outputs]
    outside = [output.mutated_input for output in outputs if hasattr(output, "mutated_input")]
    return [node for node in joint.find_nodes(op="placeholder") if node in inside or node.meta.get("desc") in outside]
