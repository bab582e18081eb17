"""Replaces a GELU that is spelt by hand with the op, whose gradient takes half the instructions of autograd's.

That matters in the epilogue of a product, which instructions bound. Any spelling is found, by multiplying it out as a
polynomial in its input x and in t, the result of its `tanh` or `erf`.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.constants import Constants, example, op_name
from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES
from torch_tiles.torch_internals import compilation

Polynomial = dict[tuple[int, int], float]  # the coefficient for each power of x and of t

_SLOPE = math.sqrt(2 / math.pi)
# For each function: its argument, and the op's option.
_FORMS: dict[str | None, tuple[Polynomial, str]] = {
    "tanh": ({(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}, "tanh"),
    "erf": ({(1, 0): math.sqrt(0.5)}, "none"),
}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_TOLERANCE = 2.0**-24  # of a coefficient, which fp32 would round by as much
_MOST_TERMS = 4  # each op may multiply their number
_REACH = 8  # ops from x to the function, and from there to the result; the longest known spelling has five


def restore_gelu(graph: fx.Graph) -> None:
    """On Dynamo's graph, before autograd has taken the spelling apart."""
    functions = [node for node in graph.nodes if op_name(node) in _FORMS and len(node.args) == 1 and not node.kwargs]
    if not functions:
        return
    constants = Constants(graph)
    for function in functions:
        if (found := _match(function)) and _is_replaceable(*found, constants):
            x, end, inner = found
            with graph.inserting_before(end):
                wide = graph.call_method("to", (x, example(end).dtype))  # autocast runs `pow` in fp32
                gelu = graph.call_function(
                    torch.nn.functional.gelu, (wide,), {"approximate": _FORMS[op_name(function)][1]}
                )
            wide.meta, gelu.meta = dict(end.meta), dict(end.meta)
            end.replace_all_uses_with(gelu)
            for node in sorted(inner, reverse=True):
                graph.erase_node(node)


def _match(function: fx.Node) -> tuple[fx.Node, fx.Node, set[fx.Node]] | None:
    """The input, the result, and all the nodes of the spelling."""
    x = end = function
    for _ in range(_REACH):
        if not x.all_input_nodes:
            return None
        x, inner = x.all_input_nodes[0], {function}
        if _is_close(_expanded(function.args[0], {x: {(1, 0): 1}}, inner), _FORMS[op_name(function)][0]):
            break
    else:
        return None
    for _ in range(_REACH):
        if len(end.users) != 1:
            return None
        end = next(iter(end.users))
        if _is_close(_expanded(end, {x: {(1, 0): 1}, function: {(0, 1): 1}}, inner), _GELU):
            return x, end, inner
    return None


def _is_replaceable(x: fx.Node, end: fx.Node, inner: set[fx.Node], constants: Constants) -> bool:
    values = [example(node) for node in (x, *inner)]
    if not all(compilation.memory_identity(value) is not None for value in values):
        return False
    is_alike = all(
        each.dtype in (*HALF_TYPES, torch.float32) and each.requires_grad == values[0].requires_grad for each in values
    )
    is_private = all(inner.issuperset(node.users) for node in inner - {end})
    return is_alike and is_private and not any(map(constants.is_written, (x, *inner - {end})))


def _expanded(
    value: Any, known: dict[fx.Node, Polynomial], seen: set[fx.Node], depth: int = _REACH
) -> Polynomial | None:
    """None if it is no polynomial in the known nodes. The nodes on the way are added to `seen`."""
    if not isinstance(value, fx.Node):
        return {(0, 0): value} if type(value) in (int, float) else None
    if value in known:
        return known[value]
    name = op_name(value)
    if name not in ("add", "mul", "div", "truediv", "pow") or len(value.args) != 2 or value.kwargs or not depth:
        return None
    left, right = (_expanded(each, known, seen, depth - 1) for each in value.args)
    if left is None or right is None or max(len(left), len(right)) > _MOST_TERMS:
        return None
    seen.add(value)
    if name == "add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if name == "mul":
        return _times(left, right)
    if isinstance(number := value.args[1], int | float) and name != "pow" and number:
        return _times(left, {(0, 0): 1 / number})
    if name == "pow" and number in (2, 3):
        return _times(left, left if number == 2 else _times(left, left))
    return None


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            product[i + k, j + m] += a * b
    return product


def _is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], each, rel_tol=_TOLERANCE) for powers, each in wanted.items())
