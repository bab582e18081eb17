"""The kernels that compute one nest, planned and written for given sizes."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import sympy
import torch

import torch_tiles.language as tl
from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.fx_lowering.execution.tuning import fastest_plan
from torch_tiles.fx_lowering.loop_passes.unpack_weights import with_codes_unrolled
from torch_tiles.fx_lowering.loop_passes.unroll_pieces import with_pieces_unrolled
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.index import Quotient
from torch_tiles.fx_lowering.loops.program import Buffer, Nest
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.loops.user_function import USER_FUNCTIONS
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.plans import contraction
from torch_tiles.fx_lowering.plans.contraction import ContractionPlan
from torch_tiles.fx_lowering.plans.divisors import useful_divisors
from torch_tiles.fx_lowering.plans.footprint import Footprint
from torch_tiles.fx_lowering.plans.plan import Plan
from torch_tiles.fx_lowering.plans.planned_nest import (
    PlannedNest,
    apply_plan,
    halves,
    needs_wide_indices,
    with_online_softmax,
)
from torch_tiles.fx_lowering.plans.planner import choose_plan, neighbours
from torch_tiles.fx_lowering.plans.rows_and_columns import blocks_for_row
from torch_tiles.fx_lowering.plans.tiled_product import TiledPlan, apply_tiled_plan, tiled_plans
from torch_tiles.fx_lowering.plans.tiler import Tiler
from torch_tiles.fx_lowering.source.contraction import waiting_first, write_contraction, write_shared_launch
from torch_tiles.fx_lowering.source.horizontal import write_horizontal_kernel
from torch_tiles.fx_lowering.source.kernel import write_kernel
from torch_tiles.fx_lowering.source.tiled_product import write_tiled_product
from torch_tiles.fx_lowering.source.values import KernelSource
from torch_tiles.runtime import CompiledKernel, JITFunction, Options, Parameter, Target, dtype_of
from torch_tiles.runtime.arguments import divisor_of
from torch_tiles.runtime.cache import store_source

_MOST_SPILLED_BYTES = 128  # by a thread of a tiled product; 60 cost nothing, and 300 several percent
AnyPlan = TypeVar("AnyPlan", bound=Plan)

PRELUDE = """import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.kernels import blocks, products, relay, series
from torch_tiles.language.extra import cuda, libdevice

"""


@cache
def _kernel_function(text: str, name: str) -> JITFunction:
    """Kernels with the same source, as in the layers of a model, are one function and compile once."""
    source = f"{PRELUDE}\n{text}"
    path = store_source(name, source)
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": name, **USER_FUNCTIONS}
    exec(compile(source, path, "exec"), namespace)
    return namespace[name]


@dataclass(frozen=True)
class Launch:
    """One kernel at given sizes."""

    source: KernelSource
    plan: Plan
    sizes: SizeValues
    programs: int
    workspace: tuple[Buffer, ...] = ()
    divisors: Mapping[Size, int] = field(default_factory=dict)  # of its sizes, where it is told less than the truth
    overlaps: bool = False

    @property
    def options(self) -> Options:
        plan = self.plan
        return Options(
            plan.num_warps,
            plan.num_ctas,
            plan.num_stages,
            plan.maxnreg,
            enable_fp_fusion=False,
            launch_pdl=self.overlaps,
        )

    def compile(self, target: Target, misaligned: bool = False) -> CompiledKernel:
        function, parameters = self._described(misaligned)
        return function.specialize(parameters, self.options, target)

    def start_compiling(self, target: Target) -> None:
        function, parameters = self._described(misaligned=False)
        function.start_specializing(parameters, self.options, target)

    def _described(self, misaligned: bool) -> tuple[JITFunction, dict[str, Parameter]]:
        source, integer = self.source, tl.int64 if self.plan.wide else tl.int32
        divisors = {size: divisor_of(self.sizes(size)) for size in source.sizes.values()} | dict(self.divisors)
        parameters = [Parameter(name, integer, divisors[size]) for name, size in source.sizes.items()]
        # A tiled product writes only new buffers, whatever memory those that it reads may share.
        alone = isinstance(self.plan, TiledPlan) or not any(other.aliases for other in source.buffers.values())
        for name, buffer in source.buffers.items():
            divisor = buffer.dtype.itemsize if misaligned and not buffer.aligned else VECTOR_BYTES
            parameters.append(Parameter(name, tl.pointer_type(dtype_of(buffer.dtype)), divisor, alone))
        parameters += [Parameter(name, dtype_of(scalar.dtype)) for name, scalar in source.scalars.items()]
        function = _kernel_function(source.text(commented=False), source.name)
        return function, {parameter.name: parameter for parameter in parameters}


def print_launches(launches: Iterable[Launch]) -> str:
    """A module with each kernel, under a comment that shows how it is launched."""
    return "\n\n".join([PRELUDE.rstrip() + "\n", *map(_with_launch, launches)])


def _with_launch(launch: Launch) -> str:
    source, options = launch.source, launch.options
    arguments = [*(str(launch.sizes(size)) for size in source.sizes.values()), *source.buffers, *source.scalars]
    arguments += [f"num_warps={options.num_warps}", *[f"num_ctas={options.num_ctas}"] * (options.num_ctas > 1)]
    arguments += [f"num_stages={options.num_stages}"] * (options.num_stages != Options().num_stages)
    arguments += [f"maxnreg={options.maxnreg}"] * (options.maxnreg is not None)
    arguments += ["launch_pdl=True"] * launch.overlaps
    return f"# {source.name}[({launch.programs},)]({', '.join(arguments)}, enable_fp_fusion=False)\n{source.text()}"


class NestKernels:
    def __init__(self, nest: Nest, settings: Settings) -> None:
        self.nest, self.symbols = nest, _symbols_of(nest)
        self._prepared = cache(_prepared)
        # Made-up data could fail a check, or send a scatter astray.
        self._tunes = settings.autotune and not any(expr.op == "checked" for expr in nest.exprs)
        self._written: dict[tuple[Nest, Plan], tuple[PlannedNest, KernelSource]] = {}
        self._tuned: dict[tuple[Nest, Plan, Target], Plan] = {}
        self._halves = cache(halves)

    def launches(self, target: Target, sizes: SizeValues, misaligned: bool = False) -> list[Launch]:
        if isinstance(self.nest, TiledProduct):
            plans = tiled_plans(self.nest, sizes, target)
            first = next((n for n, plan in enumerate(plans) if not self._spills(plan, target, sizes)), 0)
            plan = self._fastest(self.nest, plans[first:], target, sizes)
            return self.planned(self.nest, replace(plan, realigns=misaligned), target, sizes)
        launches = self._launches(target, sizes)
        if not (self.nest.overlaps and target.is_gpu and target.architecture.has_dependent_launch):
            return launches
        return [replace(launch, source=waiting_first(launch.source), overlaps=True) for launch in launches]

    def likely_launches(self, target: Target, sizes: SizeValues) -> list[Launch]:
        """What `launches` will most likely give, without waiting for the assembler."""
        if isinstance(self.nest, TiledProduct):
            return self.planned(self.nest, tiled_plans(self.nest, sizes, target)[0], target, sizes)
        return self.launches(target, sizes)

    def _spills(self, plan: TiledPlan, target: Target, sizes: SizeValues) -> bool:
        """Only the assembler knows what an epilogue needs besides the tiles that the plan has counted."""
        if self.nest.device.type != "cuda" or not plan.is_tight:
            return False
        return self.planned(self.nest, plan, target, sizes)[0].compile(target).spills > _MOST_SPILLED_BYTES

    def _launches(self, target: Target, sizes: SizeValues) -> list[Launch]:
        if self.nest.given is not None:
            given = self.nest.given.launches(self.nest, target, sizes)
            return [
                Launch(each.source, each.plan, sizes, each.programs, each.workspace, each.divisors) for each in given
            ]
        if self.nest.horizontal is not None and isinstance(self.nest.horizontal.template, Contraction):
            return [self._shared_launch(self.nest.horizontal.members, target, sizes)]
        if self.nest.horizontal is not None:
            template, members = self.nest.horizontal.template, self.nest.horizontal.members
            total = sum(math.prod(axis.size for axis in member.axes) for member in members)
            plan = choose_plan(Footprint.of(template, SizeValues({template.axes[0].size: total})), target)
            source, programs = write_horizontal_kernel(self.nest, plan)
            return [Launch(source, plan, sizes, programs)]
        whole = self._prepared(self.nest, target)
        if isinstance(whole, Contraction):
            return self.planned(whole, _plan_for(whole, target, sizes), target, sizes)
        nests, footprint = [whole], Footprint.of(whole, sizes)
        if len(footprint.folded) == 2 and self.symbols and blocks_for_row(Tiler(footprint, target)) is None:
            nests = self._halves(whole, footprint.column_axes)
        return [each for nest in nests for each in self.planned(nest, self._best(nest, target, sizes), target, sizes)]

    def _shared_launch(self, members: Iterable[Nest], target: Target, sizes: SizeValues) -> Launch:
        overlapping = (replace(each, overlaps=self.nest.overlaps, settled=self.nest.settled) for each in members)
        nests = [with_codes_unrolled(each) for each in overlapping if isinstance(each, Contraction)]
        plans = [contraction.plan(each, sizes, target, nests) for each in nests]
        planned = [(apply_plan(each, plan), plan) for each, plan in zip(nests, plans, strict=True)]
        source, programs = write_shared_launch(self.nest, planned, sizes)
        return Launch(source, plans[0], sizes, programs)

    def planned(self, nest: Nest, plan: Plan, target: Target, sizes: SizeValues) -> list[Launch]:
        """The launch that follows `plan`, and any that finish its work."""
        if (nest, plan) not in self._written:
            self._written[nest, plan] = _written(nest, plan)
        planned, source = self._written[nest, plan]
        before, after = (
            [each for other in nests for each in self.planned(other, _plan_for(other, target, sizes), target, sizes)]
            for nests in (planned.prepare, [planned.finish] if planned.finish else [])
        )
        divisors: Mapping[Size, int] = dict.fromkeys(source.sizes.values(), 1)
        if source.sizes and not isinstance(plan, TiledPlan):  # the copy engine has no use for them
            tiler = Tiler(Footprint.of(nest, sizes), target)
            divisors = useful_divisors(source.sizes.values(), planned.nest, plan, tiler)
        return [*before, Launch(source, plan, sizes, plan.programs(sizes), planned.workspace, divisors), *after]

    def _best(self, nest: Nest, target: Target, sizes: SizeValues) -> Plan:
        plan = _plan_for(nest, target, sizes)
        return self._fastest(nest, neighbours(plan, target), target, sizes) if self._tunes else plan

    def _fastest(self, nest: Nest, plans: Sequence[AnyPlan], target: Target, sizes: SizeValues) -> AnyPlan:
        """The first, unless they may be timed."""
        key = nest, plans[0], target
        can_time = self._tunes and nest.device.type == "cuda" and target == Target.for_device(nest.device)
        if can_time and key not in self._tuned and not torch.cuda.is_current_stream_capturing():
            candidates = [self.planned(nest, plan, target, sizes) for plan in plans]
            self._tuned[key] = plans[fastest_plan(candidates, target, nest.device)]
        return next((plan for plan in plans if plan == self._tuned.get(key)), plans[0])


def _written(nest: Nest, plan: Plan) -> tuple[PlannedNest, KernelSource]:
    if isinstance(plan, TiledPlan):
        planned = apply_tiled_plan(nest, plan)
        return planned, write_tiled_product(planned, plan)
    planned = apply_plan(nest, plan)
    source = write_contraction(planned, plan) if isinstance(plan, ContractionPlan) else write_kernel(planned, plan)
    return planned, source


def _prepared(nest: Nest, target: Target) -> Nest:
    if isinstance(nest, Contraction):
        return with_codes_unrolled(nest)
    return with_online_softmax(with_pieces_unrolled(nest, target))


def _plan_for(nest: Nest, target: Target, sizes: SizeValues) -> Plan:
    if isinstance(nest, Contraction):
        return contraction.plan(nest, sizes, target)
    return replace(choose_plan(Footprint.of(nest, sizes), target), wide=needs_wide_indices(nest, sizes))


def _symbols_of(nest: Nest) -> list[sympy.Symbol]:
    sizes = [axis.size for axis in nest.axes]
    for view in (*nest.given.reads(), *nest.given.writes()) if nest.given else ():
        sizes += [*view.shape, *view.strides, view.offset]
    pending = [expr.index for expr in nest.exprs if expr.index is not None]
    while pending:
        index = pending.pop()
        sizes += [index.constant, *index.terms.values()]
        sizes += [atom.divisor if isinstance(atom, Quotient) else atom.size for atom in index.terms]
        pending += [atom.numerator for atom in index.terms if isinstance(atom, Quotient)]
    return sorted({symbol for size in sizes if type(size) is not int for symbol in size.free_symbols}, key=str)
