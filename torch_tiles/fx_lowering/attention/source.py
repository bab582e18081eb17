"""Writes an attention kernel: its hooks as `@tt.jit` helpers, and an entry that passes them to `kernels.flex`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from torch_tiles.fx_lowering.attention.hooks import Hooks
from torch_tiles.fx_lowering.attention.problem import Blocks, Heads, Problem, Statistics
from torch_tiles.fx_lowering.attention.tiling import tile_width
from torch_tiles.fx_lowering.loops.expr import Expr, postorder
from torch_tiles.fx_lowering.loops.index import Axis
from torch_tiles.fx_lowering.loops.program import Buffer, Nest, Store, View
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues
from torch_tiles.fx_lowering.plans.plan import Dim, Plan, Walk
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest, needs_wide_indices
from torch_tiles.fx_lowering.source.body import Body, Code
from torch_tiles.fx_lowering.source.geometry import Geometry
from torch_tiles.fx_lowering.source.spelling import literal
from torch_tiles.fx_lowering.source.values import KernelSource, ValueWriter

_TILES_PASSED = {
    "score": ["product"],
    "mask": [],
    "weight": [],
    "gradient": ["product", "grad"],
    "accumulate": ["product", "grad", "visible"],
}


class Tiling(NamedTuple):
    """The part of `kernels.flex.Tiling` that a launch's sizes decide."""

    query_tile: int
    key_tile: int
    ragged_queries: bool
    ragged_keys: bool
    section: int
    packed: int


class _HookGeometry(Geometry):
    """The coordinates are a helper's parameters."""

    ragged: Mapping[str, bool]

    def _define_coordinate(self, dim: Dim, start: Code | None) -> None:
        if self.plan.wide:
            self.body.add(f"{dim.name} = {dim.name}.to(tl.int64)")
        self.body.remember(dim, Code(dim.name))

    def is_ragged(self, dim: Dim) -> bool:
        return self.ragged.get(dim.name, False)


class KernelWriter(ValueWriter):
    def __init__(self, nest: Nest, problem: Problem, tiling: Tiling, sizes: SizeValues) -> None:
        super().__init__(nest)
        self.problem, self.tiling = problem, tiling
        dims = (
            Dim(name, (axis,), 2 if name in ("query", "key") else 1, Walk.WHOLE)
            for name, axis in problem.axes._asdict().items()
        )
        self.plan = Plan(tuple(dims), wide=needs_wide_indices(nest, sizes))
        self.sizes: dict[Size, str] = {}
        self.used: dict[Buffer, str] = {}
        self.helpers = ""
        self._start_function()

    def _start_function(self) -> None:
        self.body = Body()
        geometry = _HookGeometry(self.plan, PlannedNest(self.nest), Code("0"), self.body, self.typed)
        geometry.ragged = {"query": self.tiling.ragged_queries, "key": self.tiling.ragged_keys}
        geometry.sizes, self.geometry = self.sizes, geometry

    def fold(self, expr: Expr) -> tuple[Code, str]:
        raise AssertionError("a hook works on one score at a time")

    def kernel(self, function: str, arguments: Mapping[str, Any]) -> KernelSource:
        """The kernel that calls `kernels.flex.<function>`. Hooks must be the first argument."""
        passed = [f"    {name}={self._argument(name, value)}," for name, value in arguments.items()]
        source = self.source()
        return KernelSource(
            f"fused_attention_{function}",
            source.comments,
            (f"flex.{function}(", *passed, ")"),
            {name: size for size, name in self.sizes.items()},
            {name: buffer for buffer, name in self.used.items()},
            source.scalars,
            f"from torch_tiles.kernels import flex\n\n\n{self.helpers}",
        )

    def _argument(self, name: str, value: Any) -> str:
        match value:
            case Hooks():
                return self._hooks(value)
            case Heads(view, shared):
                layout = f"{self._strides(view)}, {value.size}, {tile_width(value.size)}"
                return f"flex.Heads({self._argument(name, view)}, {layout}{f', shared={shared}' * (shared > 1)})"
            case View(buffer, _, _, offset):
                pointer = self.used.setdefault(buffer, name)
                return pointer if offset == 0 else f"{pointer} + {self.geometry.size(offset)}"
            case Statistics():
                kept = {field: view for field, view in vars(value).items() if view}
                return f"flex.Statistics({', '.join(f'{k}={self._argument(k, view)}' for k, view in kept.items())})"
            case Blocks(own_size, size, lists):
                named = zip(("partial", "full"), lists, strict=False)
                written = "".join(f"\n            {self._block_list(kind, *pair)}," for kind, pair in named)
                return f"flex.Blocks(\n            {own_size}, {size},{written}\n        )"
            case Tiling():
                shape = ", ".join(
                    f"{name}={self._length(axis)}"
                    for name, axis in zip(("batch", "heads", "queries", "keys"), self.problem.axes, strict=True)
                )
                chosen = ", ".join(f"{field}={each}" for field, each in value._asdict().items())
                shape += f', precision="{self.problem.precision}"'
                return f"flex.Tiling(\n            {shape},\n            {chosen},\n        )"
        return repr(value)

    def _length(self, axis: Axis) -> str:
        """A launch with one huge stride passes all its sizes in 64 bits."""
        code = self.geometry.size(axis.size)
        return code.text if type(axis.size) is int else f"{code}.to(tl.int32)"

    def _strides(self, view: View) -> str:
        return f"({', '.join(self.geometry.size(stride).text for stride in view.strides)})"

    def _block_list(self, kind: str, counts: View, indices: View) -> str:
        parts = (
            f"{self._argument(f'{kind}_{name}', view)}, {self._strides(view)}"
            for name, view in (("counts", counts), ("indices", indices))
        )
        return f"flex.BlockList({', '.join(parts)})"

    def _hooks(self, hooks: Hooks) -> str:
        bodies = {name: self._function(expr) for name, expr in hooks.functions().items()}
        if hooks.accumulate:
            bodies["accumulate"] = self._accumulation(hooks.accumulate)
        loaded = (expr.detail.buffer for expr in postorder(hooks.roots()) if expr.op == "load")
        self.used |= {buffer: self.pointers[buffer] for buffer in (*loaded, *(s.buffer for s in hooks.accumulate))}
        names = [*self.sizes.values(), *self.used.values(), *self.scalars.values()]
        captured = f"({', '.join(names)}{',' * (len(names) == 1)})"
        for name, lines in bodies.items():
            header = f"def {name}({', '.join([*_TILES_PASSED[name], *self.problem.axes._fields, 'captured'])}):"
            self.helpers += (
                "\n    ".join([f"@tt.jit\n{header}", *[f"{captured} = captured"] * bool(names), *lines]) + "\n\n\n"
            )
        fields = [captured, f"gain={hooks.gain!r}", *(f"{name}={name}" for name in bodies)]
        fields += ["bounded=False"] * (not hooks.bounded) + [f"gradient_gain={literal(hooks.gradient_gain)}"] * (
            hooks.gradient_gain != 1
        )
        fields += [f"hidden_row={literal(hooks.hidden_row)}"] * (hooks.hidden_row != 0)
        return f"flex.Hooks({', '.join(fields)})"

    def _function(self, expr: Expr) -> list[str]:
        self._start_function()
        self.uses[expr] = max(self.uses[expr], 1)
        result = self.typed(expr)
        return [*self.body.lines, f"return {result}"]

    def _accumulation(self, stores: Iterable[Store]) -> list[str]:
        """A tile is summed along each dimension that does not move the address, and then added to memory."""
        self._start_function()
        query, key = self.problem.axes.query, self.problem.axes.key
        inside = self.geometry.mask([query, key])
        for store in stores:
            shown = f"visible & {inside}" if inside else "visible"
            value = self.body.assign(
                "addend",
                f"tl.where({shown}, tl.broadcast_to({self.typed(store.value.to(torch.float32))}, grad.shape), 0.0)",
            )
            for dim, axis in enumerate((query, key)):
                if axis not in store.index.axes:
                    self.body.add(f"{value} = tl.sum({value}, {dim}, keep_dims=True)")
            address = self.geometry.address(self.pointers[store.buffer], store.index)
            pointers = f"tl.broadcast_to({address}, {value}.shape)"
            self.body.add(f'tl.atomic_add({pointers}, {value}, mask={value} != 0, sem="relaxed")')
        return self.body.lines
