"""Runs part of an FX graph through PyTorch, as it was traced or in float64."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.attention.rewriting import attention, attention_backward
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.ops import tree_map

aten = torch.ops.aten
_WIDENING_OPS = (aten._softmax.default, aten._log_softmax.default)  # their last argument asks for fp32 from fp16


def needed_for(results: Sequence[fx.Node], known: Container[fx.Node]) -> list[fx.Node]:
    """The nodes from those whose values are known up to `results`, in the graph's order."""
    needed, pending = set(results), list(results)
    while pending:
        if (node := pending.pop()) not in known:
            pending += set(node.all_input_nodes) - needed
            needed.update(node.all_input_nodes)
    return sorted(needed)


def evaluate(nodes: Sequence[fx.Node], known: Mapping[fx.Node, Any], in_float64: bool) -> dict[fx.Node, Any]:
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        if node in known:
            value = known[node]
        elif node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(node.graph.owning_module)
        else:
            value = _call(node, values, in_float64)
        values[node] = tree_map(_widened, value) if in_float64 else value
    return values


def _call(node: fx.Node, values: Mapping[fx.Node, Any], in_float64: bool) -> Any:
    op: Any = node.target
    arguments: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = arguments
    if op_info.written_and_aliased(op, args, kwargs)[0]:
        args, kwargs = tree_map(copy_of, (args, kwargs))
    if in_float64 and op is aten.view.dtype:  # the bits matter
        args = args[0].to(node.all_input_nodes[0].meta["val"].dtype), args[1]
    elif in_float64 and op in _WIDENING_OPS:
        args = *args[:-1], False
    elif in_float64 and op in (attention, attention_backward):
        args = partial(_run_in_float64, args[0]), *args[1:]
    elif in_float64:
        args, kwargs = tree_map(_widened, (args, kwargs))
    return op(*args, **kwargs)


def _run_in_float64(body: fx.GraphModule, *inputs: Any) -> Any:
    *nodes, output = body.graph.nodes
    values = evaluate(nodes, dict(zip(nodes, inputs, strict=False)), in_float64=True)
    return fx.node.map_arg(output.args[0], values.__getitem__)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    is_narrow = is_dense(value) and value.is_floating_point() and value.dtype != torch.float64
    return copy_of(value, torch.float64) if is_narrow else value


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def copy_of(value: Any, dtype: torch.dtype | None = None) -> Any:
    """With the same strides, which the graph's views count on."""
    if not is_dense(value):
        return value
    extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    memory = value.detach().as_strided([extent if value.numel() else 0], [1])
    return memory.to(dtype or value.dtype, copy=True).as_strided(value.shape, value.stride())
