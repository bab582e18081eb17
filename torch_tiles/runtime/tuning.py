"""Decorators that choose a kernel's arguments: `@tt.autotune` by timing, and `@tt.heuristics` by rule."""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_tiles.errors import CompilationError, LaunchError, ResourceError
from torch_tiles.language.context import StaticAssertionError
from torch_tiles.runtime import bench
from torch_tiles.runtime.arguments import Reinterpreted, tensors_among
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.launchable import Launchable
from torch_tiles.runtime.target import Target, emulation
from torch_tiles.torch_internals.launching import never_traced

Rules = Mapping[str, Callable[[dict[str, Any]], Any]]
_PRUNING_KEYS = ("early_config_prune", "perf_model", "top_k")


@dataclass(eq=False)
class Config:
    """Values for a kernel's tuned arguments, and launch options. `pre_hook` gets the arguments before each launch."""

    kwargs: dict[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    pre_hook: Callable[[dict[str, Any]], Any] | None = None

    def all_kwargs(self) -> dict[str, Any]:
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages, "num_ctas": self.num_ctas}
        return {**options, **({"maxnreg": self.maxnreg} if self.maxnreg else {}), **self.kwargs}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.all_kwargs().items())


@dataclass(eq=False, repr=False)
class Autotuner(Launchable):
    """`cache` holds the choice for each key so far, and `best_config` that of the last launch."""

    fn: Launchable
    configs: Sequence[Config]
    key: Sequence[str]
    prune_configs_by: Mapping[str, Any]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Callable[..., Any] | None
    post_hook: Callable[..., Any] | None
    warmup: float
    rep: float
    do_bench: Callable[..., Any] | None

    def __post_init__(self) -> None:
        if not isinstance(self.fn, Launchable):
            raise TypeError("@tt.autotune goes above @tt.jit")
        self.base, self.arg_names = self.fn.base, self.fn.arg_names
        super().__init__(self.base.fn)
        for name in (*self.key, *self.reset_to_zero, *self.restore_value):
            if name not in self.base.arg_names:
                problem = f"autotune names {name!r}, which is no parameter of {self.base.name}"
                if name in (*self.reset_to_zero, *self.restore_value):
                    raise ValueError(problem)
                warnings.warn(problem, stacklevel=4)  # Triton ignores such a key, so ported kernels have them
        if unknown := set(self.prune_configs_by).difference(_PRUNING_KEYS):
            raise ValueError(f"prune_configs_by takes {', '.join(_PRUNING_KEYS)}, not {', '.join(unknown)}")
        self.cache: dict[Hashable, Config] = {}
        self.best_config: Config | None = None
        self._tuned_names = {name for config in self.configs for name in config.all_kwargs()}

    @never_traced
    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        values = self.base.bind(arguments, keywords)
        if not self._tuned_names.isdisjoint(values):
            self._check_not_tuned(values)
        tensors = [(v.dtype, v.device) for v in values.values() if isinstance(v, (torch.Tensor, Reinterpreted))]
        key = (*[_key_part(values.get(name)) for name in self.key], *tensors, emulation.current)
        config = self.best_config = self.cache.get(key) or self._choose(key, grid, values)
        return self._run(config, grid, values)

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return [each for config in self.configs for each in self.fn.candidates({**values, **config.all_kwargs()})]

    def _check_not_tuned(self, values: Mapping[str, Any]) -> None:
        for name in self._tuned_names.intersection(values):
            if name not in self.base.defaults or values[name] != self.base.defaults[name]:
                raise LaunchError(f"{self.base.name}: argument {name!r} is set by autotune and cannot also be given")

    def _run(self, config: Config, grid: Any, values: dict[str, Any]) -> CompiledKernel:
        values = {**values, **config.all_kwargs()}
        if config.pre_hook:
            config.pre_hook(values)
        return self.fn.launch(grid, **values)

    def _choose(self, key: Hashable, grid: Any, values: dict[str, Any]) -> Config:
        device, configs = self.base.device_of(values), self._pruned(values)
        target = Target.for_device(device)

        def fits(config: Config) -> bool:
            return self._refusal(config, values, target) is None

        if target.kind != "emulator" and len(configs) > 1:  # emulated time says nothing about a GPU's
            disk_key = ast.dump(self.base.definition()), list(map(str, configs)), key
            time = partial(self._milliseconds, grid, values, device)
            if (best := bench.fastest(self.base.name, disk_key, device, configs, fits, time)) is None:
                return self._first_fitting(configs, values, target)
            configs.insert(0, best)  # a choice from disk may predate a change to a helper, and no longer fit
        return self.cache.setdefault(key, self._first_fitting(configs, values, target))

    def _pruned(self, values: dict[str, Any]) -> list[Config]:
        early_prune, model, top_k = map(self.prune_configs_by.get, _PRUNING_KEYS)
        configs = _prune_early(early_prune, self.configs, values) if early_prune else list(self.configs)
        if not configs:
            raise LaunchError(f"{self.base.name}: early_config_prune left no configuration")
        if model and top_k:
            configs.sort(key=lambda config: model(**{**values, **config.all_kwargs()}))
            del configs[max(1, int(top_k * len(self.configs)) if isinstance(top_k, float) else top_k) :]
        return configs

    def _refusal(self, config: Config, values: dict[str, Any], target: Target) -> CompilationError | None:
        """Why the target has no room for the configuration, or the kernel does not accept it."""
        try:
            self.base.compile_for(self.fn.candidates({**values, **config.all_kwargs()})[0], target)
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
        originals = [(x.untyped_storage(), x.untyped_storage().clone()) for x in self._updated_in_place(tuned)]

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
            return bench.do_bench(trial, self.warmup, self.rep, return_mode="median", device=device)
        finally:
            reset()

    def _updated_in_place(self, values: dict[str, Any]) -> list[Any]:
        """The tensors that trial runs would spoil: those listed, and those whose storage is read and written."""
        tensors, names = tensors_among(values), set(_named(self.restore_value, values))
        address = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
        for trace in map(self.base.trace_for, self.fn.candidates(values)):
            read = {address[name] for name in trace.read & address.keys()}
            names |= {name for name in trace.written if address.get(name) in read}
        return [tensors[name] for name in names.difference(_named(self.reset_to_zero, values))]


def _named(names: Iterable[str], values: dict[str, Any]) -> dict[str, Any]:
    return tensors_among({name: values[name] for name in names})


def _prune_early(prune: Callable[..., Any], configs: Sequence[Config], values: dict[str, Any]) -> list[Config]:
    """Functions written for Triton look for an argument in the dict or among their keywords, so both get all."""
    parameters = inspect.signature(prune).parameters
    takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {name: values[name] for name in values if takes_keywords and name not in list(parameters)[:2]}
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
) -> Callable[[Launchable], Autotuner]:
    """Launch with the fastest of `configs`, chosen anew when an argument in `key`, a dtype or the device changes.

    Choices are kept on disk, and configurations that do not fit the device or fail a static assertion are skipped.
    Trial runs leave no trace in tensors that the kernel updates in place or that `restore_value` names; those in
    `reset_to_zero` are zeroed before each.
    `warmup` and `rep` are the milliseconds spent on each configuration, unless `do_bench` times it instead.
    `use_cuda_graph` and `cache_results` are accepted for kernels ported from Triton, and change nothing.
    """
    choices, pruning = list(configs) or [Config({})], prune_configs_by or {}
    warmup, rep = 5 if warmup is None else warmup, 25 if rep is None else rep
    return lambda fn: Autotuner(
        fn, choices, key, pruning, reset_to_zero or (), restore_value or (), pre_hook, post_hook, warmup, rep, do_bench
    )


class Heuristics(Launchable):
    def __init__(self, fn: Launchable, rules: Rules) -> None:
        if not isinstance(fn, Launchable):
            raise TypeError("@tt.heuristics goes above @tt.jit")
        super().__init__(fn.base.fn)
        self.fn, self.base, self.arg_names, self.rules = fn, fn.base, fn.arg_names, dict(rules)

    @never_traced
    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        return self.fn.launch(grid, **self._completed(self.base.bind(arguments, keywords)))

    def candidates(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return self.fn.candidates(self._completed(dict(values)))

    def _completed(self, values: dict[str, Any]) -> dict[str, Any]:
        for name, rule in self.rules.items():
            values[name] = rule(values)
        return values


def heuristics(values: Rules) -> Callable[[Launchable], Heuristics]:
    """Give each named argument the result of its function, which gets the other arguments in a dict."""
    return lambda kernel: Heuristics(kernel, values)
