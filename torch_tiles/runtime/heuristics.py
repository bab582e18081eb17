"""`@tt.heuristics`: arguments that are computed from the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.launchable import Launchable
from torch_tiles.torch_internals.launching import never_traced

Rules = Mapping[str, Callable[[dict[str, Any]], Any]]


class Heuristics(Launchable):
    def __init__(self, fn: Launchable, rules: Rules) -> None:
        if not isinstance(fn, Launchable):
            raise TypeError("@tt.heuristics goes above @tt.jit")
        super().__init__(fn.base.name)
        self.fn, self.base, self.arg_names, self.rules = fn, fn.base, fn.arg_names, dict(rules)

    @never_traced
    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        return self.fn.launch(grid, **self._completed(self.base.bind(arguments, keywords)))

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return self.fn.candidates(self._completed(dict(values)))

    def _completed(self, values: dict[str, Any]) -> dict[str, Any]:
        for name, rule in self.rules.items():
            values[name] = rule(values)
        return values


def heuristics(values: Rules) -> Callable[[Launchable], Heuristics]:
    """Give each named argument the result of its function, which gets the other arguments in a dict."""
    return lambda kernel: Heuristics(kernel, values)
