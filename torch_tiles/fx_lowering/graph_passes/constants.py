"""Computes, while compiling, a tensor of Dynamo's graph that depends on no input."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from torch_tiles.torch_internals import compilation

# What masks are built from. Each gives the same result on every device, and draws no random number.
_EXACT_NAMES = """arange ones zeros full new_ones new_zeros new_full ones_like zeros_like full_like tril triu where
    masked_fill getitem unsqueeze squeeze expand view reshape transpose permute repeat contiguous clone to bool
    int long add sub neg diff cumsum eq ne lt le gt ge and or xor invert logical_and logical_or logical_not
    slice select alias index"""
_EXACT_OPS = frozenset(_EXACT_NAMES.split())
_RESHAPING_OPS = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "as_strided_")
_MOST_ELEMENTS = 1 << 28
_TORCH_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def op_name(node: fx.Node) -> str | None:
    """The name of a tensor method or of a function of PyTorch or `operator`, or in an exported graph an ATen op."""
    if getattr(node.target, "namespace", None) == "aten":
        name = node.target.overloadpacket.__name__  # type: ignore[union-attr]
        return name.strip("_") if name.endswith("__") else name
    if node.op == "call_method":
        name = str(node.target)
        return name.strip("_") if name.endswith("__") else name
    if node.op != "call_function" or getattr(node.target, "__module__", None) not in _TORCH_MODULES:
        return None
    name = getattr(node.target, "__name__", "")
    return name.rstrip("_") if node.target in (operator.and_, operator.or_) else name


class Constants:
    def __init__(self, graph: fx.Graph) -> None:
        self.order = {node: place for place, node in enumerate(graph.nodes)}
        self._written = compilation.written_memories(graph)
        self._sharing: dict[int | None, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            if (memory := compilation.memory_identity(example(node))) is not None:
                self._sharing[memory].append(node)

    def is_written(self, node: fx.Node) -> bool:
        return compilation.memory_identity(example(node)) in self._written

    def is_reshaped(self, node: fx.Node) -> bool:
        """Whether its shape may change in place. Its example then has the last shape, not the one at this node."""
        aliases = self._sharing[compilation.memory_identity(example(node))]
        return any(op_name(alias) in _RESHAPING_OPS for alias in aliases)

    def never_changes(self, node: fx.Node) -> bool:
        """Whether nothing in the graph writes to the node's memory. Only PyTorch's own ops are known to say so."""
        if (memory := compilation.memory_identity(example(node))) is None or memory in self._written:
            return False
        return all(user.op == "output" or op_name(user) for alias in self._sharing[memory] for user in alias.users)

    def recipe(self, root: fx.Node) -> list[fx.Node] | None:
        """The nodes that compute a constant, in order; None if it is not known to be one."""
        needed, pending = {root}, [root]
        while pending:
            if not self._is_exact(node := pending.pop()):
                return None
            pending += [source for source in node.all_input_nodes if source not in needed]
            needed.update(node.all_input_nodes)
        return sorted(needed, key=self.order.__getitem__)

    def _is_exact(self, node: fx.Node) -> bool:
        if node not in self.order or op_name(node) not in _EXACT_OPS or not self.never_changes(node):
            return False
        value = example(node)
        if any(type(size) is not int for size in value.shape) or value.numel() > _MOST_ELEMENTS:
            return False
        return not (value.is_floating_point() and op_name(node) in ("arange", "cumsum", "add", "sub", "diff"))


def evaluate(recipe: list[fx.Node]) -> torch.Tensor:
    """On the CPU, with each node's dtype as traced."""
    values: dict[fx.Node, torch.Tensor] = {}
    with compilation.outside_tracing(), torch.device("cpu"):
        for node in recipe:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            kwargs = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
            if op_name(node) == "to":
                value: Any = args[0]
                if (traced := example(node)).stride() != value.stride():
                    value = torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype).copy_(value)
            elif isinstance(node.target, str):
                value = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                value = node.target(*args, **kwargs)
            values[node] = value.to(example(node).dtype)
    return values[recipe[-1]]
