"""Triton's names that this language lacks, each with what to write in its place."""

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
    "histogram": "compare with tl.arange and sum, or use tl.atomic_add",
    "topk": "use tl.sort and tl.gather",
    "bitonic_merge": "use tl.sort",
    "map_elementwise": "call the function on whole tiles, with tl.where for its branches",
    "add": "use the operator +",
    "sub": "use the operator -",
    "mul": "use the operator *",
    "const": "drop the annotation; which arguments a kernel writes is inferred",
    "core": "take the name from tl itself",
    "float8e4b8": _AMD_FLOAT8,
    "float8e5b16": _AMD_FLOAT8,
}


def describe_missing(name: str) -> str:
    return f"tl.{name} is a Triton name that torch_tiles does not have"
