"""What PyTorch knows of ops and graphs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree

OpOverload = torch._ops.OpOverload
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
_FUNCTIONAL_WRAPPERS = ("auto_functionalized_v2", "triton_kernel_wrapper_functional")
_LIBRARY_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def overloads_of(op: Any) -> list[Any]:
    """An op's overloads on tensors, but for those that write to an `out` argument."""
    if isinstance(op, OpOverload):
        return [op]
    overloads = (getattr(op, name) for name in op.overloads())
    return [each for each in overloads if not each._schema.is_mutable and "Tensor" in str(each._schema.returns[0].type)]


def is_random(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def is_collective(target: Any) -> bool:
    return isinstance(target, OpOverload) and ("c10d" in target.namespace or target.namespace == "_dtensor")


def has_side_effect(target: Any) -> bool:
    if isinstance(target, OpOverload) and (is_random(target) or is_collective(target) or not target._schema.returns):
        return True
    return isinstance(target, torch._ops.HigherOrderOperator) or target in fx.node._side_effectful_functions


def may_keep_arguments(target: Any) -> bool:
    """Whether an op may still use its arguments' memory after it has returned."""
    if isinstance(target, OpOverload):
        return is_collective(target) or target._schema.is_mutable
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() not in _FUNCTIONAL_WRAPPERS


def _replays_randomness(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name().endswith("_rng_state")


def wrapped_op(target: Any, args: Sequence[Any]) -> Any:
    """The op itself, where checkpointing has wrapped it to replay its random numbers."""
    return next(arg for arg in args if isinstance(arg, OpOverload)) if _replays_randomness(target) else target


def fill_missing_values(graph: fx.Graph) -> None:
    """The partitioner does not say what the wrappers that replay random numbers return."""
    for node in graph.nodes:
        if _replays_randomness(node.target) and "val" not in node.meta:
            op = wrapped_op(node.target, node.args)
            keywords = {name: value for name, value in node.kwargs.items() if name != "rng_state"}
            args, kwargs = fx.node.map_arg((node.args[node.args.index(op) + 1 :], keywords), _traced_value)
            tensors = [each.meta.get("val") for each in graph.nodes]
            with next(each.fake_mode for each in tensors if hasattr(each, "fake_mode")):
                value = op(*args, **kwargs)
            if node.target is torch._prims.rng_prims.run_and_save_rng_state:
                value = (next(user.meta["val"] for user in node.users if user.args[1] == 0), value)
            node.meta["val"] = value


def _traced_value(node: fx.Node) -> Any:
    return node.meta["val"]


def traced_again(view: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """What a view op makes of these nodes' values, adding no guard. None if a size or position depends on data."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    args, kwargs = fx.node.map_arg((args, kwargs), _traced_value)
    if free_unbacked_symbols([value for value in args if isinstance(value, torch.Tensor | torch.SymInt)]):
        return None
    shapes = args[0].fake_mode.shape_env
    with shapes.suppress_guards() if shapes else nullcontext():
        return view(*args, **kwargs)


def is_functionalized_call(node: fx.Node) -> bool:
    """Whether the node wraps a custom op that writes its arguments, as a function that returns changed copies."""
    wraps = isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == "auto_functionalized_v2"
    return wraps and isinstance(node.args[0], OpOverload) and bool(node.kwargs.get("_all_bases"))


def unwrapped_arguments(node: fx.Node, kwargs: Mapping[str, Any], part: Callable[..., Any]) -> dict[str, Any]:
    """The custom op's own arguments. Each one that it writes is `part(place of its base, function that views it)`."""
    from torch._higher_order_ops.auto_functionalize import get_mutable_args, read_view_information_from_args

    op: Any = node.args[0]
    rest = dict(fx.node.map_arg(node.kwargs, _traced_value))
    bases: Any = rest.pop("_all_bases")
    written = read_view_information_from_args(*get_mutable_args(op), rest, bases)

    def argument(info: Any) -> Any:
        if isinstance(info, list):
            return list(map(argument, info))
        return info and part(info.base_index, lambda base: info.regenerate_view([base] * len(bases)))

    return {**{name: kwargs[name] for name in rest}, **{name: argument(info) for name, info in written.items()}}


def floor_divide(dividend: Any, divisor: int) -> Any:
    from torch.utils._sympy.functions import FloorDiv

    return dividend // divisor if type(dividend) is int else FloorDiv(dividend, divisor)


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
    outside_torch = [frame for frame in frames if not frame[0].startswith(_LIBRARY_FOLDERS)]
    path, line, text = (outside_torch or frames)[-1]
    return f"{os.path.basename(path)}:{line}: {text.strip()}"


def is_always_true(condition: Any) -> bool:
    """Of a condition on traced sizes. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def traced_size(size: int | torch.SymInt) -> int | None:
    """What a size was while tracing, unless it depends on data. Reading it adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def size_hints(inputs: Iterable[Any]) -> dict[Any, int]:
    """The values that size symbols had while tracing. Reading them adds no guard."""
    dense = (value for value in inputs if not isinstance(value, torch.Tensor) or value.layout == torch.strided)
    numbers = (
        n for value in dense for n in ([*value.shape, *value.stride()] if isinstance(value, torch.Tensor) else [value])
    )
    nodes = [number.node for number in numbers if isinstance(number, torch.SymInt)]
    # The hint of a jagged dimension is no number.
    return {node.expr: int(node.hint) for node in nodes if node.expr.is_Symbol and isinstance(node.hint, Integral)}


def standard_decompositions(beyond_core: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(beyond_core)}


def unless_data_decides(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """The op stays whole if its decomposition asks about a size that is known only at run time."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    def attempt(*args: Any, **kwargs: Any) -> Any:
        try:
            return decomposition(*args, **kwargs)
        except GuardOnDataDependentSymNode:
            return NotImplemented

    return attempt
