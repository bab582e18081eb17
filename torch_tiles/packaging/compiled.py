"""What `compiled.pickle` holds, and the functions that its pickle calls to put that together again."""

from __future__ import annotations

import builtins
import importlib
import marshal
import platform
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from torch_tiles.errors import PackageError
from torch_tiles.packaging.arguments import Signature
from torch_tiles.runtime import JITFunction, Options, Target, cache, portable
from torch_tiles.runtime.graph_op import Site
from torch_tiles.runtime.trace import Trace
from torch_tiles.torch_internals import op_names

Host = Callable[[list[Any]], Any]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


@dataclass
class StoredGraph:
    fold: Host | None  # from the weights that never change to the tensors that depend only on them
    folded: list[Layout]
    run: Host  # from the weights, the arguments and the folded tensors to the results
    used: frozenset[int]  # the places of the inputs that `run` needs
    written: frozenset[int]  # and of those that it changes
    sites: dict[str, Site]  # its launches of `@tt.jit` kernels


@dataclass
class CompiledProgram:
    signature: Signature
    weights: list[Layout]
    # What each assumes of the symbols, as code, and the pickle of a StoredGraph. The first serves the example's sizes.
    graphs: list[tuple[list[str], bytes]]


def platform_of(devices: Iterable[str]) -> dict[str, str]:
    """All that a CompiledProgram depends on."""
    found = {
        "the compiler": cache.COMPILER_DIGEST[:16],
        "PyTorch": str(torch.__version__),
        "Python": ".".join(platform.python_version_tuple()[:2]),
    }
    for name in devices:
        device = torch.device(name)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise PackageError(f"the program runs on {name}, and this process sees {torch.cuda.device_count()} GPUs")
        target = Target.for_device(device)
        found[f"the device {name}"] = (
            f"{target} with {target.multiprocessors} multiprocessors" if target.is_gpu else _cpu()
        )
    return found


def _cpu() -> str:
    from torch_tiles.codegen import cpu

    return cpu.host_key()


def new_function(code: bytes) -> FunctionType:
    return FunctionType(marshal.loads(code), {"__builtins__": builtins})


def set_globals(function: FunctionType, names: dict[str, Any]) -> None:
    function.__globals__.update(names)


def backend_op(name: str, overload: str) -> Any:
    """One of the backend's own ops that was left to PyTorch, as for tensors that kernels cannot read. This is slow."""
    importlib.import_module("torch_tiles.fx_lowering.pipeline")
    return op_names.overload("torch_tiles", name, overload)


class PackagedKernel(JITFunction):
    """A `@tt.jit` kernel with the compiled forms that a package brought, the most specialised first."""

    stored: tuple[Trace, ...] = ()

    def trace(self, arguments: Mapping[str, Any], options: Options, target: Target | None = None) -> Trace:
        for trace in self.stored:
            if trace.serves(arguments, options):
                return trace
        warnings.warn(
            f"the package has no form of {self.name} for these arguments, so one is compiled now", stacklevel=1
        )
        return super().trace(arguments, options, target)


def new_kernel(encoded: dict[str, Any]) -> PackagedKernel:
    return portable.decode(encoded, PackagedKernel)


def set_traces(kernel: PackagedKernel, traces: tuple[Trace, ...]) -> None:
    kernel.stored = traces
