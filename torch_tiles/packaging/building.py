"""`tt.package`: from an exported program to a file.

The kernels are compiled from the program as it was stored, not as it was given. So packaging takes the very path that
a later release takes to compile it again.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_tiles.errors import PackageError
from torch_tiles.fx_lowering.options import parse_settings
from torch_tiles.packaging import archive, sites, structure
from torch_tiles.packaging.compiled import platform_of
from torch_tiles.packaging.compiling import compile_program
from torch_tiles.torch_internals import compilation, exporting


def package(
    exported_program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    weights: bool = True,
    mode: str | None = None,
    **options: Any,
) -> None:
    """Compile a `torch.export` program for this machine, and write it as one file for `tt.load`.

    With `weights=False`, the tensors of its `state_dict` are left out, to be given at load.
    """
    if not isinstance(exported_program, ExportedProgram):
        given = type(exported_program).__name__
        raise TypeError(f"tt.package takes what torch.export.export(model, example_arguments) returns, not a {given}")
    if not isinstance(weights, bool):
        raise TypeError("`weights` says whether to store them, so it takes True or False; tt.load takes the tensors")
    settings, path = parse_settings(mode, options), Path(path).expanduser()
    if not path.parent.is_dir() or path.is_dir():
        raise PackageError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    module = exporting.copy_of_graph(exported_program)
    tensors, manifest = _describe_weights(exported_program, weights)
    manifest |= _describe_call(exported_program)
    manifest["devices"] = sorted({str(tensor.device) for tensor in exporting.traced_tensors(module)})
    manifest["options"] = {name: value for name, value in vars(settings).items() if value and name != "rules"}
    manifest["has_rules"] = settings.rules is not None
    manifest["compiled_for"] = platform_of(manifest["devices"])
    manifest["launches"] = sites.store(exported_program, module)
    program = exporting.without_weights(exported_program, module)
    archive.write(path, manifest, program, compile_program(program, manifest, vars(settings)), tensors)


def _describe_weights(program: ExportedProgram, stores_all: bool) -> tuple[dict[int, torch.Tensor], dict[str, Any]]:
    """A tensor that has several names, as a tied embedding does, is one weight."""
    records: list[dict[str, Any]] = []
    numbers: dict[Any, int] = {}
    stored, inputs = {}, []

    def identity(tensor: torch.Tensor) -> Any:
        return (
            compilation.storage_identity(tensor),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
        )

    for name, tensor in exporting.weights_of(program):
        is_stored = stores_all or name not in program.state_dict
        exporting.check_weight(name, tensor, needs_values=is_stored)
        inputs.append(number := numbers.setdefault(identity(tensor), len(numbers)))
        if number == len(records):
            layout = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
            records.append({"names": [], **layout, "device": str(tensor.device), "stored": False})
        records[number]["names"].append(name)
        if is_stored:
            records[number]["stored"], stored[number] = True, tensor
    unused: list[str] = []
    for name, tensor in program.state_dict.items():
        names = records[numbers[identity(tensor)]]["names"] if identity(tensor) in numbers else unused
        if name not in names:
            names.append(name)
    return stored, {"weights": records, "weight_inputs": inputs, "unused_weights": unused}


def _describe_call(program: ExportedProgram) -> dict[str, Any]:
    positional, numbered = exporting.arguments_of(program)
    names = list(structure.leaves_by_name(numbered))
    return {
        "positional": positional,
        "arguments": names,
        "conditions": exporting.conditions_of(program, names),
        "results": structure.describe(program.call_spec.out_spec),
    }
