"""Triton's names that this language lacks, each with what to write in its place."""

from __future__ import annotations

from typing import Any

_IS_MISSING = "is a Triton name that torch_tiles does not have"

MISSING_NAMES = {
    "constexpr_type": "ask isinstance(value, tl.constexpr)",
    "semantic": "write the operation as a @tt.jit function",
    "builtin": "write the operation as a @tt.jit function",
    "tuple_type": "a tuple has no type here; ask each item for its own",
}
_COMPILE_AHEAD = "call kernel.warmup for each kernel; they assemble side by side"
_PLAIN_DTYPE = "pass kernel.warmup the torch.dtype itself"
_BY_MODULE = {
    "torch_tiles": {
        "_C": "there is no MLIR here; read a compiled kernel's .ir or .ptx",
        "AsyncCompileMode": _COMPILE_AHEAD,
        "FutureKernel": _COMPILE_AHEAD,
        "MockTensor": _PLAIN_DTYPE,
        "experimental": "Gluon is absent; use the kernel's version in triton.language",
        "profiler": "use torch.profiler",
    },
    "torch_tiles.backends": dict.fromkeys(["nvidia", "amd", "driver"], "ask triton.runtime.driver.active"),
    "torch_tiles.compiler": dict.fromkeys(["IRSource", "make_backend"], "compile an ASTSource, or call kernel.compile"),
    "torch_tiles.runtime": {
        "MockTensor": _PLAIN_DTYPE,
        "cache": "choose the cache's folder with TORCH_TILES_CACHE_DIR",
        "interpreter": "run the kernel on CPU tensors, or inside tt.emulate()",
    },
    "torch_tiles.runtime.jit": {"MockTensor": _PLAIN_DTYPE},
    "torch_tiles.language": MISSING_NAMES,
    "torch_tiles.language.core": MISSING_NAMES,
}


def explain_missing(module: str, name: str) -> tuple[str, str] | None:
    """A message and a hint, if Triton's counterpart of the module has this name."""
    if (hint := _BY_MODULE.get(module, {}).get(name)) is None:
        return None
    prefix = module.replace("torch_tiles.language", "tl").replace("torch_tiles", "tt")
    return f"{prefix}.{name} {_IS_MISSING}", hint


def no_attribute(module: str, name: str) -> AttributeError:
    """What a module's `__getattr__` raises."""
    unknown = f"module {module!r} has no attribute {name!r}", "docs/triton.md and docs/language.md list the names"
    return AttributeError(": ".join(explain_missing(module, name) or unknown))


def absent_attribute(name: str, hint: str) -> Any:
    """Stands in a class for an attribute that Triton's counterpart has, until an instance sets its own."""

    class Absent:
        def __get__(self, instance: object, owner: type) -> Absent:
            if instance is None:
                return self
            raise AttributeError(f"{name} {_IS_MISSING}: {hint}")

    return Absent()
