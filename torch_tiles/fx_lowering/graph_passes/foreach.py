"""Rewrites each `_foreach` op as one ordinary op for each tensor, which then fuses and updates in place like any."""

import operator
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, aten
from torch_tiles.torch_internals.ops import OpOverload, schema_of

_PREFIX = "aten::_foreach_"
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}


def expand_foreach(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload) and schema_of(node.target).name.startswith(_PREFIX):
            _expand(graph, node)


def _expand(graph: fx.Graph, node: fx.Node) -> None:
    name = schema_of(node.target).name.removeprefix(_PREFIX)
    tensors: Any = next(argument for argument in node.args if isinstance(argument, list | tuple))
    calls = [
        _single_call(name, [each[place] if isinstance(each, list | tuple) else each for each in node.args], node.kwargs)
        for place in range(len(tensors))
    ]
    if not all(calls) or any(user.target is not operator.getitem for user in node.users):
        return
    results = node.meta.get("val") or [tensor.meta["val"] for tensor in tensors]
    with graph.inserting_before(node):
        singles = [graph.call_function(*call) for call in calls]
    for single, result in zip(singles, results, strict=True):
        single.meta = {**node.meta, "val": result}
    for user in list(node.users):
        place: Any = user.args[1]
        user.replace_all_uses_with(singles[place])
        graph.erase_node(user)
    graph.erase_node(node)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta["val"], torch.Tensor)


def _single_call(name: str, args: list[Any], kwargs: Any) -> Any:
    """The lowered overload that takes these arguments, and the arguments as it takes them."""
    if name == "norm" and len(args) == 3:
        args, kwargs = args[:2], {"dtype": args[2]}
    packet = getattr(aten, _RENAMED.get(name, name), None)
    for op in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        formals = schema_of(op).arguments
        pairs = list(zip(formals, args, strict=False))
        fits = all((str(formal.type) == "Tensor") == _is_tensor(argument) for formal, argument in pairs)
        if fits and len(pairs) == len(args) and (op in LOWERINGS or op is aten.copy_.default):
            keywords = {formal.name: argument for formal, argument in pairs if formal.kwarg_only}
            return op, tuple(args[: len(args) - len(keywords)]), {**kwargs, **keywords}
    return None
