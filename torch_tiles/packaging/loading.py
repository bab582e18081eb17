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
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.errors import PackageError
from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import extent
from torch_tiles.fx_lowering.execution.input_guards import overlapping_pairs
from torch_tiles.fx_lowering.execution.layout_guards import with_layout
from torch_tiles.packaging import structure
from torch_tiles.packaging.archive import Archive
from torch_tiles.packaging.arguments import Checked, check_tensor, key_of
from torch_tiles.packaging.compiled import CompiledProgram, platform_of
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
    return Package(archive.manifest, archive.program, pickle.loads(compiled), tensors, rules)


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
        from torch_tiles.packaging.building import compile_program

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


class Package:
    """Takes and returns what the exported program does. It computes no gradients."""

    def __init__(
        self,
        manifest: dict[str, Any],
        program: bytes,
        compiled: CompiledProgram,
        weights: list[Any],
        rules: Rules | None,
    ) -> None:
        self._manifest, self._program, self._compiled, self._rules = manifest, program, compiled, rules
        self._positional, self._names = manifest["positional"], manifest["arguments"]
        self._nest_results = structure.builder(manifest["results"])
        self._checked: dict[tuple[Any, ...], Checked] = {}
        self._written = [place - len(weights) for place in sorted(compiled.written) if place >= len(weights)]
        graph_op.sites.update(compiled.sites)
        with torch.no_grad(), hosting.without_autocast():
            laid_out = {(id(x), strides): x for x, (_, strides, _) in zip(weights, compiled.weights, strict=True)}
            laid_out = {key: _for_kernels(x, key[1]) for key, x in laid_out.items()}
            weights = [laid_out[id(x), strides] for x, (_, strides, _) in zip(weights, compiled.weights, strict=True)]
            fixed = [x for place, x in enumerate(weights) if place not in compiled.written]
            folded = zip(compiled.fold(fixed) if compiled.fold else (), compiled.folded, strict=True)
            self._folded = [with_layout(x, *layout) for x, layout in folded]
        # A weight that only folding needed is freed, unless other sizes may have to be compiled from the program.
        keeps_all = bool(compiled.signature.assumptions)
        self._weights = [x if keeps_all or place in compiled.used else None for place, x in enumerate(weights)]

    @never_traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._leaves(args, kwargs)
        key = tuple(map(key_of, given))
        if (checked := self._checked.get(key)) is None:
            if len(self._checked) >= _MOST_REMEMBERED_CALLS:
                self._checked.clear()
            checked = self._checked[key] = self._compiled.signature.check(given)
        with torch.no_grad(), hosting.without_autocast():
            if not checked.is_foreseen:
                return self._nest_results(iter(self._general(*self._weights, *given)))
            inputs = given.copy()
            for place, strides in checked.strides.items():
                inputs[place] = _for_kernels(given[place], strides)
            if self._written:
                self._refuse_overlaps(given, list(checked.strides))
            results = self._compiled.run([*self._weights, *inputs, *self._folded])
            for place in self._written:
                if inputs[place] is not given[place]:
                    given[place].copy_(inputs[place])
                torch.autograd.graph.increment_version(given[place])
        return self._nest_results(iter(results))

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

    def _refuse_overlaps(self, given: list[Any], tensors: list[int]) -> None:
        for pair in overlapping_pairs(given, tensors):
            if any(place in self._written for place in pair):
                first, second = (self._names[place] for place in sorted(pair))
                raise ValueError(f"the arguments {first!r} and {second!r} overlap, and the program changes one of them")

    @cached_property
    def _general(self) -> Callable[..., Any]:
        from torch_tiles.packaging.building import compile_for_any_size

        assumed = " and ".join(self._compiled.signature.assumptions)
        warnings.warn(f"the package's kernels need {assumed}, so these sizes are compiled now", stacklevel=4)
        return compile_for_any_size(self._program, self._manifest, _options(self._manifest, self._rules))
