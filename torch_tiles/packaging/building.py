"""`tt.package`: from an exported program to a file.

The kernels are compiled from the program as it was stored, not as it was given. So packaging takes the very path that
a later release takes to compile it again.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torch_tiles.errors import PackageError
from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.backend import compile_graph, through_autograd
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.execution.user_kernels import compile_user_kernels
from torch_tiles.fx_lowering.loops.sizes import as_size
from torch_tiles.fx_lowering.lowering.values import symbols_in
from torch_tiles.fx_lowering.options import Settings, parse_settings
from torch_tiles.packaging import archive, sites, structure
from torch_tiles.packaging.arguments import Constant, Signature, Size, TensorArgument
from torch_tiles.packaging.compiled import CompiledProgram, Layout, platform_of
from torch_tiles.packaging.folding import fold_weights
from torch_tiles.packaging.freezing import freeze
from torch_tiles.packaging.variants import SizeSpace, TableBuilder
from torch_tiles.stages import Stages
from torch_tiles.torch_internals import autograd, compilation, exporting, trees, without_dynamo
from torch_tiles.torch_internals.compilation import python_code


def package(
    exported_program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    weights: bool = True,
    mode: str | None = None,
    **options: Any,
) -> None:
    """Compile a `torch.export` program for this machine, and write it as one file for `tt.load`.

    With `weights=False`, the tensors of its `state_dict` are left out, to be given at load.
    """
    if not isinstance(exported_program, ExportedProgram):
        given = type(exported_program).__name__
        raise TypeError(f"tt.package takes what torch.export.export(model, example_arguments) returns, not a {given}")
    if not isinstance(weights, bool):
        raise TypeError("`weights` says whether to store them, so it takes True or False; tt.load takes the tensors")
    settings, path = parse_settings(mode, options), Path(path).expanduser()
    if not path.parent.is_dir() or path.is_dir():
        raise PackageError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    module = exporting.copy_of_graph(exported_program)
    tensors, manifest = _describe_weights(exported_program, weights)
    manifest |= _describe_call(exported_program)
    manifest["devices"] = sorted({str(tensor.device) for tensor in exporting.traced_tensors(module)})
    manifest["options"] = {name: value for name, value in vars(settings).items() if value and name != "rules"}
    manifest["has_rules"] = settings.rules is not None
    manifest["compiled_for"] = platform_of(manifest["devices"])
    manifest["launches"] = sites.store(exported_program, module)
    program = exporting.without_weights(exported_program, module)
    archive.write(path, manifest, program, compile_program(program, manifest, vars(settings)), tensors)


def _describe_weights(program: ExportedProgram, stores_all: bool) -> tuple[dict[int, torch.Tensor], dict[str, Any]]:
    """A tensor that has several names, as a tied embedding does, is one weight."""
    records: list[dict[str, Any]] = []
    numbers: dict[Any, int] = {}
    stored, inputs = {}, []

    def identity(tensor: torch.Tensor) -> Any:
        return (
            compilation.storage_identity(tensor),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
        )

    for name, tensor in exporting.weights_of(program):
        is_stored = stores_all or name not in program.state_dict
        exporting.check_weight(name, tensor, needs_values=is_stored)
        inputs.append(number := numbers.setdefault(identity(tensor), len(numbers)))
        if number == len(records):
            layout = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
            records.append({"names": [], **layout, "device": str(tensor.device), "stored": False})
        records[number]["names"].append(name)
        if is_stored:
            records[number]["stored"], stored[number] = True, tensor
    unused: list[str] = []
    for name, tensor in program.state_dict.items():
        names = records[numbers[identity(tensor)]]["names"] if identity(tensor) in numbers else unused
        if name not in names:
            names.append(name)
    return stored, {"weights": records, "weight_inputs": inputs, "unused_weights": unused}


def _describe_call(program: ExportedProgram) -> dict[str, Any]:
    positional, numbered = exporting.arguments_of(program)
    names = list(structure.leaves_by_name(numbered))
    return {
        "positional": positional,
        "arguments": names,
        "conditions": exporting.conditions_of(program, names),
        "results": structure.describe(program.call_spec.out_spec),
    }


def compile_program(program: bytes, manifest: dict[str, Any], options: dict[str, Any]) -> bytes:
    """The package's `compiled.pickle`, for this compiler and this machine."""
    settings = parse_settings(None, options)
    module = exporting.graph_in(program)
    launched = sites.restore(manifest["launches"], module)
    (fake_mode, inputs), count = exporting.fresh_inputs(module), len(manifest["weight_inputs"])
    # Tracing may narrow these, or fix a size. That becomes an assumption, and no error.
    arguments = dict(zip(manifest["arguments"], map(_expected, inputs[count:]), strict=True))
    ranges = {symbol: exporting.size_range(fake_mode, symbol) for symbol in symbols_in(inputs)}
    compiler = _Compiler(settings, inputs, count, len(module.graph.output_node().args[0]))  # type: ignore[arg-type]
    with (
        without_dynamo.own_trace(fake_mode),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        without_dynamo.note_examples(module, inputs)
        through_autograd(module, inputs, compiler, settings)
    main, fold = compiler.main, compiler.fold
    space = SizeSpace(main.program.hints, partial(exporting.size_range, fake_mode))
    compile_user_kernels(main.program, space.ladder(list(main.program.hints)))
    assumed = [python_code(each) for each in exporting.assumptions(fake_mode) if each.free_symbols <= ranges.keys()]
    compiled = CompiledProgram(
        Signature(arguments, {str(s): bounds for s, bounds in ranges.items()}, manifest["conditions"], assumed),
        weights=list(map(_layout, inputs[:count])),
        fold=fold and fold.run,
        folded=compiler.folded,
        run=main.run,
        used=compiler.used,
        written=compiler.written,
        sites=launched,
    )
    return freeze(compiled, partial(TableBuilder, space=space, settings=settings))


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
