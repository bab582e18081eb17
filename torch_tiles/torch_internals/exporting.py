"""Taking a `torch.export` program apart, storing it without its weights, and reading it back."""

from __future__ import annotations

import copy
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._export.serde.serialize import SerializeError
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

from torch_tiles.errors import PackageError
from torch_tiles.torch_internals.ops import source_line

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


def modules_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module, and those of its higher-order ops."""
    return [body for body in module.modules() if isinstance(body, fx.GraphModule)]


def _nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for body in modules_in(module) for node in body.graph.nodes]


def weights_of(program: ExportedProgram) -> Iterator[tuple[str, torch.Tensor]]:
    """The name and value of each of the graph's first inputs. The caller's arguments come after them."""
    for spec in program.graph_signature.input_specs:
        if spec.kind in _WEIGHTS:
            assert spec.target is not None
            yield (
                spec.target,
                (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target],
            )
        elif spec.kind != InputKind.USER_INPUT:
            raise PackageError(
                f"the program's input {spec.arg.name} is a {spec.kind.name}, which a package cannot hold"
            )


def arguments_of(program: ExportedProgram) -> tuple[list[str], dict[str, Any]]:
    """The names of the positional arguments, and each argument with its leaves numbered in the graph's order."""
    signature: Any = program.module_call_graph[0].signature
    args, kwargs = pytree.tree_unflatten(range(signature.in_spec.num_leaves), signature.in_spec)
    names = (signature.forward_arg_names or [f"arg_{place}" for place in range(len(args))])[: len(args)]
    return names, {**dict(zip(names, args, strict=True)), **kwargs}


def conditions_of(program: ExportedProgram, names: list[str]) -> list[str]:
    """What the traced Python assumed of sizes, as code over `inputs`, the leaves that are called `names`."""
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        argument, path = re.fullmatch(r"(\w+)(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
        starred = re.sub(r"^(\w+)_(\d+)$", r"\1'][\2", argument)  # the name of *rest's first is rest_0
        spellings = [f"L['flat_args'][{place}]", f"L['{argument}']{path}", f"L['{starred}]{path}"]
        places |= dict.fromkeys([*spellings, f"L['kwargs']['{argument}']{path}"], place)
    sources = re.compile("|".join(map(re.escape, sorted(places, key=len, reverse=True))) or "(?!)")
    conditions = [sources.sub(lambda found: f"inputs[{places[found[0]]}]", code) for code in program._guards_code]
    for code in conditions:
        if "L[" in code:
            raise PackageError(f"the program assumes {code}, which names none of its inputs; state it with a Dim")
    return conditions


def copy_of_graph(program: ExportedProgram) -> fx.GraphModule:
    """Of each node's stack it keeps the user's innermost line, without the folders of this machine."""
    module = copy.deepcopy(program.graph_module)
    for node in _nodes_in(module):
        if node.meta.get("stack_trace") and (where := re.fullmatch(r"(.*?):(\d+): (.*)", source_line(node))):
            node.meta["stack_trace"] = f'File "{where[1]}", line {where[2]}, in forward\n    {where[3]}'
    for node, original in zip(module.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames `input`, and the signature goes by names
    return module


def without_weights(program: ExportedProgram, graph: fx.GraphModule) -> bytes:
    """`program` with another graph. Its inputs and outputs are flat, so reading it needs none of the user's classes."""

    def blank(tensor: Any) -> Any:
        zero = torch.zeros(1, device="cpu")  # an empty one would be warned of as it is read
        return torch.nn.Parameter(zero) if isinstance(tensor, torch.nn.Parameter) else zero

    bare, old = copy.copy(program), program.call_spec
    inputs, outputs = ([0] * spec.num_leaves for spec in (old.in_spec, old.out_spec))
    specs = (pytree.tree_structure((tuple(inputs), {})), pytree.tree_structure(tuple(outputs)))
    bare._module_call_graph = [ModuleCallEntry("", ModuleCallSignature([], [], *specs))]
    bare._graph_module, bare._example_inputs, bare._guards_code = graph, None, []
    bare._state_dict = {name: blank(tensor) for name, tensor in program.state_dict.items()}
    bare._constants = {name: blank(tensor) for name, tensor in program.constants.items()}
    with io.BytesIO() as file:
        try:
            torch.export.save(bare, file)
        except SerializeError as error:
            raise PackageError(
                f"torch.export.save cannot write the program: {str(error).partition(' in graph')[0]}"
            ) from error
        return file.getvalue()


def graph_in(data: bytes) -> fx.GraphModule:
    """The stored graph. It changes its inputs in place, and returns only what its user sees."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # PyTorch 2.11, of the blank weights
        program = torch.export.load(io.BytesIO(data))
    module, signature = program.graph_module, program.graph_signature
    graph, output = module.graph, module.graph.output_node()
    placeholders = zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    named = {spec.target or spec.arg.name: node for spec, node in placeholders}
    results = list(zip(signature.output_specs, pytree.tree_leaves(output.args), strict=True))
    with graph.inserting_before(output):
        for spec, value in results:
            if spec.kind.name in _MUTATIONS:
                graph.call_function(torch.ops.aten.copy_.default, (named[spec.target], value))
    output.args = (tuple(value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT),)
    for body in modules_in(module):
        # A package checks its inputs, from which every other tensor's type follows.
        for node in body.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
            body.graph.erase_node(node)
        body.recompile()
    return module


def fresh_inputs(module: fx.GraphModule, hints: list[int]) -> tuple[FakeTensorMode, list[Any]]:
    """Fake inputs for tracing a stored graph again. Its own have symbols that tracing cannot reason about.

    The new symbols have the same names each time. They stand for the example's sizes, or else for `hints`, in order.
    """
    stored = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    shapes, symbols = ShapeEnv(duck_shape=False), dict[Any, Any]()
    numbers = [(n, True) for x in stored if isinstance(x, torch.Tensor) for n in (*x.shape, *x.stride())]
    for number, is_size in (*numbers, *((x, False) for x in stored)):
        if isinstance(number, torch.SymInt) and (linear := linear_in_one_symbol(number.node.expr)):
            symbol, scale, offset = linear
            if symbol not in symbols:
                hint = hints[len(symbols)] if hints else (number.node.hint - offset) // scale
                known = number.node.shape_env.var_to_range.get(symbol)
                symbols[symbol] = _new_symbol(shapes, f"size{len(symbols)}", hint, known, is_size)

    def fresh(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape, strides = ([*map(fresh, sizes)] for sizes in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        if isinstance(value, torch.SymInt):
            return sympy_interp(PythonReferenceAnalysis, symbols, value.node.expr)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise PackageError("a package takes no dynamic float or bool; pass it as a tensor")
        return value

    for node in _nodes_in(module):
        for key in ("val", "unbacked_bindings"):
            node.meta.pop(key, None)
    with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True) as mode:
        return mode, list(map(fresh, stored))


def linear_in_one_symbol(expr: Any) -> tuple[Any, int, int] | None:
    """The symbol, scale and offset, if `expr` is `scale * symbol + offset`."""
    offset, rest = expr.as_coeff_Add()
    scale, symbol = rest.as_coeff_Mul()
    return (symbol, int(scale), int(offset)) if symbol.is_Symbol else None


def _new_symbol(shapes: ShapeEnv, name: str, hint: int, known: Any, is_size: bool) -> Any:
    source = LocalSource(name)
    if is_size:
        symbol = shapes.create_symbol(hint := max(hint, 2), source, DimDynamic.DYNAMIC)
    else:
        symbol = shapes.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
    if known is not None:
        shapes.var_to_range[symbol] &= known
    return shapes.create_symintnode(symbol, hint=hint, source=source)


def size_hints(fake_mode: Any) -> dict[Any, int]:
    """The value that each symbol of the inputs stands for, in the order in which they were made."""
    return {symbol: int(value) for symbol, value in fake_mode.shape_env.backed_var_to_val.items()}


def all_symbols(fake_mode: Any) -> list[Any]:
    """With those whose values come from data."""
    return list(fake_mode.shape_env.var_to_range)


def size_range(fake_mode: Any, symbol: Any) -> tuple[int | None, int | None]:
    """The least and the most that a symbol may be; None for no limit."""
    known = fake_mode.shape_env.var_to_range.get(symbol, ValueRanges.unknown_int())
    least, most = (int(bound) if bound.is_Integer else None for bound in (known.lower, known.upper))
    return 1 if least == 2 and symbol.is_positive else least, most  # as in `torch.export`, a trace for 2 serves for 1


def assumptions(fake_mode: Any) -> list[Any]:
    """The sympy conditions that tracing has relied on so far."""
    return [guard.expr for guard in fake_mode.shape_env.guards]


def traced_tensors(module: fx.GraphModule) -> list[torch.Tensor]:
    values = pytree.tree_leaves([node.meta.get("val") for node in _nodes_in(module)])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _has_values(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or not (value.is_meta or isinstance(value, FakeTensor))


def check_weight(name: str, tensor: torch.Tensor, needs_values: bool) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter, FakeTensor) or tensor.layout != torch.strided:
        hint = "program.run_decompositions({}) takes a subclass apart"
        raise PackageError(
            f"weight {name!r} is a {type(tensor).__name__} with layout {tensor.layout}, not a plain tensor; {hint}"
        )
    if needs_values and not _has_values(tensor):
        raise PackageError(f"weight {name!r} has no values to store; pass weights=False, and give them to tt.load")


def run_example(program: ExportedProgram) -> bool:
    """Run the program on copies of its example and its buffers. Returns False if they are not real."""
    weights = [tensor for _, tensor in weights_of(program)]
    if program.example_inputs is None:
        return False
    args, kwargs = program.example_inputs
    inputs = [*weights, *pytree.tree_leaves((args, kwargs))]
    if not all(map(_has_values, inputs)):
        return False
    with (
        torch.no_grad(),
        torch.random.fork_rng({x.device.index for x in traced_tensors(program.graph_module) if x.is_cuda}),
    ):
        program.graph_module(*(x.clone() if type(x) is torch.Tensor else x for x in inputs))
    return True
