"""Decorators that choose a kernel's arguments: `@tt.autotune` by timing, and `@tt.heuristics` by rule."""

from __future__ import annotations

import ast
import contextlib
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_tiles.errors import CompilationError, LaunchError, ResourceError
from torch_tiles.language.context import StaticAssertionError
from torch_tiles.language.missing import absent_attribute
from torch_tiles.runtime import bench, workers
from torch_tiles.runtime.arguments import Reinterpreted, tensors_among
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.launchable import KernelInterface, Launchable, example_for
from torch_tiles.runtime.target import Target
from torch_tiles.torch_internals.launching import never_traced

Rules = Mapping[str, Callable[[dict[str, Any]], Any]]
# For each configuration: enough for the clocks to settle and for a steady median, at a quarter of `do_bench`'s cost.
WARMUP_MS, TIMED_MS = 5, 25
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_PRUNING_KEYS = ("early_config_prune", "perf_model", "top_k")


@dataclass
class Config:
    """Values for a kernel's tuned arguments, and launch options. `pre_hook` gets the arguments before each launch."""

    kwargs: dict[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    pre_hook: Callable[[dict[str, Any]], Any] | None = None
    ir_override: str | None = None  # Triton's; a launch refuses anything but None

    def all_kwargs(self) -> dict[str, Any]:
        return {name: value for name in _OPTIONS if (value := getattr(self, name)) is not None} | self.kwargs

    def __hash__(self) -> int:
        return hash((frozenset(self.all_kwargs().items()), self.pre_hook))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.all_kwargs().items())


class _Decorator(Launchable):
    """`fn` is the kernel that it wraps, which may be a library's own wrapper around one of ours."""

    def __init__(self, fn: Any, name: str) -> None:
        inner = fn
        while isinstance(inner, KernelInterface) and not isinstance(inner, Launchable):
            inner = getattr(inner, "fn", None)
        if not isinstance(inner, Launchable):
            raise TypeError(f"@tt.{name} goes above @tt.jit")
        super().__init__(inner.base.fn)
        self.fn, self._inner, self.base, self.arg_names = fn, inner, inner.base, inner.arg_names
        self.base_fn = self.base.fn

    def _launch_wrapped(self, grid: Any, values: dict[str, Any]) -> CompiledKernel:
        return (self.fn.bound_to(grid) if self.fn is self._inner else self.fn[grid])(**values)


class Autotuner(_Decorator):
    """`cache` holds the choice for each key so far, and `best_config` that of the last launch.

    Libraries derive from it, so its constructor, public attributes and keys are Triton's.
    """

    configs_timings = absent_attribute("configs_timings", "read best_config; the log torch_tiles has the times")
    nargs = absent_attribute("nargs", "read the arguments of run")
    prune_configs = absent_attribute("prune_configs", "call early_config_prune, or read kernel.warmup's list")

    def __init__(
        self,
        fn: KernelInterface,
        arg_names: Sequence[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = True,
    ) -> None:
        super().__init__(fn, "autotune")
        self.configs, self.keys = list(configs) or [Config({})], key
        self.reset_to_zero, self.restore_value = list(reset_to_zero or ()), list(restore_value or ())
        self.pre_hook, self.user_defined_pre_hook = pre_hook, pre_hook is not None
        self.post_hook, self.user_defined_post_hook = post_hook, post_hook is not None
        self.early_config_prune, self.perf_model, self.configs_top_k = map((prune_configs_by or {}).get, _PRUNING_KEYS)
        self.num_warmups, self.num_reps = WARMUP_MS if warmup is None else warmup, TIMED_MS if rep is None else rep
        self.do_bench = do_bench
        self.cache: dict[Hashable, Config] = {}
        self.best_config: Config | None = None
        self._first_target: Target | None = None
        self._tuned_names = {name for config in self.configs for name in config.all_kwargs()}
        for name in (*self.keys, *self.reset_to_zero, *self.restore_value):
            if name not in self.arg_names:
                problem = f"autotune names {name!r}, which is no parameter of {self.base.name}"
                if name in (*self.reset_to_zero, *self.restore_value):
                    raise ValueError(problem)
                warnings.warn(problem, stacklevel=3)  # Triton ignores such a key, so ported kernels have them
        if unknown := set(prune_configs_by or ()).difference(_PRUNING_KEYS):
            raise ValueError(f"prune_configs_by takes {', '.join(_PRUNING_KEYS)}, not {', '.join(unknown)}")

    @never_traced
    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        values = self.base.bind(arguments, keywords)
        if not self._tuned_names.isdisjoint(values):
            self._check_not_tuned(values)
        key = self._key_of(values)
        config = self.best_config = self.cache.get(key) or self._choose(key, grid, values)
        return self._run(config, grid, values)

    def warmup(self, /, *arguments: Any, grid: Any = None, **keywords: Any) -> list[CompiledKernel]:
        """Compile each configuration that pruning leaves."""
        values = self.base.bind(tuple(map(example_for, arguments)), keywords)
        configs = self._pruned(values)
        self._start_compiling(configs, values, Target.for_device(self.base.device_of(values)))
        return [self.fn.warmup(grid=grid, **{**values, **config.all_kwargs()}) for config in configs]

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return [each for config in self.configs for each in self._inner.candidates({**values, **config.all_kwargs()})]

    def _key_of(self, values: dict[str, Any]) -> Hashable:
        """The key arguments, the tensors' dtypes, and the target unless it is that of the first launch."""
        tensors = [value for value in values.values() if isinstance(value, (torch.Tensor, Reinterpreted))]
        target = Target.for_device(tensors[0].device if tensors else self.base.device_of(values))
        self._first_target = self._first_target or target
        key = (*[_key_part(values[name]) for name in self.keys if name in values], *[str(x.dtype) for x in tensors])
        return key if target is self._first_target or target == self._first_target else (*key, target)

    def _check_not_tuned(self, values: Mapping[str, Any]) -> None:
        for name in self._tuned_names.intersection(values):
            if name not in self.base.defaults or values[name] != self.base.defaults[name]:
                raise LaunchError(f"{self.base.name}: argument {name!r} is set by autotune and cannot also be given")

    def _run(self, config: Config, grid: Any, values: dict[str, Any]) -> CompiledKernel:
        values = {**values, **config.all_kwargs()}
        if config.pre_hook:
            config.pre_hook(values)
        return self._launch_wrapped(grid, values)

    def _choose(self, key: Hashable, grid: Any, values: dict[str, Any]) -> Config:
        device, configs = self.base.device_of(values), self._pruned(values)
        target = Target.for_device(device)

        def fits(config: Config) -> bool:
            if config is configs[0]:  # so not when the choice is on disk
                self._start_compiling(configs, values, target)
            return self._refusal(config, values, target) is None

        if target.kind != "emulator" and len(configs) > 1:  # emulated time says nothing about a GPU's
            disk_key = ast.dump(self.base.definition()), list(map(str, configs)), key
            time = partial(self._milliseconds, grid, values, device)
            if (best := bench.fastest(self.base.name, disk_key, device, configs, fits, time)) is None:
                return self._first_fitting(configs, values, target)
            configs.insert(0, best)  # a choice from disk may predate a change to a helper, and no longer fit
        return self.cache.setdefault(key, self._first_fitting(configs, values, target))

    def _pruned(self, values: dict[str, Any]) -> list[Config]:
        early_prune, model, top_k = self.early_config_prune, self.perf_model, self.configs_top_k
        configs = _prune_early(early_prune, self.configs, values) if early_prune else list(self.configs)
        if not configs:
            raise LaunchError(f"{self.base.name}: early_config_prune left no configuration")
        if model and top_k:
            configs.sort(key=lambda config: model(**{**values, **config.all_kwargs()}))
            del configs[max(1, int(top_k * len(self.configs)) if isinstance(top_k, float) else top_k) :]
        return configs

    def _start_compiling(self, configs: list[Config], values: dict[str, Any], target: Target) -> None:
        """Hand all but the first to the worker processes, which start while the caller compiles that one."""
        if not (target.is_gpu and workers.worker_count()):
            return
        for config in configs[1:]:
            arguments = self._inner.candidates({**values, **config.all_kwargs()})[0]
            with contextlib.suppress(StaticAssertionError):  # `_refusal` meets it again
                trace = self.base.trace_for(arguments, target)
                trace.start(trace.distinct_among(arguments), target)

    def _refusal(self, config: Config, values: dict[str, Any], target: Target) -> CompilationError | None:
        """Why the target has no room for the configuration, or the kernel does not accept it."""
        try:
            self.base.compile_for(self._inner.candidates({**values, **config.all_kwargs()})[0], target)
        except (ResourceError, StaticAssertionError) as error:
            return error
        return None

    def _first_fitting(self, configs: list[Config], values: dict[str, Any], target: Target) -> Config:
        for config in configs:
            if (refusal := self._refusal(config, values, target)) is None:
                return config
            error = type(refusal)(f"no configuration fits; the last: {refusal.message}", refusal.location, refusal.hint)
        raise error

    def _milliseconds(self, grid: Any, values: dict[str, Any], device: torch.device, config: Config) -> float:
        tuned = {**values, **config.all_kwargs()}
        originals = [(x.untyped_storage(), x.untyped_storage().clone()) for x in self._updated_in_place(tuned, device)]

        def reset() -> None:
            for storage, original in originals:
                storage.copy_(original)
            for tensor in _named(self.reset_to_zero, values).values():
                tensor.detach().zero_()

        def trial() -> None:
            reset()
            if self.pre_hook:
                self.pre_hook(dict(tuned))
            self._run(config, grid, values)
            if self.post_hook:
                self.post_hook(dict(tuned), exception=None)

        try:
            if self.do_bench:
                return self.do_bench(trial, quantiles=(0.5, 0.2, 0.8))[0]
            return bench.do_bench(trial, self.num_warmups, self.num_reps, return_mode="median", device=device)
        finally:
            reset()
            if self.pre_hook and _takes_keyword(self.pre_hook, "reset_only"):
                self.pre_hook(dict(tuned), reset_only=True)

    def _updated_in_place(self, values: dict[str, Any], device: torch.device) -> list[Any]:
        """The tensors that trial runs would spoil: those listed, and those whose storage is read and written."""
        tensors, names = tensors_among(values), set(_named(self.restore_value, values))
        address = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
        for candidate in self._inner.candidates(values):
            trace = self.base.trace_for(candidate, Target.for_device(device))
            read = {address[name] for name in trace.read & address.keys()}
            names |= {name for name in trace.written if address.get(name) in read}
        return [tensors[name] for name in names.difference(_named(self.reset_to_zero, values))]


def _named(names: Iterable[str], values: dict[str, Any]) -> dict[str, Any]:
    return tensors_among({name: values[name] for name in names})


def _takes_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _prune_early(prune: Callable[..., Any], configs: Sequence[Config], values: dict[str, Any]) -> list[Config]:
    """Functions written for Triton look for an argument in the dict or among their keywords, so both get all."""
    positional = list(inspect.signature(prune).parameters)[:2]
    keywords = {name: value for name, value in values.items() if name not in positional and _takes_keyword(prune, name)}
    return list(prune(list(configs), dict(values), **keywords))


def _key_part(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    return tuple(map(_key_part, value)) if isinstance(value, tuple | list) else value


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = True,
) -> Callable[[KernelInterface], Autotuner]:
    """Launch with the fastest of `configs`, chosen anew when an argument in `key`, a dtype or the device changes.

    Choices are kept on disk, and configurations that do not fit the device or fail a static assertion are skipped.
    Trial runs leave no trace in tensors that the kernel updates in place or that `restore_value` names; those in
    `reset_to_zero` are zeroed before each.
    `warmup` and `rep` are the milliseconds spent on each configuration, unless `do_bench` times it instead.
    `use_cuda_graph` and `cache_results` are accepted for kernels ported from Triton, and change nothing.
    """
    hooks = pre_hook, post_hook, prune_configs_by
    return lambda kernel: Autotuner(
        kernel, (), configs, key, reset_to_zero, restore_value, *hooks, warmup, rep, do_bench=do_bench
    )


class Heuristics(_Decorator):
    def __init__(self, fn: KernelInterface, arg_names: Sequence[str], values: Rules) -> None:
        super().__init__(fn, "heuristics")
        self.values = dict(values)

    @never_traced
    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        return self._launch_wrapped(grid, self._completed(self.base.bind(arguments, keywords)))

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return self._inner.candidates(self._completed(dict(values)))

    def _completed(self, values: dict[str, Any]) -> dict[str, Any]:
        for name, rule in self.values.items():
            values[name] = rule(values)
        return values


def heuristics(values: Rules) -> Callable[[KernelInterface], Heuristics]:
    """Give each named argument the result of its function, which gets the other arguments in a dict."""
    return lambda kernel: Heuristics(kernel, (), values)
