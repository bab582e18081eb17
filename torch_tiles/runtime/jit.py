"""`@tt.jit`: a DSL function that can be compiled and launched."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import MethodType
from typing import Any, NamedTuple, overload

import torch
from torch.compiler import is_compiling

from torch_tiles.errors import LaunchError
from torch_tiles.ir import Options, Parameter
from torch_tiles.language.function import DSLFunction
from torch_tiles.language.missing import absent_attribute
from torch_tiles.runtime import workers
from torch_tiles.runtime.arguments import (
    ALIGNED_OR_NOT,
    EXACT_DIVISORS,
    NO_DIVISORS,
    Formal,
    constant_key,
    flattened,
    is_negated,
    scalar_annotation,
    tensors_among,
    with_plain_signs,
)
from torch_tiles.runtime.binder import MISSING, Binder, Key, Prepared
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.launchable import Launchable
from torch_tiles.runtime.options import check_keywords, checked_options
from torch_tiles.runtime.target import Target, default_device, default_target
from torch_tiles.runtime.trace import Trace, make_starter
from torch_tiles.torch_internals.launching import never_traced

_WITHOUT_EFFECT = ("debug", "launch_metadata", "noinline", "repr", "version")


class KernelParam(NamedTuple):
    """A parameter as Triton describes it."""

    num: int
    name: str
    default: Any
    has_default: bool
    is_constexpr: bool
    is_const: bool
    do_not_specialize: bool
    do_not_specialize_on_alignment: bool


class JITFunction(Launchable, DSLFunction):
    """Launch it with `kernel[grid](...)`, or call it from another kernel."""

    add_pre_run_hook = absent_attribute("add_pre_run_hook", "derive a class from JITFunction, and define its run")
    device_caches = absent_attribute("device_caches", "keep what a launch or kernel.warmup returns")
    preload = absent_attribute("preload", "call kernel.warmup, which finds the code on disk")

    def __init__(
        self,
        fn: Callable[..., Any],
        do_not_specialize: Iterable[str | int] = (),
        do_not_specialize_on_alignment: Iterable[str | int] = (),
        specialize_on_divisor: Iterable[str | int] = (),
        **without_effect: Any,
    ) -> None:
        if unknown := without_effect.keys() - _WITHOUT_EFFECT:
            raise TypeError(f"@tt.jit has no keyword {', '.join(sorted(unknown))}")
        DSLFunction.__init__(self, fn)
        Launchable.__init__(self, fn)
        self.base = self
        parameters = self.signature.parameters
        self.arg_names = list(parameters)
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not inspect.Parameter.empty}
        any_value = self._names_of(do_not_specialize)
        divisors = dict.fromkeys(self._names_of(specialize_on_divisor), EXACT_DIVISORS)
        divisors |= dict.fromkeys(any_value | self._names_of(do_not_specialize_on_alignment), NO_DIVISORS)
        self.formals = [
            Formal(
                name,
                is_constexpr=name in self.constexpr_names,
                annotation=scalar_annotation(parameter.annotation),
                on_value=name not in any_value,
                divisors=divisors.get(name, ALIGNED_OR_NOT),
            )
            for name, parameter in parameters.items()
        ]
        self._traces: dict[Hashable, Trace] = {}

    def __init_subclass__(cls) -> None:
        if cls.run is not Launchable.run and cls.__getitem__ is JITFunction.__getitem__:
            cls.__getitem__ = Launchable.__getitem__  # type: ignore[method-assign]

    @property
    def params(self) -> list[KernelParam]:
        return [
            KernelParam(
                num,
                formal.name,
                self.signature.parameters[formal.name].default,
                has_default=formal.name in self.defaults,
                is_constexpr=formal.is_constexpr,
                is_const=formal.name in self.const_names,
                do_not_specialize=not formal.on_value,
                do_not_specialize_on_alignment=formal.divisors == NO_DIVISORS,
            )
            for num, formal in enumerate(self.formals)
        ]

    @property
    def constexprs(self) -> list[int]:
        return [param.num for param in self.params if param.is_constexpr]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if grid is None or is_compiling():
            return Launchable.__getitem__(self, grid)
        return MethodType(self._binder.latest, grid)  # the cheapest way to bind a first argument, unless it is None

    @never_traced
    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        return self._binder.latest(grid, *arguments, **keywords)

    @functools.cached_property
    @never_traced
    def _binder(self) -> Binder:
        """Made on first use, since most DSL functions are only helpers."""
        self._check_signature()
        return Binder(self.formals, self.defaults, self._prepare)

    @never_traced
    def compile_for(self, values: dict[str, Any], target: str | Target | None) -> CompiledKernel:
        if not isinstance(target, Target):
            target = Target.for_device(self.device_of(values)) if target is None else Target.parse(target)
        return self.trace_for(values, target).kernel_for(values, target)

    def specialize(self, arguments: Mapping[str, Any], options: Options, target: Target) -> CompiledKernel:
        """Compile from descriptions alone: a Parameter for each run-time argument and a value for each constant."""
        trace, distinct = self._described(arguments, options, target)
        return trace.kernel(distinct, target)

    def start_specializing(self, arguments: Mapping[str, Any], options: Options, target: Target) -> None:
        """Begin in the background on what `specialize` will return, where that saves time."""
        if target.kind != "cpu" and workers.worker_count():
            trace, distinct = self._described(arguments, options, target)
            trace.start(distinct, target)

    def _described(
        self, arguments: Mapping[str, Any], options: Options, target: Target
    ) -> tuple[Trace, frozenset[str]]:
        distinct = frozenset(
            value.name for value in arguments.values() if isinstance(value, Parameter) and value.distinct
        )
        plain = {
            name: dataclasses.replace(value, distinct=False) if isinstance(value, Parameter) else value
            for name, value in arguments.items()
        }
        return self.trace(plain, options, target), distinct

    def trace(self, arguments: Mapping[str, Any], options: Options, target: Target | None = None) -> Trace:
        arch = (target or default_target()).arch  # which the kernel may ask about
        key = (frozenset((name, constant_key(value)) for name, value in arguments.items()), options, arch)
        trace = self._traces.get(key)
        if trace is None or trace.is_stale():
            trace = self._traces[key] = Trace(self, arguments, options, arch)
        return trace

    def compiled_traces(self) -> tuple[Trace, ...]:
        """Those that have kernels, oldest first."""
        return tuple(trace for trace in self._traces.values() if trace.is_compiled)

    def trace_for(self, values: Mapping[str, Any], target: Target | None = None) -> Trace:
        """The trace for a launch's arguments and options, given by name."""
        try:
            self._check_names(values)
            options = checked_options(values)
            arguments = {formal.name: formal.describe(values[formal.name]) for formal in self.formals}
        except LaunchError as error:
            raise type(error)(f"{self.name}: {error}") from None
        return self.trace(arguments, options, target)

    def bind(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with defaults filled in."""
        self._check_signature()
        self._check_count(len(arguments))
        positional = dict(zip(self.arg_names, arguments, strict=False))
        for name in keywords:
            if name in positional:
                raise LaunchError(f"{self.name}: argument {name!r} is given twice")
        return {**self.defaults, **positional, **keywords}

    def device_of(self, values: Mapping[str, Any]) -> torch.device:
        """The one device that all the tensors are on."""
        devices = [(name, tensor.device) for name, tensor in tensors_among(values).items()]
        if not devices:
            return default_device()
        first, expected = devices[0]
        for name, device in devices:
            if device.type not in ("cpu", "cuda"):
                raise LaunchError(f"{self.name}: argument {name!r} is on {device}; kernels run on CUDA and the CPU")
            if device != expected:
                raise LaunchError(f"{self.name}: argument {name!r} is on {device}, but {first!r} is on {expected}")
        return expected

    def _prepare(self, key: Key | None, values: dict[str, Any], extra: tuple[Any, ...]) -> Prepared:
        self._check_count(len(self.arg_names) + len(extra))
        target = Target.for_device(device := self.device_of(values))
        trace = self.trace_for(values, target)
        if negated := [name for name, value in flattened(values).items() if is_negated(value)]:
            return Prepared(
                trace.is_stale, functools.partial(self._launch_negated, values, negated), self._binder.general
            )
        start = make_starter(trace, self.arg_names, device)
        if key is None or (device.type == "cuda" and device.index is None):  # with no tensor, a key names no GPU
            return Prepared(trace.is_stale, start, self._binder.general)
        kernel = trace.kernel_for(values, target)
        self._binder.prepared[key] = Prepared(trace.is_stale, start, self._binder.shortcut(key, values, trace, kernel))
        return self._binder.prepared[key]

    def _launch_negated(self, values: dict[str, Any], names: list[str], x: int, y: int, z: int, *_: Any) -> Any:
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        kernel = self.launch((x, y, z), **{name: with_plain_signs(value, copies) for name, value in values.items()})
        for name, (view, copy) in zip(names, copies, strict=True):
            if name in self.trace_for(values).written:
                view.data.copy_(copy)
        return kernel

    def _check_signature(self) -> None:
        for parameter in self.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise LaunchError(f"{self.name}: a launched kernel cannot take {parameter}; name each argument")

    def _check_count(self, given: int) -> None:
        if given > len(self.arg_names):
            names = ", ".join(self.arg_names)
            raise LaunchError(f"{self.name}: takes {len(self.arg_names)} arguments ({names}) but was given {given}")

    def _check_names(self, values: Mapping[str, Any]) -> None:
        check_keywords(values, self.arg_names)
        for name in self.arg_names:
            if values.get(name, MISSING) is MISSING:
                raise LaunchError(f"argument {name!r} is missing")

    def _names_of(self, chosen: Iterable[str | int] | None) -> set[str]:
        known: dict[str | int, str] = {key: name for i, name in enumerate(self.arg_names) for key in (i, name)}
        for key in (chosen := list(chosen or ())):
            if key not in known:  # Triton ignores it, so ported kernels have them
                warnings.warn(f"{self.name} has no parameter {key!r}, which @tt.jit names", stacklevel=4)
        return {known[key] for key in chosen if key in known}


@overload
def jit(fn: Callable[..., Any]) -> JITFunction: ...
@overload
def jit(**keywords: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    do_not_specialize: Iterable[str | int] = (),
    do_not_specialize_on_alignment: Iterable[str | int] = (),
    specialize_on_divisor: Iterable[str | int] = (),
    **without_effect: Any,
) -> Any:
    """Make a function of the tile language launchable.

    A kernel is compiled anew when an integer argument becomes or stops being 1 or a multiple of 16, and when a tensor
    becomes or stops being aligned to 16 bytes. Two lists, of names or positions, turn that off, and
    `specialize_on_divisor` also tells multiples of 2, 4 and 8 apart. The other keywords, from Triton, change nothing.
    """

    def decorate(fn: Callable[..., Any]) -> JITFunction:
        lists = do_not_specialize, do_not_specialize_on_alignment, specialize_on_divisor
        return JITFunction(fn, *lists, **without_effect)

    return decorate if fn is None else decorate(fn)
