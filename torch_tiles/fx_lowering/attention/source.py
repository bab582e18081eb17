"""Writes an attention kernel: its hooks as `@tt.jit` helpers, and an entry that passes them to `kernels.flex`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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

_LONGEST_LINE = 90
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


_RECORDS = (Heads, Hooks, Statistics, Blocks, Tiling)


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
        for parameter in _TILES_PASSED["accumulate"]:
            self.body.fresh(parameter)
        geometry = _HookGeometry(self.plan, PlannedNest(self.nest), Code("0"), self.body, self.typed)
        geometry.ragged = {"query": self.tiling.ragged_queries, "key": self.tiling.ragged_keys}
        geometry.sizes, self.geometry = self.sizes, geometry

    def fold(self, expr: Expr) -> tuple[Code, str]:
        raise AssertionError("a hook works on one score at a time")

    def kernel(self, function: str, arguments: Mapping[str, Any], early: Sequence[str] = ()) -> KernelSource:
        """The kernel that calls `kernels.flex.<function>`, after the `early` lines. Each record gets a name."""
        records = {name: value for name, value in arguments.items() if isinstance(value, _RECORDS)}
        # The hooks go first, so that they capture nothing but their own tensors.
        names = sorted(records, key=lambda name: not isinstance(records[name], Hooks))
        lines = [f"{name} = {self._argument(name, records[name])}" for name in names]
        passed = [name if name in records else self._argument(name, value) for name, value in arguments.items()]
        source = self.source()
        return KernelSource(
            f"fused_attention_{function}",
            source.comments,
            (*lines, *early, f"flex.{function}({', '.join(passed)})"),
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
                fields = [*self._strided(name, view), f"size={value.size}", f"width={tile_width(value.size)}"]
                return _record("Heads", [*fields, f"shared={shared}"] if shared > 1 else fields)
            case View(buffer, _, _, offset):
                pointer = self.used.setdefault(buffer, f"{name}_ptr")
                return pointer if offset == 0 else f"{pointer} + {self.geometry.size(offset)}"
            case Statistics():
                kept = {field: view for field, view in vars(value).items() if view}
                return _record("Statistics", [f"{field}={self._argument(field, view)}" for field, view in kept.items()])
            case Blocks(own_size, size, lists):
                written = [
                    self._block_list(kind, *pair) for kind, pair in zip(("partial", "full"), lists, strict=False)
                ]
                return _record("Blocks", [str(own_size), str(size), *written])
            case Tiling():
                lengths = zip(("batch", "heads", "queries", "keys"), map(self._length, self.problem.axes), strict=True)
                chosen = {**dict(lengths), **value._asdict(), "precision": f'"{self.problem.precision}"'}
                return _record("Tiling", [f"{field}={each}" for field, each in chosen.items()])
        return repr(value)

    def _length(self, axis: Axis) -> str:
        """A launch with one huge stride passes all its sizes in 64 bits."""
        code = self.geometry.size(axis.size)
        return code.text if type(axis.size) is int else f"{code}.to(tl.int32)"

    def _strided(self, name: str, view: View) -> list[str]:
        return [self._argument(name, view), f"({', '.join(self.geometry.size(step).text for step in view.strides)})"]

    def _block_list(self, kind: str, counts: View, indices: View) -> str:
        fields = [*self._strided(f"{kind}_counts", counts), *self._strided(f"{kind}_indices", indices)]
        return f"flex.BlockList({', '.join(fields)})"

    def _hooks(self, hooks: Hooks) -> str:
        bodies = {name: self._function(expr) for name, expr in hooks.functions().items()}
        if hooks.accumulate:
            bodies["accumulate"] = self._accumulation(hooks.accumulate)
        loaded = (expr.detail.buffer for expr in postorder(hooks.roots()) if expr.op == "load")
        self.used |= {buffer: self.pointers[buffer] for buffer in (*loaded, *(s.buffer for s in hooks.accumulate))}
        names = [*self.sizes.values(), *self.used.values(), *self.scalars.values()]
        captured = f"({', '.join(names)}{',' * (len(names) == 1)})"
        for name, lines in bodies.items():
            parameters = ", ".join([*_TILES_PASSED[name], *self.problem.axes._fields, "captured"])
            body = "\n    ".join([f"{captured} = captured", *lines] if names else lines)
            self.helpers += f"@tt.jit\ndef {name}({parameters}):\n    {body}\n\n\n"
        numbers = {name: getattr(hooks, name) for name in ("gain", "bounded", "gradient_gain", "hidden_row")}
        unusual = [f"{name}={literal(n)}" for name, n in numbers.items() if n != getattr(Hooks, name, None)]
        return _record("Hooks", [captured, *unusual, *(f"{name}={name}" for name in bodies)])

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
            whole = f"tl.broadcast_to({self.typed(store.value)}, grad.shape)"
            value = self.body.assign("addend", f"tl.where({shown}, {whole}, 0.0)")
            for dim, axis in enumerate((query, key)):
                if axis not in store.index.axes:
                    self.body.add(f"{value} = tl.sum({value}, {dim}, keep_dims=True)")
            address = self.geometry.address(self.pointers[store.buffer], store.index)
            pointers = f"tl.broadcast_to({address}, {value}.shape)"
            # Neighbours that share their mask are added in one instruction.
            in_rows = store.index.is_affine() and store.index.terms.get(key) == 1
            mask = self.geometry.mask(store.index.axes) if in_rows else f"{value} != 0"
            self.body.add(f'tl.atomic_add({pointers}, {value}, mask={mask}, sem="relaxed")')
        return self.body.lines


def _record(kind: str, fields: Iterable[str]) -> str:
    lines = [""]
    for field in fields:
        if lines[-1] and len(lines[-1]) + len(field) > _LONGEST_LINE:
            lines.append("")
        lines[-1] += f"{field}, "
    if len(lines) == 1:
        return f"flex.{kind}({lines[0].removesuffix(', ')})"
    return f"flex.{kind}(" + "".join(f"\n        {line.rstrip()}" for line in lines) + "\n    )"
