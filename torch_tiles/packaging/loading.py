"""`tt.load`: a package as a function."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.errors import PackageError
from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import extent
from torch_tiles.fx_lowering.execution.input_guards import overlapping_pairs
from torch_tiles.fx_lowering.execution.layout_guards import with_layout
from torch_tiles.fx_lowering.execution.sequence import evaluate
from torch_tiles.packaging import structure
from torch_tiles.packaging.archive import Archive
from torch_tiles.packaging.arguments import Checked, check_tensor, key_of
from torch_tiles.packaging.compiled import CompiledProgram, StoredGraph, platform_of
from torch_tiles.runtime import cache, graph_op
from torch_tiles.torch_internals import hosting
from torch_tiles.torch_internals.launching import never_traced

if TYPE_CHECKING:
    from torch_tiles.fx_lowering.rules import Rules

_MOST_REMEMBERED_CALLS = 4096  # each of other sizes
_READERS = 8  # threads that checksum and copy weights; more only wait for the disk


def load(
    path: str | os.PathLike[str], weights: Mapping[str, torch.Tensor] | None = None, *, rules: Rules | None = None
) -> Package:
    """Open a file that `tt.package` wrote. It holds code, so load only what you trust.

    `weights`, such as a `state_dict()`, replace those in the file, and are needed if it has none.
    `rules` are those that it was packaged with. They are needed only if it must be compiled again.
    """
    with contextlib.closing(Archive(Path(path).expanduser())) as archive:
        here = platform_of(archive.manifest["devices"])
        tensors = _read_weights(archive, weights or {})
    compiled = archive.compiled if here == archive.manifest["compiled_for"] else _compiled_again(archive, here, rules)
    return Package(archive, pickle.loads(compiled), tensors, rules)


def _compiled_again(archive: Archive, here: dict[str, str], rules: Rules | None) -> bytes:
    manifest = archive.manifest
    changed = [what for what in here if here[what] != manifest["compiled_for"].get(what)]
    options = _options(manifest, rules)
    warnings.warn(
        f"{archive.path} was compiled where {' and '.join(changed)} differed, so it is compiled again from its "
        "exported program; package it on a machine like this one to start quickly",
        stacklevel=3,
    )

    def compile_here() -> bytes:
        from torch_tiles.packaging.compiling import compile_program

        return compile_program(archive.program, manifest, options)

    key = hashlib.sha256(archive.program + json.dumps([manifest, here]).encode()).hexdigest()
    return compile_here() if rules else cache.cached("graphs", key, compile_here)


def _options(manifest: dict[str, Any], rules: Rules | None) -> dict[str, Any]:
    if manifest["has_rules"] and rules is None:
        raise PackageError(
            "the package must be compiled again, and was made with rules; give them as tt.load(rules=...)"
        )
    return {**manifest["options"], "rules": rules}


def _read_weights(archive: Archive, given: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """The tensor for each of the graph's first inputs."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"weights is a {type(given).__name__}; pass a mapping from names to tensors, such as a state_dict"
        )
    records, unused = archive.manifest["weights"], archive.manifest["unused_weights"]
    if unknown := set(given).difference(unused, *(record["names"] for record in records)):
        raise PackageError(f"{archive.path} has no weight named {_some(sorted(unknown))}")
    found = [next((name for name in record["names"] if name in given), None) for record in records]
    absent = [record["names"][0] for record, name in zip(records, found, strict=True) if not (name or record["stored"])]
    if absent:
        raise PackageError(f"{archive.path} was written without weights, and `weights` lacks {_some(absent)}")

    def read(number: int) -> torch.Tensor:
        record, name = records[number], found[number]
        dtype, shape, device = getattr(torch, record["dtype"]), record["shape"], torch.device(record["device"])
        if name is None:
            return archive.tensor(number, dtype, shape, device)
        check_tensor(f"weight {name!r}", given[name], dtype)
        if list(given[name].shape) != shape:
            raise ValueError(f"weight {name!r} has shape {list(given[name].shape)}, but must have {shape}")
        return given[name].detach().to(device)

    with ThreadPoolExecutor(_READERS) as pool:
        tensors = list(pool.map(read, range(len(records))))
    return [tensors[number] for number in archive.manifest["weight_inputs"]]


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _for_kernels(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself if it lies as the kernels expect, or else a copy that does."""
    tensor = with_layout(tensor.resolve_neg().resolve_conj(), tensor.shape, strides, tensor.dtype)
    if tensor.data_ptr() % VECTOR_BYTES:
        return tensor.as_strided((extent(tensor.shape, strides),), (1,)).clone().as_strided(tensor.shape, strides)
    return tensor


class _Graph:
    """A stored graph with its weights."""

    def __init__(self, stored: bytes, weights: list[torch.Tensor], names: list[str]) -> None:
        graph: StoredGraph = pickle.loads(stored)
        graph_op.sites.update(graph.sites)
        self.run, self._names = graph.run, names
        self._written = [place - len(weights) for place in sorted(graph.written) if place >= len(weights)]
        self._weights = [x if place in graph.used else None for place, x in enumerate(weights)]
        fixed = [x for place, x in enumerate(weights) if place not in graph.written]
        with torch.no_grad(), hosting.without_autocast():
            folded = zip(graph.fold(fixed) if graph.fold else (), graph.folded, strict=True)
            self._folded = [with_layout(x, *layout) for x, layout in folded]

    def __call__(self, given: list[Any], strides: dict[int, tuple[int, ...]]) -> Any:
        inputs = given.copy()
        for place, needed in strides.items():
            inputs[place] = _for_kernels(given[place], needed)
        for pair in overlapping_pairs(given, list(strides)) if self._written else ():
            if any(place in self._written for place in pair):
                first, second = (self._names[place] for place in sorted(pair))
                raise ValueError(f"the arguments {first!r} and {second!r} overlap, and the program changes one of them")
        results = self.run([*self._weights, *inputs, *self._folded])
        for place in self._written:
            if inputs[place] is not given[place]:
                given[place].copy_(inputs[place])
            torch.autograd.graph.increment_version(given[place])
        return results


class Package:
    """Takes and returns what the exported program does. It computes no gradients."""

    def __init__(self, archive: Archive, compiled: CompiledProgram, weights: list[Any], rules: Rules | None) -> None:
        self._manifest, self._program, self._compiled, self._rules = archive.manifest, archive.program, compiled, rules
        self._positional, self._names = archive.manifest["positional"], archive.manifest["arguments"]
        self._nest_results = structure.builder(archive.manifest["results"])
        self._calls: dict[tuple[Any, ...], Callable[[list[Any]], Any]] = {}
        keys = [(id(x), strides) for x, (_, strides, _) in zip(weights, compiled.weights, strict=True)]
        laid_out = {key: _for_kernels(x, key[1]) for key, x in dict(zip(keys, weights, strict=True)).items()}
        self._weights = [laid_out[key] for key in keys]
        assumed, stored = compiled.graphs[0]
        self._graphs = {0: _Graph(stored, self._weights, self._names)}
        if not assumed:  # then no other graph is ever needed, and a weight that was folded away can be freed
            self._weights = []

    @never_traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._leaves(args, kwargs)
        key = tuple(map(key_of, given))
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= _MOST_REMEMBERED_CALLS:
                self._calls.clear()
            call = self._calls[key] = self._call_for(self._compiled.signature.check(given))
        with torch.no_grad(), hosting.without_autocast():
            return self._nest_results(iter(call(given)))

    def _call_for(self, checked: Checked) -> Callable[[list[Any]], Any]:
        for number, (assumed, stored) in enumerate(self._compiled.graphs):
            if all(evaluate(code, checked.symbols) for code in assumed):
                if number not in self._graphs:
                    self._graphs[number] = _Graph(stored, self._weights, self._names)
                return partial(self._graphs[number], strides=checked.strides)
        general, weights = self._general, self._weights
        return lambda given: general(*weights, *given)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) > len(self._positional):
            raise TypeError(f"the package takes the arguments {', '.join(self._positional)}, but was given {len(args)}")
        named = dict(zip(self._positional, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise TypeError(f"argument {twice.pop()!r} is given twice")
        leaves = structure.leaves_by_name(named | kwargs)
        try:
            ordered = [leaves.pop(name) for name in self._names]
        except KeyError as error:
            raise TypeError(f"argument {error} is missing; the package takes {_some(self._names)}") from None
        if leaves:
            raise TypeError(f"there is no argument {next(iter(leaves))!r}; the package takes {_some(self._names)}")
        return ordered

    @cached_property
    def _general(self) -> Callable[..., Any]:
        from torch_tiles.packaging.compiling import compile_for_any_size

        warnings.warn("the package has no graph for these sizes, so one is compiled now", stacklevel=5)
        return compile_for_any_size(self._program, self._manifest, _options(self._manifest, self._rules))
