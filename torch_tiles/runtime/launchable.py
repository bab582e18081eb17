"""What plain, autotuned and heuristic kernels have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling

from torch_tiles.language.missing import absent_attribute
from torch_tiles.runtime.graph_op import launch_in_graph, register_kernel

if TYPE_CHECKING:
    from torch_tiles.runtime.compiled import CompiledKernel
    from torch_tiles.runtime.jit import JITFunction
    from torch_tiles.runtime.target import Target


class Launchable:
    base: JITFunction  # the kernel under any decorators
    arg_names: list[str]
    launch: Callable[..., CompiledKernel]  # launch(grid, *arguments, **keywords)
    run = absent_attribute("kernel.run", "launch it as kernel[grid](...)")

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.token = register_kernel(self, f"{fn.__module__}:{fn.__qualname__}")

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_compiling():
            return functools.partial(launch_in_graph, self, grid)
        return functools.partial(self.launch, grid)

    def compile(self, /, *arguments: Any, target: str | Target | None = None, **keywords: Any) -> CompiledKernel:
        """Compile as a launch would, for any target. Tensors may be on any device, or meta.

        An autotuned kernel takes its first configuration.
        """
        return self.base.compile_for(self.candidates(self.base.bind(arguments, keywords))[0], target)

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        """Each set of arguments that a launch with these may end up passing to `base`."""
        return [values]

    def __deepcopy__(self, memo: object) -> Launchable:
        return self  # as with a function, copies of a model share it
