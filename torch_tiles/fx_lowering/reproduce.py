"""A fault in the compiler is reported with the op that exposed it, and a script that meets it again."""

import operator
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from torch_tiles.errors import CompilationError
from torch_tiles.fx_lowering.loops.program import Origin
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_size
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.runtime import Target
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.ops import tree_map

_MOST_ORIGINS = 6
_SCRIPT = '''"""Compiles a graph that the tiles backend failed on. Its tensors hold zeros."""

import contextlib
import math
import operator
from math import inf, nan

import torch
from torch import device

import torch_tiles as tt
from torch_tiles.fx_lowering.backend import compile_graph


def zeros(shape, strides, dtype, device):
    size = 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides))
    return torch.zeros(size, dtype=dtype, device=device).as_strided(shape, strides)


{graph}

compiled = torch.compile(Graph(), backend=compile_graph, dynamic={dynamic}, options={options})
with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True), {target}:
    compiled(
{inputs}
    )
'''


class InternalError(CompilationError):
    def add_script(self, graph: fx.GraphModule | None, settings: Settings) -> None:
        """`graph` is None if what failed came from the cache of graphs."""
        if graph is None or self.hint:
            return
        try:
            with tempfile.NamedTemporaryFile("w", prefix="tiles_fault_", suffix=".py", delete=False) as file:
                file.write(_script(graph, settings))
            self.hint = f"this is a bug in torch_tiles, and this script reproduces it: {file.name}"
        except OSError as error:
            self.hint = f"this is a bug in torch_tiles, and a script to reproduce it could not be written: {error}"


def internal_error(doing: str, origins: Sequence[Origin], cause: Exception) -> InternalError:
    nodes = [f"  node {o.node}, from {o.source_line or 'an unknown line'}" for o in origins[-_MOST_ORIGINS:]]
    fault = [f"{type(cause).__name__}: {cause}", *getattr(cause, "__notes__", ())]
    return InternalError("\n".join([f"internal error while {doing}", *nodes, *fault]))


@contextmanager
def blamed_on(doing: str, origins: Sequence[Origin] = ()) -> Iterator[None]:
    try:
        yield
    except InternalError:
        raise
    except Exception as error:
        raise internal_error(doing, origins, error) from error


def _script(module: fx.GraphModule, settings: Settings) -> str:
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    hints = op_info.size_hints(inputs)
    target = Target.for_device(torch.device("cpu"))
    return _SCRIPT.format(
        graph=_class_of(module, "Graph"),
        dynamic=bool(hints),
        options={name: value for name, value in vars(settings).items() if value is True},
        target=f"tt.emulate({target.arch})" if target.kind == "emulator" else "contextlib.nullcontext()",
        inputs="\n".join(f"        {_example(value, SizeValues(hints))}," for value in inputs),
    )


def _class_of(module: fx.GraphModule, name: str) -> str:
    """The module's class, after those of the graphs inside it."""
    classes: list[str] = []
    members = ["super().__init__()"]
    for attribute in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr")):
        value = operator.attrgetter(attribute)(module)
        if isinstance(value, fx.GraphModule):
            classes.append(_class_of(value, inner := f"{name}_{len(classes)}"))
            members.append(f"self.{attribute} = {inner}()")
        else:
            members.append(f"self.{attribute} = {_example(value, SizeValues({}))}")
    forward = module.graph.python_code("self").src.strip().splitlines()
    body = ["def __init__(self):", *(f"    {member}" for member in members), "", *forward]
    return "\n\n\n".join([*classes, "\n    ".join([f"class {name}(torch.nn.Module):", *body])])


def _example(value: Any, hinted: SizeValues) -> str:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        shape, strides = tree_map(lambda size: hinted(as_size(size)), (tuple(value.shape), value.stride()))
        return f"zeros({shape}, {strides}, {value.dtype}, {str(value.device)!r})"
    if isinstance(value, torch.SymInt):
        return str(hinted(as_size(value)))
    return repr(value) if isinstance(value, int | float) else "None"
