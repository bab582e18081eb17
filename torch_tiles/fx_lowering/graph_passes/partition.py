"""Cuts a joint graph into forward and backward. PyTorch's min-cut chooses what is saved, within limits set here."""

import operator
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import Editor, fake
from torch_tiles.fx_lowering.loops.sizes import as_shape
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, SIZE_QUERIES, UPDATES, VIEWS, aten
from torch_tiles.fx_lowering.lowering.reinplacing import is_alias
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals import partitioning

# Cheap enough to compute again, though PyTorch's partitioner does not think so.
RECOMPUTABLE = (
    aten.cat,
    aten.constant_pad_nd,
    aten.embedding,
    aten.index_select,
    aten.take,
    aten.repeat,
    aten.transpose,
    aten.masked_fill,
    aten.flip,
    aten.detach,
)
_OLD_VALUE = "torch_tiles_old_value"


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    returned = kwargs["num_fwd_outputs"]
    _hide_outputs(joint.graph, returned)
    for changed in partitioning.changed_inputs(joint.graph, returned):
        _read_through_a_copy(changed)
    _keep_random_numbers(joint.graph)
    kept_by_eager = {
        _views_down_to_memory(read)[-1].name
        for node in joint.graph.nodes
        if partitioning.is_backward(node)
        for read in node.all_input_nodes
    }
    forward, backward = partitioning.min_cut([*LOWERINGS, *VIEWS], RECOMPUTABLE, joint, *args, **kwargs)
    for part in (forward, backward):
        for stand_in in part.graph.find_nodes(op="call_function", target=_returned):
            _bypass(stand_in)
    _copy_only_what_is_saved(forward.graph, backward.graph, returned, kept_by_eager)
    return forward, backward


def partition_region(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Saves all that is not checkpointed. The region is inlined next, and then cut with the graph around it."""
    for node in joint.graph.nodes:
        if op_info.is_random(node.target):  # drawing again on a GPU takes a generator, which no caller would pass
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta.pop("recompute", None)
    _keep_random_numbers(joint.graph)
    parts = partitioning.saving_all(joint, *args, **kwargs)
    for part in parts:
        op_info.fill_missing_values(part.graph)
        for node in part.graph.nodes:
            node.meta.pop("recompute", None)  # the backward part has its own copy by now
    return parts


def _keep_random_numbers(graph: fx.Graph) -> None:
    for node in filter(partitioning.would_draw_again, graph.nodes):
        partitioning.forbid_recomputing(node)


def _returned(value: torch.Tensor) -> torch.Tensor:
    return value


def _bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)


def _add_after(node: fx.Node, target: Any) -> fx.Node:
    """A node of the same value and layout."""
    last_input = node.graph.find_nodes(op="placeholder")[-1]
    with node.graph.inserting_after(last_input if node.op == "placeholder" else node):
        added = node.graph.call_function(target, (node,))
    added.meta.update({"val": fake(node)} if node.op == "placeholder" else node.meta)
    return added


def _hide_outputs(graph: fx.Graph, returned: int) -> None:
    """Lets the backward pass recompute a pointwise result that the forward pass returns, rather than read it back.

    The min-cut takes the joint graph's output for a backward op that needs memory, and so saves whatever reaches it.
    """
    output: Any = graph.output_node()
    for node in output.all_input_nodes:
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and node in output.args[0][:returned]:
            output.replace_input_with(node, _add_after(node, _returned))


def _read_through_a_copy(changed: fx.Node) -> None:
    """The min-cut saves an input for free, but this one will hold other values by the time of the backward pass."""
    old = _add_after(changed, aten.clone.default)
    old.meta[_OLD_VALUE] = True
    partitioning.forbid_recomputing(old)
    for user in list(changed.users):
        is_destination = changed in op_info.written_and_aliased(user.target, user.args, user.kwargs)[0]
        if user is not old and not is_destination and user.op != "output" and user.target not in SIZE_QUERIES:
            user.replace_input_with(changed, old)
    if not old.users:
        old.graph.erase_node(old)


def _views_down_to_memory(node: Any) -> list[fx.Node]:
    """The node, then what it is a view of, and so on."""
    chain = [node]
    while is_alias(node):
        chain.append(node := node.args[0])
    return chain


def _updated_input(node: Any) -> fx.Node | None:
    """The changed input that `node` is, after any number of updates that can work in place."""
    while node.target in UPDATES:
        node = _views_down_to_memory(node.args[0])[-1]
    return node.args[0] if _OLD_VALUE in node.meta else None


def _copy_only_what_is_saved(forward: fx.Graph, backward: fx.Graph, returned: int, kept_by_eager: set[str]) -> None:
    """Only the saved part of a changed input is copied, and nothing where eager saves the updated input itself."""
    output: Any = forward.output_node()
    results = list(output.args[0])
    received = {node.name: node for node in backward.find_nodes(op="placeholder")}
    final_copies = {node.args[1]: node for node in forward.find_nodes(op="call_function", target=aten.copy_.default)}
    for place, saved in enumerate(results[returned:], returned):
        *views, memory = _views_down_to_memory(saved)
        if not isinstance(saved.meta.get("val"), torch.Tensor) or (changed := _updated_input(memory)) is None:
            continue
        final = final_copies.get(memory)
        is_final = final is not None and final.args[0] is changed and _OLD_VALUE not in memory.meta
        if is_final and as_shape(fake(memory).stride()) == as_shape(fake(changed).stride()):
            results[place] = _same_views_of(final, memory, views, output)
            if memory.name in kept_by_eager:
                continue
        elif not views and _OLD_VALUE not in memory.meta:
            continue
        results[place] = Editor(results[place].next, like=saved)(aten.clone.default, results[place])
        _receive_as(received[saved.name], fake(results[place]))
    output.args = (tuple(results),)
    for old in [node for node in forward.nodes if _OLD_VALUE in node.meta]:
        _bypass(old)
    forward.eliminate_dead_code()


def _same_views_of(value: Any, base: fx.Node, views: list[fx.Node], output: fx.Node) -> fx.Node:
    add = Editor(output, like=base)
    for view in reversed(views):
        value = add(view.target, value, *view.args[1:], **view.kwargs)
    return value


def _receive_as(placeholder: fx.Node, layout: torch.Tensor) -> None:
    """The backward graph was traced with the view's strides, and is now given a dense copy."""
    as_traced = _add_after(placeholder, aten.clone.default)
    placeholder.replace_all_uses_with(as_traced, lambda user: user is not as_traced)
    placeholder.meta = {**placeholder.meta, "val": layout}
