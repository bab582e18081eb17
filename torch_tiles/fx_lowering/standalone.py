"""`tt.compile_fx`: the backend on an FX graph from any source."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.backend import compile_graph, through_autograd
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.options import Settings, parse_settings
from torch_tiles.torch_internals import trees, without_dynamo


def compile_fx(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None, **options: Any
) -> Callable[..., Any]:
    """Compile `graph_module` for inputs like these. The result takes and returns what the module does.

    A call that differs from the example, in a shape, a type, a number or PyTorch's modes, goes through `torch.compile`.
    """
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(
            f"compile_fx takes a torch.fx.GraphModule, not {type(graph_module).__name__}; "
            "for an exported program pass program.module(), and for any other function use torch.compile"
        )
    if not isinstance(example_inputs, list | tuple):
        raise TypeError(f"example_inputs is a {type(example_inputs).__name__}; pass a list with each argument")
    settings, signature = parse_settings(mode, options), inspect.signature(graph_module.forward)

    def flatten(*args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        if kwargs or len(args) != len(signature.parameters):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return trees.flatten((args, kwargs))

    leaves, structure = flatten(*example_inputs)
    if without_dynamo.has_dynamos_symbols(leaves):
        leaves = [without_dynamo.in_current_trace(leaf) for leaf in leaves]
        guarded_by_dynamo = _Specialization(graph_module, leaves, structure, settings)
        return lambda *args, **kwargs: guarded_by_dynamo(flatten(*args, **kwargs)[0])

    leaves = [without_dynamo.made_real(leaf) for leaf in leaves]
    with without_dynamo.own_trace():
        compiled = _Specialization(graph_module, leaves, structure, settings)
    is_like_example = _guard(graph_module, leaves)
    general = torch.compile(graph_module, backend=partial(compile_graph, mode=mode, options=options))

    def call(*args: Any, **kwargs: Any) -> Any:
        given, nesting = flatten(*args, **kwargs)
        return compiled(given) if nesting == structure and is_like_example(given) else general(*args, **kwargs)

    return torch.compiler.disable(call)


def _is_traced(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat)


class _Specialization:
    """The graph as Dynamo would have it: a placeholder for each tensor, and a flat tuple of them as its result."""

    def __init__(self, module: fx.GraphModule, leaves: list[Any], structure: Any, settings: Settings) -> None:
        self._places = [place for place, leaf in enumerate(leaves) if _is_traced(leaf)]
        self._nest_outputs = module.graph.process_outputs
        inputs, graph = [leaves[place] for place in self._places], fx.Graph()
        nodes = [graph.placeholder(f"input_{i}") if _is_traced(leaf) else leaf for i, leaf in enumerate(leaves)]
        output = graph.output(graph.graph_copy(module.graph, _arguments(module, *trees.unflatten(nodes, structure))))
        flat = fx.GraphModule(module, graph)

        self._results, self._structure = trees.flatten(without_dynamo.note_examples(flat, inputs))
        self._computed = [place for place, result in enumerate(self._results) if _is_traced(result)]
        results = trees.flatten(output.args[0])[0]
        if len(results) != len(self._results):  # some node's value is itself a tuple
            with graph.inserting_before(output):
                listed = graph.call_function(_leaves, output.args)
                results = [graph.call_function(operator.getitem, (listed, i)) for i in range(len(self._results))]
        output.args = (tuple(results[place] for place in self._computed),)
        flat.recompile()
        self._run = through_autograd(flat, inputs, partial(CompiledGraph, settings=settings), settings)

    def __call__(self, leaves: list[Any]) -> Any:
        results = self._results.copy()
        for place, value in zip(self._computed, self._run(*[leaves[place] for place in self._places]), strict=True):
            results[place] = value
        return self._nest_outputs(trees.unflatten(results, self._structure))


def _leaves(tree: Any) -> list[Any]:
    return trees.flatten(tree)[0]


def _arguments(module: fx.GraphModule, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[fx.Node, Any]:
    """What each of the module's placeholders stands for in this call."""
    left, values = iter(module.graph.process_inputs(*args)), dict[fx.Node, Any]()
    for node in module.graph.find_nodes(op="placeholder"):
        name = str(node.target)
        values[node] = kwargs if name.startswith("**") else tuple(left) if name.startswith("*") else next(left)
    return values


def _guard(module: fx.GraphModule, examples: list[Any]) -> Callable[[list[Any]], bool]:
    """A test of all that tracing fixed: the inputs, the module's own tensors, and which layers are training."""
    named = [*module.named_parameters(), *module.named_buffers()]
    state, layers = [tensor for _, tensor in named], list(module.modules())
    owners = [(module.get_submodule(path), name) for path, _, name in (full.rpartition(".") for full, _ in named)]

    def split(leaves: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        fixed = [None if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves]
        return tensors, [*fixed, *(layer.training for layer in layers), *(id(getattr(*owner)) for owner in owners)]

    tensors, expected = split(examples)
    is_laid_out_alike = without_dynamo.guard_for([*tensors, *state])

    def test(leaves: list[Any]) -> bool:
        tensors, fixed = split(leaves)
        return fixed == expected and is_laid_out_alike(*tensors, *state)

    return test
