"""A compiled graph that travels with its kernels, for `aot_compile` and for precompilation."""

from __future__ import annotations

import ast
import hashlib
import json
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from torch_tiles.errors import CompilationError, LaunchError, PackageError
from torch_tiles.fx_lowering.execution.input_guards import InputGuard, input_guard
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.execution.user_kernels import compile_user_kernels, launch_keys
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.runtime import cache, graph_op, portable
from torch_tiles.torch_internals import compilation, saving
from torch_tiles.torch_internals.caching import GraphCache

_DIGEST = cache.COMPILER_DIGEST.encode()  # comes first, since another compiler's pickles may not even load


class _Contents(NamedTuple):
    entry: bytes  # of AOTAutograd's cache
    kernels: dict[str, bytes]  # entries of our own
    launches: list[tuple[str, tuple[Any, ...]]]  # for each `@tt.jit` launch, its kernel's digest and how to register it
    guard: InputGuard | None


class SavedGraph(saving.SerializableCallable):
    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], settings: Settings, through_autograd: Callable[..., Any]
    ) -> None:
        entries: list[bytes] = []
        parts: list[CompiledGraph] = []
        self._parts = parts

        def compiler(part: fx.GraphModule) -> CompiledGraph:
            parts.append(CompiledGraph(part, settings))
            return parts[-1]

        def keep(key: str, written: list[bytes]) -> None:
            entries.extend(written)

        guard = input_guard(graph, inputs, compilation.written_inputs(graph))
        capture = GraphCache(None, CompiledGraph.dumps, CompiledGraph.loads, lambda key: None, keep)
        with cache.collecting() as kernels:
            self._function = through_autograd(graph, inputs, compiler, settings, capture)
            for part in parts:
                _ = part.run  # a backward graph would wait for its first call
                compile_user_kernels(part.program)
        launches = [_launch(key) for key in launch_keys(graph)]
        self._contents = _Contents(entries[0], kernels, launches, guard) if entries else None
        if saving.is_precompiling():
            is_reusable = self._contents is not None and settings.rules is None  # Dynamo would miss a changed rule
            if not is_reusable:
                warnings.warn(
                    "this graph has rules or cannot be saved, so each process compiles it again", stacklevel=1
                )
            saving.offer_to_precompile(graph, self if is_reusable else None)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedGraph) -> bytes:
        if fn._contents is None:
            raise PackageError("AOTAutograd cannot save this graph; TORCH_LOGS=+aot says why")
        with cache.collecting() as later:  # the backward passes that have run without some gradients
            for variant in (variant for part in fn._parts for variant in part.variants.values()):
                _ = CompiledGraph.loads(variant.dumps()).run
        payload = pickle.dumps(fn._contents._replace(kernels=fn._contents.kernels | later))
        return _DIGEST + hashlib.sha256(payload).digest() + payload

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedGraph:
        if not data.startswith(_DIGEST):
            raise PackageError(
                "the graph was saved by another version of torch_tiles; compile it again, or use tt.package"
            )
        start = len(_DIGEST) + hashlib.sha256().digest_size
        if hashlib.sha256(data[start:]).digest() != data[len(_DIGEST) : start]:
            raise PackageError("the saved graph is damaged; compile it again")
        contents: _Contents = pickle.loads(data[start:])
        cache.adopt(contents.kernels.items())
        for digest, registration in contents.launches:
            if _digest_of(registration[0]) != digest:
                raise PackageError(
                    f"the kernel {registration[0]} has changed since the graph was saved; compile it again"
                )
            graph_op.register_site(*registration)
        loaded = cls.__new__(cls)
        loaded._contents, loaded._parts = contents, []
        loaded._function = _guarded(saving.function_of(contents.entry, CompiledGraph.loads), contents.guard)
        return loaded


def _launch(key: str) -> tuple[str, tuple[Any, ...]]:
    site = graph_op.site_of(key)
    return _digest_of(site.kernel.token), (site.kernel.token, site.layout, site.candidates)


def _digest_of(token: str) -> str:
    """Of a kernel's source and, as far as that can be saved, of all that it reads."""
    kernel = graph_op.kernel_of(token).base
    try:
        text = json.dumps(portable.encode(kernel))
    except CompilationError:
        text = ast.dump(kernel.definition())
    return hashlib.sha256(text.encode()).hexdigest()


def _guarded(function: Callable[..., Any], guard: InputGuard | None) -> Callable[..., Any]:
    if guard is None:
        return function

    def call(*args: Any) -> Any:
        if problem := guard.problem(args):
            raise LaunchError(f"{problem}, and a saved graph cannot be traced again")
        return function(*args)

    return call
