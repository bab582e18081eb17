"""Compiles a nest for all the sizes that an export allows, so that a package needs no planner.

A plan holds for any size, except that a row which it keeps whole must fit its block, 32-bit indices must reach, and a
size argument must have the divisor that the kernel was told of. So the kernels planned for a ladder of sizes serve the
sizes between its rungs too, and those of the top rung serve all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch_tiles.fx_lowering.execution import pickling
from torch_tiles.fx_lowering.execution.launches import Launch, NestKernels
from torch_tiles.fx_lowering.execution.schedule import Schedule, argument_places
from torch_tiles.fx_lowering.execution.sequence import evaluate
from torch_tiles.fx_lowering.loops.program import Nest, Program
from torch_tiles.fx_lowering.loops.sizes import Size, SizeValues
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.plans.divisors import certain_divisor
from torch_tiles.fx_lowering.plans.plan import Plan, Walk
from torch_tiles.fx_lowering.plans.planned_nest import needs_wide_indices
from torch_tiles.packaging.kernel_table import StoredLaunch, Variant
from torch_tiles.packaging.size_space import Point, SizeSpace
from torch_tiles.packaging.watched_sizes import WatchedSizes, code_of
from torch_tiles.runtime import Target
from torch_tiles.torch_internals.compilation import python_code

# For hand-written kernels, whose choices change near powers of two and with whether a tile divides the size.
_FINE_RUNGS = tuple(2**power + step for power in range(17) for step in (0, -1, 1))


class _Kernels(NestKernels):
    """Plans for a size and all below it, and remembers which nests its launches came from."""

    def __init__(self, nest: Nest, settings: Settings) -> None:
        super().__init__(nest, replace(settings, autotune=False))
        self.narrow_nests: set[Nest] = set()

    def planned(self, nest: Nest, plan: Plan, target: Target, sizes: SizeValues) -> list[Launch]:
        if not plan.wide:
            self.narrow_nests.add(nest)
        dims = tuple(replace(dim, least=0) for dim in plan.dims)
        return super().planned(nest, replace(plan, dims=dims), target, sizes)


def _for_any_value(launch: Launch) -> Launch:
    """Told only of the divisors that its sizes have whatever their symbols are."""
    sizes = launch.source.sizes.values()
    return replace(launch, divisors={n: math.gcd(launch.divisors.get(n, 0), certain_divisor(n)) for n in sizes})


class _Planned(NamedTuple):
    point: Point
    launches: list[Launch]
    grids: list[str]  # as code
    conditions: list[str]


class TableBuilder:
    """Plans a nest's variants, and has worker processes start on their kernels."""

    def __init__(self, schedule: Schedule, space: SizeSpace, settings: Settings) -> None:
        self._schedule, self._space, self._settings = schedule, space, settings
        self._target, symbols = Target.for_device(schedule.nest.device), schedule.symbols
        example = space.example(symbols)
        launches = schedule.launches(self._target, SizeValues(example))
        exactly = [f"{symbol} == {value}" for symbol, value in example.items()]
        self._planned = [_Planned(example, launches, [str(each.programs) for each in launches], exactly)]
        if schedule.nest.given:
            for point in space.ladder(symbols, _FINE_RUNGS):
                self._plan_given(point)
            return
        kernels = _Kernels(schedule.nest, settings)
        for point in space.ladder(symbols):
            # Rows of other lengths start anywhere, which calls for another plan.
            ragged = {s: n if n == space.most(s) or n % 2 else space.clamped(s, n - 1) for s, n in point.items()}
            self._plan(kernels, point, point, lambda launch: launch)
            self._plan(kernels, point, ragged, _for_any_value)

    def _plan(self, kernels: _Kernels, point: Point, sizes: Point, adapt: Callable[[Launch], Launch]) -> None:
        kernels.narrow_nests.clear()
        launches = list(map(adapt, kernels.launches(self._target, SizeValues(sizes))))
        watched = WatchedSizes(sizes)
        is_static = kernels.nest.horizontal is not None  # and its grid is its members' together, not its plan's
        grids = [code_of(each.programs if is_static else each.plan.programs(watched)) for each in launches]
        limits = _narrow_limits(kernels.narrow_nests, sizes, self._space)
        conditions = [*watched.conditions, *(f"{symbol} <= {most}" for symbol, most in limits.items())]
        for dim in (dim for launch in launches for dim in launch.plan.dims):
            if dim.walk is Walk.WHOLE and type(dim.size) is not int:
                conditions.append(f"{python_code(dim.size)} <= {dim.block - dim.slack}")
        self._add(_Planned(point, launches, grids, conditions))

    def _plan_given(self, point: Point) -> None:
        """Hand-written kernels may assume anything of a size, so a variant holds where their choices come out alike."""
        values = {str(symbol): value for symbol, value in point.items()}
        if any(evaluate(self._condition(each), values) for each in self._planned[1:]):
            return
        watched = WatchedSizes(point)
        followed, launches = (self._schedule.launches(self._target, sizes) for sizes in (watched, SizeValues(point)))
        if _printed(followed) == _printed(launches):  # which also fixes any size that reached more than the grid
            self._add(_Planned(point, launches, [code_of(each.programs) for each in followed], watched.conditions))

    def _add(self, planned: _Planned) -> None:
        self._planned.append(planned)
        for launch in planned.launches:
            launch.start_compiling(self._target)

    def table_arguments(self) -> tuple[Any, ...]:
        nest, symbols = self._schedule.nest, list(map(str, self._schedule.symbols))
        stored = pickling.dumps(Program(steps=[nest]), self._settings)
        return nest.name, nest.device, symbols, list(map(self._variant, self._planned)), stored

    def _variant(self, planned: _Planned) -> Variant:
        launches, places = planned.launches, argument_places(self._schedule.nest, planned.launches)
        stored = [
            StoredLaunch(launch.compile(self._target), f"({grid}, 1, 1, {_listed(launch.source.sizes.values())})", own)
            for launch, grid, own in zip(launches, planned.grids, places, strict=True)
        ]
        workspaces = [(f"({_listed(each.shape)})", each.dtype) for launch in launches for each in launch.workspace]
        return Variant(self._condition(planned), tuple(planned.point.values()), stored, workspaces)

    def _condition(self, planned: _Planned) -> str:
        """With the divisors that the compiled kernels count on."""
        divisible = [
            f"({python_code(launch.source.sizes[parameter.name])}) % {parameter.divisor} == 0"
            for launch in planned.launches
            for parameter in launch.compile(self._target).parameters
            if parameter.name in launch.source.sizes and parameter.divisor > 1
        ]
        return " and ".join(dict.fromkeys([*planned.conditions, *divisible])) or "True"


def _printed(launches: list[Launch]) -> str:
    return repr([(x.source.text(), x.source.sizes, x.options, [b.shape for b in x.workspace]) for x in launches])


def _listed(sizes: Iterable[Size]) -> str:
    return "".join(f"{python_code(size)}, " for size in sizes)


def _narrow_limits(nests: set[Nest], point: Point, space: SizeSpace) -> Point:
    """How far the symbols may grow from `point`, all at once, before any of `nests` needs 64-bit indices."""
    limits, growing = dict(point), list(point) if nests else []
    while growing:
        symbol = growing.pop(0)
        grown = limits | {symbol: min(4 * limits[symbol], space.most(symbol))}
        if grown != limits and not any(needs_wide_indices(nest, SizeValues(grown)) for nest in nests):
            limits = grown
            growing.append(symbol)
    return limits if nests else {}


def schedule_in(stored: bytes) -> Schedule:
    program, settings = pickling.loads(stored)
    return Schedule(program.steps[0], settings)
