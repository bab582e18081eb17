"""What PyTorch knows of ops and graphs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import fx

OpOverload = torch._ops.OpOverload


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def overloads_of(op: Any) -> list[Any]:
    """An op's overloads on tensors, but for those that write to an `out` argument."""
    if isinstance(op, OpOverload):
        return [op]
    overloads = (getattr(op, name) for name in op.overloads())
    return [each for each in overloads if not each._schema.is_mutable and "Tensor" in str(each._schema.returns[0].type)]


def has_side_effect(target: Any) -> bool:
    if isinstance(target, OpOverload):
        random = torch.Tag.nondeterministic_seeded in target.tags
        collective = "c10d" in target.namespace
        return random or collective or not target._schema.returns or target in fx.node._side_effectful_functions
    return isinstance(target, torch._ops.HigherOrderOperator) or target in fx.node._side_effectful_functions


def written_and_aliased(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """The arguments that an op changes, and those whose memory its results may share."""
    if not isinstance(target, OpOverload):
        return [], [args, kwargs]
    formals = target._schema.arguments
    given = {**dict(zip((formal.name for formal in formals), args, strict=False)), **kwargs}
    aliased = [formal for formal in formals if formal.alias_info and formal.name in given]
    written = [given[formal.name] for formal in aliased if formal.alias_info and formal.alias_info.is_write]
    return written, [given[formal.name] for formal in aliased]


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that a node came from, as "model.py:12: text"."""
    frames = re.findall(r'File "([^"\n]+)", line (\d+), in [^\n]*\n([^\n]*)', node.meta.get("stack_trace") or "")
    if not frames:
        return ""
    outside_torch = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    path, line, text = (outside_torch or frames)[-1]
    return f"{os.path.basename(path)}:{line}: {text.strip()}"


def size_hints(inputs: Iterable[Any]) -> dict[Any, int]:
    """The values that size symbols had while tracing. Reading them adds no guard."""
    dense = (value for value in inputs if not isinstance(value, torch.Tensor) or value.layout == torch.strided)
    numbers = (
        n for value in dense for n in ([*value.shape, *value.stride()] if isinstance(value, torch.Tensor) else [value])
    )
    nodes = [number.node for number in numbers if isinstance(number, torch.SymInt)]
    return {node.expr: int(node.hint) for node in nodes if node.expr.is_Symbol and node.hint is not None}


def standard_decompositions(beyond_core: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(beyond_core)}


def min_cut_partitioner(fusible: Iterable[Any], recomputable: Iterable[Any]) -> Callable[..., Any]:
    """PyTorch's partitioner, told which ops this backend fuses and which it recomputes."""
    from torch._functorch import config, partitioners

    def partition(*args: Any, **kwargs: Any) -> Any:
        ops = partitioners.get_default_op_list()
        fused = ops.fusible_ops | type(ops.fusible_ops)(op.overloadpacket for op in fusible)
        ours = replace(ops, fusible_ops=fused, recomputable_ops=ops.recomputable_ops | type(fused)(recomputable))
        # Its search for common subexpressions would import Inductor's lowerings.
        with config.patch(cse=False), mock.patch.object(partitioners, "get_default_op_list", lambda: ours):
            return partitioners.min_cut_rematerialization_partition(*args, **kwargs)

    return partition
