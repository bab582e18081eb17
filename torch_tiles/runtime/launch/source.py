"""Python functions written at run time, so that a launch loops over nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


def define(name: str, parameters: list[str], body: list[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """Compile a function whose globals are `names`."""
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
    namespace = dict(names)
    exec(compile(source, f"<torch_tiles {name}>", "exec"), namespace)
    return namespace[name]
