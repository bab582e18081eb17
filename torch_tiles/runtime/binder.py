"""The functions behind `kernel[grid](...)`, written for each kernel's own signature.

The general one reduces the arguments to a key, looks up what was prepared for that key, and starts it. Everything else,
errors included, is left to `prepare`, which runs only on a miss. Most launches are like the one before, so each key
also has a shortcut that tests for itself alone, builds no key, and otherwise calls the general function.

Their own names begin with `_tt_`, so that they cannot collide with the kernel's parameters.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_tiles.ir import Options
from torch_tiles.runtime.aliasing import conflicting_pairs
from torch_tiles.runtime.arguments import ALIGNMENT, Formal, constant_key
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.grid import GRID_LIMITS, checked_grid
from torch_tiles.runtime.source import define
from torch_tiles.runtime.target import emulation
from torch_tiles.runtime.trace import Trace
from torch_tiles.torch_internals.launching import never_traced

OPTION_DEFAULTS = dataclasses.asdict(Options())
MISSING = object()
_PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])

Key = tuple[Hashable, ...]  # a part for each parameter and each option, then the emulation in force
Launch = Callable[..., CompiledKernel]  # launch(grid, *arguments, **keywords)


class Prepared(NamedTuple):
    is_stale: Callable[[], bool]
    start: Callable[..., CompiledKernel]  # start(x, y, z, *arguments)
    shortcut: Launch


def _key_expression(formal: Formal, index: int) -> str:
    """Python for a value that differs whenever `formal.describe` or the device does. Common types take no call."""
    name = formal.name
    if formal.is_constexpr:
        return f"{name} if _tt_type({name}) is _tt_int else _tt_constant_key({name})"
    general = f"(_tt_key{index}({name}), _tt_getattr({name}, 'device', None))"
    if formal.annotation:
        return general
    return (
        f"({name}.dtype, {name}.device, not {name}.data_ptr() % {ALIGNMENT})"
        f" if (_tt_class := _tt_type({name})) in _tt_tensors"
        f" else ({name} % {ALIGNMENT} and (1 if {name} == 1 else 2))"
        f" if _tt_class is _tt_int and {-(2**31)} <= {name} < {2**31}"
        f" else _tt_class if _tt_class in _tt_unspecialized else {general}"
    )


class Binder:
    """`latest` is the function to launch with."""

    def __init__(
        self,
        formals: Sequence[Formal],
        defaults: Mapping[str, Any],
        prepare: Callable[[Key | None, dict[str, Any], tuple[Any, ...]], Prepared],
    ) -> None:
        self.prepared: dict[Key, Prepared] = {}
        self._names = [formal.name for formal in formals]
        self._options = [name for name in OPTION_DEFAULTS if name not in self._names]
        self._by_name = ", ".join(f"{name!r}: {name}" for name in [*self._names, *self._options])
        self._key_parts = [f"({_key_expression(formal, i)})" for i, formal in enumerate(formals)]
        self._key_parts += [*OPTION_DEFAULTS, "_tt_emulation.current"]
        defaults = {**dict.fromkeys(self._names, MISSING), **OPTION_DEFAULTS, **defaults}
        self._helpers = {
            **{builtin.__name__: builtin for builtin in (type, int, tuple, len, getattr, callable)},
            **{f"key{i}": formal.key for i, formal in enumerate(formals)},
            **{f"default_{name}": value for name, value in defaults.items()},
            "tensors": _PLAIN_TENSORS,
            "unspecialized": frozenset([float, bool, type(None)]),
            "errors": (KeyError, TypeError, RuntimeError),
            "constant_key": constant_key,
            "checked_grid": checked_grid,
            "emulation": emulation,
        }
        body = [
            "_tt_key = None",
            "try:",
            f"    _tt_found = _tt_prepared[_tt_key := ({', '.join(self._key_parts)},)]",
            "except _tt_errors:",
            "    _tt_found = None",
            "if _tt_found is None or _tt_extra or _tt_unknown or _tt_found.is_stale():",
            f"    _tt_found = _tt_prepare(_tt_key, {{{self._by_name}, **_tt_unknown}}, _tt_extra)",
            "_tt_binder.latest = _tt_found.shortcut",
            *self._grid_lines(),
            f"return _tt_found.start(_tt_x, _tt_y, _tt_z, {', '.join(self._names)})",
        ]
        self.latest = self.general = self._define(body, prepare=prepare, prepared=self.prepared, binder=self)

    def shortcut(self, key: Key, values: dict[str, Any], trace: Trace, kernel: CompiledKernel) -> Launch:
        """A function for launches that are like this one, or the general function if this one is unusual."""
        tensors = [parameter.name for parameter in kernel.parameters if parameter.type.is_ptr()]
        if not tensors or any(type(values[name]) not in _PLAIN_TENSORS for name in tensors):
            return self.general
        device, tests, tensor_tests = values[tensors[0]].device, [], []
        launch, unchanged_overlaps = kernel.address_launcher(device), _overlap_tests(trace, values)
        if launch is None or unchanged_overlaps is None:
            return self.general
        helpers: dict[str, Any] = {"device": device, "kernel": kernel, "is_stale": trace.is_stale}
        for i, (name, part) in enumerate(itertools.zip_longest(self._names, self._key_parts)):
            if name in tensors:
                helpers[f"expected{i}"], aligned = values[name].dtype, values[name].data_ptr() % ALIGNMENT == 0
                tensor_tests += [
                    f"_tt_type({name}) in _tt_tensors and {name}.dtype is _tt_expected{i}",
                    f"{name}.device == _tt_device",
                    f"{'not ' if aligned else ''}(_tt_address_{name} := {name}.data_ptr()) & {ALIGNMENT - 1}",
                ]
            else:
                helpers[f"expected{i}"] = key[i]
                tests.append(f"{part} == _tt_expected{i}")
        tests += [*tensor_tests, *unchanged_overlaps, "not (_tt_extra or _tt_unknown or _tt_is_stale())"]
        forwarded = [*self._names, "*_tt_extra", *(f"{name}={name}" for name in self._options), "**_tt_unknown"]
        passed = [f"_tt_address_{p.name}" if p.name in tensors else p.name for p in kernel.parameters]
        body = [
            "try:",
            f"    _tt_same = {' and '.join(tests)}",
            "except _tt_errors:",
            "    _tt_same = False",
            "if not _tt_same:",
            f"    return _tt_general(_tt_grid, {', '.join(forwarded)})",
            *self._grid_lines(),
            f"_tt_launch(_tt_x, _tt_y, _tt_z, {', '.join(passed)})",
            "return _tt_kernel",
        ]
        return self._define(body, general=self.general, launch=launch, **helpers)

    def _grid_lines(self) -> list[str]:
        return [
            "if _tt_callable(_tt_grid):",
            f"    _tt_grid = _tt_grid({{{self._by_name}}})",
            "_tt_x = _tt_grid[0] if _tt_type(_tt_grid) is _tt_tuple and _tt_len(_tt_grid) == 1 else None",
            f"if _tt_type(_tt_x) is _tt_int and 0 <= _tt_x <= {GRID_LIMITS[0]}:",
            "    _tt_y = _tt_z = 1",
            "else:",
            "    _tt_x, _tt_y, _tt_z = _tt_checked_grid(_tt_grid)",
        ]

    def _define(self, body: list[str], **helpers: Any) -> Launch:
        positional, keywords = ([f"{n}=_tt_default_{n}" for n in group] for group in (self._names, self._options))
        parameters = ["_tt_grid", "/", *positional, "*_tt_extra", *keywords, "**_tt_unknown"]
        names = {f"_tt_{name}": value for name, value in (self._helpers | helpers).items()}
        return never_traced(define("launch", parameters, body, names))


def _overlap_tests(trace: Trace, values: dict[str, Any]) -> list[str] | None:
    """Tests that tensors overlap just as these do; None if that takes comparing their addresses.

    A storage that can be resized owns its memory, so two such storages overlap only if they are one and the same.
    """
    pairs = conflicting_pairs(trace)
    storages = {name: values[name].untyped_storage() for pair in pairs for name in pair}
    if not all(storage.resizable() and storage.nbytes() for storage in storages.values()):
        return None
    tests = [f"(_tt_storage_{name} := {name}.untyped_storage()).resizable()" for name in storages]
    return tests + [
        f"_tt_storage_{a} is {'' if storages[a] is storages[b] else 'not '}_tt_storage_{b}" for a, b in pairs
    ]
