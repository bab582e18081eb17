"""Applies a user's pointwise rules and passes to an ATen graph."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import INHERITED, fake
from torch_tiles.fx_lowering.loops.expr import compute_dtype
from torch_tiles.fx_lowering.loops.sizes import as_shape
from torch_tiles.runtime import JITFunction, Options, Parameter, dtype_of, portable
from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals.ops import schema_of, tree_leaves

_NUMBER_TYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float32),
}


def pointwise_marker(functions: Mapping[Any, JITFunction]) -> Callable[[fx.Graph], None]:
    """A pass that turns each op with a function into `torch_tiles::pointwise`, which carries that function's source."""

    def mark_pointwise(graph: fx.Graph) -> None:
        for op, function in functions.items():
            for node in graph.find_nodes(op="call_function", target=op):
                if (operands := _operands(node, len(function.arg_names))) is not None:
                    _try_on_scalars(function, operands)
                    _mark(node, json.dumps(portable.encode(function)), operands)

    return mark_pointwise


def _try_on_scalars(function: JITFunction, operands: list[Any]) -> None:
    """An error then points at the user's own lines, and a function that needs a whole tile gets one."""
    values = [fake(each) if isinstance(each, fx.Node) else each for each in operands]
    dtypes = [compute_dtype(x.dtype) if isinstance(x, torch.Tensor) else _NUMBER_TYPES[type(x)] for x in values]
    names = [f"x{place}" for place in range(len(values))]
    namespace = portable.run_source(
        f"def pointwise({', '.join(names)}):\n    function({', '.join(names)})", "pointwise"
    )
    namespace["function"] = function
    parameters = {name: Parameter(name, dtype_of(dtype)) for name, dtype in zip(names, dtypes, strict=True)}
    JITFunction(namespace["pointwise"]).trace(parameters, Options())


def _mark(node: fx.Node, function: str, operands: list[Any]) -> None:
    tensors = [each if _is_tensor(each) else None for each in operands]
    arguments = (function, tensors, [each for each in operands if not _is_tensor(each)], fake(node).dtype)
    with node.graph.inserting_before(node):
        marked = node.graph.call_function(torch.ops.torch_tiles.pointwise.default, arguments)
    marked.meta.update(node.meta)
    node.replace_all_uses_with(marked)
    node.graph.erase_node(node)


def _is_tensor(operand: Any) -> bool:
    return isinstance(operand, fx.Node) and isinstance(fake(operand), torch.Tensor)


def _operands(node: fx.Node, count: int) -> list[Any] | None:
    """The op's first `count` arguments. None if one is no tensor or number, or a later one is not its default."""
    formals = schema_of(node.target).arguments
    given = [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in formals[len(node.args) :])]
    if given[count:] != [each.default_value for each in formals[count:]]:
        return None
    if not all(isinstance(each, fx.Node | int | float) for each in given[:count]):
        return None
    shapes = [as_shape(fake(each).shape) for each in given[:count] if _is_tensor(each)]
    result = as_shape(fake(node).shape)
    for shape in shapes:
        if len(shape) > len(result) or any(
            n not in (1, whole) for n, whole in zip(shape[::-1], result[::-1], strict=False)
        ):
            raise ValueError(f"{node.target} has a pointwise rule, but makes shape {list(result)} from {list(shape)}")
    return given[:count] if shapes else None


def keeping_values(user_pass: Callable[[fx.Graph], object]) -> Callable[[fx.Graph], None]:
    """The pass, after which each node that it added or changed gets the fake value that lowering needs."""

    @functools.wraps(user_pass)
    def run(graph: fx.Graph) -> None:
        before = {node: (node.target, node.args, node.kwargs) for node in graph.nodes}
        mode = compilation.fake_mode_of([node.meta.get("val") for node in graph.nodes])
        user_pass(graph)
        graph.lint()
        changed: set[fx.Node] = set()
        for node in graph.nodes:
            is_edited = before.get(node) != (node.target, node.args, node.kwargs)
            if node.op == "call_function" and (is_edited or not changed.isdisjoint(node.all_input_nodes)):
                changed.update([node] if _trace_again(node, mode) else [])
            elif is_edited and node.op != "output":
                raise ValueError(
                    f"the pass {run.__name__} added {node.format_node()}; at this stage it may add only calls of ops"
                )

    return run


def _trace_again(node: fx.Node, mode: Any) -> bool:
    """Returns whether the node's users must be traced again too."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), fake)
    with compilation.computing_fakes(mode):
        value = node.target(*args, **kwargs)  # type: ignore[operator]
    for key in INHERITED:
        if key not in node.meta and key in node.next.meta:
            node.meta[key] = node.next.meta[key]
    given = set(map(compilation.memory_identity, tree_leaves((args, kwargs))))
    old = node.meta.get("val")
    if _layout(old) is not None and _layout(old) == _layout(value) and compilation.memory_identity(value) not in given:
        return False
    node.meta["val"] = value
    return True


def _layout(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    return (
        value.dtype,
        value.device,
        as_shape(value.shape),
        as_shape(value.stride()),
        as_shape([value.storage_offset()]),
    )
