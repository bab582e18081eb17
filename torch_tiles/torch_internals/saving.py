"""What `aot_compile` and precompilation ask of a backend: a compiled graph that another process can load."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

from torch_tiles.torch_internals import caching, patches

__all__ = ["SerializableCallable", "function_of", "is_precompiling", "offer_to_precompile", "will_be_saved"]


def will_be_saved(graph: fx.GraphModule) -> bool:
    return getattr(graph, "_backend_id", None) is not None


def is_precompiling() -> bool:
    """Whether Dynamo will store the graph itself, and not `aot_compile`. It finds it by the function's source alone."""
    return not torch._functorch.config.bypass_autograd_cache_key


class _Artifact(BackendCacheArtifact[Any]):
    def after_deserialization(self) -> Any:
        kind, data = self.content
        return kind.deserialize_compile_artifacts(data)


class _Offer(BackendCacheArtifact[Any]):
    """It becomes bytes only when Dynamo saves it, by when the function may have compiled more."""

    def after_deserialization(self) -> Any:
        return self.content

    def __deepcopy__(self, memo: object) -> _Offer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self.content)
        return _Artifact, (self.key, (kind, kind.serialize_compile_artifacts(self.content)))


def offer_to_precompile(graph: fx.GraphModule, function: SerializableCallable | None) -> None:
    """With None, later processes compile the graph themselves."""
    name: Any = graph._backend_id
    PrecompileContext._backend_artifacts_by_key.pop(name, None)  # AOTAutograd's own, which has no kernels
    if function is not None:
        PrecompileContext.record_artifact(_Offer(name, function))


def function_of(entry: bytes, load: Callable[[bytes], Any]) -> Callable[..., Any]:
    """An entry of AOTAutograd's cache as the function that it was made from. `load` makes each of its graphs."""
    caching.loader.set(load)
    with patches.applied("tracing"):
        return deserialize_bundled_cache_entry(pickle.loads(entry))
