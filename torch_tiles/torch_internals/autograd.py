"""Running AOTAutograd, and what it knows of the graphs that it hands to a compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

Kind = Literal["inference", "forward", "backward"]
_ROLE = "torch_tiles_role"


@dataclass(frozen=True)
class Role:
    """How a graph is called. Inputs and outputs are named by position."""

    kind: Kind = "inference"
    parameters: frozenset[int] = frozenset()  # inputs that should lie at the same address in every call
    saved_inputs: frozenset[int] = frozenset()  # of a backward graph: what its forward graph computed for it
    saved_outputs: int = 0  # of a forward graph: how many of the last outputs only its backward graph sees
    stands_alone: bool = False  # AOTAutograd's wrappers do nothing for it but turn off gradients and autocast


def role_of(graph: fx.GraphModule) -> Role:
    return graph.meta.get(_ROLE, Role())


def aot_compile(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule], Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., Any],
) -> tuple[Callable[..., Any], list[Any]]:
    """The function that AOTAutograd makes of `graph`, and what `compiler` has returned so far."""
    from torch._dynamo.backends.common import aot_autograd

    compiled: list[Any] = []
    roles = _Roles(graph)

    def compile_as(kind: Kind, aten_graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        aten_graph.meta[_ROLE] = getattr(roles, kind)(aten_graph)
        compiled.append(compiler(aten_graph))
        return compiled[-1]

    backend = aot_autograd(
        inference_compiler=partial(compile_as, "inference"),
        fw_compiler=partial(compile_as, "forward"),
        bw_compiler=partial(compile_as, "backward"),
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return backend(graph, example_inputs), compiled


def _input_names(graph: fx.GraphModule) -> list[str]:
    return [node.name for node in graph.graph.find_nodes(op="placeholder")]


def _outputs(graph: fx.GraphModule) -> list[Any]:
    return tree_leaves(graph.graph.output_node().args)


class _Roles:
    def __init__(self, traced: fx.GraphModule) -> None:
        from torch._subclasses.fake_tensor import FakeTensor

        inputs, outputs = traced.graph.find_nodes(op="placeholder"), _outputs(traced)
        values = [node.meta.get("example_value") if isinstance(node, fx.Node) else None for node in (*inputs, *outputs)]
        is_plain = all(type(value) in (FakeTensor, torch.SymInt) for value in values)
        self.plain_counts = (len(inputs), len(outputs)) if is_plain else None
        self.parameter_names: set[str] = set()
        self.given_names: set[str] = set()

    def inference(self, graph: fx.GraphModule) -> Role:
        context = torch._guards.TracingContext.try_get()
        if context is None or (meta := context.fw_metadata) is None:
            return Role()
        needs_wrappers = (
            self.plain_counts != (len(_input_names(graph)), len(_outputs(graph)))
            or any(each.mutates_data or each.mutates_metadata for each in meta.input_info)
            or meta.num_outputs_aliased
            or meta.num_intermediate_bases
            or meta.dynamic_outputs
            or meta.tokens
            or meta.is_rng_op_functionalized
            or meta.grad_enabled_mutation is not None
            or context.fakify_first_call
        )
        return Role("inference", frozenset(meta.static_input_indices), stands_alone=not needs_wrappers)

    def forward(self, graph: fx.GraphModule) -> Role:
        names, context = _input_names(graph), torch._guards.TracingContext.try_get()
        self.given_names = set(names)
        if context is None or (meta := context.fw_metadata) is None:
            return Role("forward")
        meta.bw_donated_idxs = []  # no saved tensor is overwritten, so `retain_graph=True` must stay allowed
        self.parameter_names = {names[i] for i in meta.static_input_indices if i < len(names)}
        saved = len(_outputs(graph)) - meta.num_forward
        return Role("forward", frozenset(meta.static_input_indices), saved_outputs=saved)

    def backward(self, graph: fx.GraphModule) -> Role:
        names = list(enumerate(_input_names(graph)))
        parameters = frozenset(i for i, name in names if name in self.parameter_names)
        saved = frozenset(i for i, name in names if name not in self.given_names and not name.startswith("tangents"))
        return Role("backward", parameters, saved)
