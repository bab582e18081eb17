"""What PyTorch knows of higher-order ops, which take graphs as arguments."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

# Ops that call their body once, with the places of the body and of its first operand among their arguments.
_REGIONS = {"invoke_subgraph": (0, 2), "invoke_quant": (0, 1), "hints_wrapper": (0, 1), "control_deps": (1, 2)}
_schemas: weakref.WeakKeyDictionary[fx.GraphModule, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Region(NamedTuple):
    body: fx.GraphModule
    first_operand: int


def _is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def changes_its_operands(node: fx.Node) -> bool:
    """Tracing has then wrapped the op as a function that returns changed copies."""
    wraps = _is_higher_order(node.target) and node.target.name() == "auto_functionalized_v2"  # type: ignore[union-attr]
    return wraps and _is_higher_order(node.args[0])


def name_of(node: fx.Node) -> str:
    """Empty for any other kind of node."""
    op: Any = node.args[0] if changes_its_operands(node) else node.target
    return op.name() if _is_higher_order(op) else ""


def is_effectful_call(node: fx.Node) -> bool:
    """Whether the node wraps a plain op in a function that takes a token and returns one, to keep effects in order."""
    return name_of(node) == "with_effects" and isinstance(node.args[1], torch._ops.OpOverload)


def body_at(node: Any) -> fx.GraphModule | None:
    """The graph that a node names, if it names one."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    value = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return value if isinstance(value, fx.GraphModule) else None


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    return [body for source in node.all_input_nodes if (body := body_at(source))]


def called_region(node: fx.Node) -> Region | None:
    if (places := _REGIONS.get(name_of(node))) is None or changes_its_operands(node):
        return None
    body = body_at(node.args[places[0]])
    return None if body is None else Region(body, places[1])


def remembered_schema(pytorchs: Callable[..., Any], op: Any, body: Any, identifier: Any, *operands: Any) -> Any:
    """A region's schema says only which operands it writes and what kinds of value go in and out."""
    if not isinstance(body, fx.GraphModule):
        return pytorchs(op, body, identifier, *operands)
    known, key = _schemas.setdefault(body, {}), (identifier, *map(type, operands))
    if key not in known:
        known[key] = pytorchs(op, body, identifier, *operands)
    return known[key]
