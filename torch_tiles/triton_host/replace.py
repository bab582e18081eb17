"""`tt.replace_triton`: chosen packages get this one when they import Triton.

`sys.modules` keeps the real Triton for everyone else. Instead, each module of a chosen package starts with built-ins of
its own, whose `__import__` answers for `triton`, and hands out an `importlib` whose probes do too.
"""

from __future__ import annotations

import builtins
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch_tiles.triton_host import modules


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def _import_module(name: str, package: str | None = None) -> ModuleType:
    absolute = importlib.util.resolve_name(name, package)
    return modules.load(absolute) if _is_within(absolute, "triton") else importlib.import_module(name, package)


def _find_spec(name: str, package: str | None = None) -> ModuleSpec | None:
    if not _is_within(absolute := importlib.util.resolve_name(name, package), "triton"):
        return importlib.util.find_spec(name, package)
    return ModuleSpec(absolute, None) if modules.find(absolute) else None


def _version(distribution_name: str) -> str:
    return modules.VERSION if distribution_name == "triton" else importlib.metadata.version(distribution_name)


def _overlay(module: ModuleType, **replaced: Any) -> ModuleType:
    """A module that shows another's names, but for these."""
    overlay = ModuleType(module.__name__)
    vars(overlay).update(replaced, __spec__=module.__spec__, __getattr__=lambda name: getattr(module, name))
    return overlay


_UTIL, _METADATA = _overlay(importlib.util, find_spec=_find_spec), _overlay(importlib.metadata, version=_version)
_OVERLAYS = {
    importlib: _overlay(importlib, import_module=_import_module, util=_UTIL, metadata=_METADATA),
    importlib.util: _UTIL,
    importlib.metadata: _METADATA,
}


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
) -> ModuleType:
    if level or not _is_within(name, "triton"):
        module = builtins.__import__(name, globals, locals, fromlist or (), level)
        return _OVERLAYS.get(module, module) if _is_within(name, "importlib") else module
    module = modules.load(name)
    for attribute in fromlist or ():
        if attribute != "*" and not modules.find(f"{name}.{attribute}"):
            try:
                getattr(module, attribute)
            except AttributeError as error:  # Python would put a message of its own in place of this one's hint
                raise ImportError(str(error), name=name) from None
    return module if fromlist else modules.load("triton")


class _Loader:
    """Stands in for a module's loader only until the module exists."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        spec.loader = self._loader
        module = self._loader.create_module(spec) or ModuleType(spec.name)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        return module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Finder:
    def __init__(self) -> None:
        self.packages: set[str] = set()

    def covers(self, name: str) -> bool:
        return any(_is_within(name, package) for package in self.packages)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if target or not self.covers(name):  # a module that is reloaded keeps its built-ins
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


_finder = _Finder()


def _check_name(package: str) -> None:
    if not isinstance(package, str) or not all(part.isidentifier() for part in package.split(".")):
        raise ValueError(f'replace_triton takes the names that packages are imported by, as in "fla", not {package!r}')
    if package.partition(".")[0] in ("triton", "torch", "torch_tiles"):
        raise ValueError(f"{package} needs the real Triton; name the packages whose kernels should run on torch_tiles")
    if package in sys.modules and not _finder.covers(package):
        raise RuntimeError(f"{package} is already imported; call replace_triton before the first `import {package}`")


def replace_triton(*packages: str) -> None:
    """Make `import triton` find torch_tiles in these packages, which must not be imported yet, and nowhere else."""
    if not packages:
        raise TypeError('replace_triton needs a package, as in replace_triton("fla")')
    for package in packages:
        _check_name(package)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    added = set(packages) - _finder.packages
    _finder.packages |= added  # first, since looking for a subpackage runs its parent, which may import it
    try:
        for package in added:
            if importlib.util.find_spec(package) is None:
                raise ModuleNotFoundError(f"{package} is not installed, so its Triton cannot be replaced", name=package)
    except ImportError:
        _finder.packages -= added
        raise
