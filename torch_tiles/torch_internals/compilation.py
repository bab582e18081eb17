"""Running under Dynamo and AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def python_code(expr: Any) -> str:
    """A sympy expression, with PyTorch's own functions in it, as Python that needs `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expr)


def outside_tracing() -> AbstractContextManager[Any]:
    """Makes tensors real again while a compiler is called under fake mode."""
    return _disable_current_modes()


def mark_boxed(function: Any) -> None:
    function._boxed_call = True


def aot_compile(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule], Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., Any],
) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(
        fw_compiler=lambda aten_graph, inputs: compiler(aten_graph),
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return backend(graph, example_inputs)


def backward_compiled_eagerly() -> AbstractContextManager[Any]:
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


def unlimited_recompiles() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
