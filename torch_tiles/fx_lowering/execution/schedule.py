"""Binds a nest's kernels to the sizes and the device of a launch, compiling them on first need."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import sympy

from torch_tiles.fx_lowering.execution.launches import Launch, NestKernels
from torch_tiles.fx_lowering.execution.sequence import MOST_REMEMBERED_SIZES, Bound
from torch_tiles.fx_lowering.loops.contraction import Contraction
from torch_tiles.fx_lowering.loops.expr import Expr
from torch_tiles.fx_lowering.loops.index import Axis, Index
from torch_tiles.fx_lowering.loops.program import Buffer, Nest
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.reproduce import blamed_on
from torch_tiles.runtime import Target
from torch_tiles.runtime.progress import with_progress
from torch_tiles.torch_internals import hosting

LEAST_EFFORT_FOR_WORKERS = 8  # in plain kernels; fewer compile in the time that a worker process takes to start
_EFFORT_OF_PRODUCTS = 4  # a kernel with matrix products takes about as long to generate as this many plain ones


class Schedule(dict[tuple[Any, ...], Callable[..., None]]):
    """Maps (target, misaligned, *sizes) to a function of the nest's tensors and scalars."""

    def __init__(self, nest: Nest, settings: Settings) -> None:
        super().__init__()
        self.nest, self.kernels = nest, NestKernels(nest, settings)
        self.symbols = [symbol for symbol in self.kernels.symbols if symbol not in nest.offsets]
        self.bound = lru_cache(MOST_REMEMBERED_SIZES)(self._bind)

    def launches(self, target: Target, sizes: SizeValues, misaligned: bool = False) -> list[Launch]:
        return self.kernels.launches(target, sizes.including(self.nest.offsets), misaligned)

    def likely_launches(self, target: Target, sizes: SizeValues) -> list[Launch]:
        return self.kernels.likely_launches(target, sizes.including(self.nest.offsets))

    def _bind(self, key: tuple[Any, ...]) -> Bound:
        target, misaligned, *values = key
        sizes, device = SizeValues(dict(zip(self.symbols, values, strict=True))), self.nest.device
        with blamed_on(f"compiling {self.nest.name}", self.nest.origins):
            launches = self.launches(target or Target.for_device(device), sizes, bool(misaligned))
            kernels = [launch.compile(target or Target.for_device(device), bool(misaligned)) for launch in launches]
        numbers = [(each.programs, 1, 1, *map(each.sizes, each.source.sizes.values())) for each in launches]
        workspaces = [(tuple(map(sizes, b.shape)), b.dtype) for launch in launches for b in launch.workspace]
        return Bound(list(zip(kernels, numbers, argument_places(self.nest, launches), strict=True)), workspaces)

    def __missing__(self, key: tuple[Any, ...]) -> Callable[..., None]:
        if len(self) >= MOST_REMEMBERED_SIZES:
            self.clear()
        run = self[key] = self.bound(key).on(self.nest.device)
        return run


def argument_places(nest: Nest, launches: list[Launch]) -> Sequence[list[int] | None]:
    """Where each launch finds its tensors and scalars, among the nest's and then the workspaces. None is all."""
    workspace = [buffer for launch in launches for buffer in launch.workspace]
    places = {value: place for place, value in enumerate([*nest.buffers, *nest.scalars, *workspace])}
    picks = [[places[v] for v in (*each.source.buffers.values(), *each.source.scalars.values())] for each in launches]
    return [None] if picks == [list(range(len(places)))] else picks


class FirstKernels:
    """The kernels that a graph's first call needs. Workers start on them at once, if there are enough."""

    def __init__(self, schedules: Iterable[Schedule], hints: Mapping[sympy.Symbol, int], activity: str) -> None:
        known = [schedule for schedule in schedules if all(symbol in hints for symbol in schedule.symbols)]
        known.sort(key=_effort, reverse=True)  # the longest to assemble start first
        self._targets = [(schedule, Target.for_device(schedule.nest.device)) for schedule in known]
        self._sizes, self._activity = SizeValues(hints), activity
        if sum(map(_effort, known)) >= LEAST_EFFORT_FOR_WORKERS:
            self._each("planning", Schedule.likely_launches, Launch.start_compiling)

    def finish(self) -> None:
        """Whether a likely kernel is good enough may depend on its machine code, so all those are begun first."""
        self._each("compiling", Schedule.likely_launches, Launch.compile)
        self._each("checking", Schedule.launches, Launch.compile)

    def _each(
        self,
        verb: str,
        launches: Callable[[Schedule, Target, SizeValues], list[Launch]],
        action: Callable[[Launch, Target], object],
    ) -> None:
        for schedule, target in with_progress(self._targets, f"{verb} {self._activity}"):
            with blamed_on(f"compiling {schedule.nest.name}", schedule.nest.origins):
                for launch in launches(schedule, target, self._sizes):
                    action(launch, target)


def _effort(schedule: Schedule) -> int:
    nest = schedule.nest.horizontal.template if schedule.nest.horizontal else schedule.nest
    return _EFFORT_OF_PRODUCTS if nest.given or isinstance(nest, Contraction | TiledProduct) else 1


class ProfiledSchedule:
    """A schedule whose launches appear in `torch.profiler` under the nest's name."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._name = schedule, schedule.nest.name

    def __getitem__(self, key: tuple[Any, ...]) -> Callable[..., None]:
        return partial(self._launch, self._schedule[key])

    def _launch(self, run: Callable[..., None], *arguments: Any) -> None:
        with hosting.profiler_event(self._name):
            run(*arguments)


def signature(nest: Nest) -> Hashable:
    """Equal for two nests when either's kernels, given the other's `buffers` and `scalars`, compute the other."""
    numbers: dict[Any, int] = {}
    for things in (nest.exprs, nest.buffers):
        numbers.update((thing, number) for number, thing in enumerate(things))

    def plain(value: Any) -> Any:
        kind = type(value)
        if kind is Expr or kind is Buffer:
            return kind, numbers[value]
        if kind is Axis:
            return kind, numbers.setdefault(value, len(numbers)), value.size
        if kind is Index:
            return kind, plain(tuple(value.terms.items())), value.constant
        if kind is tuple:
            return tuple(map(plain, value))
        if dataclasses.is_dataclass(value):
            return kind, *(plain(getattr(value, field.name)) for field in dataclasses.fields(value))
        return kind, repr(value) if kind is float else value  # 0.0 is not -0.0, and 1 is not True

    return (
        nest.device,
        nest.name,
        tuple(dict.fromkeys(origin.source_line for origin in nest.origins)),
        plain(nest.axes),
        tuple((b.dtype, b.shape, b.strides, b.owned, b.aligned, bool(b.aliases)) for b in nest.buffers),
        tuple((expr.op, expr.dtype, plain(expr.operands), plain(expr.detail)) for expr in nest.exprs),
        plain(nest.stores),
        plain((nest.overlaps, nest.settled)),
        plain(nest.given),
        tuple(nest.offsets.values()),
        nest.horizontal and tuple(len(member.stores) for member in nest.horizontal.members),
    )
