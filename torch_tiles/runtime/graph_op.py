"""A launch inside `torch.compile` or `torch.export`: one custom op that names the tensors it writes.

`launch_in_graph` is traced by Dynamo, so it keeps to plain Python. What is fixed at trace time goes into a `Site`,
which the op finds by its key; tensors and symbolic numbers are the op's operands.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import importlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.errors import LaunchError, ResourceError
from torch_tiles.ir import DType, types
from torch_tiles.language.constants import constexpr, unwrap
from torch_tiles.language.context import StaticAssertionError
from torch_tiles.runtime.arguments import Reinterpreted, constant_key, flattened
from torch_tiles.runtime.binder import OPTION_DEFAULTS
from torch_tiles.runtime.descriptors import TensorDescriptor
from torch_tiles.runtime.grid import padded_grid
from torch_tiles.torch_internals import compilation, launching

if TYPE_CHECKING:
    from torch_tiles.runtime.launchable import Launchable
    from torch_tiles.runtime.target import Target
    from torch_tiles.runtime.trace import Trace

# Each argument as (name, kind, detail), in constants that Dynamo can hand to `register_site`. A tuple's items
# come before it as `name[0]`, `name[1]`, ..., and a `tl.constexpr` wrapper after what it wraps.
Layout = tuple[tuple[str, str, Any], ...]

_DESCRIPTOR_FIELDS = ("base", "shape", "strides", "block_shape", "padding")
_CONSTANT_KINDS = ("plain", "dtype", "kernel")
_kernels: weakref.WeakValueDictionary[str, Launchable] = weakref.WeakValueDictionary()
_serial_numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
sites: dict[str, Site] = {}


def register_kernel(kernel: Launchable, name: str) -> str:
    """A string that stands for the kernel where Dynamo can pass only constants. Each process gives it the same one."""
    token = f"{name}#{next(_serial_numbers[name])}"
    _kernels[token] = kernel
    return token


def kernel_of(token: str) -> Launchable:
    module, _, name = token.partition(":")
    if token not in _kernels and module not in sys.modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    if token not in _kernels:
        raise LaunchError(f"the graph launches {name.partition('#')[0]} of the module {module}, which is not defined")
    return _kernels[token]


def site_of(key: str) -> Site:
    if key not in sites:
        raise LaunchError(f"the launch of {key} was traced in another process; compile or export the model in this one")
    return sites[key]


def launch_in_graph(kernel: Launchable, grid: Any, /, *arguments: Any, **keywords: Any) -> None:
    values, fixed = kernel.base.bind(arguments, keywords), [*kernel.base.constexpr_names, *OPTION_DEFAULTS]
    candidates = kernel.candidates(values)
    extents: list[int] = []
    for candidate in candidates:
        extents.extend(padded_grid(grid(candidate) if callable(grid) else grid))
    layout, leaves = _layout_of(values, fixed)
    key, written = register_site(kernel.token, layout, tuple([_layout_of(c, fixed)[0] for c in candidates]))
    written_tensors, read_tensors, integers = [], [], []
    for name, kind, _ in layout:
        value: Any = leaves.get(name)
        if kind == "int":
            integers.append(value)
        elif kind == "float":  # in any other form, each new value would compile the graph again
            read_tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
        elif kind == "tensor" and name in written:
            written_tensors.append(value)
        elif kind == "tensor":
            read_tensors.append(value)
    torch.ops.torch_tiles.launch(key, written_tensors, read_tensors, integers, extents)


def _layout_of(values: dict[str, Any], fixed: list[str]) -> tuple[Layout, dict[str, Any]]:
    """The layout, and the value of each name in it that is no tuple."""
    layout: list[tuple[str, str, Any]] = []
    leaves: dict[str, Any] = {}

    def add(name: str, value: Any, is_fixed: bool) -> None:
        if isinstance(value, constexpr):
            add(name, value.value, True)
            layout.append((name, "constexpr", None))
        elif isinstance(value, (tuple, list)):
            for i, item in enumerate(value):
                add(f"{name}[{i}]", item, is_fixed)
            layout.append((name, "tuple", (len(value), tuple(value._fields) if hasattr(value, "_fields") else ())))
        elif isinstance(value, TensorDescriptor):
            for field in _DESCRIPTOR_FIELDS:
                add(f"{name}.{field}", getattr(value, field), field == "block_shape")
            layout.append((name, "descriptor", None))
        else:
            layout.append((name, *_encode(value, is_fixed)))
            leaves[name] = value.base if isinstance(value, Reinterpreted) else value

    for name, value in values.items():
        add(name, value, name in fixed)
    return tuple(layout), leaves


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
        return VECTOR_BYTES if kind == "int" else 0.0  # not 1, and fit for a descriptor's stride
    if kind in ("dtype", "kernel"):
        return types.DTYPES_BY_NAME[detail] if kind == "dtype" else kernel_of(detail)
    return detail


def _as_declared(tensor: torch.Tensor, dtype_name: str | None) -> torch.Tensor | Reinterpreted:
    return tensor if dtype_name is None else Reinterpreted(tensor, types.DTYPES_BY_NAME[dtype_name])


def _constants_of(layout: Layout) -> dict[str, Any]:
    return {name: _decode(kind, detail) for name, kind, detail in layout if kind in _CONSTANT_KINDS}


@functools.cache
def _tuple_maker(fields: tuple[str, ...]) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    return collections.namedtuple("Fields", fields)._make if fields else tuple  # type: ignore[attr-defined]


def named_tuple(fields: tuple[str, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return _tuple_maker(fields)(items)


def _arguments_of(layout: Layout, constants: dict[str, Any], operand: Callable[[str, str, Any], Any]) -> dict[str, Any]:
    """The inverse of `_layout_of`."""
    values = dict(constants)
    for name, kind, detail in layout:
        if kind == "tuple":
            values[name] = _tuple_maker(detail[1])(values.pop(f"{name}[{i}]") for i in range(detail[0]))
        elif kind == "descriptor":
            values[name] = TensorDescriptor(*(values.pop(f"{name}.{field}") for field in _DESCRIPTOR_FIELDS))
        elif kind == "constexpr":
            values[name] = constexpr(values[name])
        elif kind not in _CONSTANT_KINDS:
            values[name] = operand(name, kind, detail)
    return values


@dataclass
class Site:
    """One launch in a graph."""

    kernel: Launchable
    layout: Layout
    candidates: tuple[Layout, ...]
    written: frozenset[str] = frozenset()  # the traces add theirs
    chosen: int = 0  # the candidate of the latest launch

    def __post_init__(self) -> None:
        self.constants = _constants_of(self.layout)
        # For each candidate, the constants that tell it from the others.
        shared = [entry for entry in self.candidates[0] if all(entry in layout for layout in self.candidates)]
        own = (_constants_of(tuple(entry for entry in layout if entry not in shared)) for layout in self.candidates)
        self.choices = [{name: constant_key(value) for name, value in constants.items()} for constants in own]
        self.traces = self._trace()
        self.written = self.written.union(*(trace.written for trace in self.traces))

    def run(self, written: list[torch.Tensor], read: list[torch.Tensor], integers: list[int], grids: list[int]) -> None:
        if any(trace.is_stale() for trace in self.traces):
            self._refresh()

        def grid_of_choice(arguments: dict[str, Any]) -> list[int]:
            chosen = flattened({name: unwrap(value) for name, value in arguments.items()})
            for i, choice in enumerate(self.choices):
                if all(constant_key(unwrap(chosen.get(name))) == key for name, key in choice.items()):
                    self.chosen = i
                    return grids[3 * i : 3 * i + 3]
            raise LaunchError(f"{self.kernel.base.name}: a configuration was chosen that the compiled graph never saw")

        values = self._values(written, read, integers)
        self.kernel.bound_to(tuple(grids) if len(self.choices) == 1 else grid_of_choice)(**values)

    def compile(
        self, written: list[torch.Tensor], read: list[torch.Tensor], integers: list[int], target: Target
    ) -> None:
        """Compile all that `run` may launch with operands like these."""
        for candidate in self.kernel.candidates(self._values(written, read, integers)):
            with contextlib.suppress(*(ResourceError, StaticAssertionError) if len(self.candidates) > 1 else ()):
                self.kernel.base.compile_for(candidate, target)

    def _values(self, written: list[torch.Tensor], read: list[torch.Tensor], integers: list[int]) -> dict[str, Any]:
        written_left, read_left, integers_left = iter(written), iter(read), iter(integers)

        def operand(name: str, kind: str, detail: Any) -> Any:
            if kind == "tensor":
                return _as_declared(next(written_left if name in self.written else read_left), detail[1])
            return next(integers_left) if kind == "int" else next(read_left).item()

        return _arguments_of(self.layout, self.constants, operand)

    def _trace(self) -> list[Trace]:
        traces, refusals = [], []
        for layout in self.candidates:
            examples = _arguments_of(layout, _constants_of(layout), lambda name, *encoded: _decode(*encoded))
            try:
                traces.append(self.kernel.base.trace_for(examples))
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
def register_site(token: str, layout: Layout, candidates: tuple[Layout, ...]) -> tuple[str, tuple[str, ...]]:
    site = Site(kernel_of(token), layout, candidates)
    written = tuple(sorted(site.written))
    key = f"{token}:{hashlib.sha256(ascii((layout, candidates, written)).encode()).hexdigest()[:16]}"
    sites[key] = site
    return key, written


@launching.never_traced
def _run_site(key: str, *operands: Any) -> None:
    site_of(key).run(*operands)


_library = torch.library.Library("torch_tiles", "FRAGMENT")
_library.define(
    "launch(str key, Tensor(a!)[] written, Tensor[] read, SymInt[] integers, SymInt[] grids) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_library.impl("launch", _run_site, "CompositeExplicitAutograd")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")  # as in eager, autograd does not see a launch
_library.impl("launch", torch.library.fallthrough_kernel, "Negative")  # whose copy would have other strides
torch.library.register_fake("torch_tiles::launch", lambda *operands: None, lib=_library)
