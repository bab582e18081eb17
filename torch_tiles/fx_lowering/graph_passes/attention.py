"""Keeps `scaled_dot_product_attention` on its fastest kernels.

Model code cannot look inside a mask while it is traced, so it passes one where eager passes none or `is_causal`, and
repeats its keys and values to go with it. This pass finds out again what the mask says.
"""

import operator
from functools import cache
from typing import Any, Literal

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.constants import Constants, evaluate, example, op_name
from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape

TENSOR_ARGUMENTS = ("query", "key", "value", "attn_mask")
_ATTENTION = (torch.nn.functional.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default)
_WIDEST_FLASH_HEAD = 256
Pattern = Literal["full", "causal"] | None


def attention_calls(graph: fx.Graph) -> list[fx.Node]:
    """Those of Dynamo's graph, or of an exported one."""
    return [node for node in graph.nodes if node.target in _ATTENTION]


def attention_arguments(call: fx.Node) -> dict[str, Any]:
    """Those that the call gives, by name."""
    return {**dict(zip((*TENSOR_ARGUMENTS, "dropout_p", "is_causal"), call.args, strict=False)), **call.kwargs}


def simplify_attention(graph: fx.Graph) -> None:
    if not (calls := attention_calls(graph)):
        return
    constants, rows_of = Constants(graph), cache(_with_contiguous_rows)
    # Only the flash and cuDNN kernels share keys between heads.
    may_share = torch.backends.cuda.flash_sdp_enabled() and not any("sdpa_kernel" in node.name for node in graph.nodes)

    @cache
    def pattern_of(mask: fx.Node) -> Pattern:
        recipe = constants.recipe(mask)
        return None if recipe is None else _pattern(evaluate(recipe))

    for call in calls:
        given = attention_arguments(call)
        tensors = [example(given.get(name)) for name in TENSOR_ARGUMENTS]
        if any(tensor is None or tensor.is_nested for tensor in tensors) or given.get("is_causal"):
            continue
        if constants.is_written(call) or any(constants.is_reshaped(given[name]) for name in TENSOR_ARGUMENTS):
            continue
        (query, key, _, mask), node = tensors, given["attn_mask"]
        if not 2 <= mask.dim() <= query.dim() or not (mask.dtype == torch.bool or mask.is_floating_point()):
            continue
        scores = as_shape([query.size(-2), key.size(-2)])
        pattern = pattern_of(node) if as_shape(mask.shape[-2:]) == scores else None
        if pattern is not None:
            given |= {"attn_mask": None, "is_causal": pattern == "causal"}
            if may_share and (pattern == "full" or scores[0] == scores[1]):
                _share_heads(call, given, constants)
        elif as_shape(mask.stride())[-1] != 1 and not mask.requires_grad and constants.never_changes(node):
            given["attn_mask"] = rows_of(node)
        else:
            continue
        call.args, call.kwargs = (), given
        _keep_layout(call, constants)


def _keep_layout(call: fx.Node, constants: Constants) -> None:
    """Each attention kernel lays out its result in its own way, and the program may rely on the one it traced."""
    if (last := _packing_use(call)) and not constants.is_written(last):
        (transposed,) = call.users
        with call.graph.inserting_before(last):  # a reshape alone would keep some layouts as a view
            last.replace_input_with(transposed, call.graph.call_method("contiguous", (transposed,)))
        return
    result, users = example(call), list(call.users)
    strides = list(map(SizeValues({}), as_shape(result.stride())))
    order = sorted(range(result.dim()), key=lambda dim: -strides[dim])
    with call.graph.inserting_before(call.next):
        packed = call.graph.call_method("contiguous", (call.graph.call_function(torch.permute, (call, order)),))
        restored = call.graph.call_function(torch.permute, (packed, [order.index(d) for d in range(len(order))]))
    restored.meta.update(call.meta)
    for user in users:
        user.replace_input_with(call, restored)


def _packing_use(call: fx.Node) -> fx.Node | None:
    """The end of `call.transpose(...).reshape(...)` or the like, if that is its only use and gave contiguous memory."""
    node = call
    for names in (("transpose", "permute"), ("contiguous", "reshape")):
        if len(node.users) != 1 or op_name(node := next(iter(node.users))) not in names:
            return None
    return node if example(node).is_contiguous() else None


def _pattern(mask: torch.Tensor) -> Pattern:
    mask = mask[tuple(slice(1 if step == 0 else None) for step in mask.stride()[:-2])]
    allowed = mask if mask.dtype == torch.bool else mask == 0
    if allowed.all():
        return "full"
    if mask.dtype != torch.bool and not (allowed | (mask == -torch.inf)).all():
        return None
    return "causal" if torch.equal(allowed, allowed.new_ones(mask.shape[-2:]).tril().expand_as(allowed)) else None


def _with_contiguous_rows(mask: fx.Node) -> fx.Node:
    """Fused kernels refuse a mask whose last stride is not 1. Its copy leaves out the batches that only repeat."""
    index = tuple(slice(1 if step == 0 else None) for step in as_shape(example(mask).stride())[:-2])
    after = mask
    while after.next.op == "placeholder":
        after = after.next
    with mask.graph.inserting_before(after.next):
        distinct = mask.graph.call_function(operator.getitem, (mask, index))
        return mask.graph.call_function(torch.clone, (distinct,), {"memory_format": torch.contiguous_format})


def _share_heads(call: fx.Node, given: dict[str, Any], constants: Constants) -> None:
    """Pass keys and values once for each group of heads, where the graph repeats them for each head."""
    sources = [_before_repeating(given[name], constants) for name in ("key", "value")]
    if None in sources or example(call).dtype not in HALF_TYPES:
        return
    query, key, value = (as_shape(example(node).shape) for node in (given["query"], *sources))
    same_heads = as_shape(example(given["key"]).shape)[:2] == query[:2] and len(query) == 4
    if same_heads and key == value and type(key[-1]) is int and key[-1] % 8 == 0 and key[-1] <= _WIDEST_FLASH_HEAD:
        with call.graph.inserting_before(call):
            given["key"], given["value"] = (call.graph.call_function(torch.squeeze, (node, 2)) for node in sources)
        given["enable_gqa"] = True


def _before_repeating(node: fx.Node, constants: Constants) -> fx.Node | None:
    """For `x.expand(batch, groups, n, length, width).reshape(batch, groups * n, length, width)`, x."""
    if op_name(node) != "reshape" or not isinstance(wide := node.args[0], fx.Node) or op_name(wide) != "expand":
        return None
    source = wide.args[0]
    assert isinstance(source, fx.Node)
    if example(wide).dim() != 5 or not (constants.never_changes(node) and constants.never_changes(source)):
        return None
    batch, groups, repeats, length, width = as_shape(example(wide).shape)
    fits = as_shape(example(source).shape) == (batch, groups, 1, length, width)
    fits &= as_shape(example(node).shape) == (batch, groups * repeats, length, width)
    if example(source).requires_grad and None in (example(wide).grad_fn, example(node).grad_fn):
        return None  # it was repeated under `no_grad`
    return source if fits and as_shape(example(source).stride())[-1] == 1 else None
