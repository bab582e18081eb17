"""What `torch.compile` was given, and what Dynamo says of the graphs that it made."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from torch import fx


def uncompiled(function: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """For a result of `torch.compile`: the function inside, and the `mode`, `options` and `dynamic` that it got."""
    from torch._dynamo import eval_frame

    function = getattr(function, "_compiled_call_impl", None) or function  # after `module.compile()`
    inside: Any
    context: Any
    if isinstance(function, eval_frame.OptimizedModule):
        inside, context = function._orig_mod, function.dynamo_ctx
    elif (inside := eval_frame.innermost_fn(function)) is not function:
        context = inspect.getclosurevars(function).nonlocals["self"]
    else:
        return None
    backend: Any = eval_frame.innermost_backend(context.callback)
    if not hasattr(backend, "dynamic"):  # under `torch.compiler.disable`
        return None
    return inside, {**getattr(backend, "kwargs", {}), "dynamic": backend.dynamic}


def graph_break_after(graph: fx.GraphModule) -> tuple[str, str] | None:
    """Why Dynamo ended a graph before its function ended, and the user's line."""
    ending: Any = getattr(graph, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break:
        return None
    lines = [f"{os.path.basename(frame.filename)}:{frame.lineno}: {frame.line}" for frame in ending.user_stack]
    return ending.reason.strip().splitlines()[0], lines[-1] if lines else ""
