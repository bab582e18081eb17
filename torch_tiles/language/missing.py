"""Triton's names that this language lacks, each with what to write in its place."""

_IS_MISSING = "is a Triton name that torch_tiles does not have"
_DESCRIPTORS = "use tl.make_block_ptr, or pointers and a mask"
_AMD_FLOAT8 = "use tl.float8e4nv or tl.float8e5"

MISSING_NAMES = {
    "make_tensor_descriptor": _DESCRIPTORS,
    "load_tensor_descriptor": _DESCRIPTORS,
    "store_tensor_descriptor": _DESCRIPTORS,
    "tensor_descriptor": _DESCRIPTORS,
    "_experimental_make_tensor_descriptor": _DESCRIPTORS,
    "_experimental_descriptor_load": _DESCRIPTORS,
    "_experimental_descriptor_store": _DESCRIPTORS,
    "dot_scaled": "apply the scales yourself and call tl.dot",
    "map_elementwise": "call the function on whole tiles, with tl.where for its branches",
    "add": "use the operator +",
    "sub": "use the operator -",
    "mul": "use the operator *",
    "const": "drop the annotation; which arguments a kernel writes is inferred",
    "condition": "write the condition itself",
    "target_info": "ask PyTorch on the host, and pass the answer as a tl.constexpr",
    "tuple": "use Python's tuple",
    "float8e4b8": _AMD_FLOAT8,
    "float8e5b16": _AMD_FLOAT8,
}
_BY_MODULE = {
    "torch_tiles": {
        "set_allocator": _DESCRIPTORS,
        "tools": _DESCRIPTORS,
        "__version__": "drop the test of the version; the language is that of Triton 3.6",
        "compile": "call kernel.compile(*arguments, target=...)",
        "OutOfResources": "catch tt.CompilationError",
    },
    "torch_tiles.testing": dict.fromkeys(
        ["perf_report", "Benchmark", "do_bench_cudagraph"], "time each case with tt.testing.do_bench"
    ),
    "torch_tiles.runtime.driver": {"active": "ask torch.cuda about the device"},
    "torch_tiles.language": MISSING_NAMES,
}


def explain_missing(module: str, name: str) -> tuple[str, str] | None:
    """A message and a hint, if Triton's counterpart of the module has this name."""
    if (hint := _BY_MODULE.get(module, {}).get(name)) is None:
        return None
    prefix = module.replace("torch_tiles.language", "tl").replace("torch_tiles", "tt")
    return f"{prefix}.{name} {_IS_MISSING}", hint


def no_attribute(module: str, name: str) -> AttributeError:
    """What a module's `__getattr__` raises."""
    return AttributeError(": ".join(explain_missing(module, name) or [f"module {module!r} has no attribute {name!r}"]))


def absent_attribute(name: str, hint: str) -> property:
    """Stands in a class for an attribute that Triton's counterpart has."""

    def refuse(_: object) -> None:
        raise AttributeError(f"{name} {_IS_MISSING}: {hint}")

    return property(refuse)
