"""A launch inside `torch.compile` or `torch.export`: one custom op that names the tensors it writes.

`launch_in_graph` is traced by Dynamo, so it keeps to plain Python. What is fixed at trace time goes into a `_Site`,
which the op finds by its key; tensors and symbolic numbers are the op's operands.
"""

from __future__ import annotations

import hashlib
import itertools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torch_tiles.errors import LaunchError
from torch_tiles.ir import DType, types
from torch_tiles.language.constants import unwrap
from torch_tiles.language.context import StaticAssertionError
from torch_tiles.runtime.arguments import Reinterpreted
from torch_tiles.runtime.binder import OPTION_DEFAULTS
from torch_tiles.runtime.grid import padded_grid
from torch_tiles.torch_internals import compilation, launching

if TYPE_CHECKING:
    from torch_tiles.runtime.launchable import Launchable
    from torch_tiles.runtime.trace import Trace

# Each argument as (name, kind, detail), in constants that Dynamo can hand to `_register_site`.
Layout = tuple[tuple[str, str, Any], ...]

_OPERAND_KINDS = ("tensor", "int", "float")
_DTYPES = {dtype.name: dtype for dtype in vars(types).values() if isinstance(dtype, DType)}
_kernels: weakref.WeakValueDictionary[str, Launchable] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()
_sites: dict[str, _Site] = {}


def register_kernel(kernel: Launchable, name: str) -> str:
    """A string that stands for the kernel where Dynamo can pass only constants."""
    token = f"{name}#{next(_serial_numbers)}"
    _kernels[token] = kernel
    return token


def launch_in_graph(kernel: Launchable, grid: Any, /, *arguments: Any, **keywords: Any) -> None:
    values, fixed = kernel.base.bind(arguments, keywords), [*kernel.base.constexpr_names, *OPTION_DEFAULTS]
    candidates = kernel.candidates(values)
    extents: list[int] = []
    for candidate in candidates:
        extents.extend(padded_grid(grid(candidate) if callable(grid) else grid))
    layout = _layout_of(values, fixed)
    key, written = _register_site(kernel.token, layout, tuple([_layout_of(c, fixed) for c in candidates]))
    written_tensors, read_tensors, integers = [], [], []
    for name, kind, _ in layout:
        value = values[name].base if isinstance(values[name], Reinterpreted) else values[name]
        if kind == "int":
            integers.append(value)
        elif kind == "float":  # in any other form, each new value would compile the graph again
            read_tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
        elif name in written:
            written_tensors.append(value)
        elif kind == "tensor":
            read_tensors.append(value)
    torch.ops.torch_tiles.launch(key, written_tensors, read_tensors, integers, extents)


def _layout_of(values: dict[str, Any], fixed: list[str]) -> Layout:
    return tuple([(name, *_encode(unwrap(value), name in fixed)) for name, value in values.items()])


def _encode(value: Any, fixed: bool) -> tuple[str, Any]:
    if isinstance(value, torch.Tensor):
        return "tensor", (value.dtype, None)
    if isinstance(value, Reinterpreted):
        return "tensor", (value.base.dtype, value.dtype.name)
    if isinstance(value, (bool, torch.SymBool)):
        return "plain", launching.fix_value(value)
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        if fixed or launching.has_one_value(value):
            return "plain", launching.fix_value(value)
        return "int" if isinstance(value, (int, torch.SymInt)) else "float", None
    if isinstance(value, (tuple, list)):
        return "tuple", tuple([_encode(unwrap(item), True) for item in value])
    if isinstance(value, DType):
        return "dtype", value.name
    if hasattr(value, "token"):
        return "kernel", value.token
    return "plain", value


def _decode(kind: str, detail: Any) -> Any:
    """The constant, or an example of an operand that tells the compiler nothing but its type."""
    if kind == "tensor":
        with compilation.outside_tracing():
            return _as_declared(torch.empty(0, dtype=detail[0], device="cpu"), detail[1])
    if kind in ("int", "float"):
        return 3 if kind == "int" else 0.0
    if kind == "tuple":
        return tuple(_decode(*item) for item in detail)
    if kind in ("dtype", "kernel"):
        return _DTYPES[detail] if kind == "dtype" else _kernels[detail]
    return detail


def _as_declared(tensor: torch.Tensor, dtype_name: str | None) -> torch.Tensor | Reinterpreted:
    return tensor if dtype_name is None else Reinterpreted(tensor, _DTYPES[dtype_name])


def _constants_of(layout: Layout) -> dict[str, Any]:
    return {name: _decode(kind, detail) for name, kind, detail in layout if kind not in _OPERAND_KINDS}


@dataclass
class _Site:
    """One launch in a graph."""

    kernel: Launchable
    layout: Layout
    candidates: tuple[Layout, ...]

    def __post_init__(self) -> None:
        self.constants = _constants_of(self.layout)
        self.choices = [_constants_of(candidate) for candidate in self.candidates]
        self.traces = self._trace()
        self.written = frozenset().union(*(trace.written for trace in self.traces))

    def run(self, written: list[torch.Tensor], read: list[torch.Tensor], integers: list[int], grids: list[int]) -> None:
        if any(trace.is_stale() for trace in self.traces):
            self._refresh()
        values, written_left, read_left, integers_left = dict(self.constants), iter(written), iter(read), iter(integers)
        for name, kind, detail in self.layout:
            if kind == "tensor":
                values[name] = _as_declared(next(written_left if name in self.written else read_left), detail[1])
            elif kind in ("int", "float"):
                values[name] = next(integers_left) if kind == "int" else next(read_left).item()

        def grid_of_choice(chosen: dict[str, Any]) -> list[int]:
            for i, choice in enumerate(self.choices):
                if all(name in self.constants or unwrap(chosen[name]) == choice[name] for name in choice):
                    return grids[3 * i : 3 * i + 3]
            raise LaunchError(f"{self.kernel.base.name}: a configuration was chosen that the compiled graph never saw")

        self.kernel.launch(tuple(grids) if len(self.choices) == 1 else grid_of_choice, **values)

    def _trace(self) -> list[Trace]:
        traces, refusals = [], []
        for layout in self.candidates:
            try:
                traces.append(self.kernel.base.trace_for({name: _decode(*encoded) for name, *encoded in layout}))
            except StaticAssertionError as error:  # autotuning will not choose this one
                refusals.append(error)
        if not traces:
            raise refusals[-1]
        return traces

    def _refresh(self) -> None:
        traces = self._trace()
        if names := sorted(frozenset().union(*(trace.written for trace in traces)) - self.written):
            raise LaunchError(
                f"{self.kernel.base.name} has changed and now also writes {', '.join(names)}, which the compiled graph "
                "does not expect; call torch.compiler.reset()"
            )
        self.traces = traces


@launching.run_at_trace_time
@launching.never_traced
def _register_site(token: str, layout: Layout, candidates: tuple[Layout, ...]) -> tuple[str, tuple[str, ...]]:
    site = _Site(_kernels[token], layout, candidates)
    written = tuple(sorted(site.written))
    key = f"{token}:{hashlib.sha256(ascii((layout, candidates, written)).encode()).hexdigest()[:16]}"
    _sites[key] = site
    return key, written


@launching.never_traced
def _run_site(key: str, *operands: Any) -> None:
    if key not in _sites:
        raise LaunchError(f"the launch of {key} was traced in another process; compile or export the model in this one")
    _sites[key].run(*operands)


_library = torch.library.Library("torch_tiles", "FRAGMENT")
_library.define(
    "launch(str key, Tensor(a!)[] written, Tensor[] read, SymInt[] integers, SymInt[] grids) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_library.impl("launch", _run_site, "CompositeExplicitAutograd")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")  # as in eager, autograd does not see a launch
torch.library.register_fake("torch_tiles::launch", lambda *operands: None, lib=_library)
