"""The functions behind `kernel[grid](...)`, written for each kernel's own signature.

The general one reduces the arguments to a key, looks up what was prepared for that key, and starts it. Everything else,
errors included, is left to `prepare`, which runs only on a miss. Most launches are like the one before, so each key
also has a shortcut that tests for itself alone, builds no key, and otherwise calls the general function.

Their own names begin with `_tt_`, so that they cannot collide with the kernel's parameters.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.ir import Options
from torch_tiles.ir.types import int32, int64
from torch_tiles.runtime.arguments import (
    ALIGNED_OR_NOT,
    EXACT_DIVISORS,
    NO_DIVISORS,
    Formal,
    constant_key,
    tensors_among,
)
from torch_tiles.runtime.compiled import CompiledKernel
from torch_tiles.runtime.grid import checked_grid
from torch_tiles.runtime.launch.builtin import define
from torch_tiles.runtime.launch.tensor_readers import fingerprinter
from torch_tiles.runtime.options import have_no_effect
from torch_tiles.runtime.target import emulation
from torch_tiles.runtime.trace import Trace
from torch_tiles.torch_internals.launching import never_traced

OPTION_DEFAULTS = dataclasses.asdict(Options())
MISSING = object()
_ONE_DIGIT = 2**30 - 1  # CPython compares integers up to here in line
_PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])

Key = tuple[Hashable, ...]  # a part for each parameter and each option, then the emulation in force
Launch = Callable[..., CompiledKernel]  # launch(grid, *arguments, **keywords)


class Prepared(NamedTuple):
    is_stale: Callable[[], bool]
    start: Callable[..., CompiledKernel]  # start(x, y, z, *arguments)
    shortcut: Launch


def _integer_key(formal: Formal, index: int) -> str:
    """The key of an argument that is an `int`."""
    name, general = formal.name, f"_tt_key{index}({formal.name})"
    if formal.is_constexpr or formal.annotation not in (None, int32, int64):
        return name if formal.is_constexpr else general
    divisor = f"{formal.divisors}[{name} % {VECTOR_BYTES}]"
    known = f"(0 if {name} == 1 else {divisor})" if formal.on_value else divisor
    return f"({known} if {-_ONE_DIGIT} <= {name} <= {_ONE_DIGIT} else {general})"


def _key_expression(formal: Formal, index: int) -> str:
    """Python for a value that differs whenever `formal.describe` or the device does. Common types take no call."""
    name, general, integer = formal.name, f"_tt_key{index}({formal.name})", _integer_key(formal, index)
    if formal.is_constexpr:
        return f"{integer} if _tt_type({name}) is _tt_int else _tt_constant_key({name})"
    # Even where alignment is ignored it is in the key, since each fingerprint needs a shortcut of its own.
    divisors = ALIGNED_OR_NOT if formal.divisors is NO_DIVISORS else formal.divisors
    return (
        f"({name}.dtype, {name}.device, {name}.is_neg(), {divisors}[{name}.data_ptr() % {VECTOR_BYTES}])"
        f" if (_tt_class := _tt_type({name})) in _tt_tensors else {integer} if _tt_class is _tt_int"
        f" else _tt_class if _tt_class {'is _tt_float' if formal.annotation else 'in _tt_unspecialized'} else {general}"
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
        self._formals, self._all_names = formals, [*self._names, *self._options]
        by_name = ", ".join(f"{name!r}: {name}" for name in self._all_names)
        self._key_parts = [f"({_key_expression(formal, i)})" for i, formal in enumerate(formals)]
        self._key_parts += [*OPTION_DEFAULTS, "_tt_emulation.current"]
        defaults = {**dict.fromkeys(self._names, MISSING), **OPTION_DEFAULTS, **defaults}
        self._helpers = {
            **{builtin.__name__: builtin for builtin in (type, int, float, tuple, len, callable)},
            **{f"key{i}": formal.key for i, formal in enumerate(formals)},
            **{f"default_{name}": value for name, value in defaults.items()},
            "tensors": _PLAIN_TENSORS,
            "unspecialized": frozenset([float, bool, type(None)]),
            "errors": (KeyError, TypeError, RuntimeError, AttributeError, ValueError),
            "constant_key": constant_key,
            "checked_grid": checked_grid,
            "have_no_effect": have_no_effect,
            "emulation": emulation,
        }
        body = [
            "_tt_key = None",
            "try:",
            f"    _tt_found = _tt_prepared[_tt_key := ({', '.join(self._key_parts)},)]",
            "except _tt_errors:",
            "    _tt_found = None",
            "_tt_is_wrong = _tt_extra or (_tt_unknown and not _tt_have_no_effect(_tt_unknown))",
            "if _tt_found is None or _tt_is_wrong or _tt_found.is_stale():",
            f"    _tt_found = _tt_prepare(_tt_key, {{{by_name}, **_tt_unknown}}, _tt_extra)",
            "_tt_binder.latest = _tt_found.shortcut",
            *_grid_lines(by_name),
            f"return _tt_found.start(_tt_x, _tt_y, _tt_z, {', '.join(self._names)})",
        ]
        self.latest = self.general = self._define(
            body, self._options, prepare=prepare, prepared=self.prepared, binder=self
        )

    def shortcut(self, key: Key, values: dict[str, Any], trace: Trace, kernel: CompiledKernel) -> Launch:
        """A function for launches that are like this one, or the general function if this one is unusual."""
        tensors = [parameter.name for parameter in kernel.parameters if parameter.type.is_ptr()]
        given = tensors_among(values)
        if not tensors or (launch := kernel.address_launcher(given[tensors[0]].device)) is None:
            return self.general
        written, fingerprint = bytes(name in trace.written for name in tensors), fingerprinter()
        if (seen := fingerprint(written, *(given[name] for name in tensors))) is None:
            return self.general
        helpers: dict[str, Any] = {}

        def refer(value: object) -> str:
            helpers[f"value{len(helpers)}"] = value
            return f"_tt_value{len(helpers) - 1}"

        tests = ["not _tt_extra", f"_tt_emulation.current {'is' if key[-1] is None else '=='} {refer(key[-1])}"]
        for i, (formal, part, expected) in enumerate(zip(self._formals, self._key_parts, key, strict=False)):
            name, value = formal.name, values[formal.name]
            if name not in tensors or formal.divisors is EXACT_DIVISORS:  # a fingerprint tells only aligned or not
                if type(value) is int:
                    same = f"{name} == {value} or {_integer_key(formal, i)} == {refer(expected)}"
                    tests.append(f"_tt_type({name}) is _tt_int and ({same})")
                else:
                    tests.append(
                        f"_tt_type({name}) is _tt_float" if expected is float else f"{part} == {refer(expected)}"
                    )
                if name in OPTION_DEFAULTS:
                    tests.append(f"{name} == {refer(value)}")
        # Binding a keyword takes time even when it is not given, so only unusual options get a parameter.
        named = [name for name in self._options if values[name] != OPTION_DEFAULTS[name] or name == "num_warps"]
        usual = {name: values[name] for name in self._options if name not in named}
        tests += [f"{name} == {refer(values[name])}" for name in named]
        tests.append(f"(not _tt_unknown or _tt_unknown.items() <= {refer(usual.items())})")
        tests += trace.dependencies.quick_tests(refer)
        tests.append(f"(_tt_seen := {refer(fingerprint)}({written!r}, {', '.join(tensors)}))")
        tests.append(f"_tt_seen[0] == {seen[0]!r}")
        forwarded = [*self._names, "*_tt_extra", *(f"{name}={name}" for name in named), "**_tt_unknown"]
        passed = [f"_tt_seen[{1 + tensors.index(p.name)}]" if p.name in tensors else p.name for p in kernel.parameters]
        by_name = [f"{name!r}: {name if name not in usual else refer(usual[name])}" for name in self._all_names]
        body = [
            "try:",
            f"    _tt_same = True if {' and '.join(tests)} else False",
            "except _tt_errors:",
            "    _tt_same = False",
            "if not _tt_same:",
            f"    return _tt_general(_tt_grid, {', '.join(forwarded)})",
            *_grid_lines(", ".join(by_name)),
            f"_tt_launch(_tt_x, _tt_y, _tt_z, {', '.join(passed)})",
            "return _tt_kernel",
        ]
        return self._define(body, named, general=self.general, launch=launch, kernel=kernel, **helpers)

    def _define(self, body: list[str], options: list[str], **helpers: Any) -> Launch:
        positional, keywords = ([f"{n}=_tt_default_{n}" for n in group] for group in (self._names, options))
        parameters = ["_tt_grid", "/", *positional, "*_tt_extra", *keywords, "**_tt_unknown"]
        names = {f"_tt_{name}": value for name, value in (self._helpers | helpers).items()}
        return never_traced(define("launch", parameters, body, names))


def _grid_lines(by_name: str) -> list[str]:
    return [
        "if _tt_type(_tt_grid) is not _tt_tuple and _tt_callable(_tt_grid):",
        f"    _tt_grid = _tt_grid({{{by_name}}})",
        "_tt_x = _tt_grid[0] if _tt_type(_tt_grid) is _tt_tuple and _tt_len(_tt_grid) == 1 else None",
        f"if _tt_type(_tt_x) is _tt_int and 0 <= _tt_x < {_ONE_DIGIT}:",
        "    _tt_y = _tt_z = 1",
        "else:",
        "    _tt_x, _tt_y, _tt_z = _tt_checked_grid(_tt_grid)",
    ]
