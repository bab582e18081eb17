"""The function behind `kernel[grid](...)`, written for each kernel's own signature.

It reduces the arguments to a key, looks up what was prepared for that key, and starts it. Everything else,
errors included, is left to `prepare`, which runs only on a miss. Its own names begin with `_tt_`, so that
they cannot collide with the kernel's parameters.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from torch_tiles.ir import Options
from torch_tiles.runtime.arguments import ALIGNMENT, Formal, constant_key
from torch_tiles.runtime.grid import GRID_LIMITS, checked_grid
from torch_tiles.runtime.source import define
from torch_tiles.runtime.target import emulation

OPTION_DEFAULTS = dataclasses.asdict(Options())
MISSING = object()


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


def make_binder(
    formals: Sequence[Formal],
    defaults: Mapping[str, Any],
    prepare: Callable[[Hashable, dict[str, Any], tuple[Any, ...]], Callable[..., Any]],
    prepared: dict[Hashable, tuple[Callable[[], bool], Callable[..., Any]]],
) -> Callable[..., Any]:
    """`launch(grid, *arguments, **keywords)`. `prepared` maps keys to (is_stale, start)."""
    names = [formal.name for formal in formals]
    options = [name for name in OPTION_DEFAULTS if name not in names]
    keys = [f"({_key_expression(formal, i)})" for i, formal in enumerate(formals)]
    keys += [*options, *(name for name in OPTION_DEFAULTS if name in names), "_tt_emulation.current"]
    by_name = ", ".join(f"{name!r}: {name}" for name in [*names, *options])
    body = [
        "_tt_key = None",
        "try:",
        f"    _tt_is_stale, _tt_start = _tt_prepared[_tt_key := ({', '.join(keys)},)]",
        "except _tt_errors:",
        "    _tt_start = None",
        "if _tt_start is None or _tt_extra or _tt_unknown or _tt_is_stale():",
        f"    _tt_start = _tt_prepare(_tt_key, {{{by_name}, **_tt_unknown}}, _tt_extra)",
        "if _tt_callable(_tt_grid):",
        f"    _tt_grid = _tt_grid({{{by_name}}})",
        "if _tt_type(_tt_grid) is _tt_tuple and _tt_len(_tt_grid) == 1:",
        f"    if _tt_type(_tt_x := _tt_grid[0]) is _tt_int and 0 <= _tt_x <= {GRID_LIMITS[0]}:",
        f"        return _tt_start(_tt_x, 1, 1, {', '.join(names)})",
        "_tt_x, _tt_y, _tt_z = _tt_checked_grid(_tt_grid)",
        f"return _tt_start(_tt_x, _tt_y, _tt_z, {', '.join(names)})",
    ]
    helpers = {
        **{builtin.__name__: builtin for builtin in (type, int, tuple, len, getattr, callable)},
        "tensors": frozenset([torch.Tensor, torch.nn.Parameter]),
        "unspecialized": frozenset([float, bool, type(None)]),
        "errors": (KeyError, TypeError, RuntimeError),
        "constant_key": constant_key,
        "checked_grid": checked_grid,
        "emulation": emulation,
        "prepare": prepare,
        "prepared": prepared,
        **{f"key{i}": formal.key for i, formal in enumerate(formals)},
        **{f"default_{name}": defaults.get(name, OPTION_DEFAULTS.get(name, MISSING)) for name in [*names, *options]},
    }
    positional, keywords = ([f"{name}=_tt_default_{name}" for name in group] for group in (names, options))
    parameters = ["_tt_grid", "/", *positional, "*_tt_extra", *keywords, "**_tt_unknown"]
    return define("launch", parameters, body, {f"_tt_{name}": value for name, value in helpers.items()})
