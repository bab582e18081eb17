"""Cuts Dynamo's graph wherever it changes stream or waits, and compiles the pieces apart.

    y = f(x)                     y = piece0(x)
    side.wait_stream(main)       side.wait_stream(main)
    with side: z = g(y)    ->    with side: z = piece1(y)
    main.wait_stream(side)       main.wait_stream(side)
    return h(z)                  return piece2(z)

Nothing then fuses or moves across a wait, and autograd runs each piece's backward pass on its stream, as in eager.
"""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.lowering.values import symbols_in
from torch_tiles.torch_internals import streams

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def uses_streams(module: fx.GraphModule) -> bool:
    def has_streams(graph: fx.Graph) -> bool:
        return any(streams.stream_of(node) is not None or streams.handles_streams(node) for node in graph.nodes)

    bodies = (each for each in module.modules() if each is not module and isinstance(each, fx.GraphModule))
    if any(streams.handles_streams(node) for body in bodies for node in body.graph.nodes):
        warnings.warn(
            "torch_tiles runs the ops of a checkpointed function, an autograd.Function or another body on one stream",
            stacklevel=1,
        )
    return has_streams(module.graph)


@dataclass(frozen=True)
class _Piece:
    run: Callable[..., Any]
    stream: int | None  # None for the caller's
    borrowed: tuple[int, ...]  # the places of the arguments that were allocated on another stream

    def __call__(self, *args: Any) -> Any:
        with nullcontext() if self.stream is None else streams.stream_at(self.stream):
            # Eager's variables may hold such a tensor until the streams meet. Here it is freed after its last use.
            for tensor in (args[place].data for place in self.borrowed):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            return self.run(*args)


def compile_in_pieces(module: fx.GraphModule, example_inputs: Sequence[Any], compiler: Compiler) -> Callable[..., Any]:
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may leave it switched
        return _Splitter(module, example_inputs, compiler).run()


def _stays_outside(node: fx.Node) -> bool:
    return node.op == "output" or node.target in streams.MODE_SWITCHES or streams.handles_streams(node)


class _Splitter:
    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any], compiler: Compiler) -> None:
        self.module, self.compiler, self.outer = module, compiler, fx.Graph()
        inputs = module.graph.find_nodes(op="placeholder")
        self.copies = {node: self.outer.placeholder(node.name) for node in inputs}
        self.fakes: dict[fx.Node, Any] = dict(zip(inputs, streams.as_fakes(example_inputs), strict=True))
        self.made_on: dict[fx.Node, int | None] = {}

    def run(self) -> Callable[..., Any]:
        nodes = [node for node in self.module.graph.nodes if node.op not in ("placeholder", "get_attr")]
        for (outside, stream), run in itertools.groupby(nodes, lambda n: (_stays_outside(n), streams.stream_of(n))):
            if not outside:
                self._add_piece(list(run), stream)
                continue
            for node in run:
                self._add_outside(node)
        return torch.compiler.disable(fx.GraphModule(self.module, self.outer).forward)

    def _add_outside(self, node: fx.Node) -> None:
        self.copies[node] = self.outer.node_copy(node, lambda n: self.copies.get(n) or self.outer.node_copy(n))
        if node.target in streams.MODE_SWITCHES:  # later pieces are traced in that mode
            self.fakes[node] = node.target(*fx.node.map_arg(node.args, self.fakes.__getitem__))
        else:
            (self.fakes[node],) = streams.as_fakes([node.meta.get("example_value")])

    def _add_piece(self, nodes: list[fx.Node], stream: int | None) -> None:
        inputs, own = self._inputs_of(nodes), set(nodes)
        outputs = [node for node in nodes if not own.issuperset(node.users) or _is_symbol(node)]
        fakes = [self.fakes[node] for node in inputs]
        # The compiler changes the graph that it is given.
        compiled = self.compiler(self._extracted(nodes, inputs, outputs), fakes)
        self.fakes.update(
            zip(outputs, streams.run_on_fakes(self._extracted(nodes, inputs, outputs), fakes), strict=True)
        )
        borrowed = tuple(
            place
            for place, (node, fake) in enumerate(zip(inputs, fakes, strict=True))
            if self.made_on.get(node, stream) != stream and isinstance(fake, torch.Tensor) and fake.is_cuda
        )
        piece = _Piece(compiled, stream, borrowed)
        results = self.outer.call_function(lambda *args: piece(*args), tuple(self.copies[node] for node in inputs))
        for place, node in enumerate(outputs):
            self.copies[node], self.made_on[node] = self.outer.call_function(operator.getitem, (results, place)), stream

    def _inputs_of(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """With the symbols in their sizes, which a size such as `a * b` would not give away."""
        used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source in self.copies)
        symbols = symbols_in([self.fakes[node] for node in used])
        sizes = [node for node in self.fakes if _is_symbol(node) and symbols_in(self.fakes[node]) & symbols]
        return list(dict.fromkeys([*sizes, *used]))

    def _extracted(self, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node in inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta.update(node.meta)
            copies[node].meta.pop("unbacked_bindings", None)
        for node in nodes:
            copies[node] = graph.node_copy(node, lambda source: copies.get(source) or graph.node_copy(source))
        graph.output(tuple(copies[node] for node in outputs))
        for node in graph.nodes:
            streams.forget_stream(node)
        return streams.as_part_of(self.module, fx.GraphModule(self.module, graph), inputs)


def _is_symbol(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
