"""Compiles a stored program, for all the sizes that its export allows."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx

from torch_tiles.errors import PackageError
from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.backend import compile_graph, through_autograd
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.execution.sequence import evaluate
from torch_tiles.fx_lowering.execution.user_kernels import compile_user_kernels
from torch_tiles.fx_lowering.loops.sizes import as_size
from torch_tiles.fx_lowering.options import Settings, parse_settings
from torch_tiles.packaging import sites
from torch_tiles.packaging.arguments import Constant, Signature, Size, TensorArgument
from torch_tiles.packaging.compiled import CompiledProgram, Layout, StoredGraph
from torch_tiles.packaging.folding import fold_weights
from torch_tiles.packaging.freezing import freeze
from torch_tiles.packaging.size_space import BOUNDED_RUNGS, SizeSpace
from torch_tiles.packaging.variants import TableBuilder
from torch_tiles.stages import Stages
from torch_tiles.torch_internals import autograd, exporting, trees, without_dynamo
from torch_tiles.torch_internals.compilation import python_code

# A lowering may choose by size, as for few rows or a sort that fits a block. Few programs meet over two such limits.
_MOST_GRAPHS = 4


def compile_program(program: bytes, manifest: dict[str, Any], options: dict[str, Any]) -> bytes:
    """The package's `compiled.pickle`, for this compiler and this machine."""
    settings = parse_settings(None, options)
    first = _Tracing(program, manifest, [])
    signature, everywhere = first.signature(), first.space()
    weights = list(map(_layout, first.inputs[: len(manifest["weight_inputs"])]))
    graphs = [first.compiled(settings)]
    for point in everywhere.ladder(everywhere.symbols, BOUNDED_RUNGS):
        sizes = {str(symbol): value for symbol, value in point.items()}
        is_served = any(all(evaluate(code, sizes) for code in assumed) for assumed, _ in graphs)
        if not is_served and len(graphs) < _MOST_GRAPHS and not first.fixes_a_size() and signature.allows(sizes):
            graphs.append(_Tracing(program, manifest, [*point.values()]).compiled(settings))
    return pickle.dumps(CompiledProgram(signature, weights, graphs))


class _Tracing:
    """The stored program, traced at `sizes` or else at its example's. Lowerings may assume more than the export did."""

    def __init__(self, program: bytes, manifest: dict[str, Any], sizes: list[int]) -> None:
        self._manifest, self._module = manifest, exporting.graph_in(program)
        self._fake_mode, self.inputs = exporting.fresh_inputs(self._module, sizes)
        self._hints = exporting.size_hints(self._fake_mode)

    def signature(self) -> Signature:
        """Before compiling, which may narrow the ranges."""
        names, count = self._manifest["arguments"], len(self._manifest["weight_inputs"])
        arguments = dict(zip(names, map(_expected, self.inputs[count:]), strict=True))
        ranges = {str(symbol): exporting.size_range(self._fake_mode, symbol) for symbol in self._hints}
        return Signature(arguments, ranges, self._manifest["conditions"])

    def space(self) -> SizeSpace:
        ranges = {
            symbol: exporting.size_range(self._fake_mode, symbol) for symbol in exporting.all_symbols(self._fake_mode)
        }
        return SizeSpace(self._hints, ranges, self._assumptions())

    def fixes_a_size(self) -> bool:
        """Then each other value would need a graph of its own."""
        return any(
            isinstance(each, sympy.Eq) and each.lhs.is_Symbol and each.rhs.is_Integer for each in self._assumptions()
        )

    def _assumptions(self) -> list[Any]:
        return [each for each in exporting.assumptions(self._fake_mode) if each.free_symbols <= self._hints.keys()]

    def compiled(self, settings: Settings) -> tuple[list[str], bytes]:
        """What it assumes of the symbols, as code, and the pickle of a StoredGraph."""
        module, launched = self._module, sites.restore(self._manifest["launches"], self._module)
        outputs = len(trees.flatten(module.graph.output_node().args)[0])
        compiler = _Compiler(settings, self.inputs, len(self._manifest["weight_inputs"]), outputs)
        with (
            without_dynamo.own_trace(self._fake_mode),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            without_dynamo.note_examples(module, self.inputs)
            through_autograd(module, self.inputs, compiler, settings)
        main, fold, space = compiler.main, compiler.fold, self.space()
        compile_user_kernels(main.program, space.ladder(space.symbols, BOUNDED_RUNGS))
        graph = StoredGraph(fold and fold.run, compiler.folded, main.run, compiler.used, compiler.written, launched)
        stored = freeze(graph, partial(TableBuilder, space=space, settings=settings))
        return list(map(python_code, self._assumptions())), stored


class _Compiler:
    """Takes AOTAutograd's graph. A package has none of AOTAutograd's wrappers, so the graph must do without."""

    def __init__(self, settings: Settings, inputs: list[Any], weight_count: int, output_count: int) -> None:
        self._settings, self._weight_count, self._counts = settings, weight_count, (len(inputs), output_count)

    def __call__(self, module: fx.GraphModule) -> CompiledGraph:
        graph = module.graph
        inputs = graph.find_nodes(op="placeholder")
        if (len(inputs), len(trees.flatten(graph.output_node().args)[0])) != self._counts:
            raise PackageError(
                "the program changes an input's shape or calls an op with effects, which a package cannot"
            )
        changed = {node.args[0] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}
        self.written = frozenset(place for place, node in enumerate(inputs) if node in changed)
        # What these passes do to a weight, such as padding it, is then folded too.
        pipeline.run_graph_passes(pipeline.INFERENCE_PASSES, graph, Stages("packaged_graph"))
        once = fold_weights(module, [place for place in range(self._weight_count) if place not in self.written])
        self.fold = once and CompiledGraph(once, dataclasses.replace(self._settings, cuda_graphs=False))
        self.used = frozenset(place for place, node in enumerate(inputs) if node.users)
        added = graph.find_nodes(op="placeholder")[len(inputs) :]
        self.folded = [_layout(node.meta["val"]) for node in added]
        fixed = {*range(self._weight_count), *range(len(inputs), len(inputs) + len(added))}
        autograd.set_role(module, autograd.Role(parameters=frozenset(fixed)))
        self.main = CompiledGraph(module, self._settings)
        return self.main


def _layout(tensor: torch.Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _expected(value: Any) -> TensorArgument | Size | Constant:
    if isinstance(value, torch.Tensor):
        shape, strides = (tuple(map(_size, sizes)) for sizes in (value.shape, value.stride()))
        return TensorArgument(value.dtype, value.device, shape, strides)
    return _size(value) if isinstance(value, torch.SymInt) else Constant(value)


def _size(value: int | torch.SymInt) -> Size:
    if type(size := as_size(value)) is int:
        return Size(str(size))
    symbol, scale, offset = exporting.linear_in_one_symbol(size) or (None, 1, 0)
    return Size(python_code(size), symbol and str(symbol), scale, offset)


def compile_for_any_size(program: bytes, manifest: dict[str, Any], options: dict[str, Any]) -> Callable[..., Any]:
    """The stored graph under `torch.compile`, as a function of its weights and arguments."""
    module = exporting.graph_in(program)
    sites.restore(manifest["launches"], module)
    return torch.compile(module, backend=partial(compile_graph, options=options))
