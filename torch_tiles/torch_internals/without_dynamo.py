"""Gives AOTAutograd a graph that did not come straight from Dynamo, with what Dynamo would have supplied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols
from torch.nn.utils.stateless import _reparametrize_module

from torch_tiles.torch_internals.compilation import outside_tracing
from torch_tiles.torch_internals.ops import traced_size


def has_dynamos_symbols(inputs: Sequence[Any]) -> bool:
    """Whether some backend of Dynamo's is calling with symbolic sizes, which Dynamo will then guard."""
    traced = (value for value in inputs if isinstance(value, FakeTensor | torch.SymInt))
    return TracingContext.try_get() is not None and any(map(free_symbols, traced))


def in_current_trace(value: Any) -> Any:
    """Dynamo's example values belong to an earlier fake mode than the one that it gives a backend."""
    mode: Any = TracingContext.get().fake_mode
    if not isinstance(value, FakeTensor) or value.fake_mode is mode:
        return value
    with mode:
        return _like(value, value.shape, value.stride())


def made_real(value: Any) -> Any:
    """A fake tensor or a symbolic number as an ordinary one, of the size that it had while it was traced."""
    if not isinstance(value, FakeTensor):
        return traced_size(value)
    shape, strides = ([traced_size(n) for n in sizes] for sizes in (value.shape, value.stride()))
    with outside_tracing():
        return _like(value, shape, strides)


def _like(tensor: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
    made = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    if isinstance(made, FakeTensor):  # Dynamo passes a symbolic float as a tensor that remembers it
        made.item_memo = getattr(tensor, "item_memo", None)
    return made.requires_grad_(tensor.requires_grad)


@contextmanager
def own_trace(fake_mode: FakeTensorMode | None = None) -> Iterator[None]:
    """By default, every size in it is static."""
    fake_mode = fake_mode or FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with outside_tracing(), tracing(TracingContext(fake_mode)):
        yield


def note_examples(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Run the graph on fake tensors of its own, keep each node's value as Dynamo does, and return the result."""
    mode: Any = TracingContext.get().fake_mode

    def fresh(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        fake = value if isinstance(value, FakeTensor) else mode.from_tensor(value)
        if type(fake) is not FakeTensor or fake.layout != torch.strided:
            return fake
        made = _like(fake, fake.shape, fake.stride())
        return made.clone() if made.requires_grad else made  # a leaf could not be changed in place

    class Noting(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            node.meta["example_value"] = super().run_node(node)
            return node.meta["example_value"]

    state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    with (
        mode,
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        torch.set_grad_enabled(torch.is_grad_enabled()),  # which the graph may change
        _reparametrize_module(module, {name: fresh(tensor) for name, tensor in state.items()}, tie_weights=True),
    ):
        return Noting(module).run(*map(fresh, inputs))


def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that other tensors have these ones' types, layouts and devices, and PyTorch the same modes as now."""
    guards: Any = torch._C._dynamo.guards
    modes = guards.GlobalStateGuard()
    layouts = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return lambda *others: modes.check() and layouts.check(*others)
