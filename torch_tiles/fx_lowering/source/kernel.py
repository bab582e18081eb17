"""Writes a planned nest as a kernel in the tile language.

With a looped dimension the kernel makes one pass for each depth of reductions over it:

    for each block: step the reductions that need no other         (softmax: the maximum and the total)
    merge their lanes
    for each block: store what needed them                         (softmax: the result)
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, Variable, postorder
from torch_tiles.fx_lowering.loops.folds import FOLDS, Fold, State, identity
from torch_tiles.fx_lowering.loops.index import Axis, flattened
from torch_tiles.fx_lowering.loops.program import Store
from torch_tiles.fx_lowering.plans.plan import Dim, Plan
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest
from torch_tiles.fx_lowering.source.body import Code
from torch_tiles.fx_lowering.source.combiners import write_custom_scan
from torch_tiles.fx_lowering.source.geometry import Geometry
from torch_tiles.fx_lowering.source.spelling import filled, literal
from torch_tiles.fx_lowering.source.values import KernelSource, ValueWriter

_REDUCERS = {
    "sum": "tl.sum",
    "prod": "blocks.product",
    "max": "blocks.peak",
    "min": "blocks.least",
    "log_sum": "blocks.log_sum",
}
_COMBINERS = {
    "sum": "blocks.plus",
    "prod": "blocks.times",
    "max": "blocks.larger",
    "min": "blocks.smaller",
    "log_sum": "blocks.log_plus",
}


def write_kernel(planned: PlannedNest, plan: Plan, program: str = "tl.program_id(0)") -> KernelSource:
    return KernelWriter(planned, plan, program).write()


class KernelWriter(ValueWriter):
    def __init__(self, planned: PlannedNest, plan: Plan, program: str) -> None:
        super().__init__(planned.nest)
        self.slots, self.looped = planned.slots, plan.looped
        self.pointers |= {slots: f"slots{number}" for number, slots in enumerate(self.slots.values())}
        self.geometry = Geometry(plan, planned, Code(program), self.body, self.typed)

    def write(self) -> KernelSource:
        stores = list(self.nest.stores)
        if self.looped is not None:
            inner = [store for store in stores if self.geometry.varies(store.axes)]
            stores = [store for store in stores if store not in inner]
            self._passes(inner)
        else:
            self._load_early(store.value for store in stores)
            self._prefetch()
            self._reduce_together([*takewhile(lambda store: len(store.axes) < len(self.nest.axes), stores)])
        self.stores(stores)
        return self.source()

    def _reduce_together(self, stores: list[Store]) -> None:
        """Reductions that need no other come first, and with no store between them they can share a barrier."""
        for expr in postorder(store.value for store in stores):
            if expr.op == "reduce" and not any(each.op == "reduce" for each in postorder(expr.operands)):
                self.value(expr)

    def _is_looped_fold(self, expr: Expr) -> bool:
        return expr.op == "reduce" and self.geometry.varies(expr.detail.axes)

    def _passes(self, stores: list[Store]) -> None:
        depth: dict[Expr, int] = {}
        for expr in self.nest.exprs:
            depth[expr] = max((depth[child] for child in expr.children), default=0) + self._is_looped_fold(expr)
        folds = [expr for expr in self.nest.folds if self._is_looped_fold(expr)]
        ready = {store: max(depth[root] for root in store.roots()) for store in stores}
        last = max([*ready.values(), *(depth[fold] - 1 for fold in folds)], default=-1)
        ready.update({store: last for store in stores if store.buffer in self.nest.reads()})
        for number in range(last + 1):
            self._pass([fold for fold in folds if depth[fold] == number + 1], [s for s in stores if ready[s] == number])

    def _pass(self, folds: list[Expr], stores: list[Store]) -> None:
        dim = self.looped
        assert dim is not None
        running, in_lanes = (folds, []) if self.geometry.plan.folds_each_iteration else ([], folds)
        keys = dict.fromkeys((fold.detail.kind, fold.operands) for fold in in_lanes)
        states = {key: self._initial_state(*key, dim) for key in keys}
        with self.geometry.loop():
            self._load_early([*(o for fold in folds for o in fold.operands), *(s.value for s in stores)])
            self._prefetch()
            for (kind, operands), state in states.items():
                self._step(FOLDS[kind], state, operands, dim)
            for fold in running:
                carry = self.body.remember(fold, self._carry(fold, dim))
                self._advance(carry, fold, self._folded_operand(fold, masked=True), dim)
            self.stores(stores)
        for fold in in_lanes:
            merged = FOLDS[fold.detail.kind].merge(states[fold.detail.kind, fold.operands], dim.axes)
            self.body.remember(fold, self.value(merged[fold.detail.component]))

    def _initial_state(self, kind: str, operands: State, dim: Dim) -> State:
        """A variable for each component, with a lane for each element of the tile that the component varies over."""
        fold = FOLDS[kind]
        initial, names = fold.initial(operands), [self.body.fresh(f"lane_{name}") for name in fold.names]
        # The first component of a larger state may be a count, which lanes share unless some are idle.
        shared = len(names) > 1 and not self.geometry.is_ragged(dim) and fold.neutral is None
        spans = [
            frozenset([self.geometry.iteration] if shared else dim.axes),
            *[frozenset(dim.axes)] * (len(names) - 1),
        ]
        for _ in names:
            state = tuple(map(_variable, names, initial, spans))
            spans = [span | after.axes for span, after in zip(spans, fold.step(state, operands), strict=True)]
        for name, start, span in zip(names, initial, spans, strict=True):
            self.body.add(f"{name} = {filled(start, self.geometry.shape(span))}")
        return tuple(map(_variable, names, initial, spans))

    def _step(self, fold: Fold, state: State, operands: State, dim: Dim) -> None:
        inside = self.geometry.own_mask(dim)
        if inside and fold.neutral:
            idle = literal(identity(fold.neutral, operands[0].dtype).detail)
            first = self.body.assign("element", f"tl.where({inside}, {self.typed(operands[0])}, {idle})", varies=True)
            operands, inside = (
                (_variable(first.text, operands[0], operands[0].axes | set(dim.axes)), *operands[1:]),
                None,
            )
        stepped = fold.step(state, operands)
        self.uses.update(stepped if len(state) == 1 else ())
        for variable, code in zip(state, [self.value(after) for after in stepped], strict=True):
            name = variable.detail.name
            self.body.add(f"{name} = tl.where({inside}, {code}, {name})" if inside else f"{name} = {code}", varies=True)

    def _load_early(self, roots: Iterable[Expr]) -> None:
        """Start the loads that come from memory before any arithmetic waits for one. Shared rows can come later."""
        for expr in list(postorder(roots, self.body.known)):
            direct = expr.op == "load" and expr.detail.index.is_affine() and expr.operands[0] is TRUE
            if direct and not any(
                set(fold.detail.axes) >= expr.axes for fold in self.nest.folds if expr.axes != set(self.nest.axes)
            ):
                self.value(expr)

    def _prefetch(self) -> None:
        geometry, plan = self.geometry, self.geometry.plan
        if plan.ahead:
            start, count = geometry.stretch_ahead()
            for access in self.nest.loads:
                if access.index == plan.flat_index() and access not in self.nest.guarded:
                    self.body.add(f"cuda.prefetch({self.pointers[access.buffer]} + {start}, {count})", varies=True)

    def fold(self, expr: Expr) -> tuple[Code, str]:
        if expr.detail.combiner:
            return write_custom_scan(self, expr), "running"
        if expr.detail.kind == "sort":
            return self._sort(expr), "ordered"
        if expr.op == "scan":
            return self._scan(expr), "running"
        dim, kind = self.geometry.dim_of(expr.detail.axes[0]), expr.detail.kind
        code = self._reduced(kind, self._folded_operand(expr, dim is not self.looped), dim, expr.axes)
        return code, FOLDS[kind].names[0]

    def _folded_operand(self, expr: Expr, masked: bool) -> Code:
        """A fold's operand with a lane for each element of the row, and the identity in lanes past its end."""
        (value,), geometry = expr.operands, self.geometry
        if masked and (inside := geometry.own_mask(geometry.dim_of(expr.detail.axes[0]))):
            return Code(
                f"tl.where({inside}, {self.typed(value)}, {literal(identity(expr.detail.kind, expr.dtype).detail)})"
            )
        shape = geometry.shape([*value.axes, *expr.detail.axes])
        return (
            self.typed(value)
            if shape == geometry.shape(value.axes)
            else Code(f"tl.broadcast_to({self.typed(value)}, {shape})")
        )

    def _reduced(self, kind: str, operand: Code, dim: Dim, kept: frozenset[Axis]) -> Code:
        """A result with no axes left is a scalar, like every other value without them."""
        tiled = self.geometry.tiled
        if dim not in tiled:
            return operand
        if len(tiled) > 1 and (self.geometry.dims(kept) or dim.alignment):
            return Code(f"{_REDUCERS[kind]}({operand}, {self.geometry.places[dim]}, keep_dims=True)")
        return Code(f"{_REDUCERS[kind]}({operand if len(tiled) == 1 else f'tl.ravel({operand})'}, 0)")

    def _sort(self, expr: Expr) -> Code:
        """Lanes past the row's end hold the largest key. One sort serves all of its components."""
        geometry, key = self.geometry, ("sort", expr.operands)
        dim = geometry.dim_of(expr.detail.axes[0])
        if key not in self.body.known:
            padded = [Expr("scan", part.dtype, (part,), replace(expr.detail, kind="min")) for part in expr.operands]
            keys = ", ".join(str(self._folded_operand(each, masked=True)) for each in padded)
            code = f"tl.sort({f'({keys})' if padded[1:] else keys}, {geometry.tiled.index(dim)})"
            self.body.remember(key, self.body.assign("sorted_keys", code))
        return Code(f"{self.body.known[key]}[{expr.detail.component}]") if expr.operands[1:] else self.body.known[key]

    def _scan(self, expr: Expr) -> Code:
        geometry, kind = self.geometry, expr.detail.kind
        dim, combine = geometry.dim_of(expr.detail.axes[0]), _COMBINERS[kind]
        code = operand = self._folded_operand(expr, masked=dim.alignment is not None)
        if dim in geometry.tiled:
            code = Code(f"tl.associative_scan({operand}, {geometry.tiled.index(dim)}, {combine})")
        if dim.scan_group:
            return Code(f"{combine}({self._chained(expr, operand, dim)}, {code})")
        if dim is not self.looped:
            return code
        carry = self._carry(expr, dim)
        result = self.body.assign("running", f"{combine}({carry}, {code})", varies=True)
        self._advance(carry, expr, operand, dim)
        return result

    def _carry(self, fold: Expr, dim: Dim) -> Code:
        """A variable for what the loop's earlier iterations come to."""
        shape = self.geometry.shape(fold.axes - set(dim.axes))
        return self.body.assign("carry", filled(identity(fold.detail.kind, fold.dtype), shape))

    def _advance(self, carry: Code, fold: Expr, operand: Code, dim: Dim) -> None:
        part = self._reduced(fold.detail.kind, operand, dim, fold.axes - set(dim.axes))
        self.body.add(f"{carry} = {_COMBINERS[fold.detail.kind]}({carry}, {part})", varies=True)

    def _chained(self, scan: Expr, operand: Code, dim: Dim) -> Code:
        """What the programs with the row's earlier blocks come to."""
        geometry, kind, slots = self.geometry, scan.detail.kind, self.slots[scan]
        rows = [axis for other in geometry.plan.dims if other is not dim for axis in other.axes]
        total = self._reduced(kind, operand, dim, scan.axes - set(dim.axes))
        if geometry.shape(rows) != geometry.shape(scan.axes - set(dim.axes)):
            total = Code(f"tl.broadcast_to({total}, {geometry.shape(rows)})")
        block, pitch = self.body.assign("block", geometry.block_of(dim)), geometry.size(slots.strides[0])
        own = f"{geometry.address(self.pointers[slots], flattened(rows) * slots.strides[1])} + {block} * {pitch}"
        named = [self.body.assign("total", total), self.body.assign("own_slots", own), geometry.mask(rows) or True]
        arguments = [*named, block, pitch, dim.scan_group, _COMBINERS[kind], filled(identity(kind, scan.dtype))]
        return self.body.assign("carry", f"relay.before({', '.join(map(str, arguments))})")


def _variable(name: str, like: Expr, axes: frozenset[Axis]) -> Expr:
    return Expr("variable", like.dtype, (), Variable(name, axes))
