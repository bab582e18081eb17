"""How a package's arguments and results are nested. A package never imports the classes that it was exported with."""

from __future__ import annotations

import collections
import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_tiles.torch_internals import trees


def leaves_by_name(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor or number under a name such as `past[0]` or `batch['ids']`."""
    leaves = {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            leaves[name] = value
        else:
            leaves.update((name + path, leaf) for path, leaf in trees.leaves_with_paths(value))
    return leaves


def describe(spec: Any) -> dict[str, Any] | None:
    """A pytree's structure as JSON. None is a leaf."""
    if spec.is_leaf():
        return None
    kind, context = spec.type, spec.context
    if kind is collections.namedtuple:
        kind, context = context, list(context._fields)
    elif kind is collections.defaultdict:
        kind, context = dict, context[1]
    try:
        is_saved = json.loads(json.dumps(context)) == context
    except TypeError:
        is_saved = False
    return {
        "class": [kind.__module__, kind.__qualname__] if is_saved else ["builtins", "tuple"],
        "context": context if is_saved else None,
        "children": [describe(child) for child in trees.children_of(spec)],
    }


class Fields(dict[str, Any]):
    """Stands in for a class with named fields that this process has not imported. `x.name` is `x["name"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no field {name!r}; there are {', '.join(self)}")
        return self[name]


def builder(described: dict[str, Any] | None) -> Callable[[Iterator[Any]], Any]:
    """A function that nests the next leaves as `describe` saw them."""
    if described is None:
        return next
    children = [builder(child) for child in described["children"]]
    module, name = described["class"]
    make = _maker(module, name, described["context"], len(children))
    return lambda leaves: make([child(leaves) for child in children])


def _maker(module: str, name: str, context: Any, count: int) -> Callable[[Sequence[Any]], Any]:
    kind = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if hasattr(kind, "_make"):
        return kind._make  # type: ignore[union-attr]
    if unflatten := trees.unflattener(kind):
        return lambda children: unflatten(children, context)
    # A dataclass's context also lists its fields that are None.
    names = context[0] if isinstance(context, list) and context and isinstance(context[0], list) else context
    if isinstance(names, list) and len(names) == count and all(isinstance(each, str) for each in names):
        return lambda children: Fields(zip(names, children, strict=True))
    return tuple
