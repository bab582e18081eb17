"""How streams and events appear in Dynamo's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.utils import to_fake_tensor
from torch.autograd import grad_mode
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

# These change the state of the thread for the ops that follow.
MODE_SWITCHES = (
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    grad_mode._enter_inference_mode,
    grad_mode._exit_inference_mode,
)
_SYNCHRONIZERS = (torch.cuda.synchronize, torch.accelerator.synchronize)

# Dynamo numbers the streams that a graph uses, and fills its table before each call.
stream_at: Callable[[int], torch.Stream] = get_external_object_by_index


def stream_of(node: fx.Node) -> int | None:
    """The number of the stream in whose `with` block the op stands."""
    return (node.meta.get("custom") or {}).get("stream")


def forget_stream(node: fx.Node) -> None:
    if stream_of(node) is not None:
        node.meta["custom"] = {key: value for key, value in node.meta["custom"].items() if key != "stream"}


def handles_streams(node: fx.Node) -> bool:
    """Whether the node fetches a stream or an event, uses one, or waits for a device."""
    values = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    is_stream_op = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and str(
        node.target
    ).startswith("streams.")
    return (
        is_stream_op or node.target in _SYNCHRONIZERS or any(isinstance(x, torch.Stream | torch.Event) for x in values)
    )


def as_fakes(inputs: Sequence[Any]) -> list[Any]:
    """A backend's example inputs as AOTAutograd would see them."""
    mode = torch._guards.detect_fake_mode()
    return [to_fake_tensor(x, mode) if isinstance(x, torch.Tensor) else x for x in inputs]  # type: ignore[arg-type]


def as_part_of(whole: fx.GraphModule, part: fx.GraphModule, inputs: Sequence[fx.Node]) -> fx.GraphModule:
    """AOTAutograd tells parameters from other inputs only in a graph that bears Dynamo's marks."""
    part.meta.update(whole.meta)
    part._param_name_to_source = getattr(whole, "_param_name_to_source", {})  # type: ignore[assignment]
    for own, original in zip(part.graph.find_nodes(op="placeholder"), inputs, strict=True):
        own._dynamo_source = getattr(original, "_dynamo_source", None)
    return part


def run_on_fakes(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Sizes that come from data keep the symbols that Dynamo gave them."""
    mode: Any = torch._guards.detect_fake_mode(inputs)
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
        return PropagateUnbackedSymInts(graph).run(*inputs)
