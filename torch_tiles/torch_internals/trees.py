"""PyTorch's pytrees: nested containers of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """Each path is written as Python would index it: `[0]['ids']`."""
    return [(_pytree.keystr(path), leaf) for path, leaf in _pytree.tree_leaves_with_path(tree)]


def children_of(spec: Any) -> list[Any]:
    return spec.children()


def unflattener(kind: Any) -> Callable[[Any, Any], Any] | None:
    """The function of (children, context) that makes a container of a registered class."""
    node = _pytree.SUPPORTED_NODES.get(kind)
    return node.unflatten_fn if node else None
