"""Higher-order ops. One that runs its bodies on whole tensors gets a program for each."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torch import fx

from torch_tiles.fx_lowering import control_flow
from torch_tiles.fx_lowering.loops.program import Call, Program
from torch_tiles.fx_lowering.lowering.associative_scans import scan_in_kernel
from torch_tiles.fx_lowering.lowering.calls import call_pytorch
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported
from torch_tiles.fx_lowering.lowering.row_chunks import over_row_chunks
from torch_tiles.fx_lowering.lowering.values import Lazy
from torch_tiles.torch_internals import higher_order
from torch_tiles.torch_internals.ops import schema_of, tree_leaves, tree_map_only

_DRIVERS: dict[str, Callable[..., Any]] = {
    "cond": control_flow.cond,
    "while_loop": control_flow.while_loop,
    "while_loop_stack_output": control_flow.recorded_while_loop,
    "scan": control_flow.scan,
    "map_impl": control_flow.map_over,
    "associative_scan": control_flow.accumulate,
}


def runs_bodies(node: fx.Node) -> bool:
    is_ours = node.target is over_row_chunks
    return is_ours or higher_order.name_of(node) in _DRIVERS or higher_order.called_region(node) is not None


def call_bodies(cx: Context, args: Any, kwargs: Any, lower: Callable[[fx.GraphModule], Program]) -> Any:
    node = cx.node
    args, kwargs = tree_map_only(fx.GraphModule, lower, (tuple(args), dict(kwargs)))
    if node.target is over_row_chunks:
        return call_pytorch(cx, over_row_chunks, args, {}, cx.result, None, changed=[])
    if region := higher_order.called_region(node):  # it makes sizes from data, so it was not inlined
        body = next(each for each in tree_leaves(args) if isinstance(each, Program))
        return call_pytorch(
            cx, control_flow.call, (body, tree_leaves(args[region.first_operand :])), {}, cx.result, None, changed=[]
        )
    if higher_order.changes_its_operands(node):  # PyTorch makes the copies that keep it a function
        assert callable(node.target)
        return call_pytorch(cx, node.target, args, kwargs, cx.result, "it changes its operands")
    if higher_order.name_of(node) == "associative_scan":
        try:
            return scan_in_kernel(cx, *args)
        except Unsupported as reason:
            warnings.warn(f"torch_tiles runs an associative_scan one step at a time: {reason}", stacklevel=1)
    return call_pytorch(cx, _DRIVERS[higher_order.name_of(node)], args, {}, cx.result, None, changed=[])


def call_in_order(cx: Context, token: Lazy, op: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    """An op with an effect. The program keeps those in order itself, so the token only passes by."""
    has_several = len(schema_of(op).returns) > 1
    results = call_pytorch(cx, op, args, kwargs, cx.result[1:] if has_several else cx.result[-1], "it has an effect")
    call = cx.program.steps[-1]
    assert isinstance(call, Call)
    call.ordered = True
    return [token, *(results if has_several else [results])]
