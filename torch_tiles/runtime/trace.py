"""A kernel traced for one set of argument types and constants, and its compiled forms for how its tensors overlap."""

from __future__ import annotations

import dataclasses
import itertools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from torch_tiles import ir
from torch_tiles.ir.passes import optimize
from torch_tiles.ir.provenance import accessed_parameters, forges_pointers
from torch_tiles.language.frontend import Built, KnownInteger, build_ir
from torch_tiles.language.frontend.dependencies import Dependencies
from torch_tiles.language.function import DSLFunction
from torch_tiles.runtime import cache
from torch_tiles.runtime.arguments import constant_key, flattened, tensors_among
from torch_tiles.runtime.compiled import CompiledKernel, generate_ahead
from torch_tiles.runtime.launch.builtin import define
from torch_tiles.runtime.launch.launchers import Launcher
from torch_tiles.runtime.target import Target


class Trace:
    """Knows which parameters the kernel writes, and so lets a launch work out which of them are distinct."""

    def __init__(self, function: DSLFunction, arguments: Mapping[str, Any], options: ir.Options, arch: int) -> None:
        self._inputs = function, dict(arguments), options, arch
        self._arg_names = list(function.signature.parameters)
        built = self._build()
        self.dependencies, self.is_stale = built.dependencies, built.dependencies.is_stale
        self.parameters = tuple(built.function.parameters)
        self.read, self.written = (
            frozenset(self.parameters[i].name for i in accessed_parameters(built.function, effect))
            for effect in (ir.Effect.READ, ir.Effect.WRITE)
        )
        # A pointer made from a number may point anywhere, and then none is distinct.
        self._pointers = [] if forges_pointers(built.function) else [p.name for p in self.parameters if p.type.is_ptr()]
        self.conflicts = [pair for pair in itertools.combinations(self._pointers, 2) if self.written.intersection(pair)]
        self._unused: ir.Function | None = built.function  # code generation rewrites the IR, so each use needs its own
        self._kernels: dict[tuple[frozenset[str], Target], CompiledKernel] = {}
        self._started: dict[tuple[frozenset[str], Target], tuple[ir.Function, Future[Any] | None]] = {}
        self._lock = threading.Lock()

    def distinct(self, overlapping: Sequence[bool]) -> frozenset[str]:
        """The pointers that are distinct, given which of the pairs in `conflicts` overlap."""
        return frozenset(self._pointers).difference(*itertools.compress(self.conflicts, overlapping))

    def kernel_for(self, values: dict[str, Any], target: Target) -> CompiledKernel:
        return self.kernel(self.distinct_among(values), target)

    def distinct_among(self, values: dict[str, Any]) -> frozenset[str]:
        """Whole storages count, as a kernel may reach past a view."""

        def overlap(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
            return -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes() and a.device.type != "meta"

        tensors = tensors_among(values)
        overlapping = [overlap(tensors[a].untyped_storage(), tensors[b].untyped_storage()) for a, b in self.conflicts]
        return self.distinct(overlapping)

    def kernel(self, distinct: frozenset[str], target: Target) -> CompiledKernel:
        with self._lock:
            if (distinct, target) not in self._kernels:
                started = self._started.pop((distinct, target), None)
                function, ahead = started or (self._function(distinct), None)
                self._kernels[distinct, target] = CompiledKernel(function, target, self._arg_names, ahead)
            cache.collect(self._kernels[distinct, target].cache_entries())
            return self._kernels[distinct, target]

    def start(self, distinct: frozenset[str], target: Target) -> None:
        """Have a worker process begin on what `kernel` will need for a GPU."""
        with self._lock:
            if (distinct, target) not in self._kernels and (distinct, target) not in self._started:
                function = self._function(distinct)
                self._started[distinct, target] = function, generate_ahead(function, target)

    @property
    def is_compiled(self) -> bool:
        return bool(self._kernels)

    def serves(self, arguments: Mapping[str, Any], options: ir.Options) -> bool:
        """Whether its kernels are right for these too: they assume nothing of them that is not so."""
        own, given = flattened(self._inputs[1]), flattened(arguments)
        return options == self._inputs[2] and own.keys() == given.keys() and all(_covers(own[n], given[n]) for n in own)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is never stale: what the kernel read from outside itself is not copied."""
        left_out = ("dependencies", "is_stale", "_unused", "_started", "_lock")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unused=None, _started={}, _lock=threading.Lock(), dependencies=Dependencies())
        self.is_stale = self.dependencies.is_stale
        cpu = Target.parse("cpu")  # the same code runs on any number of threads
        self._kernels = {(names, target if target.is_gpu else cpu): k for (names, target), k in self._kernels.items()}

    def _function(self, distinct: frozenset[str]) -> ir.Function:
        function, self._unused = self._unused or self._build().function, None
        function.parameters = [dataclasses.replace(p, distinct=p.name in distinct) for p in self.parameters]
        return function

    def _build(self) -> Built:
        built = build_ir(*self._inputs)
        optimize(built.function)
        return built


def _covers(own: Any, given: Any) -> bool:
    if isinstance(own, ir.Parameter) and isinstance(given, ir.Parameter):
        return own.type == given.type and given.divisor % own.divisor == 0
    if isinstance(own, ir.Parameter) and isinstance(given, KnownInteger):
        return own.type == given.dtype and own.divisor == 1
    return constant_key(own) == constant_key(given)


def make_starter(trace: Trace, names: list[str], device: torch.device) -> Callable[..., CompiledKernel]:
    """`start(x, y, z, *arguments)`, in the order of `names`. It unrolls `Trace.kernel_for`, then launches."""
    target, position = Target.for_device(device), {parameter.name: i for i, parameter in enumerate(trace.parameters)}
    passed = [re.sub(r"^\w+", lambda name: f"a{names.index(name[0])}", each) for each in position]  # a3, or a3[0]

    class Variants(dict[tuple[bool, ...], tuple[CompiledKernel, Launcher]]):
        def __missing__(self, overlapping: tuple[bool, ...]) -> tuple[CompiledKernel, Launcher]:
            kernel = trace.kernel(trace.distinct(overlapping), target)
            return self.setdefault(overlapping, (kernel, kernel.launcher(device)))

    pairs = [(position[a], position[b]) for a, b in trace.conflicts]
    body = [
        f"storage = {passed[i]}.untyped_storage(); start{i} = storage.data_ptr(); end{i} = start{i} + storage.nbytes()"
        for i in sorted({i for pair in pairs for i in pair})
    ]
    overlaps = "".join(f"start{i} < end{j} and start{j} < end{i}, " for i, j in pairs)
    body += [f"kernel, launch = variants[({overlaps})]", f"launch(x, y, z, {', '.join(passed)})", "return kernel"]
    return define("start", ["x", "y", "z", *(f"a{i}" for i in range(len(names)))], body, {"variants": Variants()})
