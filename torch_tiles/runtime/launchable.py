"""What plain, autotuned and heuristic kernels have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import GenericAlias
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_tiles.runtime.graph_op import kernel_of, launch_in_graph, register_kernel
from torch_tiles.runtime.target import Target, default_device

if TYPE_CHECKING:
    from torch_tiles.runtime.compiled import CompiledKernel
    from torch_tiles.runtime.jit import JITFunction

_RUN_KEYWORDS = frozenset(["grid", "warmup"])


class KernelInterface:
    """Triton's base class of kernels. A library's own wrapper defines `run`, and gets the rest."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def run(self, /, *arguments: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define run(*args, grid, warmup, **kwargs)")

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def warmup(self, /, *arguments: Any, grid: Any = None, **keywords: Any) -> Any:
        """Compile without launching. A `torch.dtype` stands for an aligned tensor."""
        return self.run(*map(example_for, arguments), grid=grid, warmup=True, **keywords)


def example_for(argument: Any) -> Any:
    return torch.empty(0, dtype=argument, device=default_device()) if isinstance(argument, torch.dtype) else argument


class Launchable(KernelInterface):
    base: JITFunction  # the kernel under any decorators
    arg_names: list[str]
    launch: Callable[..., CompiledKernel]  # launch(grid, *arguments, **keywords)

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.token = register_kernel(self, f"{fn.__module__}:{fn.__qualname__}")

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_compiling():
            return functools.partial(launch_in_graph, self, grid)
        return self.bound_to(grid)

    def bound_to(self, grid: Any) -> Callable[..., Any]:
        """A launch passes through a library's own `run`, unless that would take the kernel's arguments for its own."""
        if getattr(self.run, "__func__", None) is Launchable.run or not _RUN_KEYWORDS.isdisjoint(self.arg_names):
            return functools.partial(self.launch, grid)
        return KernelInterface.__getitem__(self, grid)

    def run(self, /, *arguments: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        if warmup:
            return self._compile(arguments, keywords, None)
        if is_dynamo_compiling():
            return launch_in_graph(self, grid, *arguments, **keywords)
        return self.launch(grid, *arguments, **keywords)

    def compile(self, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        """Compile as a launch would, for any `target=`. Tensors may be on any device, or meta.

        An autotuned kernel takes its first configuration. If the kernel has a parameter called `target`, the keyword
        is for that, unless it is a string or a Target.
        """
        is_argument = "target" in self.arg_names[len(arguments) :] and not isinstance(
            keywords.get("target"), str | Target
        )
        return self._compile(arguments, keywords, None if is_argument else keywords.pop("target", None))

    def _compile(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], target: str | Target | None
    ) -> CompiledKernel:
        return self.base.compile_for(self.candidates(self.base.bind(arguments, keywords))[0], target)

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        """Each set of arguments that a launch with these may end up passing to `base`."""
        return [values]

    def __reduce__(self) -> tuple[Any, ...]:
        return kernel_of, (self.token,)  # by name, as a function is; precompilation pickles it with Dynamo's guards

    def __deepcopy__(self, memo: object) -> Launchable:
        return self  # as with a function, copies of a model share it
