"""What the front end made of a kernel for one set of argument types and constants."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from torch_tiles import ir
from torch_tiles.ir.passes import optimize
from torch_tiles.ir.provenance import accessed_parameters
from torch_tiles.language.frontend import Built, build_ir
from torch_tiles.language.function import DSLFunction
from torch_tiles.runtime.compiled import CompiledKernel, generate_ahead
from torch_tiles.runtime.launch.pointer_tables import forges_pointers
from torch_tiles.runtime.target import Target


class Trace:
    """Knows which parameters the kernel writes, and so lets a launch work out which of them are distinct."""

    def __init__(self, function: DSLFunction, arguments: Mapping[str, Any], options: ir.Options) -> None:
        self._inputs = function, dict(arguments), options
        built = self._build()
        self.dependencies, self.is_stale = built.dependencies, built.dependencies.is_stale
        self.parameters = tuple(built.function.parameters)
        self.read, self.written = (
            frozenset(self.parameters[i].name for i in accessed_parameters(built.function, effect))
            for effect in (ir.Effect.READ, ir.Effect.WRITE)
        )
        self.forges_pointers = forges_pointers(built.function)
        self._unused: ir.Function | None = built.function  # code generation rewrites the IR, so each use needs its own
        self._kernels: dict[tuple[frozenset[str], Target], CompiledKernel] = {}
        self._started: dict[tuple[frozenset[str], Target], tuple[ir.Function, Future[Any] | None]] = {}
        self._lock = threading.Lock()

    def kernel(self, distinct: frozenset[str], target: Target) -> CompiledKernel:
        with self._lock:
            if (distinct, target) not in self._kernels:
                started = self._started.pop((distinct, target), None)
                function, ahead = started or (self._function(distinct), None)
                self._kernels[distinct, target] = CompiledKernel(function, target, ahead)
            return self._kernels[distinct, target]

    def start(self, distinct: frozenset[str], target: Target) -> None:
        """Have a worker process begin on what `kernel` will need for a GPU."""
        with self._lock:
            if (distinct, target) not in self._kernels and (distinct, target) not in self._started:
                function = self._function(distinct)
                self._started[distinct, target] = function, generate_ahead(function, target.arch)

    def _function(self, distinct: frozenset[str]) -> ir.Function:
        function, self._unused = self._unused or self._build().function, None
        function.parameters = [dataclasses.replace(p, distinct=p.name in distinct) for p in self.parameters]
        return function

    def _build(self) -> Built:
        built = build_ir(*self._inputs)
        optimize(built.function)
        return built
