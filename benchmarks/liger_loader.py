"""Runs the modules of an installed liger-kernel unchanged, with their imports of Triton sent to another package."""

import builtins
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

INSTALL_COMMAND = "pip install --no-deps liger-kernel==0.8.7"


def liger_folder() -> Path | None:
    spec = importlib.util.find_spec("liger_kernel")
    return Path(spec.origin).parent if spec and spec.origin else None


class Liger:
    """A private copy of Liger's modules. Its `__init__` files, which import every op and backend, do not run."""

    def __init__(self, compiler: str) -> None:
        if (folder := liger_folder()) is None:
            raise ModuleNotFoundError(f"Liger is not installed; run: {INSTALL_COMMAND}")
        self._folder, self._compiler = folder, compiler
        self._modules: dict[str, ModuleType] = {}

    def ops(self, name: str) -> Any:
        return self._module(f"liger_kernel.ops.{name}")

    def _module(self, name: str) -> ModuleType:
        if name not in self._modules:
            path = self._folder.joinpath(*name.split(".")[1:]).with_suffix(".py")
            module = self._modules[name] = ModuleType(name)
            vars(module).update(__file__=str(path), __builtins__={**vars(builtins), "__import__": self._import})
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return self._modules[name]

    def _import(self, name: str, *rest: Any, **keywords: Any) -> ModuleType:
        package, dot, inner = name.partition(".")
        if package == "liger_kernel":
            return self._module(name)
        return __import__(self._compiler + dot + inner if package == "triton" else name, *rest, **keywords)
