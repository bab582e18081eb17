"""Pickles a compiled graph: its host code, and whatever that code names.

Nothing here knows the kinds of step. A new one is stored as long as the objects that it calls can be pickled, and
loads quickly as long as their modules keep clear of Dynamo and sympy.
"""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch_tiles.errors import PackageError
from torch_tiles.fx_lowering.execution.schedule import Schedule
from torch_tiles.packaging import compiled
from torch_tiles.packaging.kernel_table import KernelTable
from torch_tiles.packaging.variants import TableBuilder
from torch_tiles.runtime import JITFunction, graph_op, portable
from torch_tiles.torch_internals import op_names
from torch_tiles.torch_internals.ops import OpOverload


def freeze(graph: compiled.StoredGraph, builder_for: Callable[[Schedule], TableBuilder]) -> bytes:
    with io.BytesIO() as file:
        try:
            _Pickler(file, builder_for).dump(graph)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PackageError(f"the program calls something that a package cannot hold: {error}") from error
        return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, builder_for: Callable[[Schedule], TableBuilder]) -> None:
        super().__init__(file)
        self._builder_for = builder_for

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Schedule):
            return KernelTable, self._builder_for(value).table_arguments()
        if isinstance(value, JITFunction):
            source, traces = portable.encode(value), value.compiled_traces()
            return compiled.new_kernel, (source,), traces, None, None, compiled.set_traces
        if isinstance(value, FunctionType) and _is_generated(value):
            names = {name: each for name, each in value.__globals__.items() if name != "__builtins__"}
            return compiled.new_function, (marshal.dumps(value.__code__),), names, None, None, compiled.set_globals
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, tuple) and type(value).__module__ == graph_op.__name__:
            return graph_op.named_tuple, (value._fields, tuple(value))  # type: ignore[attr-defined]
        if isinstance(value, OpOverload) and value.namespace == "torch_tiles" and value.name() != "torch_tiles::launch":
            return compiled.backend_op, tuple(value.__name__.split("."))
        return op_names.reduction(value) or NotImplemented


def _is_generated(function: FunctionType) -> bool:
    """Whether it was made by `exec`, and so belongs to no module."""
    return "__name__" not in function.__globals__ and function.__closure__ is None
