"""Running AOTAutograd, and what it knows of the graphs that it hands to a compiler."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_tiles.torch_internals import caching, patches
from torch_tiles.torch_internals.compilation import memory_identity

Kind = Literal["inference", "forward", "backward"]
_ROLE, _VIEWS = "torch_tiles_role", "torch_tiles_views_of_inputs"


@dataclass(frozen=True)
class Role:
    """How a graph is called. Inputs and outputs are named by position."""

    kind: Kind = "inference"
    parameters: frozenset[int] = frozenset()  # inputs that should lie at the same address in every call
    saved_inputs: frozenset[int] = frozenset()  # of a backward graph: what its forward graph computed for it
    donated: frozenset[int] = frozenset()  # those of them that share no memory with anything else
    gradients: tuple[int, ...] = ()  # of a backward graph: the inputs that are None if their output got no gradient
    saved_outputs: int = 0  # of a forward graph: how many of the last outputs only its backward graph sees
    stands_alone: bool = False  # AOTAutograd's wrappers do nothing for it but turn off gradients and autocast


def role_of(graph: fx.GraphModule) -> Role:
    return graph.meta.get(_ROLE, Role())


def set_role(graph: fx.GraphModule, role: Role) -> None:
    graph.meta[_ROLE] = role


def views_of_changed_inputs(graph: fx.GraphModule) -> Mapping[int, tuple[int, torch.Tensor, torch.Tensor]]:
    """For each output that is one: the place of its input, and both as fake tensors with eager's layouts.

    The graph takes such a view of the input's new value, which may lie otherwise than the input. With symbolic sizes,
    AOTAutograd applies that view's strides and offset to the input itself.
    """
    return graph.meta.get(_VIEWS, {})


def aot_compile(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule], Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., Any],
    cache: caching.GraphCache | None = None,
) -> tuple[Callable[..., Any], list[Any]]:
    """The function that AOTAutograd makes of `graph`, and what has been compiled or loaded for it so far."""
    from torch._dynamo.utils import counters, flatten_graph_inputs
    from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified

    compiled: list[Any] = []
    roles = _Roles(graph)
    takes_lists = any(isinstance(value, list | tuple | dict) for value in example_inputs)  # under compiled autograd
    # DistributedDataParallel first calls each piece of a graph on fake tensors, if this count shows that AOTAutograd
    # made it. An entry of the cache would run kernels on them.
    counters["aot_autograd"]["total"] += 1
    is_piece = getattr(torch._guards.TracingContext.try_get(), "fakify_first_call", False)
    if takes_lists or is_piece or not (cache and (cache.key is None or caching.is_cacheable(graph, example_inputs))):
        cache = None

    def compiler_for(kind: Kind) -> Any:
        def compile_part(part: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            set_role(part, getattr(roles, kind)(part))
            if kind != "backward":
                roles.note_views_of_inputs(part)
            compiled.append(result := compiler(part))
            return caching.Cacheable(result, cache.dump) if cache else result

        if kind == "backward":  # which may be compiled and run while Dynamo watches
            return torch.compiler.disable(lambda *args: torch.compiler.disable(compile_part(*args)))
        return SerializableAOTDispatchCompiler(caching.Cacheable, compile_part) if cache else compile_part

    def load(data: bytes) -> Any:
        assert cache is not None
        compiled.append(result := cache.load(data))
        return result

    def trace(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        with (
            patches.applied("tracing"),
            patches.applied("caching", replace(cache, load=load)) if cache else nullcontext(),
            patches.applied("settings", caching.SETTINGS if cache else {}),
        ):
            function = aot_module_simplified(
                module,
                inputs,
                fw_compiler=compiler_for("forward"),
                bw_compiler=compiler_for("backward"),
                inference_compiler=compiler_for("inference"),
                decompositions=dict(decompositions),
                partition_fn=partition,
                keep_inference_input_mutations=True,
            )
        return torch.compiler.disable(function)

    if takes_lists:
        return flatten_graph_inputs(graph, example_inputs, trace), []
    return trace(graph, example_inputs), compiled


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
        self.traced_inputs, self.traced_outputs = values[: len(inputs)], values[len(inputs) :]
        self.parameter_names: set[str] = set()
        self.given_names: set[str] = set()
        self.unshared_names: set[str] = set()

    def note_views_of_inputs(self, graph: fx.GraphModule) -> None:
        context = torch._guards.TracingContext.try_get()
        meta = context.fw_metadata if context else None
        if meta is None or meta.tokens or not self.plain_counts or self.plain_counts[0] != len(_input_names(graph)):
            return
        graph.meta[_VIEWS] = {
            meta.num_mutated_inp_runtime_indices + place: (source, self.traced_inputs[source], output)
            for place, (info, output) in enumerate(zip(meta.output_info, self.traced_outputs, strict=False))
            if info.output_type.name == "alias_of_input"
            and (source := info.base_idx) is not None
            and meta.input_info[source].mutates_data
            and not meta.input_info[source].mutates_metadata
            and memory_identity(output) == memory_identity(self.traced_inputs[source])
        }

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
        meta.bw_donated_idxs = []  # we copy what a retained graph still needs, so `retain_graph=True` stays allowed
        self.parameter_names = {names[i] for i in meta.static_input_indices if i < len(names)}
        saved = len(_outputs(graph)) - meta.num_forward
        ends = [
            node for node in (*graph.graph.find_nodes(op="placeholder"), *_outputs(graph)) if isinstance(node, fx.Node)
        ]
        memories = [memory_identity(node.meta.get("val")) for node in ends]
        sharers = Counter(memories)
        self.unshared_names = {node.name for node, memory in zip(ends, memories, strict=True) if sharers[memory] == 1}
        return Role("forward", frozenset(meta.static_input_indices), saved_outputs=saved)

    def backward(self, graph: fx.GraphModule) -> Role:
        names = list(enumerate(_input_names(graph)))
        parameters = frozenset(i for i, name in names if name in self.parameter_names)
        saved = frozenset(i for i, name in names if name not in self.given_names and not name.startswith("tangents"))
        gradients = tuple(i for i, name in names if re.fullmatch(r"tangents_\d+", name))
        donated = frozenset(i for i, name in names if i in saved and name in self.unshared_names)
        return Role("backward", parameters, saved, donated, gradients)
