"""Running under Dynamo and AOTAutograd."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import compress, count
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves


def python_code(expr: Any) -> str:
    """A sympy expression, with PyTorch's own functions in it, as Python that needs `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expr)


def outside_tracing() -> AbstractContextManager[Any]:
    """Makes tensors real again while a compiler is called under fake mode."""
    return _disable_current_modes()


def mark_boxed(function: Any) -> None:
    function._boxed_call = True


def fake_mode_of(results: Any) -> Any:
    return next(leaf.fake_mode for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor))  # type: ignore[attr-defined]


@contextmanager
def computing_fakes(mode: Any) -> Iterator[None]:
    """Ops on fake tensors then give what they gave while the graph was traced."""
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def fake_mode_with_size(hint: int, taken: Container[Any]) -> tuple[Any, torch.SymInt]:
    """A mode apart from the tracer's, so that what its ops assume of the size adds no guard to the user's function.

    The size's symbol is none of those in `taken`.
    """
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes = ShapeEnv()
    symbols = (shapes.create_symbol(hint, ConstantSource(f"size{n}"), DimDynamic.DYNAMIC) for n in count())
    symbol = next(each for each in symbols if each not in taken)
    size: Any = shapes.create_symintnode(symbol, hint=hint)
    return FakeTensorMode(shape_env=shapes), size


def guard_equal(fake: Any, first: Any, second: Any) -> bool:
    """Whether two sympy sizes are equal as `fake` was traced. The function is compiled again if that changes."""
    import sympy

    return bool(fake.fake_mode.shape_env.evaluate_expr(sympy.Eq(first, second)))


def storage_identity(tensor: torch.Tensor) -> int:
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def memory_identity(value: Any) -> int | None:
    """Equal for dense fake tensors that share memory. None for anything else."""
    from torch._subclasses.fake_tensor import FakeTensor

    return storage_identity(value) if type(value) is FakeTensor and value.layout == torch.strided else None


def written_memories(graph: fx.Graph) -> set[int | None]:
    """The `memory_identity` of what Dynamo's graph may change, through any view of it."""
    values = tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    written: list[Any] = [x for x in values if isinstance(x, torch.Tensor) and (x.is_inference() or x._version > 0)]
    for node in graph.nodes:  # ops on lists of tensors do not count their writes
        name = getattr(node.target, "__name__", "").split(".")[0]
        if name.endswith("_") and node.args and isinstance(node.args[0], list | tuple):
            lists = node.args[0] if name.startswith("_foreach") else node.args
            written += [each.meta.get("example_value") for each in tree_leaves(lists) if isinstance(each, fx.Node)]
    return set(map(memory_identity, written))


def written_inputs(graph: fx.GraphModule) -> set[int]:
    """The places of the inputs that Dynamo's graph may change."""
    written = written_memories(graph.graph) - {None}
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    return {place for place, value in enumerate(values) if memory_identity(value) in written}


def dense_inputs(inputs: Sequence[Any]) -> tuple[list[int], set[int]]:
    """The places of the plain tensors, and of those among them that are a parameter or a buffer."""
    plain = (i for i, x in enumerate(inputs) if type(x) in (torch.Tensor, torch.nn.Parameter))
    dense = [
        i for i in plain if inputs[i].layout == torch.strided and not inputs[i].is_meta and not inputs[i].is_nested
    ]
    is_fixed = (type(inputs[i]) is not torch.Tensor or hasattr(inputs[i], "_dynamo_static_input_type") for i in dense)
    return dense, set(compress(dense, is_fixed))


def static_layouts(graph: fx.GraphModule) -> dict[int, Any]:
    """The traced layout of each input with static sizes, if this PyTorch may skip its guard on a parameter."""
    values = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    return {
        place: (x.dtype, x.device, x.shape, x.stride())
        for place, x in enumerate(values)
        if torch.__version__ < "2.12" and memory_identity(x) and not x._has_symbolic_sizes_strides
    }


def backward_compiled_eagerly() -> AbstractContextManager[Any]:
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


def unlimited_recompiles() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
