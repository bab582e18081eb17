"""Has autograd pass `None` to a compiled backward graph, and not zeros, for an output that got no gradient."""

from __future__ import annotations

from typing import Any


def leave_absent_gradients(pytorchs: Any, wrapper: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """For a graph with a backward pass, `function` is the `apply` of its `torch.autograd.Function`."""
    kind = function.__self__ if wrapper.trace_joint else None
    if kind is not None and kind.maybe_subclass_metadata is None:  # a subclass is taken apart, which None cannot be
        forward, key = kind.forward, kind._compiled_autograd_key

        def sparing_forward(ctx: Any, *inputs: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *inputs)

        def key_for_compiled_autograd(ctx: Any) -> Any:
            ctx.set_materialize_grads(True)  # it runs the traced backward graph, and not ours
            return key(ctx)

        kind.forward, kind._compiled_autograd_key = (
            staticmethod(sparing_forward),
            staticmethod(key_for_compiled_autograd),
        )
    return pytorchs(wrapper, function, *args, **kwargs)
