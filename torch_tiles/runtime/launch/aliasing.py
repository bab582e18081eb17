"""Choosing, at each launch, the compiled form of a kernel that is right for how its tensors overlap."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tiles.runtime.arguments import tensors_among
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.launch.launchers import Launcher
from torch_tiles.runtime.launch.source import define
from torch_tiles.runtime.target import Target
from torch_tiles.runtime.trace import Trace


def conflicting_pairs(trace: Trace) -> list[tuple[str, str]]:
    """The pairs of pointers whose overlap would matter: those of which at least one is written."""
    pointers = [parameter.name for parameter in trace.parameters if parameter.type.is_ptr()]
    return [pair for pair in itertools.combinations(pointers, 2) if not trace.written.isdisjoint(pair)]


def _distinct(trace: Trace, overlapping: Sequence[bool]) -> frozenset[str]:
    if trace.forges_pointers:
        return frozenset()
    shared = itertools.chain.from_iterable(itertools.compress(conflicting_pairs(trace), overlapping))
    return frozenset(parameter.name for parameter in trace.parameters if parameter.type.is_ptr()).difference(shared)


def distinct_parameters(trace: Trace, values: dict[str, Any]) -> frozenset[str]:
    """The pointers that are distinct for these arguments. Whole storages count, as a kernel may reach past a view."""

    def overlap(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
        return -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes() and a.device.type != "meta"

    tensors = tensors_among(values)
    pairs = [(tensors[a].untyped_storage(), tensors[b].untyped_storage()) for a, b in conflicting_pairs(trace)]
    return _distinct(trace, [overlap(*pair) for pair in pairs])


def make_starter(trace: Trace, names: list[str], device: torch.device) -> Callable[..., CompiledKernel]:
    """`start(x, y, z, *arguments)`, in the order of `names`. It unrolls `distinct_parameters`, then launches."""
    target, position = Target.for_device(device), {parameter.name: i for i, parameter in enumerate(trace.parameters)}
    passed = [re.sub(r"^[^[]+", lambda name: f"a{names.index(name[0])}", each) for each in position]  # a3, or a3[0]

    class Variants(dict[tuple[bool, ...], tuple[CompiledKernel, Launcher]]):
        def __missing__(self, overlapping: tuple[bool, ...]) -> tuple[CompiledKernel, Launcher]:
            kernel = trace.kernel(_distinct(trace, overlapping), target)
            return self.setdefault(overlapping, (kernel, kernel.launcher(device)))

    pairs = [(position[a], position[b]) for a, b in conflicting_pairs(trace)]
    body = [
        f"storage = {passed[i]}.untyped_storage(); start{i} = storage.data_ptr(); end{i} = start{i} + storage.nbytes()"
        for i in sorted({i for pair in pairs for i in pair})
    ]
    overlaps = "".join(f"start{i} < end{j} and start{j} < end{i}, " for i, j in pairs)
    body += [f"kernel, launch = variants[({overlaps})]", f"launch(x, y, z, {', '.join(passed)})", "return kernel"]
    return define("start", ["x", "y", "z", *(f"a{i}" for i in range(len(names)))], body, {"variants": Variants()})
