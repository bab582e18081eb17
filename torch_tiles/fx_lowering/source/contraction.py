"""Writes contractions as a kernel: one, or several that each take a range of its programs.

load the first weights, then wait for the kernel before
reduce what the inputs need, such as a norm's statistics
for each block of the depth: add its terms, on the tensor cores or lane by lane
sum the slices or the lanes, then the epilogue
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch_tiles.fx_lowering.loops.contraction import Contraction, terms_of
from torch_tiles.fx_lowering.loops.expr import TRUE, Access, Expr, postorder
from torch_tiles.fx_lowering.loops.index import flattened
from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.plans.contraction import ContractionPlan
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.planned_nest import PlannedNest
from torch_tiles.fx_lowering.source.body import PRODUCT, Body, Code
from torch_tiles.fx_lowering.source.dequantize import narrowed, with_fast_conversions
from torch_tiles.fx_lowering.source.geometry import Geometry
from torch_tiles.fx_lowering.source.kernel import KernelWriter
from torch_tiles.fx_lowering.source.spelling import dtype_name
from torch_tiles.fx_lowering.source.values import KernelSource
from torch_tiles.runtime import next_power_of_2

RELEASE = "cuda.gdc_launch_dependents()"  # the next kernel may start, since it too waits before it touches memory
WAIT = "cuda.gdc_wait()"

Member = tuple[PlannedNest, ContractionPlan]


def waiting_first(source: KernelSource) -> KernelSource:
    """For a dependent launch. A contraction has placed its own wait, after its first loads."""
    is_placed = any(line.strip() == WAIT for line in source.lines)
    return source if is_placed else replace(source, lines=(RELEASE, WAIT, *source.lines))


def write_contraction(planned: PlannedNest, plan: ContractionPlan) -> KernelSource:
    kernel = KernelWriter(planned, Plan(()), "")
    kernel.body.lines += _lines(kernel, planned, plan, "tl.program_id(0)")
    return kernel.source()


def write_shared_launch(whole: Nest, members: Sequence[Member], sizes: SizeValues) -> tuple[KernelSource, int]:
    """The source, and the number of programs. All the members' sizes are static."""
    kernel, end = KernelWriter(PlannedNest(whole), Plan(()), ""), 0
    program = kernel.body.assign("program", "tl.program_id(0)")
    for number, (planned, plan) in enumerate(members):
        start, end = end, end + plan.programs(sizes)
        test = f"{'elif' if number else 'if'} {program} < {end}:" if number < len(members) - 1 else "else:"
        lines = _lines(kernel, planned, plan, f"({program} - {start})" if start else program.text)
        kernel.body.lines += [test, *(f"    {line}" for line in lines)]
    return kernel.source(), end


def _lines(kernel: KernelWriter, planned: PlannedNest, plan: ContractionPlan, program: str) -> list[str]:
    """The operands and the epilogue have tiles of different dimensions, so each has a writer."""
    nest, lines = planned.nest, list[str]()
    assert isinstance(nest, Contraction)
    operands = _OperandWriter(kernel, planned, plan, program, lines)
    weights = postorder(term.operands[1] for term in nest.terms)
    are_settled = all(expr.detail.buffer in nest.settled for expr in weights if expr.op == "load")
    lines += [RELEASE] if plan.waits and not plan.slices else []
    lines += [WAIT] if plan.waits and not are_settled else []
    if plan.peels:
        operands.load_first_weights()
    lines += [WAIT] if plan.waits and are_settled else []
    outer = [replace(dim, block=1) if dim is plan.looped else dim for dim in plan.dims if dim.name != "element"]
    epilogue = _Part(kernel, planned, replace(plan, dims=tuple(outer)), program, lines)
    late = set(nest.products)
    for expr in nest.epilogue:
        if not late.isdisjoint(expr.children):
            late.add(expr)
        elif expr.op == "load":
            epilogue.value(expr)  # nothing would hide its latency after the loop
    sums = operands.sums()
    # Started any earlier, the next kernel's few large programs would crowd onto the first multiprocessors to be free.
    lines += [RELEASE] if plan.waits and plan.slices else []
    for fold, summed in sums.items():
        shaped = f"tl.reshape({summed}, {epilogue.geometry.shape(fold.axes)})"
        epilogue.body.remember(fold, epilogue.body.assign("summed", shaped))
    epilogue.stores(list(nest.stores))
    return lines


class _Part(KernelWriter):
    """Adds to the lines of a kernel, whose parameters and names it shares."""

    def __init__(
        self,
        kernel: KernelWriter,
        planned: PlannedNest,
        plan: Plan,
        program: str,
        lines: list[str],
        places: dict[str, int] | None = None,
    ) -> None:
        super().__init__(planned, Plan(()), "")
        self.pointers, self.scalars, self.body = kernel.pointers, kernel.scalars, Body(lines, kernel.body.names)
        self.geometry = Geometry(plan, planned, Code(program), self.body, self.typed, kernel.geometry.sizes, places)
        self.looped = plan.looped


class _OperandWriter(_Part):
    def __init__(
        self, kernel: KernelWriter, planned: PlannedNest, plan: ContractionPlan, program: str, lines: list[str]
    ) -> None:
        # For the tensor cores, both operands are matrices with the depth last.
        places = {"column": 0, "row": 0, "element": 1, "depth": 1} if plan.slices else None
        super().__init__(kernel, planned, plan, program, lines, places)
        assert isinstance(planned.nest, Contraction) and plan.looped is not None
        nest = self.contraction = planned.nest
        self.plan, self.depth, self.columns = plan, plan.looped, self.geometry.dim_of(nest.roles.columns[0])
        self.operands = {term: self._operands(term) for term in nest.terms}
        exprs = list(postorder(operand for pair in self.operands.values() for operand in pair))
        self.uses.update(child for expr in set(exprs).difference(nest.exprs) for child in expr.children)
        self.loads = [*nest.weight_loads, *(expr for expr in exprs if expr.op == "load")]

    def load_first_weights(self) -> None:
        """They need nothing from the kernel before, and arrive while a norm's statistics are found."""
        self.geometry.enter_first_block()
        for load in self.contraction.weight_loads:
            self.value(load)

    def sums(self) -> dict[Expr, str]:
        """Writes the loop, and gives the code of each product's result."""
        body, depth = self.body, self.depth
        zeros = f"tl.zeros({self._total_shape()}, {dtype_name(self.contraction.products[0].dtype)})"
        totals = {fold: body.assign("total", zeros) for fold in self.contraction.products}
        if self.plan.peels:
            self._add_block(totals)
            self.geometry.leave_first_block()
        if not self.plan.peels or type(depth.size) is not int or depth.size > depth.block:
            with self.geometry.loop(skipped=self.plan.peels):
                self._add_block(totals)
        if self.plan.slices == 1:
            return {fold: total.text for fold, total in totals.items()}
        axis = 0 if self.plan.slices else self.geometry.places[depth]
        return {fold: f"tl.sum({total}, {axis})" for fold, total in totals.items()}

    def _add_block(self, totals: dict[Expr, Code]) -> None:
        side_by_side = self._load_neighbours_together()
        for load in self.loads:
            self.value(load)  # all are on their way before arithmetic waits for one
        step = "products.on_tensor_cores" if self.plan.slices else "products.in_lanes"
        for fold, total in totals.items():
            pairs = [self.operands[term] for term in terms_of(fold)]
            if self.plan.slices == 1 and (row := side_by_side.get(tuple(inputs for inputs, _ in pairs))):
                # `wgmma` reads the inputs from shared memory, as they lie.
                hands = ", ".join(str(self._zero_past_the_end(weights)) for _, weights in pairs)
                self.body.add(f"{total} = {step}({row}, products.interleaved(({hands})), {total})", varies=True)
                continue
            for pair in pairs:
                inputs, weights = map(self._zero_past_the_end, pair)
                self.body.add(f"{total} = {step}({inputs}, {weights}, {total})", varies=True)

    def _load_neighbours_together(self) -> dict[tuple[Expr, ...], Code]:
        """The codes of one word meet inputs that lie side by side, which are loaded as one row and then dealt out."""
        geometry, depth, families = self.geometry, self.depth, defaultdict[Access, dict[int, Expr]](dict)
        count, rows = len(self.contraction.terms) // len(self.contraction.products), dict[tuple[Expr, ...], Code]()
        if count <= (1 if self.plan.slices == 1 else 2) or count != next_power_of_2(count):  # the compiler joins pairs
            return rows
        for load in self.loads:
            rest = load.detail.index - flattened(depth.axes) * count
            if load.operands[0] is TRUE and rest.axes.isdisjoint(depth.axes) and type(rest.constant) is int:
                families[Access(load.detail.buffer, rest - rest.constant % count)][rest.constant % count] = load
        for first, loads in families.items():
            if len(loads) < count or geometry.places[depth] != geometry.rank - 1:
                continue
            lanes = f"tl.arange(0, {depth.block * count})[{'None, ' * (geometry.rank - 1)}:]"
            place = self.body.assign("place", f"{geometry.start_of(depth).within(PRODUCT)} * {count} + {lanes}", True)
            masks = [str(inside)] if (inside := geometry.mask(first.index.axes)) else []
            if geometry.is_ragged(depth):
                masks.append(f"({place} < {geometry.size(depth.size * count)})")
            mask = f", mask={' & '.join(masks)}, other=0" if masks else ""
            address = geometry.address(self.pointers[first.buffer], first.index)
            row = self.body.assign("neighbours", f"tl.load({address} + {place}{mask})", varies=True)
            dealt = self.body.assign("dealt", f"products.dealt({row}, {count})", varies=True)
            for number, load in loads.items():
                self.body.remember(load, Code(f"{dealt}[{number}]"), varies=True)
            rows[tuple(loads[number] for number in range(count))] = row
        return rows

    def _total_shape(self) -> list[int]:
        plan, geometry = self.plan, self.geometry
        if plan.slices:
            rows = math.prod(geometry.shape(self.contraction.roles.rows))
            return [plan.slices, self.columns.block, rows] if plan.slices > 1 else [self.columns.block, rows]
        shape = geometry.shape(self.contraction.terms[0].axes)
        shape[geometry.places[self.depth]] //= plan.run
        return shape

    def _operands(self, term: Expr) -> tuple[Expr, Expr]:
        inputs, weights = term.operands
        if self.plan.slices:
            return inputs.to(self.contraction.dtype), narrowed(weights.to(self.contraction.dtype))
        return inputs, with_fast_conversions(weights) if self.plan.is_gpu else weights

    def _zero_past_the_end(self, operand: Expr) -> Code:
        is_loaded = (operand.operands[0] if operand.op == "cast" else operand).op == "load"  # and so zero already
        if is_loaded or not (inside := self.geometry.own_mask(self.depth)):
            return self.typed(operand)
        return Code(f"tl.where({inside}, {self.typed(operand)}, 0)")

    def _code(self, expr: Expr) -> tuple[Code, str | None]:
        if expr.op == "with_bits":
            shift, mask, pattern = expr.detail
            arguments = f"{self.typed(expr.operands[0])}, {shift}, {mask:#x}, {pattern:#x}, {dtype_name(expr.dtype)}"
            return Code(f"products.with_bits({arguments})"), "code"
        if expr.op != "load":
            return super()._code(expr)
        geometry, pointer = self.geometry, self.pointers[expr.detail.buffer]
        address, mask = geometry.address(pointer, expr.detail.index), self._mask(expr.axes, *expr.operands)
        tile = geometry.shape(self.contraction.terms[0].axes)
        is_major = expr in self.contraction.weight_loads and expr.axes >= {*self.columns.axes, *self.depth.axes}
        if self.plan.is_gpu and not self.plan.slices and is_major and tile != geometry.shape(expr.axes):
            # A load that is broadcast later takes its user's layout, and one of the two must decide it.
            address = Code(f"tl.broadcast_to({address}, {tile})")
        return Code(f"tl.load({address}{mask}{mask and ', other=0'})"), pointer.replace("in", "x", 1)
